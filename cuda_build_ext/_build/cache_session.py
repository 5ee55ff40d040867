"""The cache as one build uses it.

Besides objects and binaries, a build stores three kinds of notes that save the next build time:

- "repairs": the attempt that compiled a source, and the repairs that a link needed.
- "fallbacks": that the preferred strategy failed for a source, and why.
- "prefixes": a source's leading `#include` lines, already preprocessed.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from functools import partial
from pathlib import Path

from .._cache import keys
from .._cache.include_scan import IncludeScan, SearchPaths, parse_depfile
from .._cache.keys import Key
from .._cache.link_scan import link_manifest, parse_link_trace
from .._cache.lookup import CachedResult, CacheLookup, CommandKeys, Miss, possible_paths
from .._cache.manifest import Changes, Files, Manifest, UncacheableError
from .._environment import Environment
from .._plan.commands import BuildPlan
from .context import BuildContext
from .link import trace_file
from .prefixes import PrefixSession
from .scheduler.task import Task
from .shared_cache import SharedCache
from .state import ExtensionState, SourceState

_State = SourceState | ExtensionState
_FALLBACK_LIFETIME = 24 * 3600  # seconds


class CacheSession:
    """Fetches and stores a build's objects and binaries. With the cache off, it does nothing.

    With `plan.force` it fetches nothing, and still stores what the build makes.
    """

    def __init__(
        self, plan: BuildPlan, context: BuildContext, scratch: str, shared: SharedCache
    ) -> None:
        store = context.store
        self._plan = plan
        self._scratch = scratch
        self._shared = shared
        self._environment = context.environment
        self._reporter = context.reporter
        self._lookup = CacheLookup(store, plan.root) if store else None
        self._search_paths = SearchPaths(plan.root, self._environment)
        self._changes = Changes(scratch, _known_paths(plan, self._environment) if store else ())
        self._manifests: dict[_State, list[Manifest]] = {}  # the first is that of the key's files
        self._fallback_reasons: dict[SourceState, str] = {}
        self._scanner = ThreadPoolExecutor(1)
        self._scans: dict[str, Future[list[Manifest]]] = {}  # by the directory of an attempt
        self._prefixes = None
        if self._lookup and not plan.force:
            self._prefixes = PrefixSession(self._lookup, self._command_keys(self._lookup), shared)

    def close(self, size_limit: int) -> None:
        """Save the file hashes, prune the cache, and report a failure to write to it."""
        self._scanner.shutdown(cancel_futures=True)
        if self._prefixes:
            self._prefixes.close()
        if self._lookup is None:
            return
        store = self._lookup.store
        self._lookup.digests.save()
        if store.has_grown:
            self._shared.prune(store, size_limit)
        if store.write_error is not None:
            self._reporter.notice(f"not caching in {store.top}: {store.write_error.strerror}")

    # Objects.

    def set_key(self, source: SourceState, cache_tag: str) -> None:
        """Give a source the key of its object. `cache_tag` is the compile strategy's."""
        source.key = None
        if self._lookup:
            command_keys = self._command_keys(self._lookup)
            try:
                source.key = command_keys.for_compile(
                    source.command, source.extension.name, cache_tag
                )
            except UncacheableError as reason:
                self._report_uncacheable(source, reason)
        if source.command is source.attempt.planned:
            source.planned_key = source.key

    def fetch_object(self, source: SourceState) -> bool:
        """Copy a source's object out of the cache, and return whether it was there."""
        return self._fetch_output(source, source.key, f"compiling {source.command.source}")

    def store_object(self, source: SourceState) -> None:
        """Store an object with what its compilers printed, and the source's fallback and prefix."""
        manifests = self._store_output(source, source.key, partial(self._find_inputs, source))
        if manifests:
            headers = _without_source(manifests, source)
            self._store_fallback(source, headers)
            if self._prefixes and self._prefixes.is_recording(source):
                self._prefixes.store(source, self._inputs(source), headers)
        if self._prefixes:
            self._prefixes.release(source)

    def manifests_of_object(self, source: SourceState) -> list[Manifest] | None:
        """Return the manifests of all that an object depends on, or None if they are unknown."""
        return self._manifests.get(source)

    def inputs(self, source: SourceState) -> list[str]:
        """List the files that were read for an object. It is empty if no compiler listed them."""
        if source.results:
            return self._inputs(source)
        return [path for manifest in self._manifests[source][1:] for path in manifest.contents]

    def scan_ahead(self, source: SourceState) -> None:
        """Start to make a source's manifests while it still compiles. That takes a second.

        Once they are there, its prefix is stored for the builds that wait for it.
        """
        if not (source.key and self._lookup):
            return
        if self._prefixes and self._prefixes.is_restored(source):  # it will hardly need a scan
            return
        scan = self._scans.get(source.directory)
        if scan is None:
            files = Files(self._plan.root, self._lookup.digests)
            # A copy, as a further attempt would change the state under the scanner's hands.
            self._scans[source.directory] = self._scanner.submit(self._scan, copy(source), files)
        elif scan.done() and self._shared.is_batch:
            self._store_prefix_early(source)

    def abandon(self, source: SourceState) -> None:
        """End an attempt that makes no object. Its header work may still serve other sources."""
        if self._prefixes:
            if self._shared.is_batch:
                self._store_prefix_early(source)
            self._prefixes.release(source)

    def _find_inputs(self, source: SourceState, files: Files) -> list[Manifest]:
        known = self._known_manifests(source)
        if known:
            return known
        early_scan = self._scans.get(source.directory)
        if early_scan and not any(map(files.stale_reason, early_scan.result())):
            return early_scan.result()
        return self._scan(source, files)

    def _known_manifests(self, source: SourceState) -> list[Manifest] | None:
        if self._prefixes is None or not self._prefixes.is_restored(source):
            return None
        return self._prefixes.known_manifests(source, self._inputs(source), self._changes)

    def _inputs(self, source: SourceState) -> list[str]:
        return self._listed_inputs(source.latest_steps.depfiles, parse_depfile)

    def _scan(self, source: SourceState, files: Files) -> list[Manifest]:
        """Return the manifests of all that a compile read, or looked for and didn't find."""
        command, toolkit, inputs = source.command, source.extension.toolkit, self._inputs(source)
        if not inputs:
            raise UncacheableError("no full list of its inputs was made")
        search_path, framework = self._search_paths.of(command), self._plan.framework
        has_fixed_date = self._environment.get("SOURCE_DATE_EPOCH") is not None
        scan = IncludeScan(
            command, search_path, framework, toolkit, files, self._changes, has_fixed_date
        )
        return scan.manifests(inputs)

    def step_cache(self, source: SourceState) -> tuple[str, str] | None:
        """Return what steps need to cache their own outputs, or None if they may not.

        That is the cache's directory, and a digest that all their keys share.
        """
        if not (source.key and self._lookup) or self._plan.force:
            return None
        self._lookup.store.has_grown = True  # by steps that run in other processes
        # Each step adds its own command and input, which take the place of these two parts.
        return str(self._lookup.store.top), source.key.without(keys.SOURCE, keys.FLAGS).digest

    # Binaries.

    def fetch_binary(self, state: ExtensionState) -> bool:
        """Copy an extension's binary out of the cache, and return whether it was there."""
        return self._fetch_output(state, self._link_key(state), f"linking {state.extension.name}")

    def store_binary(self, state: ExtensionState) -> None:
        """Store a binary with what its linker printed."""

        def find_inputs(files: Files) -> list[Manifest]:
            inputs = self._listed_inputs([trace_file(state.staged)], parse_link_trace)
            library_path = self._environment.get("LIBRARY_PATH")
            return [link_manifest(state.extension.link, inputs, files, library_path)]

        self._store_output(state, self._link_key(state), find_inputs)

    def manifests(self, state: ExtensionState) -> list[Manifest] | None:
        """Return the manifests of all that a binary depends on, or None if some are unknown."""
        parts: list[_State] = [state, *state.sources]
        by_identity = {}  # sources share the manifest of the installed headers
        for part in parts:
            if part not in self._manifests:
                return None
            for manifest in self._manifests[part]:
                by_identity[id(manifest)] = manifest
        return list(by_identity.values())

    def _link_key(self, state: ExtensionState) -> Key | None:
        if self._lookup is None:
            return None
        try:
            return self._command_keys(self._lookup).for_link(state.extension, state.objects)
        except UncacheableError as reason:
            self._report_uncacheable(state, reason)
            return None

    # Attempts and repairs.

    def remember_attempt(self, source: SourceState, names: list[str]) -> None:
        """Store the names of the changes that a source's command needed."""
        # The key doesn't cover the headers, so the note is only valid with their manifests.
        headers = self._manifests.get(source, [])[1:]
        if names and headers:
            self._store_names(source, source.planned_key, names, headers)

    def remembered_attempt(self, source: SourceState) -> list[str]:
        """Return the names of the changes that a source needed with exactly these inputs."""
        return self._fetch_names(source, source.planned_key)

    def remember_link_repairs(self, state: ExtensionState, names: list[str]) -> None:
        """Store the names of the repairs that a link of the current objects needs."""
        self._store_names(state, self._link_key(state), names, [Manifest({})])

    def remembered_link_repairs(self, state: ExtensionState) -> list[str]:
        """Return the names of the repairs that a link of the current objects needed before."""
        return self._fetch_names(state, self._link_key(state))

    def _store_names(
        self, state: _State, key: Key | None, names: list[str], manifests: list[Manifest]
    ) -> None:
        if key and self._lookup:
            entry = CachedResult(" ".join(names).encode(), "", manifests)
            self._lookup.put("repairs", _repairs_key(key), state.extension.toolkit, entry)

    def _fetch_names(self, state: _State, key: Key | None) -> list[str]:
        if not (key and self._lookup) or self._plan.force:
            return []
        found = self._lookup.fetch("repairs", _repairs_key(key), state.extension.toolkit)
        return [] if isinstance(found, Miss) else found.payload.decode().split()

    # Fallbacks.

    def remember_fallback(self, source: SourceState, reason: str) -> None:
        """Note why the preferred strategy failed. The note is stored if the plain compile is."""
        self._fallback_reasons[source] = reason

    def remembered_fallback(self, source: SourceState) -> str | None:
        """Return why the preferred strategy failed lately, with the same flags and headers."""
        if not (source.key and self._lookup) or self._plan.force:
            return None
        found = self._lookup.fetch("fallbacks", _fallback_key(source.key), source.extension.toolkit)
        if isinstance(found, Miss):
            return None
        age = time.time() - int(found.payload)
        return found.output if 0 <= age < _FALLBACK_LIFETIME else None

    def _store_fallback(self, source: SourceState, headers: list[Manifest]) -> None:
        reason = self._fallback_reasons.get(source)
        if reason and source.key and self._lookup:
            entry = CachedResult(b"%d" % time.time(), reason, headers)
            self._lookup.put(
                "fallbacks", _fallback_key(source.key), source.extension.toolkit, entry
            )

    # Prefixes.

    def awaits_prefix(self, source: SourceState) -> bool:
        """Return whether a source should wait, as another build is doing its header work."""
        return self._prefixes is not None and self._prefixes.is_awaited(source)

    def restore_prefix(self, source: SourceState, task: Task, *, records_early: bool) -> bool:
        """Put a cached prefix into the source's directory, or return whether to record one."""
        if self._prefixes is None:
            return False
        return self._prefixes.restore(source, task, records_early=records_early)

    def _store_prefix_early(self, source: SourceState) -> None:
        """Store a source's prefix if it is complete, whatever becomes of the compile."""
        if not (source.key and self._lookup and self._prefixes):
            return
        if self._prefixes.is_recorded(source):
            files = Files(self._plan.root, self._lookup.digests)
            with contextlib.suppress(UncacheableError, OSError):
                manifests = self._find_inputs(source, files)
                named = Manifest(dict(source.key.files))
                self._require_unchanged([named, *manifests], files, self._lookup)
                headers = _without_source(manifests, source)
                self._prefixes.store(source, self._inputs(source), headers)
            self._prefixes.release(source)

    # What objects and binaries have in common.

    def _command_keys(self, lookup: CacheLookup) -> CommandKeys:
        return CommandKeys(lookup.files, self._plan.framework, self._environment)

    def _listed_inputs(self, lists: Iterable[str], parse: Callable[[str], list[str]]) -> list[str]:
        """Return the paths that these files list, except the build's own temporary files."""
        paths = []
        for file in lists:
            paths += parse(os.fsdecode(Path(file).read_bytes()))
        ignored = (self._scratch, os.devnull)
        return [path for path in dict.fromkeys(paths) if not path.startswith(ignored)]

    def _fetch_output(self, state: _State, key: Key | None, activity: str) -> bool:
        if not (key and self._lookup) or self._plan.force:
            return False
        kind, path = _kind_and_path(state)
        found = self._lookup.fetch(kind, key, state.extension.toolkit)
        if isinstance(found, Miss):
            self._reporter.detail(f"{activity}: {found.reason}")
            return False
        Path(path).write_bytes(found.payload)
        state.output = found.output
        self._manifests[state] = [Manifest(dict(key.files)), *found.manifests]
        return True

    def _store_output(
        self, state: _State, key: Key | None, find_inputs: Callable[[Files], list[Manifest]]
    ) -> list[Manifest]:
        """Store an object or a binary. Return its inputs' manifests, or none if it isn't stored."""
        if not (key and self._lookup):
            return []
        kind, path = _kind_and_path(state)
        files = Files(self._plan.root, self._lookup.digests)  # with the directories as they are now
        try:
            result = CachedResult(Path(path).read_bytes(), state.output, find_inputs(files))
            manifests = [Manifest(dict(key.files)), *result.manifests]
            self._require_unchanged(manifests, files, self._lookup)
        except (UncacheableError, OSError) as reason:
            self._report_uncacheable(state, reason)
            return []
        self._lookup.put(kind, key, state.extension.toolkit, result)
        self._manifests[state] = manifests
        return result.manifests

    def _require_unchanged(
        self, manifests: list[Manifest], files: Files, lookup: CacheLookup
    ) -> None:
        """Raise `UncacheableError` if an input has changed since the build started."""
        paths: list[str] = []
        for manifest in manifests:
            paths += map(files.absolute, manifest.paths())
        # Other builds touch a file in the cache, such as a wrapper script, to mark it as used.
        in_cache = f"{os.path.realpath(lookup.store.directory)}/"
        changed = self._changes.first_changed(
            path for path in paths if not path.startswith(in_cache)
        )
        if changed:
            raise UncacheableError(f"{changed} changed during the build")

    def _report_uncacheable(self, state: _State, reason: Exception) -> None:
        name = state.command.source if isinstance(state, SourceState) else state.extension.name
        self._reporter.notice(f"not caching {name}: {reason}")


