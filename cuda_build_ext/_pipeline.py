"""What every entry point calls to build: plan each extension, choose a strategy, and execute."""

from __future__ import annotations

from functools import partial
from typing import Any

from ._build.context import BuildContext
from ._build.coverage import LeftOutError, check_build
from ._build.engine import execute, variables_for_workers
from ._build.planning import plan_extension
from ._build.pool import Building, Slot, run_alone
from ._build.strategy import PLAIN, CompileStrategy
from ._build.summary import BuildSummary
from ._environment import Environment
from ._errors import BuildError
from ._plan.commands import BuildPlan, write_compile_commands
from ._request import BuildRequest
from ._settings import Settings


def build(request: BuildRequest, context: BuildContext) -> BuildSummary:
    """Build every extension. The error of an optional one is put in the summary, not raised."""
    planned, skipped = plan(request, context)
    names = ", ".join(spec.name for spec in request.specs)
    building = partial(carry_out, planned, context)
    summary = run_alone(names, building, context.budget(request.jobs), context.reporter)
    for name, error in skipped.items():
        if isinstance(error, LeftOutError):
            summary.left_out[name] = error.summary
        else:
            summary.failed[name] = error
    if context.settings.report:
        summary.append_to(context.settings.report, context.reporter)
    return summary


def plan(request: BuildRequest, context: BuildContext) -> tuple[BuildPlan, dict[str, BuildError]]:
    """Return the plan, and why each optional or unsupported extension is missing from it."""
    if context.cache_warning is not None:
        context.reporter.warn(context.cache_warning)
    extensions = []
    skipped = {}
    for spec in request.specs:
        try:
            extensions.append(plan_extension(spec, request.root, context))
        except BuildError as error:
            if not (spec.optional or isinstance(error, LeftOutError)):
                raise
            skipped[spec.name] = error
    left_out = {name: str(why) for name, why in skipped.items() if isinstance(why, LeftOutError)}
    check_build(request, {each.name: each.architectures for each in extensions}, left_out, context)
    planned = BuildPlan(
        request.root,
        tuple(extensions),
        context.framework,
        request.force,
        request.jobs,
        request.is_partial,
        is_installed=any(spec.site_packages for spec in request.specs),
    )
    return planned, skipped


def prepare_for_torchs_headers(
    slot: Slot[Any], environment: Environment, settings: Settings
) -> None:
    """Let the workers import what tree shaking needs, while the caller still plans its build."""
    if settings.fast:
        modules = [f"{__package__}._fastpath.{name}" for name in ("steps", "tree_shake")]
        slot.pool.workers.prepare(modules, variables_for_workers(environment))


def carry_out(planned: BuildPlan, context: BuildContext, slot: Slot[Any]) -> Building[BuildSummary]:
    """Build what a plan says, as one of a pool's builds."""
    if context.settings.compile_commands:  # first, so that it is there when a compile fails
        write_compile_commands(planned, context.reporter)
    return (yield from execute(planned, context, _strategy(context.settings), slot))


def _strategy(settings: Settings) -> CompileStrategy:
    """Return the preferred way to compile."""
    at_once = _strategy_at_once(settings)
    # These settings are about the kernels' machine code, which a lazy build doesn't have.
    examines_kernels = settings.verify or settings.resources or settings.ptx or settings.sass
    if not settings.lazy or examines_kernels:
        return at_once
    from ._lazy.strategy import LazyStrategy

    return LazyStrategy(settings, at_once)


def _strategy_at_once(settings: Settings) -> CompileStrategy:
    """Return the way to compile a source in full. It works without the fast path's code too."""
    if not settings.fast:
        return PLAIN
    from ._fastpath.strategy import FastStrategy

    return FastStrategy(settings)
