"""Decide which sources of an extension are built for which architectures, and report the gaps."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from .._errors import BuildError
from .._log import Reporter
from .._request import BuildRequest, ExtensionSpec, is_cuda_source
from .._toolchain.architecture_choice import NamedList, SourceNeeds
from .._toolchain.architecture_flags import names_architectures
from .._toolchain.architectures import Arch, Architectures, canonical, format_list
from .._toolchain.supported_archs import SupportedArchs
from .context import BuildContext

_MACRO_PREFIX = "CUDA_BUILD_EXT_"


class LeftOutError(BuildError):
    """An extension supports none of the wanted architectures. A build goes on without it."""


@dataclass(frozen=True)
class Selection:
    """What is built of one extension."""

    spec: ExtensionSpec  # without the sources that are left out, and with the macros that say so
    architectures: Mapping[str, Architectures]  # by CUDA source


def select_sources(spec: ExtensionSpec, context: BuildContext) -> Selection:
    """Choose and report each source's architectures. Raises `LeftOutError` if no kernel is left."""
    choose = cache(lambda needs: context.architecture_chooser.choose(needs))
    needs = source_needs(spec)
    chosen = {source: choose(each) for source, each in needs.items()}
    left_out = {source for source in chosen if not chosen[source].archs}
    essential = list(filter(is_cuda_source, spec.sources)) or spec.sources
    if left_out and left_out.issuperset(essential):
        raise LeftOutError(_why_left_out(essential, needs, chosen, context))

    groups: dict[SourceNeeds, list[str]] = {}
    for source, each in needs.items():
        groups.setdefault(each, []).append(source)
    for each, sources in groups.items():
        is_whole = set(sources).issuperset(essential)
        subject = spec.name if is_whole else f"{_some(sources)} of {spec.name}"
        if sources[0] in left_out:
            why = _why_left_out(sources, needs, chosen, context)
            context.reporter.notice(f"leaving out {subject}: {why}")
        elif any(map(is_cuda_source, sources)):
            report(subject, chosen[sources[0]], context.reporter, each.supported)

    kept = tuple(source for source in spec.sources if source not in left_out)
    architectures = {source: chosen[source] for source in filter(is_cuda_source, kept)}
    macros = _macros(spec, kept, architectures.values()) if spec.supported_archs else ()
    return Selection(replace(spec, sources=kept, macros=(*spec.macros, *macros)), architectures)


def source_needs(spec: ExtensionSpec) -> dict[str, SourceNeeds]:
    """Gather what the project says about each CUDA source, and each other with a constraint."""
    supported: dict[str, SupportedArchs] = {}
    for _, text, sources in spec.supported_archs:
        supported = {**dict.fromkeys(sources, SupportedArchs.parse(text)), **supported}
    source_archs, source_flags = dict(spec.source_archs), dict(spec.source_flags)
    flags = spec.nvcc_flags
    if not names_architectures(flags):
        flags = spec.device_link_flags or ()
    declared = NamedList(spec.archs, f"the archs of {spec.name}") if spec.archs else None

    needs = {}
    for source in spec.sources:
        if not (is_cuda_source(source) or source in supported):
            continue
        each = SourceNeeds(flags, declared, supported.get(source, SupportedArchs()))
        if source in source_archs:
            own = NamedList(source_archs[source], f"the source-archs of {spec.name}")
            each = replace(each, declared=own)
        elif names_architectures(source_flags.get(source, ())):
            each = replace(each, nvcc_flags=source_flags[source], declared=None)
        needs[source] = each
    return needs


def _some(sources: Sequence[str]) -> str:
    return sources[0] if len(sources) == 1 else f"{sources[0]} and {len(sources) - 1} more"


def _why_left_out(
    sources: Iterable[str],
    needs: Mapping[str, SourceNeeds],
    chosen: Mapping[str, Architectures],
    context: BuildContext,
) -> str:
    gaps = [gap for source in sources for gap in chosen[source].gaps]
    if gaps:
        return f"no code for {_describe(gaps)}"
    supported = ";".join(dict.fromkeys(str(needs[source].supported) for source in sources))
    release = context.toolkit.release
    return (
        f"it supports only {supported}, and this build, with nvcc {release}, is for none of those"
    )


def _describe(gaps: Iterable[tuple[Arch, str]]) -> str:
    """Spell gaps as in "7.5;8.0, as it supports only >=8.9"."""
    by_reason: dict[str, list[Arch]] = {}
    for gpu, why in gaps:
        by_reason.setdefault(why, []).append(gpu)
    parts = [f"{format_list(canonical(gpus))}, as {why}" for why, gpus in by_reason.items()]
    return "; nor for ".join(parts)


