"""The cache as one build uses it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from .._cache.depfiles import parse_depfile, parse_link_trace
from .._cache.include_scan import UncacheableError, compile_manifest, link_manifest
from .._cache.keys import Key, KeyMaker
from .._cache.lookup import CacheLookup, Hit
from .._cache.manifest import Files, Manifest
from .._cache.store import Store, digest_of
from .._config.environment import Environment
from .._console.reporter import Reporter
from .._model.plan import BuildPlan, ExtensionPlan
from .._steps.link import trace_file
from .state import ExtensionState, SourceState


class CacheSession:
    """The cache as one build uses it. With no store, it has nothing and keeps nothing."""

    def __init__(
        self,
        store: Store | None,
        plan: BuildPlan,
        scratch: str,
        environment: Environment,
        reporter: Reporter,
    ) -> None:
        self._reporter = reporter
        self._scratch = scratch
        self._manifests: dict[str, list[Manifest]] = {}  # by the file that was made
        self._framework = plan.framework
        self._clock_is_fixed = environment.get("SOURCE_DATE_EPOCH") is not None
        self._lookup = store and CacheLookup(store, plan.root, scratch)
        self._keys = self._lookup and KeyMaker(
            self._lookup.files, plan.framework, environment.read_by_compilers()
        )

    def fetch_object(self, unit: SourceState, way: str) -> bool:
        unit.key = self._key(
            unit.compile.source,
            lambda keys: keys.for_compile(unit.compile, unit.extension.name, way),
        )
        return self._fetch(
            "objects", unit.key, unit.extension, unit.object, f"compiling {unit.compile.source}"
        )

    def fetch_binary(self, product: ExtensionState) -> bool:
        extension = product.extension
        return self._fetch(
            "binaries",
            self._link_key(product),
            extension,
            product.staged,
            f"linking {extension.name}",
        )

    def keep_object(self, unit: SourceState, output: str) -> None:
        def observe(files: Files) -> list[Manifest]:
            listed = [path for depfile in unit.depfiles for path in parse_depfile(_text(depfile))]
            if not listed:
                raise UncacheableError("no full list of its inputs was made")
            installed = [each.root for each in (self._framework, unit.extension.toolkit) if each]
            return compile_manifest(
                unit.compile,
                self._lasting(listed),
                files,
                installed,
                clock_is_fixed=self._clock_is_fixed,
            )

        self._keep("objects", unit.key, unit.extension, unit.object, output, observe)
        if unit.fell_back and unit.key and self._lookup:
            self._lookup.store.put("fallbacks", _fallback_key(unit.key), unit.compile.source)

    def keep_binary(self, product: ExtensionState, output: str) -> None:
        def observe(files: Files) -> list[Manifest]:
            traced = parse_link_trace(_text(trace_file(product.staged)))
            return [link_manifest(product.extension.link, self._lasting(traced), files)]

        self._keep(
            "binaries", self._link_key(product), product.extension, product.staged, output, observe
        )

    def has_fallen_back(self, unit: SourceState) -> bool:
        if not (unit.key and self._lookup):
            return False
        return self._lookup.store.get("fallbacks", _fallback_key(unit.key)) is not None

    def step_cache(self, unit: SourceState) -> tuple[str, str] | None:
        """For a route that caches its own steps: the folder, and what all their keys share."""
        if not (unit.key and self._lookup):
            return None
        shared = {part: value for part, value in unit.key.parts.items() if part not in _NOT_SHARED}
        return str(self._lookup.store.top), digest_of(shared)

    def manifests(self, product: ExtensionState) -> list[Manifest] | None:
        """All that the binary depends on, unless some of that can't be tracked."""
        made = [product.staged, *(unit.object for unit in product.sources)]
        if not self._manifests.keys() >= set(made):
            return None
        return list({id(each): each for path in made for each in self._manifests[path]}.values())

    def _note(self, made: str, key: Key, manifests: list[Manifest]) -> None:
        self._manifests[made] = [Manifest(dict(key.files)), *manifests]

    def close(self, size_limit: int) -> None:
        if self._lookup:
            store = self._lookup.store
            self._lookup.digests.save()
            if store.has_grown:
                store.prune(size_limit)
            if store.write_error is not None:
                self._reporter.info(f"not caching in {store.top}: {store.write_error.strerror}")

    def _lasting(self, paths: Sequence[str]) -> dict[str, None]:
        return dict.fromkeys(
            path for path in paths if not path.startswith((self._scratch, os.devnull))
        )

    def _link_key(self, product: ExtensionState) -> Key | None:
        objects = [unit.object for unit in product.sources]
        return self._key(
            product.extension.name, lambda keys: keys.for_link(product.extension, objects)
        )

    def _key(self, name: str, make: Callable[[KeyMaker], Key]) -> Key | None:
        try:
            return make(self._keys) if self._keys else None
        except UncacheableError as why:
            self._reporter.detail(f"not caching {name}: {why}")
            return None

    def _fetch(
        self, kind: str, key: Key | None, extension: ExtensionPlan, destination: str, doing: str
    ) -> bool:
        if not (key and self._lookup):
            return False
        found = self._lookup.fetch(kind, key, extension.toolkit, destination)
        if isinstance(found, Hit):
            self._reporter.tool_output(found.output)
            self._note(destination, key, found.manifests)
        else:
            self._reporter.detail(f"{doing}: {found.reason}")
        return isinstance(found, Hit)

    def _keep(
        self,
        kind: str,
        key: Key | None,
        extension: ExtensionPlan,
        made: str,
        output: str,
        observe: Callable[[Files], list[Manifest]],
    ) -> None:
        if key and self._lookup:
            try:
                self._note(
                    made,
                    key,
                    self._lookup.keep(kind, key, extension.toolkit, made, output, observe),
                )
            except UncacheableError as why:
                self._reporter.detail(f"not caching {key.name}: {why}")


# A step's own command and input text stand for these.
_NOT_SHARED = ("the source", "the flags or targets")


def _fallback_key(key: Key) -> str:
    """Without the source's contents, so that each edit doesn't pay for a failed attempt again."""
    return digest_of([key.name, {part: v for part, v in key.parts.items() if part != "the source"}])


def _text(path: str) -> str:
    return os.fsdecode(Path(path).read_bytes())
