"""Choose the steps that compile each source: fast or plain, here or through a launcher."""

from __future__ import annotations

from dataclasses import dataclass

from .._config.environment import Environment
from .._config.settings import Settings
from .._console.reporter import Reporter
from .._fastpath.steps import NotFastError, fast_path_version, fast_route
from .._model.plan import BuildPlan
from .._select.jobs import Budget
from .._steps import compile as plain
from . import launcher_session
from .cache_session import CacheSession, SourceState


def compile_mode(settings: Settings) -> str:
    """For the cache key."""
    if not settings.fast:
        return "plain"
    kind = (
        "verified"
        if settings.verify
        else "shared"
        if launcher_session.is_wanted(settings)
        else "fast"
    )
    return f"{kind} {fast_path_version()}"


@dataclass(frozen=True)
class Router:
    plan: BuildPlan
    environment: Environment
    settings: Settings
    reporter: Reporter
    cache: CacheSession
    sharing: launcher_session.LauncherSession

    def route(self, unit: SourceState, budget: Budget, files: int) -> None:
        compile = unit.compile
        if self.settings.fast and not unit.fell_back:
            try:
                self._route_fast(unit)
                return
            except NotFastError as why:
                self.reporter.detail(f"no fast path for {compile.source}: {why}")
        threads = budget.nvcc_threads(files, compile.target_count)
        if not budget.threads:
            threads = min(threads, plain.projects_threads(compile) or threads)
        self.route_plain(unit, threads)

    def route_plain(self, unit: SourceState, threads: int) -> None:
        unit.is_fast = False
        unit.route = plain.plain_route(
            unit.compile,
            self.plan.root,
            unit.folder,
            threads,
            self.sharing.for_plain(unit.compile),
            reproducible=self.environment.get("SOURCE_DATE_EPOCH") is not None,
        )

    def _route_fast(self, unit: SourceState) -> None:
        if self.cache.has_fallen_back(unit):
            raise NotFastError("it failed for this file before")
        unit.route = fast_route(
            unit.compile,
            self.plan,
            unit.extension.name,
            unit.folder,
            self.environment,
            self.cache.step_cache(unit),
            self.sharing.for_steps(unit.compile),
            compare=self.settings.verify,
        )
        unit.is_fast = True
