"""The JIT cache: finished libraries, found again without starting a compiler.

This is nearly all of a warm load, so it imports little.
"""

from __future__ import annotations

import marshal
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._cache.file_hashes import FileHashes, is_settled
from .._cache.keys import TOOL_VARIABLES, load_key
from .._cache.store import Entry, Store, digest_of
from .._config.environment import Environment
from .._config.settings import Settings
from .._model.arch import ArchList, can_run
from .request import JitRequest

if TYPE_CHECKING:
    from .._cache.manifest import Manifest

_NEXT_FOLDER = b"\0\0"
_NO_FILE = (0, 0, 0, 0)


class JitCache:
    """The builds of one request in one folder.

    Each is a variant of the request's key: for other targets, other tools or other headers.
    """

    def __init__(
        self, folder: str, request: JitRequest, environment: Environment, settings: Settings
    ) -> None:
        self.store = Store(folder)
        self.request, self.environment, self.settings = request, environment, settings
        arguments = [request.filename, request.options, request.sources, request.inline]
        self.key = load_key(request.name, request.framework_id, arguments, environment, settings)
        self.users_list = (environment.users_list(settings.archs) or [None])[0]
        self.tools = {name: value for name in TOOL_VARIABLES if (value := environment.get(name))}

    def find(self) -> Path | None:
        """Return a library that is up to date, undamaged and fit for this machine's GPUs."""
        for entry in self.store.variants("loads", self.key.digest):
            about = entry.about
            has_same_tools = self.tools.items() <= about["tools"].items()
            if has_same_tools and self._has_targets(about) and self._is_up_to_date(entry):
                library = self.library_path(about["digest"])
                if _is_intact(library, about["digest"]):
                    self.store.mark_used(entry.path)
                    self.store.mark_used(library)
                    return library
        return None

    def library_path(self, digest: str) -> Path:
        return self.store.folder / "libraries" / digest[:24] / self.request.filename

    def put(self, about: Mapping[str, Any], manifest: Manifest) -> None:
        """Record a build. The entry's payload lists the manifest's paths, for `_stamp`."""
        about = {**about, "file": self.request.filename, "list": self.users_list}
        about["tools"] = self.tools
        about["variant"] = variant = digest_of([about, vars(manifest)])[:16]
        names: dict[str, list[str]] = {folder: [os.curdir] for folder in manifest.absent}
        for folder, name in map(os.path.split, {**manifest.contents, **manifest.is_file}):
            names.setdefault(folder, []).append(name)
        listed = (os.fsencode("\0".join([folder, *names[folder]])) for folder in names)
        self.store.put("witnesses", variant, vars(manifest))
        self.store.put("loads", self.key.digest, about, _NEXT_FOLDER.join(listed), variant)

    def _has_targets(self, about: Mapping[str, Any]) -> bool:
        """Whether a build has the targets that the user lists, or else runs on every GPU."""
        if not about["archs"]:  # no device code, or the caller's own flags name the targets
            return True
        if self.users_list is not None and about["list"] != self.users_list:
            return False
        if self.users_list is not None and "native" not in self.users_list.lower():
            return True
        if not (gpus := self.request.gpus()):  # "portable": built for all the framework's targets
            return bool(about["is_portable"])
        built = ArchList.parse(about["archs"]).archs
        return all(any(can_run(arch, gpu) for arch in built) for _, gpu in gpus)

    def _is_up_to_date(self, entry: Entry) -> bool:
        """Check a build's inputs. While none has been touched, the last full check stands."""
        variant = entry.about["variant"]
        stamp, is_lasting = _stamp(entry.payload)
        checked = self.store.get("stamps", variant)
        if checked is not None and checked.about == stamp:
            return True
        stored = self.store.get("witnesses", variant)
        if stored is None or not self._check_in_full(stored.about, tuple(entry.about["toolchain"])):
            return False
        if is_lasting:
            self.store.put("stamps", variant, stamp)
        return True

    def _check_in_full(self, stored: Mapping[str, Any], toolchain: tuple[str, ...]) -> bool:
        """Check a manifest by contents. A runtime image may lack the files under `toolchain`."""
        from .._cache.manifest import Files, Manifest

        manifest = Manifest(**stored).map_paths(
            lambda path: None if path.startswith(toolchain) and not os.path.exists(path) else path
        )
        digests = FileHashes(self.store)
        stale_reason = Files(os.sep, digests).stale_reason(manifest)
        digests.save()
        return stale_reason is None


def _stamp(listed: bytes) -> tuple[str, bool]:
    """Hash the listed files' inodes, sizes and times. Also say whether all of them are settled."""
    numbers: list[int] = []
    for group in listed.split(_NEXT_FOLDER):
        folder, *names = group.split(b"\0")
        try:
            # The kernel resolves a path folder by folder. Doing that for every file would take
            # most of a warm load's time.
            handle = os.open(folder, os.O_PATH)
        except OSError:
            numbers += _NO_FILE
            continue
        for name in names:
            try:
                status = os.stat(name, dir_fd=handle)
                numbers += (status.st_ctime_ns, status.st_ino, status.st_size, status.st_mtime_ns)
            except OSError:
                numbers += _NO_FILE
        os.close(handle)
    return digest_of(marshal.dumps(numbers, 2)), is_settled(max(numbers[::4]))


def _is_intact(library: Path, digest: str) -> bool:
    """Whether a library has its digest. Loading a truncated one would kill the process."""
    try:
        return digest_of(library.read_bytes()) == digest
    except OSError:
        return False
