"""Look up and store objects and linked binaries, with their manifests."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._model.toolchain import Toolkit
from .command_keys import with_toolkit_root, without_toolkit_root
from .file_hashes import FileHashes
from .keys import Key
from .manifest import Files, Manifest, UncacheableError
from .store import Store, digest_of


class Hit(NamedTuple):
    """A cached result that is up to date."""

    output: str  # what the compiler printed
    manifests: list[Manifest]


class Miss(NamedTuple):
    """Why a result must be made."""

    reason: str


class CacheLookup:
    """The results in a store, as a build in `root` sees them.

    `scratch` is a folder that was made when the build started.
    """

    def __init__(self, store: Store, root: str, scratch: str) -> None:
        self.store = store
        self.digests = FileHashes(store)
        self.files = Files(root, self.digests)
        # Files are stamped by a coarse clock that lags behind time.time(), so use that clock.
        self._started_ns = os.stat(scratch).st_ctime_ns
        self._checked: dict[tuple[str, Toolkit | None], Manifest | Miss] = {}

    def fetch(self, kind: str, destination: str, key: Key, toolkit: Toolkit | None) -> Hit | Miss:
        """Write the cached result to `destination`, if a variant of it is up to date."""
        misses = []
        for entry in self.store.variants(kind, key.digest):
            checked = [self._check(entry.about["witness"], toolkit)]
            checked += [self._check_common(digest, toolkit) for digest in entry.about["common"]]
            manifests = [result for result in checked if isinstance(result, Manifest)]
            misses += [result for result in checked if isinstance(result, Miss)]
            if len(manifests) == len(checked):
                Path(destination).write_bytes(entry.payload)
                self.store.mark_used(entry.path)
                return Hit(entry.about["output"], manifests)
        return misses[0] if misses else Miss(self._what_changed(key))

    def _check(self, stored: dict[str, Any], toolkit: Toolkit | None) -> Manifest | Miss:
        manifest = Manifest(**stored).map_paths(partial(with_toolkit_root, toolkit=toolkit))
        stale_reason = self.files.stale_reason(manifest)
        return Miss(stale_reason) if stale_reason else manifest

    def _check_common(self, digest: str, toolkit: Toolkit | None) -> Manifest | Miss:
        """Check a manifest of installed headers, once for all the sources that share it."""
        if (digest, toolkit) not in self._checked:
            entry = self.store.get("headers", digest)
            self._checked[digest, toolkit] = (
                self._check(entry.about, toolkit) if entry else Miss("it is not in the cache")
            )
        return self._checked[digest, toolkit]

    def keep(
        self,
        kind: str,
        made: str,
        key: Key,
        toolkit: Toolkit | None,
        output: str,
        observe: Callable[[Files], list[Manifest]],
    ) -> list[Manifest]:
        """Store the file `made`, and return its manifests, which `observe` works out.

        The last of those is stored with the file, and the others as entries that results share.
        Raises `UncacheableError` if they couldn't tell when the result is out of date.
        """
        files = Files(self.files.root, self.digests)  # folders may have changed since the lookup
        try:
            manifests = observe(files)
            self._require_unchanged(key.files, files)
            for manifest in manifests:
                existing = (path for path, is_file in manifest.is_file.items() if is_file)
                self._require_unchanged([*manifest.contents, *existing], files)
        except OSError as error:
            raise UncacheableError(str(error)) from None
        relocate = partial(without_toolkit_root, toolkit=toolkit)
        *common, own = (vars(manifest.map_paths(relocate)) for manifest in manifests)
        digests = list(map(digest_of, common))
        for digest, stored in zip(digests, common, strict=True):
            self.store.put("headers", digest, stored)
        about = {"witness": own, "common": digests, "output": output}
        variant = digest_of([own, digests])[:16]
        self.store.put(kind, key.digest, about, Path(made).read_bytes(), variant)
        self.store.put("latest", digest_of(key.name), dict(key.parts))
        return manifests

    def _require_unchanged(self, paths: Iterable[str], files: Files) -> None:
        """Refuse files that changed since the build started.

        Inputs are hashed after the step ran, so such a file may not be what the step read.
        """
        for path in paths:
            full = files.full(path)
            changed_ns = max(os.stat(full).st_ctime_ns, os.lstat(full).st_ctime_ns)
            if changed_ns % 1_000_000_000 == 0:  # a file system that keeps whole seconds
                changed_ns += 2_000_000_000
            if changed_ns >= self._started_ns:
                raise UncacheableError(f"{path} changed during the build")

    def _what_changed(self, key: Key) -> str:
        """Name the parts in which a key differs from the last one stored under its name."""
        latest = self.store.get("latest", digest_of(key.name))
        before: dict[str, Any] = latest.about if latest else dict(key.parts)
        changed = [part for part, value in key.parts.items() if before.get(part) != value]
        return f"{' and '.join(changed)} changed" if changed else "it is not in the cache"
