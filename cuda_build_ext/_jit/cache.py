"""Finished JIT builds, found again without starting a compiler.

This is the whole of a warm load, so it imports little.
"""

from __future__ import annotations

import contextlib
import marshal
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._cache.file_hashes import is_settled
from .._cache.store import Entry, Store, digest_of
from .._config.environment import Environment
from .._model.arch import Arch, ArchList, can_run

# A build may have had these where the machine that runs it has no compiler, and so has none.
_TOOL_CHOICES = "CUDA_HOME CUDA_PATH CUDACXX CC CXX NVCC_CCBIN LIBRARY_PATH".split()
_FLAGS = """
    CFLAGS CXXFLAGS LDFLAGS NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS CUDNN_HOME CUDNN_PATH CUDA_INC_PATH
"""
_NEXT_FOLDER = b"\0\0"
_NO_FILE = (0, 0, 0, 0)


def variables_in_key(environment: Environment) -> dict[str, str | None]:
    named = {name: environment.get(name) for name in _FLAGS.split()}
    behind = environment.read_by_compilers()
    return {**named, **{name: value for name, value in behind.items() if name not in _TOOL_CHOICES}}


def tool_choices(environment: Environment) -> dict[str, str]:
    return {name: value for name in _TOOL_CHOICES if (value := environment.get(name))}


class JitCache:
    def __init__(self, store: Store, key: str) -> None:
        self.store = store
        self.key = key

    def find(
        self, environment: Environment, users_list: str | None, gpus: Callable[[], Sequence[Arch]]
    ) -> Path | None:
        for entry in self.store.variants("loads", self.key):
            about = entry.about
            is_same = tool_choices(environment).items() <= about["tools"].items()
            if is_same and _has_targets(about, users_list, gpus) and self._is_current(entry):
                library = self.library_path(about["digest"], about["file"])
                if _is_intact(library, about["digest"]):
                    self.store.mark_used(entry)
                    with contextlib.suppress(OSError):
                        os.utime(library)
                    return library
        return None

    def library_path(self, digest: str, filename: str) -> Path:
        return self.store.folder / "libraries" / digest[:24] / filename

    def put(self, about: Mapping[str, Any], manifest: Mapping[str, Any]) -> None:
        """The payload lists each path that the witness is about, for the stamp."""
        variant = digest_of([about, manifest])[:16]
        names: dict[str, list[str]] = {folder: [os.curdir] for folder in manifest["absent"]}
        for folder, name in map(os.path.split, {**manifest["contents"], **manifest["is_file"]}):
            names.setdefault(folder, []).append(name)
        listed = (os.fsencode("\0".join([folder, *each])) for folder, each in names.items())
        self.store.put("witnesses", variant, manifest)
        about = {**about, "variant": variant}
        self.store.put("loads", self.key, about, _NEXT_FOLDER.join(listed), variant)

    def _is_current(self, entry: Entry) -> bool:
        """While no input or searched folder has been touched, the last full check stands."""
        variant = entry.about["variant"]
        stamp, is_lasting = _stamp(entry.payload)
        checked = self.store.get("stamps", variant)
        if checked is not None and checked.about == stamp:
            return True
        from .manifest import still_holds

        stored = self.store.get("witnesses", variant)
        if stored is None or not still_holds(stored.about, entry.about["toolchain"], self.store):
            return False
        if is_lasting:
            self.store.put("stamps", variant, stamp)
        return True


def _has_targets(
    about: Mapping[str, Any], users_list: str | None, gpus: Callable[[], Sequence[Arch]]
) -> bool:
    if not about["archs"]:  # no device code, or the caller's own flags name the targets
        return True
    if users_list is not None and "native" not in users_list.lower():
        return bool(about["list"] == users_list)
    if not gpus():
        return bool(about["is_portable"]) and users_list is None
    built = ArchList.parse(about["archs"]).archs
    is_same_list = users_list is None or about["list"] == users_list
    return is_same_list and all(any(can_run(arch, gpu) for arch in built) for gpu in gpus())


def _stamp(listed: bytes) -> tuple[str, bool]:
    """A digest of the files' identities, and whether they are all too old to change unnoticed."""
    numbers: list[int] = []
    for group in listed.split(_NEXT_FOLDER):
        folder, *names = group.split(b"\0")
        try:
            # Walking each full path would take most of a warm load's time.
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
    """Loading a truncated library would kill the process."""
    try:
        return digest_of(library.read_bytes()) == digest
    except OSError:
        return False
