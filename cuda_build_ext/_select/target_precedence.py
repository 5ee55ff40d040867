"""Decide whose list of GPU targets counts.

In order: `force-archs`, the `archs` that a project declares, its nvcc flags, the user's list, the
visible GPUs, and torch's own targets. `TargetChooser.choose` ranks the last four.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from .._config.environment import Environment
from .._config.settings import Settings
from .._model.arch import ArchList
from .._model.nvcc_args import parse_nvcc_args
from .._model.spec import ExtensionSpec, is_cuda_source
from .targets import TargetChooser, Targets, named_in_flags, names_targets


def targets_for_flags(
    nvcc_flags: Sequence[str], chooser: TargetChooser, environment: Environment, settings: Settings
) -> Targets:
    """Pick the targets of a source that has these flags and declares no `archs`."""
    options = parse_nvcc_args(nvcc_flags)
    if not (forced := settings.force_archs):
        return chooser.choose(options, *environment.users_list(settings.archs) or (None,))
    asked = named_in_flags(options)
    # `run` sets this variable to the forced list, so any other value was set by the setup.py.
    listed = environment.get("TORCH_CUDA_ARCH_LIST")
    if not asked and environment.is_under_run and listed and listed != forced:
        asked = ArchList.parse(listed).named
    return chooser.overridden(asked, forced)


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