def report(
    subject: str, chosen: Architectures, reporter: Reporter, supported: SupportedArchs | None = None
) -> None:
    """Print the architectures of some sources, and a line for the wanted ones that they lack."""
    supported = supported or SupportedArchs()
    owner = f" of {subject}" if supported.text else ""
    reporter.info(f"architectures{owner} {chosen}")
    if not chosen.gaps:
        return
    line = f"no code in {subject} for {_describe(chosen.gaps)}"
    if any(supported.admits(gpu) for gpu, _ in chosen.gaps):
        reporter.warn(line)
    else:
        reporter.notice(line)  # it is just what the project has declared


def _macros(
    spec: ExtensionSpec, kept: Sequence[str], chosen: Iterable[Architectures]
) -> tuple[str, ...]:
    """Return the macros from which dispatch code learns what was built."""
    globs: dict[str, bool] = {}
    for pattern, _, sources in spec.supported_archs:
        if pattern:
            name = "_".join(re.findall(r"[A-Za-z0-9]+", pattern)).upper()
            globs[name] = globs.get(name, False) or not set(kept).isdisjoint(sources)
    archs = canonical(arch for each in chosen for arch in each.archs)
    has_globs = [f"-D{_MACRO_PREFIX}HAS_{name}={int(has)}" for name, has in globs.items()]
    return (*map(architecture_macro, archs), *has_globs)


def architecture_macro(arch: Arch) -> str:
    """Return the flag that tells an extension's sources that it has code for an architecture."""
    return f"-D{_MACRO_PREFIX}SM_{arch.number.upper()}=1"


def why_useless(architectures: Iterable[Architectures]) -> str:
    """Say why none of an extension's kernels would run on a wanted GPU, if that is so."""
    chosen = list(architectures)
    if any(each.is_useful for each in chosen):
        return ""
    gaps = [gap for each in chosen for gap in each.gaps]
    return f"no code for {_describe(gaps)}" if gaps else ""


def nothing_would_run(reasons: Mapping[str, str], context: BuildContext) -> BuildError:
    """Return the error for a build with no kernel for any wanted GPU. `reasons` is by extension."""
    chooser = context.architecture_chooser
    if chooser.lists.user:
        where = f"{chooser.lists.user.text} (from {chooser.lists.user.origin})"
    elif chooser.wanted:
        where = " or ".join(dict.fromkeys(f"{gpu.name} ({gpu.arch})" for gpu in context.gpus))
    else:
        where = f"a GPU that nvcc {context.toolkit.release} builds for by default"
    how = "with --arch" if chooser.lists.is_forced else "in TORCH_CUDA_ARCH_LIST"
    return BuildError(
        f"no kernel of this build would run on {where}",
        *(f"{name}: {why}" for name, why in reasons.items()),
        fix=f"to build for a GPU that the project supports, name it {how}",
    )


def check_build(
    request: BuildRequest,
    planned: Mapping[str, Mapping[str, Architectures]],
    left_out: Mapping[str, str],
    context: BuildContext,
) -> None:
    """Raise if none of a build's kernels would run on a wanted GPU, unless all are optional.

    `planned` has the choices for each extension's sources, and `left_out` the reason for each
    extension that isn't built. Those are reported here.
    """
    reasons = dict(left_out)
    for name, chosen in planned.items():
        if chosen:
            reasons[name] = why_useless(chosen.values())
    has_kernels = [spec for spec in request.specs if spec.has_cuda_sources and spec.name in reasons]
    if not (request.has_other_kernels or all(spec.optional for spec in has_kernels)):
        if all(reasons.values()):
            raise nothing_would_run(reasons, context)
        if context.settings.strict and not request.is_partial:
            _require_no_gap(each for chosen in planned.values() for each in chosen.values())
    for name, why in left_out.items():
        context.reporter.notice(f"leaving out {name}: {why}")


def _require_no_gap(architectures: Iterable[Architectures]) -> None:
    """Raise if no source has code for one of the wanted GPUs, which `strict` forbids."""
    chosen = list(architectures)
    covered = {gpu for each in chosen for gpu in each.covered}
    gaps = [(gpu, why) for each in chosen for gpu, why in each.gaps if gpu not in covered]
    if gaps:
        raise BuildError(
            f"this build has no code for {_describe(gaps)}",
            "this is an error under strict",
            fix="name only the architectures that the project can be built for",
        )
