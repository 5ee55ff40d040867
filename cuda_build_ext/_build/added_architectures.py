"""Go on without an architecture that we added to the project's own, if it doesn't compile.

Docker images export long lists, so such an architecture is needed only if a visible GPU runs it.
nvcc doesn't say which architecture an error is from, so a trial compiles for each alone.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._errors import BuildError
from .._plan.commands import CompileCommand, ExtensionPlan
from .._toolchain.architecture_flags import codes_in, without_architectures
from .._toolchain.architectures import (
    Arch,
    Architectures,
    any_can_run,
    can_run,
    canonical,
    format_list,
    to_gencode,
)
from .._toolchain.flags import parse_nvcc_args, to_arguments
from . import diagnostics
from .compile import plain_steps
from .context import BuildContext
from .coverage import architecture_macro
from .scheduler.step import Step


def dispensable(chosen: Architectures, context: BuildContext) -> list[Arch]:
    """List the added architectures on which no visible GPU depends. `strict` allows none."""
    if not chosen.added or context.settings.strict:
        return []
    needed = set()
    for gpu in context.gpus:
        fitting = [arch for arch in chosen.archs if can_run(arch, gpu.arch)]
        own = [arch.with_ptx(False) for arch in fitting if arch not in chosen.added]
        if fitting and not any_can_run(own, gpu.arch):
            needed.add(max(fitting))
    return [arch for arch in chosen.added if arch not in needed]


def without(chosen: Architectures, failed: Collection[Arch]) -> Architectures:
    """Return a choice without those of its added architectures that have failed."""
    dropped = [arch for arch in chosen.added if arch in failed]
    archs = tuple(arch for arch in chosen.archs if arch not in dropped)
    lost = [gpu for gpu in chosen.covered if not any_can_run(archs, gpu)]
    return replace(
        chosen,
        archs=archs,
        flags=_without_gencode(chosen.flags, dropped),
        added=tuple(arch for arch in chosen.added if arch not in dropped),
        covered=tuple(gpu for gpu in chosen.covered if gpu not in lost),
        gaps=(*chosen.gaps, *((gpu, "it doesn't compile for that") for gpu in lost)),
    )


def add_note(error: BuildError, chosen: Architectures) -> None:
    """Say in a compile error that the project never asked for some of the architectures."""
    error.details += (
        f"note: {format_list(chosen.added)} was added to the project's architectures",
    )


@dataclass
class Trial:
    """The compiles of one failed source for single architectures."""

    error: BuildError  # the source's error, which stands unless the trial blames a suspect
    chosen: Architectures
    suspects: Sequence[Arch]
    steps: dict[Step, Arch]
    errors: dict[Arch, str] = field(default_factory=dict)

    @classmethod
    def start(
        cls,
        error: BuildError,
        command: CompileCommand,
        chosen: Architectures,
        directory: str,
        context: BuildContext,
    ) -> Trial | None:
        """Make the steps of a trial. Return None if no architecture could be left out."""
        suspects = dispensable(chosen, context)
        if not any(without(chosen, [arch]).is_useful for arch in suspects):
            return None
        # One of the others is enough to show a mistake in the source itself.
        control = [arch for arch in chosen.archs if arch not in suspects][:1]
        steps = {}
        for arch in (*control, *suspects):
            own_directory = os.path.join(directory, f"trial-{arch.number}")
            os.mkdir(own_directory)
            flags = (*without_architectures(command.flags), *to_gencode([arch]))
            alone = replace(command, flags=flags, architecture_count=1)
            made = plain_steps(alone, command.directory, own_directory, None, reproducible=False)
            (step,) = made.steps
            steps[step] = arch
        return cls(error, chosen, suspects, steps)

    def record(self, step: Step) -> None:
        """Take in a finished step."""
        if step.result and not step.succeeded:
            lines = diagnostics.first_error(step.result.output)
            self.errors[self.steps[step]] = lines[0] if lines else "nvcc printed nothing"

    @property
    def is_over(self) -> bool:
        return all(step.result for step in self.steps) or not set(self.errors) <= set(self.suspects)

    @property
    def culprits(self) -> Mapping[Arch, str]:
        """Return the error of each architecture to leave out. With none, the source has failed."""
        if set(self.errors) <= set(self.suspects) and without(self.chosen, self.errors).is_useful:
            return self.errors
        return {}


def narrowed(extension: ExtensionPlan, failed: Collection[Arch]) -> ExtensionPlan | None:
    """Return an extension's plan without these architectures, or None if that is no help.

    All of its sources lose them, so that a GPU has either all of its kernels or none.
    """
    before = extension.architectures
    after = {source: without(chosen, failed) for source, chosen in before.items()}
    if after == before or not all(chosen.archs for chosen in after.values()):
        return None
    archs = canonical(arch for chosen in after.values() for arch in chosen.archs)
    gone = [arch for arch in failed if arch.with_ptx(False) not in _plain(archs)]
    macros = set(map(architecture_macro, gone))

    def narrow(command: CompileCommand) -> CompileCommand:
        flags = tuple(flag for flag in command.flags if flag not in macros)
        count = command.architecture_count
        if command.source in before:
            dropped = set(before[command.source].archs) - set(after[command.source].archs)
            flags, count = _without_gencode(flags, dropped), count - len(dropped)
        fallback = command.at_own_standard and narrow(command.at_own_standard)
        return replace(command, flags=flags, architecture_count=count, at_own_standard=fallback)

    link = extension.link
    if link.device_link_flags is not None:
        link = replace(link, device_link_flags=_without_gencode(link.device_link_flags, gone))
    compiles = tuple(map(narrow, extension.compiles))
    return replace(extension, compiles=compiles, link=link, archs=archs, architectures=after)


def _plain(archs: Iterable[Arch]) -> set[Arch]:
    return {arch.with_ptx(False) for arch in archs}


def _without_gencode(flags: Iterable[str], archs: Iterable[Arch]) -> tuple[str, ...]:
    """Remove the `-gencode` flags that we wrote for these architectures, one for each."""
    unwanted = _plain(archs)
    kept = []
    for option in parse_nvcc_args(flags):
        if option.name != "-gencode" or unwanted.isdisjoint(
            code.arch for code in codes_in(option.arguments)
        ):
            kept.append(option)
    return to_arguments(kept)
