"""Look up and keep objects and linked binaries."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._model.toolchain import Toolkit
from .file_hashes import FileHashes
from .include_scan import UncacheableError
from .keys import Key, local, portable
from .manifest import Files, Manifest
from .store import Store, digest_of


@dataclass(frozen=True)
class Hit:
    output: str  # what the compiler printed
    manifests: list[Manifest]


@dataclass(frozen=True)
class Miss:
    reason: str


class CacheLookup:
    def __init__(self, store: Store, root: str, scratch: str) -> None:
        self.store = store
        self.digests = FileHashes(store)
        self.files = Files(root, self.digests)
        # By the kernel's file clock, which lags behind time.time().
        self._started_ns = os.stat(scratch).st_ctime_ns
        self._checked: dict[tuple[str, Toolkit | None], Manifest | Miss] = {}

    def fetch(self, kind: str, key: Key, toolkit: Toolkit | None, destination: str) -> Hit | Miss:
        misses = []
        for entry in self.store.variants(kind, key.digest):
            checked = [self._check(entry.about["witness"], toolkit)]
            checked += [self._check_common(each, toolkit) for each in entry.about["common"]]
            manifests = [each for each in checked if isinstance(each, Manifest)]
            misses += [each for each in checked if isinstance(each, Miss)]
            if len(manifests) == len(checked):
                Path(destination).write_bytes(entry.payload)
                self.store.mark_used(entry)
                return Hit(entry.about["output"], manifests)
        return misses[0] if misses else Miss(self._what_changed(key))

    def _check(self, stored: dict[str, Any], toolkit: Toolkit | None) -> Manifest | Miss:
        manifest = _respelled(Manifest(**stored), lambda path: local(path, toolkit))
        stale_reason = self.files.stale_reason(manifest)
        return Miss(stale_reason) if stale_reason else manifest

    def _check_common(self, digest: str, toolkit: Toolkit | None) -> Manifest | Miss:
        """Thousands of headers, checked once for all the sources that read them."""
        if (digest, toolkit) not in self._checked:
            entry = self.store.get("headers", digest)
            self._checked[digest, toolkit] = (
                self._check(entry.about, toolkit) if entry else Miss("it is not in the cache")
            )
        return self._checked[digest, toolkit]

    def keep(
        self,
        kind: str,
        key: Key,
        toolkit: Toolkit | None,
        made: str,
        output: str,
        observe: Callable[[Files], list[Manifest]],
    ) -> list[Manifest]:
        """Raises `UncacheableError` if the result can't be trusted later."""
        files = Files(self.files.root, self.digests)  # folders may have changed since the lookup
        try:
            manifests = observe(files)
            self._require_unchanged(key.files, files)
            for manifest in manifests:
                existing = (path for path, is_file in manifest.is_file.items() if is_file)
                self._require_unchanged([*manifest.contents, *existing], files)
        except OSError as error:
            raise UncacheableError(str(error)) from None
        *common, own = (
            vars(_respelled(each, lambda path: portable(path, toolkit))) for each in manifests
        )
        digests = list(map(digest_of, common))
        for digest, each in zip(digests, common, strict=True):
            self.store.put("headers", digest, each)
        about = {"witness": own, "common": digests, "output": output}
        variant = digest_of([own, digests])[:16]
        self.store.put(kind, key.digest, about, Path(made).read_bytes(), variant)
        self.store.put("latest", digest_of(key.name), dict(key.parts))
        return manifests

    def _require_unchanged(self, paths: Iterable[str], files: Files) -> None:
        """We hash after the step ran, so a file edited meanwhile may not be what it read."""
        for path in paths:
            full = files.full(path)
            changed_ns = max(os.stat(full).st_ctime_ns, os.lstat(full).st_ctime_ns)
            if changed_ns % 1_000_000_000 == 0:  # a file system that keeps whole seconds
                changed_ns += 2_000_000_000
            if changed_ns >= self._started_ns:
                raise UncacheableError(f"{path} changed during the build")

    def _what_changed(self, key: Key) -> str:
        latest = self.store.get("latest", digest_of(key.name))
        before: dict[str, Any] = latest.about if latest else dict(key.parts)
        changed = [part for part, value in key.parts.items() if before.get(part) != value]
        return f"{' and '.join(changed)} changed" if changed else "it is not in the cache"


def _respelled(manifest: Manifest, spell: Callable[[str], str]) -> Manifest:
    return Manifest(
        {spell(path): digest for path, digest in manifest.contents.items()},
        {spell(path): is_file for path, is_file in manifest.is_file.items()},
        {spell(folder): names for folder, names in manifest.absent.items()},
    )
