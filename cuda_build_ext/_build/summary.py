"""The facts about a finished build: for its caller, the log, `report` and `timeline`."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .._cache.manifest import Manifest
from .._errors import BuildError, NothingToVerifyError
from .._log import Reporter
from .._plan.commands import ExtensionPlan
from .._settings import Settings
from .scheduler.step import Step
from .state import ExtensionState, SourceState
from .strategy import PLAIN

_REPORT_VERSION = 1


@dataclass(frozen=True)
class SourceResult:
    """How one source got its object."""

    extension: str
    source: str
    strategy: str  # "fast" or "plain", or "cache" if it wasn't compiled
    reason: str  # why it was compiled the plain way in a build that prefers the fast path
    repairs: tuple[str, ...]
    at_own_standard: bool
    events: tuple[str, ...]  # what its steps noted, such as "verified" or "reused host.s"
    seconds: float


@dataclass(frozen=True)
class BinaryResult:
    """How one extension got its binary."""

    extension: str
    is_cached: bool
    repairs: tuple[str, ...]  # those of its sources and of its link
    events: tuple[str, ...]


@dataclass
class BuildSummary:
    """What a build made. The mappings' keys are the extensions' names."""

    built: dict[str, ExtensionPlan] = field(default_factory=dict)
    manifests: dict[str, list[Manifest] | None] = field(default_factory=dict)
    outputs: dict[str, list[str]] = field(default_factory=dict)  # of each compile, and the link
    undefined: dict[str, list[str]] = field(default_factory=dict)  # symbols that nothing defines
    # The files that were read for each object, where the plan only compiles.
    inputs: dict[str, list[str]] = field(default_factory=dict)
    failed: dict[str, BuildError] = field(default_factory=dict)  # only optional ones
    left_out: dict[str, str] = field(default_factory=dict)  # why each unsupported one wasn't built
    sources: list[SourceResult] = field(default_factory=list)
    binaries: list[BinaryResult] = field(default_factory=list)

    def add_source(self, source: SourceState, preferred_strategy: str) -> None:
        """Record how a source got its object."""
        self.sources.append(_source_result(source, preferred_strategy))

    def add_results(self, state: ExtensionState, preferred_strategy: str) -> None:
        """Record how a finished extension got its objects and its binary."""
        for source in state.sources:
            self.add_source(source, preferred_strategy)
        link = state.link_step.result if state.link_step else None
        events = tuple(link.events) if link else ()
        extension = state.extension
        self.binaries.append(BinaryResult(extension.name, link is None, extension.repairs, events))

    def add(self, other: BuildSummary) -> None:
        """Take in the results of a further build."""
        self.built |= other.built
        self.manifests |= other.manifests
        self.outputs |= other.outputs
        self.undefined |= other.undefined
        self.failed |= other.failed
        self.sources += other.sources
        self.binaries += other.binaries

    def log(self, seconds: float, reporter: Reporter) -> None:
        """Say how much was compiled, and which sources took longest."""
        compiled = [result for result in self.sources if result.strategy != "cache"]
        cached = len(self.sources) - len(compiled)
        reporter.info(f"{len(compiled)} compiled, {cached} from the cache, in {seconds:.1f} s")
        if len(compiled) > 1:
            slowest = sorted(compiled, key=lambda result: -result.seconds)[:3]
            times = (f"{result.source} {result.seconds:.1f} s" for result in slowest)
            reporter.info(f"slowest: {', '.join(times)}")

    def append_to(self, path: str, reporter: Reporter) -> None:
        """Add a line of JSON to a file. One command, such as pip, may run several builds."""
        report = {
            "version": _REPORT_VERSION,
            "sources": [asdict(result) for result in self.sources],
            "binaries": [asdict(result) for result in self.binaries],
            "failed": sorted(self.failed),
            "left_out": sorted(self.left_out),
        }
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with open(path, "a", encoding="utf-8") as file:
                file.write(json.dumps(report) + "\n")
        except OSError as error:
            reporter.warn(f"can't write the report to {path}: {error.strerror}")


def _source_result(source: SourceState, preferred_strategy: str) -> SourceResult:
    attempt = source.attempt
    if not source.results:
        strategy = "cache"
    elif attempt.is_plain:
        strategy = PLAIN.name
    else:
        strategy = preferred_strategy
    events = []
    for result in source.results:
        events += result.events
    return SourceResult(
        source.extension.name,
        source.command.source,
        strategy=strategy,
        reason=source.why_plain if attempt.is_plain else "",
        repairs=tuple(repair.name for repair in attempt.repairs),
        at_own_standard=attempt.at_own_standard,
        events=tuple(events),
        seconds=round(sum(result.seconds for result in source.results), 3),
    )


def nothing_to_verify(settings: Settings) -> NothingToVerifyError:
    """Return the error for a build with `verify` that compiles every source the plain way."""
    cause = "no source takes the fast path" if settings.fast else "`fast` is off"
    return NothingToVerifyError(
        f"verify has nothing to compare: {cause}",
        "a plain compile needs no verifying",
        fix="turn verify off: export CUDA_BUILD_EXT_VERIFY=0",
    )


def write_timeline(path: str, steps: Iterable[Step], origin: float, reporter: Reporter) -> None:
    """Write the finished steps in the Trace Event format, which Perfetto opens.

    Times are in microseconds since `origin`.
    """
    events = []
    row_ends: list[float] = []  # when the last step in each row of the picture ends
    ends: dict[Step, float] = {}
    for step in sorted(steps, key=lambda step: step.started):
        if step.result is None:
            continue
        ready = max([step.added, *(ends[earlier] for earlier in step.after)])
        ends[step] = step.started + step.result.seconds
        free_rows = [row for row, end in enumerate(row_ends) if end <= step.started]
        if free_rows:
            row = free_rows[0]
            row_ends[row] = ends[step]
        else:
            row = len(row_ends)
            row_ends.append(ends[step])
        events.append(
            {
                "name": step.label,
                "ph": "X",
                "pid": 1,
                "tid": row + 1,
                "ts": round((step.started - origin) * 1e6),
                "dur": int(step.result.seconds * 1e6),
                "args": {
                    "status": step.result.status,
                    "commands": [shlex.join(argv) for argv in step.result.commands],
                    "cpus": step.cpus,
                    "ready": round((ready - origin) * 1e6),
                },
            }
        )
    try:
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n")
    except OSError as error:
        reporter.warn(f"the timeline can't be written: {error}")
    else:
        reporter.notice(f"open the timeline {path} at https://ui.perfetto.dev")
