"""Carry out a plan: take what the cache has, run the rest as one graph, publish each binary."""

from __future__ import annotations

import os
import re
import shlex
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..choose.jobs import Budget
from ..values.commands import Plan, Recipe
from ..values.environment import Environment
from ..values.errors import BuildError, CompileError
from ..values.report import Reporter
from ..values.settings import Settings
from . import plain
from .cache.store import Store
from .cache.witness import Witness
from .fast.route import NotFastError, fast_path_version, fast_route
from .graph import run_graph
from .scratch import publish, scratch_folder
from .steps import Result, Route, Step
from .work import Ledger, Product, Unit


@dataclass
class Outcome:
    compiled: int = 0
    cached: int = 0
    built: dict[str, Recipe] = field(default_factory=dict)
    witnesses: dict[str, list[Witness] | None] = field(default_factory=dict)
    failed: dict[str, BuildError] = field(default_factory=dict)  # optional binaries, by name


def execute(
    plan: Plan, budget: Budget, environment: Environment, settings: Settings, reporter: Reporter
) -> Outcome:
    started = time.monotonic()
    store = Store(settings.cache_dir) if settings.cache and settings.cache_dir else None
    try:
        with scratch_folder() as scratch:
            ledger = Ledger(store, plan, scratch, environment, reporter)
            try:
                outcome = _Build(
                    plan, budget, environment, settings, reporter, ledger, scratch
                ).run()
            finally:
                ledger.close(settings.cache_size)
    except OSError as error:
        raise BuildError(f"the build can't write its files: {error}") from error
    reporter.info(
        f"{outcome.compiled} compiled, {outcome.cached} from the cache, "
        f"in {time.monotonic() - started:.1f} s"
    )
    return outcome


