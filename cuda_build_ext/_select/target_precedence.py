"""Decide whose list of GPU targets counts.

In order: `force-archs`, the `archs` that a project declares, its nvcc flags, the user's list, the
visible GPUs, and torch's own targets. `TargetChooser.choose` ranks the last four.
"""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Sequence
from functools import cache

from .._config.environment import Environment
from .._config.settings import Settings
from .._model.arch import ArchList, can_run, format_list
from .._model.errors import BuildError, SettingError
from .._model.nvcc_args import Option, parse_nvcc_args
from .._model.spec import ExtensionSpec, is_cuda_source
from .targets import NoTargetLeftError, TargetChooser, Targets, named_in_flags, names_targets

_VARIABLE = "TORCH_CUDA_ARCH_LIST"


def targets_for_flags(
    nvcc_flags: Sequence[str], chooser: TargetChooser, environment: Environment, settings: Settings
) -> Targets:
    """Pick the targets of a source that has these flags and declares no `archs`."""
    options = parse_nvcc_args(nvcc_flags)
    if not (forced := settings.force_archs):
        now = environment.users_list(settings.archs)
        before = (environment.initial or environment).users_list(settings.archs)
        if now == before:
            return chooser.choose(options, *now or (None,))
        return _after_overwrite(options, chooser, now, before)
    asked = named_in_flags(options)
    # `run` sets this variable to the forced list, so any other value was set by the setup.py.
    listed = environment.get(_VARIABLE)
    if not asked and environment.is_under_run and listed and listed != forced:
        asked = ArchList.parse(listed).named
    return chooser.overridden(asked, forced)


def _after_overwrite(
    options: Sequence[Option],
    chooser: TargetChooser,
    projects: tuple[str, str] | None,
    users: tuple[str, str] | None,
) -> Targets:
    """Pick the targets where setup.py has changed the list. Each list comes with its origin.

    The project's list counts as its flags would, since its kernels may not compile for others.
    """
    if targets := chooser.from_flags(options):
        return targets
    try:
        listed = (projects[0], f"setup.py's {projects[1]}") if projects else (None,)
        targets = chooser.choose((), *listed)
    except NoTargetLeftError as error:
        if projects is None:
            raise
        chooser.reporter.concern(BuildError(error.summary), strict=chooser.strict)
        return chooser.choose((), *users or (None,))
    if users:
        _report_unheeded(targets, chooser, *users)
    return targets


def _report_unheeded(targets: Targets, chooser: TargetChooser, text: str, origin: str) -> None:
    """Warn if the user's list has a target that gets no machine code, or raise under `strict`."""
    wanted = []
    with contextlib.suppress(SettingError):  # a list that isn't used needn't be valid
        typed = ArchList.parse(text)
        wanted = [*typed.named, *(gpu.arch for gpu in chooser.gpus() if "native" in typed.keywords)]
    built = [arch.with_ptx(False) for arch in targets.archs]
    if lacking := [gpu for gpu in wanted if not any(can_run(arch, gpu) for arch in built)]:
        problem = BuildError(
            f"setup.py has overridden your {origin}, "
            f"so {format_list(lacking)} gets no machine code",
            f"the targets are {targets}",
            fix=f"cuda-build-ext run --arch {shlex.quote(text)} -- COMMAND",
        )
        chooser.reporter.concern(problem, strict=chooser.strict)


def targets_by_source(
    spec: ExtensionSpec, chooser: TargetChooser, environment: Environment, settings: Settings
) -> dict[str, Targets]:
    """Pick and report the targets of each CUDA source of an extension."""
    own = dict(spec.source_archs)
    flags = spec.nvcc_flags if names_targets(spec.nvcc_flags) else spec.device_link_flags or ()

    @cache
    def choose(declared: str | None, owner: str) -> Targets:
        if declared is None:
            targets = targets_for_flags(flags, chooser, environment, settings)
        elif settings.force_archs:
            targets = chooser.overridden(ArchList.parse(declared).named, settings.force_archs)
        else:
            targets = chooser.from_list(declared, f"the archs of {owner}")
        chooser.reporter.info(f"targets {targets}")
        return targets

    return {
        source: choose(own.get(source) or spec.archs, source if source in own else spec.name)
        for source in filter(is_cuda_source, spec.sources)
    }
