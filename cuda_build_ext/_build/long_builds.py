"""Say early that someone else's project will take long to build, and that `--lazy` avoids it."""

from __future__ import annotations

import time
from collections.abc import Iterable

from .context import BuildContext
from .state import SourceState

# Seconds. Only a source with very many or very large kernels has a step that takes as long as this.
_LONG_STEP = 45
_LONG_BUILD = 300
_USUAL_STEP = 10


def is_long(passes_left: int, slowest_step: float, jobs: int) -> bool:
    """Judge a build by its device passes that are still to do, and its slowest step so far."""
    expected = passes_left * max(_USUAL_STEP, slowest_step) / jobs
    return passes_left > 0 and (slowest_step >= _LONG_STEP or expected >= _LONG_BUILD)


def warn_if_long(unfinished: Iterable[SourceState], jobs: int, context: BuildContext) -> None:
    """Warn once, under `install` or `run`, if the CUDA sources among these will take minutes."""
    settings = context.settings
    if settings.lazy or settings.verify or not context.environment.is_under_run:
        return
    passes_left, slowest = 0, 0.0
    for source in unfinished:
        if source.command.toolkit:
            passes_left += source.command.architecture_count
            for step in source.steps:
                if step.started:
                    so_far = time.monotonic() - step.started
                    slowest = max(slowest, step.result.seconds if step.result else so_far)
    if is_long(passes_left, slowest, jobs):
        context.reporter.warn(
            "This build will be long. With --lazy it takes a fraction of the time, as each kernel "
            "is compiled when it is first used"
        )
