"""Choose the steps that compile each source: fast or plain, here or through a launcher."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from .._config.environment import Environment
from .._config.settings import Settings
from .._console.reporter import Reporter
from .._fastpath.eligibility import reason_to_avoid
from .._fastpath.steps import fast_path_version, fast_steps
from .._model.plan import BuildPlan
from .._steps.compile import plain_steps
from .._steps.diagnostics import first_error
from .._steps.step import CompileSteps, StepResult
from .cache_session import CacheSession
from .launcher_session import LauncherSession, wants_launcher
from .state import SourceState


def compile_mode(settings: Settings) -> str:
    """How sources are compiled, as a part of each object's cache key."""
    if not settings.fast:
        return "plain"
    kind = "verified" if settings.verify else "shared" if wants_launcher(settings) else "fast"
    return f"{kind} {fast_path_version()}"


@dataclass(frozen=True)
class Strategy:
    plan: BuildPlan
    environment: Environment
    settings: Settings
    reporter: Reporter
    cache: CacheSession
    launchers: LauncherSession

    def steps_for(self, source: SourceState) -> CompileSteps:
        """The steps to try for a source. Fast ones also give the source its fallback."""
        command, source.fallback = source.compile, None
        if self.settings.fast and not source.fell_back:
            reason = reason_to_avoid(command, self.plan)
            if reason is None and self.cache.has_fallen_back(source):
                reason = "it failed for this file before"
            if reason is None:
                source.fallback = partial(self._fall_back, source)
                return fast_steps(
                    command,
                    self.plan,
                    source.extension.name,
                    source.folder,
                    self.cache.step_cache(source),
                    self.launchers.for_steps(command),
                    verify=self.settings.verify,
                )
            self.reporter.detail(f"no fast path for {command.source}: {reason}")
        return plain_steps(
            command,
            self.plan.root,
            source.folder,
            self.launchers.for_plain(command),
            reproducible=self.environment.get("SOURCE_DATE_EPOCH") is not None,
        )

    def _fall_back(self, source: SourceState, failure: StepResult) -> CompileSteps:
        # The error is shown now: if the source is at fault, confirming that takes a whole compile.
        error = "".join(f": {line}" for line in first_error(failure.output)[:1])
        self.reporter.info(
            f"the fast path failed for {source.compile.source}; compiling it the plain way{error}"
        )
        source.fell_back = True
        return self.steps_for(source)
