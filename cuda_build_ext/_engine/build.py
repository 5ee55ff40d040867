"""Carry out a plan: take what the cache has, run the rest as one graph, publish each binary."""

from __future__ import annotations

import os
import re
import shlex
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._cache.manifest import Manifest
from .._cache.store import Store
from .._config.environment import Environment
from .._config.settings import Settings
from .._console.reporter import Reporter
from .._model.errors import BuildError
from .._model.plan import BuildPlan, ExtensionPlan
from .._probe import resources
from .._select.jobs import RESERVE_PER_JOB, Budget
from .._steps import compile as plain
from .._steps import diagnostics
from .._steps.scheduler import Jobs, run_graph
from .._steps.scratch import publish, scratch_folder
from .._steps.step import Step, StepResult
from . import progress, timeline
from .cache_session import CacheSession, ExtensionState, SourceState
from .launcher_session import LauncherSession
from .strategy import Router, compile_mode


@dataclass
class BuildSummary:
    compiled: int = 0
    cached: int = 0
    built: dict[str, ExtensionPlan] = field(default_factory=dict)
    manifests: dict[str, list[Manifest] | None] = field(default_factory=dict)
    failed: dict[str, BuildError] = field(default_factory=dict)  # optional binaries, by name
    seconds: dict[str, float] = field(default_factory=dict)  # of all its steps, by source
    results: list[tuple[str, StepResult]] = field(default_factory=list)  # with each step's label


def execute(
    plan: BuildPlan,
    budget: Budget,
    environment: Environment,
    settings: Settings,
    reporter: Reporter,
) -> BuildSummary:
    started = time.monotonic()
    store = Store(settings.cache_dir) if settings.cache and settings.cache_dir else None
    outcome = BuildSummary()
    try:
        with scratch_folder() as scratch:
            cache = CacheSession(store, plan, scratch, environment, reporter)
            sharing = LauncherSession(settings, environment, reporter)
            router = Router(plan, environment, settings, reporter, cache, sharing)
            try:
                _Build(router, budget, store, scratch, outcome).run()
            finally:
                cache.close(settings.cache_size)
                if settings.timeline:
                    _write_timeline(Path(settings.timeline), outcome, started, reporter)
    except OSError as error:
        raise BuildError(f"the build can't write its files: {error}") from error
    reporter.info(
        f"{outcome.compiled} compiled, {outcome.cached} from the cache, "
        f"in {time.monotonic() - started:.1f} s"
    )
    if len(outcome.seconds) > 1:
        slowest = sorted(outcome.seconds.items(), key=lambda each: -each[1])[:3]
        reporter.info("slowest: " + ", ".join(f"{name} {s:.1f} s" for name, s in slowest))
    return outcome


def _write_timeline(path: Path, outcome: BuildSummary, started: float, reporter: Reporter) -> None:
    try:
        path.write_text(timeline.trace(outcome.results, started))
    except OSError as error:
        reporter.warn(f"the timeline can't be written: {error}")
    else:
        reporter.notice(f"open the timeline {path} at https://ui.perfetto.dev")