def _kind_and_path(state: _State) -> tuple[str, str]:
    """Return the kind of cache entry for a source or an extension, and the path of its file."""
    if isinstance(state, SourceState):
        return "objects", state.object
    return "binaries", state.staged


def _without_source(manifests: list[Manifest], source: SourceState) -> list[Manifest]:
    """Return the manifests of a fallback or a prefix, which outlast an edit to the source."""
    path = source.command.source
    return [
        manifest.map_paths(lambda other: None if other == path else other)
        if path in manifest.contents or path in manifest.is_file
        else manifest
        for manifest in manifests
    ]


def _repairs_key(key: Key) -> Key:
    return key._replace(name=f"repairs of {key.name}")


def _fallback_key(key: Key) -> Key:
    """Return a key like an object's, which doesn't depend on the source's contents."""
    name = f"fallback of {key.name}"
    return Key(name, {**key.parts, keys.SOURCE: name}, {})


def _known_paths(plan: BuildPlan, environment: Environment) -> list[str]:
    """Return the existing paths that the plan's commands or the environment variables name."""
    arguments = {"."}
    for value in environment.read_by_compilers().values():
        arguments.update(value.split(os.pathsep))
    for extension in plan.extensions:
        link = extension.link
        arguments.update(link.leading_flags, link.trailing_flags, link.linker.executables)
        for command in extension.compiles:
            arguments.update(command.flags, command.verbatim_flags, command.compiler.executables)
            arguments.update([os.path.dirname(command.source), *command.depends])
    paths = (os.path.join(plan.root, path) for path in possible_paths(arguments))
    return [path for path in paths if os.path.exists(path)]
