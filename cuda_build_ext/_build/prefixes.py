"""Hand a source's prefix, which is its leading includes preprocessed, between cache and steps."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path

from .._cache.keys import Key
from .._cache.lookup import CachedResult, CacheLookup, CommandKeys, Miss
from .._cache.manifest import Changes, Manifest
from .._cache.source_scan import include_prefix, scan_code
from .._cache.store import digest_of
from .compile import PREFIX_SUFFIX
from .scheduler.task import Task
from .shared_cache import SharedCache
from .state import SourceState


@dataclass(frozen=True)
class _Restored:
    """What is known of a source that got its prefix from the cache, and includes nothing more."""

    inputs: str  # a digest of the paths that the prefix's compile read
    manifests: list[Manifest]  # of those files, but for the source


class PrefixSession:
    """Restores and stores the prefixes of one build."""

    def __init__(self, lookup: CacheLookup, command_keys: CommandKeys, shared: SharedCache) -> None:
        self._lookup = lookup
        self._command_keys = command_keys
        self._shared = shared
        # These belong to one attempt, so they are indexed by the attempt's directory.
        self._keys: dict[str, Key | None] = {}
        self._recording: dict[str, Key] = {}
        self._restored: dict[str, _Restored] = {}

    def is_awaited(self, source: SourceState) -> bool:
        """Return whether another build is making this source's prefix."""
        key = self._key(source) if self._shared.is_batch else None
        return key is not None and self._shared.is_claimed(key.digest)

    def restore(self, source: SourceState, task: Task, *, records_early: bool) -> bool:
        """Put a cached prefix into the source's directory, or return whether to record one.

        Recording takes a few seconds for each pass. Without `records_early`, and outside a batch,
        it waits for the second build with the same includes, so that a first build never pays.
        """
        key, store = self._key(source), self._lookup.store
        if key is None:
            return False
        found = self._lookup.fetch("prefixes", key, source.extension.toolkit)
        if not isinstance(found, Miss):
            for name, data in pickle.loads(found.payload).items():
                Path(source.directory, name).write_bytes(data)
            code = self._code(source)
            if scan_code(code) == scan_code(include_prefix(code)):
                self._restored[source.directory] = _Restored(found.output, found.manifests)
            return False
        if records_early or self._shared.is_batch or store.get("prefixes", key.digest):
            self._recording[source.directory] = key
            self._shared.claim(key.digest, task)
            return True
        store.put("prefixes", key.digest, {})  # tells the next build that it is the second
        return False

    def is_restored(self, source: SourceState) -> bool:
        """Return whether a source got its prefix from the cache, and names no further header."""
        return source.directory in self._restored

    def known_manifests(
        self, source: SourceState, inputs: list[str], changes: Changes
    ) -> list[Manifest] | None:
        """Return the prefix's manifests with the source added, if it read and sought nothing else.

        That saves a scan of thousands of headers.
        """
        restored, path = self._restored[source.directory], source.command.source
        if restored.inputs != digest_of(inputs):
            return None
        assert source.key is not None
        *installed, headers = restored.manifests
        # A header that `__has_include` found there may be gone again.
        searched = map(self._lookup.files.absolute, headers.absent)
        if any(map(changes.has_other_names, searched)):
            return None
        own = Manifest({path: source.key.files[path]})
        own.update(headers)
        return [*installed, own]

    def is_recording(self, source: SourceState) -> bool:
        """Return whether a source's steps were asked for a prefix that isn't stored yet."""
        return source.directory in self._recording

    def is_recorded(self, source: SourceState) -> bool:
        """Return whether each of a source's passes has left a prefix that isn't stored yet."""
        depfiles = source.latest_steps.depfiles
        if not (depfiles and self.is_recording(source)):
            return False
        return all(Path(depfile).with_suffix(PREFIX_SUFFIX).exists() for depfile in depfiles)

    def store(self, source: SourceState, inputs: list[str], headers: list[Manifest]) -> None:
        """Store what the steps recorded. If that is nothing, later builds needn't try again."""
        paths = Path(source.directory).glob(f"*{PREFIX_SUFFIX}")
        recorded = {path.name: path.read_bytes() for path in paths}
        entry = CachedResult(pickle.dumps(recorded), digest_of(inputs), headers)
        key = self._recording[source.directory]
        self._lookup.put("prefixes", key, source.extension.toolkit, entry)

    def release(self, source: SourceState) -> None:
        """Let the builds that wait for this source's prefix go on."""
        key = self._recording.pop(source.directory, None)
        if key is not None:
            self._shared.release(key.digest)

    def close(self) -> None:
        """Let every build that waits for this one go on."""
        for key in self._recording.values():
            self._shared.release(key.digest)

    def _key(self, source: SourceState) -> Key | None:
        if source.key and source.directory not in self._keys:
            prefix = include_prefix(self._code(source))
            key = self._command_keys.for_prefix(source.command, source.key, prefix)
            self._keys[source.directory] = key if prefix else None
        return self._keys.get(source.directory)

    def _code(self, source: SourceState) -> bytes:
        return Path(self._lookup.files.absolute(source.command.source)).read_bytes()
