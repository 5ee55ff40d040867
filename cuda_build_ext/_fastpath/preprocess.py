"""Preprocess a source for one pass, and tree-shake the result.

Every pass preprocesses the real headers first. So macros, `#if` and the list of headers are exactly
those of a plain compile.
"""

from __future__ import annotations

import functools

from .._build.scheduler.step import CommandRunner
from . import prefix, safety_checks
from .context import HOST_PASS, FastContext, read_unit, write_unit
from .dry_run import Argv, value_after
from .header_owners import HeaderDirectories
from .step_cache import cached_index

_LARGE_UNIT = 6_000_000  # characters
_LEAST_SHARE = 1 / 7


def preprocess_and_shake(
    context: FastContext, runner: CommandRunner, argv: Argv, pass_name: str
) -> None:
    """Run a preprocessor's command, and tree-shake its output in place.

    Only a device pass strips bodies here. A host pass that does so must be able to try again.
    """
    run_preprocessor(context, runner, argv, pass_name)
    strip_bodies = pass_name != HOST_PASS and not context.is_relocatable
    shake_file(context, runner, value_after(argv, "-o"), pass_name, strip_bodies=strip_bodies)


def run_preprocessor(
    context: FastContext, runner: CommandRunner, argv: Argv, pass_name: str
) -> None:
    """Preprocess, with the cached prefix if there is one, and list the inputs in a depfile."""
    extra_flags = [*context.macro_prefix_maps(), "-MD", "-MF", context.depfile(pass_name)]
    if context.launcher:
        runner.run([*argv, *extra_flags])
    else:
        prefix.preprocess(context, runner, argv, extra_flags, pass_name)


def includes_torch(unit: str) -> bool:
    """Return whether a translation unit has any of torch's or pybind11's headers."""
    return "namespace c10" in unit or "namespace pybind11" in unit


def shake_file(
    context: FastContext,
    runner: CommandRunner,
    path: str,
    pass_name: str,
    *,
    strip_bodies: bool,
    into: str = "",
) -> bool:
    """Tree-shake a preprocessed file, in place or `into` another. Return whether it changed."""
    whole = read_unit(path)
    unit = _shake(context, runner, whole, pass_name, strip_bodies)
    if context.variant:
        unit = context.variant.rewrite(context, pass_name, whole, unit)
    if unit != whole:
        write_unit(into or path, unit)
    return unit != whole


def _shake(
    context: FastContext, runner: CommandRunner, unit: str, pass_name: str, strip_bodies: bool
) -> str:
    """Return a translation unit tree-shaken, or as it is if it can't be."""
    if not includes_torch(unit):
        return unit
    if not (context.headers.torch or "namespace c10" in unit):  # it has pybind11 and no torch
        return unit
    if context.keep_whole_because:
        _note_kept_whole(context, runner, context.keep_whole_because)
        return unit
    if not _is_worth_shaking(unit, context.headers):
        runner.result.remarks.append(f"{context.source}: too little of it is torch's to tree-shake")
        return unit
    # Not at the top: compiling its patterns takes 0.1 s, and many steps don't need them.
    from .tree_shake import UnreadableError, tree_shake

    try:
        shaken = tree_shake(
            unit,
            context.headers,
            for_device=pass_name != HOST_PASS,
            strip_bodies=strip_bodies,
            memo=functools.partial(cached_index, context, runner),
        )
    except UnreadableError as error:
        _note_kept_whole(context, runner, str(error))
        return unit
    safety_checks.record_removals(context, pass_name, shaken)
    return shaken.unit


def _is_worth_shaking(unit: str, headers: HeaderDirectories) -> bool:
    """Return False for a large unit with little of torch in it, as with CUTLASS.

    The tree shaker reads all of a unit, and would take longer than it saves the compilers.
    """
    if len(unit) < _LARGE_UNIT:
        return True
    from .tree_shake.regions import Owner, split  # not at the top: it is slow to import

    regions = split(unit, headers)
    torch_size = sum(each.end - each.start for each in regions if each.owner is Owner.TORCH)
    return torch_size >= _LEAST_SHARE * len(unit)


def _note_kept_whole(context: FastContext, runner: CommandRunner, reason: str) -> None:
    """Tell the user why this source isn't tree-shaken."""
    runner.result.events.append("kept all headers")
    runner.result.notices.append(
        f"{context.source} is compiled with all of torch's headers: {reason}"
    )
