"""Choose the architectures of an intercepted call of nvcc, by the rules of every other build."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._build.context import BuildContext
from .._build.coverage import report
from .._log import Reporter
from .._request import is_cuda_source
from .._toolchain import toolkits
from .._toolchain.architecture_flags import (
    ARCH_OPTIONS,
    codes_in,
    names_architectures,
    without_architectures,
)
from .._toolchain.architectures import RETIRED_NUMBERS, Architectures
from .._toolchain.flags import is_relocatable, parse_nvcc_args, to_arguments, uses_device_lto
from . import outputs
from .session import Surroundings, read_surroundings

# Messages name no source, so that one line stands for all the calls that it is true of.
SUBJECT = "some sources"


def context_for(
    surroundings: Surroundings, nvcc: str | None, *, has_no_gpu: bool = False
) -> BuildContext | None:
    """Return a context with this nvcc's toolkit, or None if that doesn't work.

    It has no framework, so that a link, which names none, chooses as its compiles did.
    """
    environment, settings, _, reporter = surroundings
    gpus = () if has_no_gpu else None
    context = BuildContext(environment, settings, reporter, None, known_gpus=gpus)
    if nvcc:
        toolkit = toolkits.describe(nvcc, "the command", environment)
        if not isinstance(toolkit, toolkits.Toolkit):
            return None
        vars(context)["toolkit"] = toolkit  # the caller has chosen it, so the property mustn't
    return context


def choose(
    flags: Sequence[str], context: BuildContext, *, has_source: bool, is_proxied: bool
) -> Architectures | None:
    """Return the architectures for a call with these flags, or None if it must keep its own.

    Relocatable code must be compiled and linked for the same ones. We see its link only through a
    proxy, and a link that names no architecture doesn't tell whether it has any device code.
    """
    options = parse_nvcc_args(flags)
    if uses_device_lto(options):
        return None
    if is_relocatable(options) or not has_source:
        is_decided = names_architectures(flags) or context.settings.force_archs
        if not (is_proxied and is_decided):
            return None
    return context.architectures(flags)


def retargeted(nvcc: str, arguments: Sequence[str], *, only_removed: bool) -> list[str] | None:
    """Return a link's or another call's arguments with our architectures, if those differ.

    With `only_removed`, they change only if nvcc would refuse them as too old.
    """
    options = parse_nvcc_args(arguments)
    inputs = [option.name for option in options if not option.name.startswith("-")]
    if not inputs:
        return None
    surroundings = read_surroundings()
    context = context_for(surroundings, nvcc)
    if context is None:
        return None
    if only_removed:
        chosen = _without_removed(arguments, context)
    else:
        has_source = any(map(is_cuda_source, inputs)) or "cu" in inputs  # as in `-x cu`
        chosen = choose(arguments, context, has_source=has_source, is_proxied=True)
        if chosen and has_source:
            report(SUBJECT, chosen, surroundings.reporter)
        if "-o" in arguments[:-1]:
            outputs.remember(arguments[arguments.index("-o") + 1], surroundings)
    given = to_arguments(option for option in options if option.name in ARCH_OPTIONS)
    if chosen is None or chosen.flags == given:
        return None
    # They go first, as a link's last argument may be an option that lacks its value.
    return [*chosen.flags, *without_architectures(arguments)]


def _without_removed(arguments: Sequence[str], context: BuildContext) -> Architectures | None:
    """Choose in silence if the arguments name an architecture that this CUDA has removed."""
    named = {code.arch for code in codes_in(arguments)}
    if not any(arch.number in RETIRED_NUMBERS for arch in named - context.toolkit.archs):
        return None
    silent = replace(context, reporter=Reporter(lambda text: None))
    vars(silent)["toolkit"] = context.toolkit
    return silent.architectures(arguments)
