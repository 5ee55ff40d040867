"""Choose the steps that compile each source: fast or plain, here or through a launcher."""

from __future__ import annotations

from dataclasses import dataclass

from ..choose.jobs import Budget
from ..values.commands import Plan
from ..values.environment import Environment
from ..values.report import Reporter
from ..values.settings import Settings
from . import plain, sharing
from .fast.route import NotFastError, fast_path_version, fast_route
from .work import Ledger, Unit


def way_of_compiling(settings: Settings) -> str:
    """For the cache key."""
    if not settings.fast:
        return "plain"
    kind = "verified" if settings.verify else "shared" if sharing.is_wanted(settings) else "fast"
    return f"{kind} {fast_path_version()}"


@dataclass(frozen=True)
class Router:
    plan: Plan
    environment: Environment
    settings: Settings
    reporter: Reporter
    ledger: Ledger
    sharing: sharing.Sharing

    def route(self, unit: Unit, budget: Budget, files: int) -> None:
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

    def route_plain(self, unit: Unit, threads: int) -> None:
        unit.is_fast = False
        unit.route = plain.plain_route(
            unit.compile,
            self.plan.root,
            unit.folder,
            threads,
            self.sharing.for_plain(unit.compile),
            reproducible=self.environment.get("SOURCE_DATE_EPOCH") is not None,
        )

    def _route_fast(self, unit: Unit) -> None:
        if self.ledger.has_fallen_back(unit):
            raise NotFastError("it failed for this file before")
        unit.route = fast_route(
            unit.compile,
            self.plan,
            unit.recipe.name,
            unit.folder,
            self.environment,
            self.ledger.step_cache(unit),
            self.sharing.for_steps(unit.compile),
            compare=self.settings.verify,
        )
        unit.is_fast = True
