"""Take a JIT request to its result: find the library in the cache, or have it built."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._cache import permissions
from .._environment import Environment, read_environment
from .._errors import BuildError
from .._log import Reporter, reporter_for
from .._settings import Settings, read_settings
from .._signals import propagating_handler_errors
from . import reports
from .cache import Found, JitCache
from .request import JitRequest
from .result import BuildResult

if TYPE_CHECKING:
    from .._build.pool import Building, Slot
    from .job import Probes


def find_or_build(request: JitRequest) -> BuildResult:
    """Return the request's result, from the cache or from a build of its own."""
    with propagating_handler_errors():
        return Search(request, read_environment()).result()


class Search:
    """One request, on its way to a result."""

    def __init__(
        self, request: JitRequest, environment: Environment, directory: str | None = None
    ) -> None:
        self._started = time.monotonic()
        self._seconds = 0.0  # that looking in the cache took
        self._given_environment = environment
        if request.archs:
            variables = {**environment.variables, "CUDA_BUILD_EXT_ARCHS": request.archs}
            environment = replace(environment, variables=variables)
        settings = replace(read_settings(environment), lazy=False)
        self.request = request
        self.reporter = _make_reporter(request, environment, settings)
        settings = _with_usable_cache(settings, self.reporter)
        directory = directory or _library_directory(request, environment, settings, self.reporter)
        self._cache = JitCache(directory, request, environment, settings)

    def result(self) -> BuildResult:
        """Return the cached result, or else build it now."""
        cached = self.cached_result()
        if cached is not None:
            return cached
        from .._build.pool import run_alone
        from .._build.scheduler.queue import Budget
        from .job import Probes

        request, budget = self.request, Budget.measure(self._cache.environment)
        build = partial(self.build, Probes())
        return run_alone(
            request.name, build, budget, self.reporter, request.timeout, request.memory_limit
        )

    def cached_result(self) -> BuildResult | None:
        """Return the result, or None if a compiler must run. Raise if none may."""
        may_compile = self._cache.settings.compile != "never"
        found = self._cache.find(can_compile=may_compile)
        self._seconds = time.monotonic() - self._started
        if found is None and not may_compile:
            raise BuildError(
                f"{self.request.name} would have to be compiled, and CUDA_BUILD_EXT_COMPILE=never",
                *self._cache.explain_miss(can_compile=False),
                fix="make the same call once where compiling is allowed, with this cache",
            )
        if found is None:
            return None
        if reports.need_a_compiler(self._cache, found):
            if may_compile:
                return None
            self.reporter.notice("no listings or timeline: they would need a compile")
        reports.report_cached(self._cache, found, self.reporter)
        return self._finished(found, 0)

    def build(self, probes: Probes, slot: Slot[Any]) -> Building[BuildResult]:
        """Build the library and make its reports, as one of a pool's builds."""
        from .build import JitBuild

        found = yield from JitBuild(self._cache, self.reporter, probes, slot).run()
        slot.pool.scheduler.count_time()
        return self._finished(found, slot.task.seconds)

    def _finished(self, found: Found, build_seconds: float) -> BuildResult:
        """Return the result, with its library at a place from which it can be loaded."""
        request, library = self.request, found.library
        if not permissions.allows_running(library):
            library = permissions.private_copy(library, library)
        if found.facts["names_sources"]:
            self._cache.keep_sources()
        if request.verbose or self._cache.settings.verbose:
            self.reporter.info(f"{request.name} is {library}")
        return BuildResult(
            request.name,
            library,
            request.kind,
            found.facts,
            cached=found.is_cached,
            seconds=self._seconds + build_seconds,
            rebuild=partial(_rebuild, request, self._given_environment),
        )


def _rebuild(request: JitRequest, environment: Environment) -> Path:
    """Make a library again that another process has pruned, in a place where nobody prunes."""
    return Path(Search(request, environment, permissions.private_directory()).result().path)


def _make_reporter(request: JitRequest, environment: Environment, settings: Settings) -> Reporter:
    """Return a reporter that, like torch's loader, is quiet unless it is asked to speak."""
    is_verbose = request.verbose or settings.verbose
    return reporter_for(
        verbose=settings.verbose,
        quiet=not (is_verbose or environment.is_under_run),
        tools=is_verbose or settings.resources,  # that table is printed as ptxas's output
        always_progress=True,
    )


def _with_usable_cache(settings: Settings, reporter: Reporter) -> Settings:
    """Return settings with a cache. If the user's is off or unsafe, it is this process's own."""
    settings, warning = permissions.without_unsafe_cache(settings)
    if warning is not None:
        reporter.warn(warning)
    if settings.cache and settings.cache_dir:
        return settings
    return settings.updated({"cache": True, "cache_dir": permissions.private_directory()}, str)


def _library_directory(
    request: JitRequest, environment: Environment, settings: Settings, reporter: Reporter
) -> str:
    """Return where finished libraries go: where the caller said if that is safe, or the cache."""
    named = request.build_directory or environment.get("TORCH_EXTENSIONS_DIR")
    named = os.path.expanduser(named or "")
    if named and not named.startswith("~"):  # with no home directory, a `~` stays as it is
        directory = os.path.abspath(os.path.join(named, "cuda-build-ext"))
        warning = permissions.unsafe_cache_warning(directory, settings)
        if warning is None:
            return directory
        reporter.warn(warning)
    assert settings.cache_dir is not None
    return settings.cache_dir
