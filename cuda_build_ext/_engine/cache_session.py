"""The cache as one build uses it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from .._cache import keys
from .._cache.command_keys import CommandKeys
from .._cache.depfiles import parse_depfile, parse_link_trace
from .._cache.include_scan import compile_manifest, link_manifest
from .._cache.keys import Key
from .._cache.lookup import CacheLookup, Hit
from .._cache.manifest import Files, Manifest, UncacheableError
from .._cache.store import Store, digest_of
from .._config.environment import Environment
from .._console.reporter import Reporter
from .._model.plan import BuildPlan
from .._steps.link import trace_file
from .state import ExtensionState, SourceState

_State = SourceState | ExtensionState


class CacheSession:
    """Fetches and keeps a build's objects and binaries. With no store, it does nothing."""

    def __init__(
        self,
        store: Store | None,
        plan: BuildPlan,
        scratch: str,
        environment: Environment,
        reporter: Reporter,
    ) -> None:
        self._reporter, self._scratch, self._framework = reporter, scratch, plan.framework
        self._clock_is_fixed = environment.get("SOURCE_DATE_EPOCH") is not None
        self._manifests: dict[_State, list[Manifest]] = {}
        self._lookup = store and CacheLookup(store, plan.root, scratch)
        self._keys = self._lookup and CommandKeys(
            self._lookup.files, plan.framework, environment.read_by_compilers()
        )

    def fetch_object(self, source: SourceState, mode: str) -> bool:
        """Give a source its key, and its object if the cache has it."""
        source.key = self._key(source, mode)
        return self._fetch(source, source.key, f"compiling {source.compile.source}")

    def fetch_binary(self, state: ExtensionState) -> bool:
        """Give an extension its binary, if the cache has one for these objects."""
        return self._fetch(state, self._key(state), f"linking {state.extension.name}")

    def keep_object(self, source: SourceState, output: str) -> None:
        """Store an object with what its compilers printed. Also remember a fallback."""

        def observe(files: Files) -> list[Manifest]:
            if not (read := self._inputs(source.depfiles, parse_depfile)):
                raise UncacheableError("no full list of its inputs was made")
            installed = [one.root for one in (self._framework, source.extension.toolkit) if one]
            return compile_manifest(
                source.compile, read, files, installed, clock_is_fixed=self._clock_is_fixed
            )

        self._keep(source, source.key, output, observe)
        if source.fell_back and source.key and self._lookup:
            self._lookup.store.put("fallbacks", _fallback_key(source.key), source.compile.source)

    def keep_binary(self, state: ExtensionState, output: str) -> None:
        """Store a binary with what its linker printed."""

        def observe(files: Files) -> list[Manifest]:
            traced = self._inputs([trace_file(state.staged)], parse_link_trace)
            return [link_manifest(state.extension.link, traced, files)]

        self._keep(state, self._key(state), output, observe)

    def has_fallen_back(self, source: SourceState) -> bool:
        """Whether the fast path failed for this source in an earlier build."""
        if not (source.key and self._lookup):
            return False
        return self._lookup.store.get("fallbacks", _fallback_key(source.key)) is not None

    def step_cache(self, source: SourceState) -> tuple[str, str] | None:
        """For steps that cache their own outputs: the folder, and what all their keys share."""
        if not (source.key and self._lookup):
            return None
        # Each step adds its own command and input, which take the place of these two parts.
        return str(self._lookup.store.top), source.key.without(keys.SOURCE, keys.FLAGS).digest

    def manifests(self, state: ExtensionState) -> list[Manifest] | None:
        """All that a binary depends on, unless some of that can't be tracked."""
        made: list[_State] = [state, *state.sources]
        if not self._manifests.keys() >= set(made):
            return None
        return list(
            {id(shared): shared for one in made for shared in self._manifests[one]}.values()
        )

    def close(self, size_limit: int) -> None:
        """Save the file hashes, prune the cache, and report a failure to write to it."""
        if self._lookup:
            store = self._lookup.store
            self._lookup.digests.save()
            if store.has_grown:
                store.prune(size_limit)
            if store.write_error is not None:
                self._reporter.info(f"not caching in {store.top}: {store.write_error.strerror}")

    def _inputs(self, lists: Iterable[str], parse: Callable[[str], list[str]]) -> list[str]:
        """The paths that these files list, less the build's own temporary files."""
        paths = (path for file in lists for path in parse(os.fsdecode(Path(file).read_bytes())))
        return [p for p in dict.fromkeys(paths) if not p.startswith((self._scratch, os.devnull))]

    def _key(self, state: _State, mode: str = "") -> Key | None:
        """The key of a source's object or an extension's binary, if it can be cached."""
        if not self._keys:
            return None
        try:
            if isinstance(state, SourceState):
                return self._keys.for_compile(state.compile, state.extension.name, mode)
            return self._keys.for_link(state.extension, [source.object for source in state.sources])
        except UncacheableError as reason:
            self._report_uncacheable(state, reason)
            return None

    def _fetch(self, state: _State, key: Key | None, doing: str) -> bool:
        if not (key and self._lookup):
            return False
        found = self._lookup.fetch(*_kind_and_path(state), key, state.extension.toolkit)
        if isinstance(found, Hit):
            self._reporter.tool_output(found.output)
            self._manifests[state] = [Manifest(dict(key.files)), *found.manifests]
        else:
            self._reporter.detail(f"{doing}: {found.reason}")
        return isinstance(found, Hit)

    def _keep(
        self,
        state: _State,
        key: Key | None,
        output: str,
        observe: Callable[[Files], list[Manifest]],
    ) -> None:
        if key and self._lookup:
            try:
                toolkit = state.extension.toolkit
                kept = self._lookup.keep(*_kind_and_path(state), key, toolkit, output, observe)
                self._manifests[state] = [Manifest(dict(key.files)), *kept]
            except UncacheableError as reason:
                self._report_uncacheable(state, reason)

    def _report_uncacheable(self, state: _State, reason: UncacheableError) -> None:
        name = state.compile.source if isinstance(state, SourceState) else state.extension.name
        self._reporter.detail(f"not caching {name}: {reason}")


def _kind_and_path(state: _State) -> tuple[str, str]:
    """The kind of cache entry for what is being made, and where the build has that file."""
    return (
        ("objects", state.object) if isinstance(state, SourceState) else ("binaries", state.staged)
    )


def _fallback_key(key: Key) -> str:
    """Leave the source's contents out, so that an edit doesn't pay for a failed attempt again."""
    return digest_of([key.name, key.without(keys.SOURCE).digest])
