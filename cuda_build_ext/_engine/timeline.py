"""A build's steps in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterable

from .._steps.step import StepResult


def trace(results: Iterable[tuple[str, StepResult]], origin: float) -> str:
    events = []
    lane_ends: list[float] = []
    timed = (each for each in results if each[1].started)  # a killed step left no times
    for label, result in sorted(timed, key=lambda each: each[1].started):
        lane = next(
            (at for at, end in enumerate(lane_ends) if end <= result.started), len(lane_ends)
        )
        lane_ends[lane : lane + 1] = [result.started + result.seconds]
        events.append(
            {
                "name": label,
                "ph": "X",
                "pid": 1,
                "tid": lane + 1,
                "ts": round((result.started - origin) * 1e6),
                "dur": int(result.seconds * 1e6),
                "args": {"status": result.status, "commands": [*map(shlex.join, result.commands)]},
            }
        )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"