@dataclass
class _Build:
    plan: Plan
    budget: Budget
    environment: Environment
    settings: Settings
    reporter: Reporter
    ledger: Ledger
    scratch: str

    def __post_init__(self) -> None:
        self.outcome = Outcome()
        self.products: list[Product] = []
        self.owners: dict[Step, tuple[Product, Unit | None]] = {}
        self.retried_alone: set[Step] = set()
        self.shown: set[str] = set()

    def run(self) -> Outcome:
        missing = self._take_from_cache()
        self.outcome.compiled = len(missing)
        for unit in missing:
            self._choose_route(unit)
        for product in self.products:
            if any(unit.route for unit in product.units) or not self.ledger.fetch_binary(product):
                self._add_link(product)
        while steps := self._unfinished():
            passes = [
                n
                for each in self.products
                for u in each.units
                if u.route
                for n in u.route.whole_passes
            ]
            self._run(steps, self.budget.ninja_jobs(passes))
            for step in steps:
                if step.result and step.result.status and step in self._unfinished():
                    self._recover(step)
        # Nothing is published until every binary that must exist does.
        for product in self.products:
            publish(product.staged, os.path.join(self.plan.root, product.recipe.output))
            self.outcome.built[product.recipe.name] = product.recipe
            self.outcome.witnesses[product.recipe.name] = self.ledger.witnesses(product)
        return self.outcome

    def _take_from_cache(self) -> list[Unit]:
        way = "plain"
        if self.settings.fast:
            way = f"{'verified' if self.settings.verify else 'fast'} {fast_path_version()}"
        missing = []
        for number, recipe in enumerate(self.plan.recipes):
            product = Product(recipe, os.path.join(self.scratch, f"binary{number}"))
            self.products.append(product)
            for position, compile in enumerate(recipe.compiles):
                unit = Unit(compile, recipe, os.path.join(self.scratch, f"{number}-{position}"))
                os.mkdir(unit.folder)
                product.units.append(unit)
                if self.ledger.fetch_object(unit, way):
                    self.outcome.cached += 1
                else:
                    missing.append(unit)
        return missing

    def _choose_route(self, unit: Unit) -> None:
        compile = unit.compile
        threads = self.budget.nvcc_threads(self.outcome.compiled, compile.target_count)
        if not self.budget.threads:
            threads = min(threads, plain.projects_threads(compile) or threads)
        unit.route, unit.is_fast = self._plain_route(unit, threads), False
        if not self.settings.fast or unit.fell_back:
            return
        try:
            if self.ledger.has_fallen_back(unit):
                raise NotFastError("it failed for this file before")
            unit.route = fast_route(
                compile,
                self.plan,
                unit.recipe.name,
                unit.folder,
                self.environment,
                self.ledger.step_cache(unit),
                compare=self.settings.verify,
            )
            unit.is_fast = True
        except NotFastError as why:
            self.reporter.detail(f"no fast path for {compile.source}: {why}")

    def _plain_route(self, unit: Unit, threads: int) -> Route:
        is_fixed = self.environment.get("SOURCE_DATE_EPOCH") is not None
        return plain.plain_route(
            unit.compile, self.plan.root, unit.folder, threads, reproducible=is_fixed
        )

    def _add_link(self, product: Product) -> None:
        last_steps = [unit.steps[-1] for unit in product.units if unit.steps]
        objects = [unit.object for unit in product.units]
        product.link = plain.link_step(product.recipe, objects, product.staged, last_steps)
        self.owners[product.link] = (product, None)
        self.owners.update({step: (product, unit) for unit in product.units for step in unit.steps})

    def _unfinished(self) -> list[Step]:
        steps = [step for each in self.products for unit in each.units for step in unit.steps]
        steps += [each.link for each in self.products if each.link]
        return [step for step in steps if not step.succeeded]

    def _run(self, steps: list[Step], jobs: int) -> None:
        variables = {**self.environment.for_compilers(), "TMPDIR": self.scratch}
        # Compilers fault in gigabytes page by page. Where the kernel allows, ask for huge pages.
        variables.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        self.reporter.detail(f"running {len(steps)} steps, {jobs} at a time")
        run_graph(steps, jobs, self.scratch, (self.plan.root, variables), self._on_done)

    def _on_done(self, step: Step) -> None:
        assert step.result is not None
        product, unit = self.owners[step]
        for line in (*map(shlex.join, step.result.commands), *step.result.remarks):
            self.reporter.detail(line)
        self.reporter.detail(f"{step.label}: {step.result.seconds:.1f} s")
        if not step.succeeded:
            if not step.result.was_killed:  # at once: other steps may take minutes to end
                self._show(step.result.output)
        elif unit is None:
            self._show(step.result.output)
            self.ledger.keep_binary(product, step.result.output)
        elif step is unit.steps[-1]:
            output = _distinct(each.result.output for each in unit.steps if each.result)
            self.reporter.info(f"compiled {unit.compile.source} for {product.recipe.name}")
            self._show(output)
            self.ledger.keep_object(unit, output)

    def _show(self, output: str) -> None:
        self.reporter.tool_output(_distinct([output], self.shown))

    def _recover(self, step: Step) -> None:
        assert step.result is not None
        product, unit = self.owners[step]
        if step.result.was_killed and step not in self.retried_alone:
            self.reporter.warn(f"{step.label} was killed, probably for memory; retrying it alone")
            self._retry_alone(step, product, unit)
        elif unit and unit.is_fast and step.result.is_doubtful:
            self.reporter.info(
                f"the fast path failed for {unit.compile.source}; compiling it the plain way"
            )
            unit.fell_back = True
            self._choose_route(unit)
            self._add_link(product)
        elif product.recipe.optional:
            self.outcome.failed[product.recipe.name] = _failure(step.result, product, unit)
            self.products.remove(product)
        else:
            raise _failure(step.result, product, unit)

    def _retry_alone(self, step: Step, product: Product, unit: Unit | None) -> None:
        self.budget = self.budget.halved()
        if unit is not None and not unit.is_fast:
            unit.route = self._plain_route(unit, threads=1)
            self._add_link(product)
            step = unit.steps[0]
        self.retried_alone.add(step)
        self._run([step], 1)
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


def _failure(result: Result, product: Product, unit: Unit | None) -> CompileError:
    name = product.recipe.name
    doing = f"compiling {unit.compile.source} for {name}" if unit else f"linking {name}"
    if result.was_killed:
        return CompileError(
            f"{doing} was killed even when it ran alone: there is too little memory",
            fix="free some memory, or raise the container's limit",
            output=result.output,
        )
    lines = [line.strip() for line in result.output.splitlines() if line.strip()]
    errors = [
        line for line in lines if re.search(r"\b(?:error|fatal)\b|cannot find|undefined", line)
    ]
    return CompileError(f"{doing} failed", *(errors or lines)[:1], output=result.output)