class _Build:
    def __init__(
        self,
        router: Router,
        budget: Budget,
        store: Store | None,
        scratch: str,
        outcome: BuildSummary,
    ) -> None:
        self.router, self.budget, self.store = router, budget, store
        self.scratch, self.outcome = scratch, outcome
        self.plan, self.reporter = router.plan, router.reporter
        self.cache, self.sharing = router.cache, router.sharing
        self.products: list[ExtensionState] = []
        self.owners: dict[Step, tuple[ExtensionState, SourceState | None]] = {}
        self.retried_alone: set[Step] = set()
        self.shown: set[str] = set()

    def run(self) -> None:
        missing = self._take_from_cache()
        self.outcome.compiled = len(missing)
        if missing:
            self.sharing.connect(missing[0].extension.link.linker)
        self._route(missing)
        for product in self.products:
            if any(unit.route for unit in product.units) or not self.cache.fetch_binary(product):
                self._add_link(product)
        while steps := self._unfinished():
            self._run(steps, self._jobs())
            for step in steps:
                if step.result and step.result.status and step in self._unfinished():
                    self._recover(step)
        self.sharing.finish()
        # Nothing is published until every binary that must exist does.
        for product in self.products:
            publish(product.staged, os.path.join(self.plan.root, product.extension.output))
            self.outcome.built[product.extension.name] = product.extension
            self.outcome.manifests[product.extension.name] = self.cache.manifests(product)

    def _take_from_cache(self) -> list[SourceState]:
        way = compile_mode(self.router.settings)
        missing = []
        for number, extension in enumerate(self.plan.extensions):
            product = ExtensionState(extension, os.path.join(self.scratch, f"binary{number}"))
            self.products.append(product)
            for position, compile in enumerate(extension.compiles):
                unit = SourceState(
                    compile, extension, os.path.join(self.scratch, f"{number}-{position}")
                )
                os.mkdir(unit.folder)
                product.units.append(unit)
                if self.cache.fetch_object(unit, way):
                    self.outcome.cached += 1
                else:
                    missing.append(unit)
        return missing

    def _route(self, units: list[SourceState]) -> None:
        def route(unit: SourceState) -> None:
            self.router.route(unit, self.budget, self.outcome.compiled)

        with ThreadPoolExecutor(self.budget.resources.cpus) as pool:  # each waits for a dry run
            list(pool.map(route, units))

    def _add_link(self, product: ExtensionState) -> None:
        last_steps = [unit.steps[-1] for unit in product.units if unit.steps]
        objects = [unit.object for unit in product.units]
        product.link = plain.link_step(product.extension, objects, product.staged, last_steps)
        self.owners[product.link] = (product, None)
        self.owners.update({step: (product, unit) for unit in product.units for step in unit.steps})

    def _pending_units(self) -> list[SourceState]:
        units = (unit for each in self.products for unit in each.units)
        return [unit for unit in units if unit.steps and not unit.steps[-1].succeeded]

    def _unfinished(self) -> list[Step]:
        steps = [step for unit in self._pending_units() for step in unit.steps]
        steps += [each.link for each in self.products if each.link]
        return [step for step in steps if not step.succeeded]

    def _jobs(self) -> Jobs:
        routes = (unit.route for unit in self._pending_units() if unit.route)
        local = self.budget.ninja_jobs(
            [threads for each in routes for threads in each.whole_passes]
        )
        return Jobs(local, self.sharing.remote_jobs)

    def _run(self, steps: list[Step], jobs: Jobs) -> None:
        variables = {**self.router.environment.for_compilers(), "TMPDIR": self.scratch}
        # Compilers fault in gigabytes page by page. Where the kernel allows, ask for huge pages.
        variables.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        remote = f", and {jobs.remote} on the cluster" if jobs.remote else ""
        self.reporter.detail(f"running {len(steps)} steps, {jobs.local} at a time{remote}")
        context = (self.plan.root, variables)
        is_dumb = variables.get("TERM") in ("dumb", "unknown")
        with progress.showing(steps, sum(jobs), self.reporter, is_dumb=is_dumb) as show:

            def tick() -> bool:
                show()
                return self._has_memory(steps, jobs)

            run_graph(steps, jobs, self.scratch, context, self._on_done, tick)

    def _has_memory(self, steps: list[Step], jobs: Jobs) -> bool:
        """Give way before the kernel acts: in a container, it may kill the whole build."""
        local = (step for step in steps if not (jobs.remote and step.is_remote))
        running = sum(step.started is not None and step.result is None for step in local)
        if min(running, jobs.local) < 2 or resources.available().memory > running * RESERVE_PER_JOB:
            return True
        self.budget = replace(self.budget, jobs=min(running, jobs.local) // 2)
        plural = "s" * (self.budget.jobs != 1)
        self.reporter.warn(f"memory is running out; going on with {self.budget.jobs} job{plural}")
        return False

    def _on_done(self, step: Step) -> bool:
        """Says whether the steps that are running should go on."""
        assert step.result is not None
        product, unit = self.owners[step]
        self.outcome.results.append((step.label, step.result))
        for line in (*map(shlex.join, step.result.commands), *step.result.remarks):
            self.reporter.detail(line)
        self.reporter.detail(f"{step.label}: {step.result.seconds:.1f} s")
        if not step.succeeded:
            return self._on_failure(step.result, product, unit)
        if unit is None:
            self._show(step.result.output)
            self.cache.keep_binary(product, step.result.output)
        elif step is unit.steps[-1]:
            results = [each.result for each in unit.steps if each.result]
            output = _distinct(each.output for each in results)
            self.outcome.seconds[unit.compile.source] = sum(each.seconds for each in results)
            self.reporter.info(f"compiled {unit.compile.source} for {product.extension.name}")
            self._show(output)
            self.cache.keep_object(unit, output)
            unit.remove_intermediates()
        return True

    def _on_failure(
        self, result: StepResult, product: ExtensionState, unit: SourceState | None
    ) -> bool:
        if result.launcher_failed:
            return False
        if unit and unit.is_fast and result.retry_without_fast_path and not result.was_killed:
            # Said now: if the source is at fault, confirming that takes a whole compile.
            says = "".join(f": {line}" for line in diagnostics.first_error(result.output)[:1])
            self.reporter.info(
                f"the fast path failed for {unit.compile.source}; compiling it the plain way{says}"
            )
            return True
        return result.was_killed or product.extension.optional

    def _show(self, output: str) -> None:
        self.reporter.tool_output(_distinct([output], self.shown))

    def _recover(self, step: Step) -> None:
        assert step.result is not None
        product, unit = self.owners[step]
        if step.result.launcher_failed:
            self.sharing.give_up((step.result.output.strip().splitlines() or ["it failed"])[-1])
            self._reroute(self._pending_units())
        elif step.result.was_killed and step not in self.retried_alone:
            self.reporter.warn(f"{step.label} was killed, probably for memory; retrying it alone")
            self._retry_alone(step, product, unit)
        elif (
            unit
            and unit.is_fast
            and step.result.retry_without_fast_path
            and not step.result.was_killed
        ):
            unit.fell_back = True
            self._reroute([unit])
        else:
            name = product.extension.name
            doing = f"compiling {unit.compile.source} for {name}" if unit else f"linking {name}"
            error = diagnostics.explained(doing, step.result, self.store)
            if not product.extension.optional:
                raise error
            self.outcome.failed[name] = error
            self.products.remove(product)

    def _reroute(self, units: list[SourceState]) -> None:
        for unit in units:
            unit.move_aside()
        self._route(units)
        for product in self.products:
            if not set(units).isdisjoint(product.units):
                self._add_link(product)

    def _retry_alone(self, step: Step, product: ExtensionState, unit: SourceState | None) -> None:
        self.budget = self.budget.halved()
        if unit is not None and not unit.is_fast and len(unit.steps) == 1:
            self.router.route_plain(unit, threads=1)
            self._add_link(product)
            step = unit.steps[0]
        self.retried_alone.add(step)
        self._run([step], Jobs(1))
        if not step.succeeded:
            self._recover(step)


def _distinct(outputs: Iterable[str], seen: set[str] | None = None) -> str:
    """Each diagnostic once, although every pass over a source prints it."""
    seen = set() if seen is None else seen
    parts = []
    for output in outputs:
        for paragraph in re.split(r"(?<=\n)\n", output):
            if paragraph.strip() and paragraph not in seen:
                seen.add(paragraph)
                parts.append(paragraph)
    return "\n".join(parts)
