"""Turn a CUDA source into plain C++ for the host compiler. These functions run in workers."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from .._cache.store import digest_of
from .._steps.diagnostics import first_error
from .._steps.outputs import require_whole
from .._steps.runner import CommandRunner, StepFailedError
from . import actions, safety_checks, step_cache
from .context import FastContext
from .dry_run import NvccSteps, value_after

_LAYOUT = re.compile(rb"\n(?:# \d[^\n]*|[ \t]*)(?=\n)")
_SPLIT = "host.split"


@dataclass(frozen=True)
class SplitSource:
    """What the front end tells the host step of a source that it splits."""

    code: str  # a digest of all that the host half's code follows from, but for cicc's stubs
    layout: str  # the same, always with the line numbers
    is_put_off: bool = False  # this host half was compiled before, so cudafe++ may not be needed

    @staticmethod
    def load(context: FastContext) -> SplitSource | None:
        path = Path(context.path(_SPLIT))
        return SplitSource(**json.loads(path.read_text())) if path.exists() else None

    def save(self, context: FastContext) -> None:
        Path(context.path(_SPLIT)).write_text(json.dumps(asdict(self)))


def without_layout(unit: bytes) -> bytes:
    # A launch stub's closing brace stands on its kernel's last line, which may be the first.
    return _LAYOUT.sub(b"", unit).replace(b";\n}", b"; }")


def run(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """The first step of the host half."""
    actions.run_preprocessor(context, runner, nvcc.preprocess, "host")
    translate(context, runner, nvcc, empties=context.may_empty_bodies, may_put_off=True)


def translate(
    context: FastContext,
    runner: CommandRunner,
    nvcc: NvccSteps,
    *,
    empties: bool,
    may_put_off: bool = False,
) -> None:
    """Give cudafe++ the CUDA declarations alone, or else the whole unit."""
    unit, printed = _read(value_after(nvcc.preprocess, "-o")), runner.result.output
    # Only our own host step can go back to the whole unit if the split one fails.
    if context.launcher or context.keep_whole_because or not actions.has_torch(unit):
        return translate_whole(context, runner, nvcc, empties=empties)
    from .split.cuda_declarations import without_device_bodies
    from .tree_shake import UnreadableError

    unit = without_device_bodies(unit, context.headers)
    module_id, text = Path(nvcc.module_id_file).read_bytes(), unit.encode("latin-1")
    layout, tokens = (
        step_cache.key_of(context, nvcc.cudafe, module_id + each)
        for each in (text, b"tokens" + without_layout(text))
    )
    for code in (tokens, layout) if may_put_off else ():
        if step_cache.was_noted(context, _compiled(context, nvcc, code)):
            safety_checks.note_removed(context, "host", None)
            return SplitSource(code, layout, is_put_off=True).save(context)
    try:
        sees_its_lines = _split(context, runner, nvcc, unit, empties) or context.has_debug_info
    except (UnreadableError, StepFailedError) as why:
        give_up_split(context, runner, printed, str(why))
        return translate_whole(context, runner, nvcc, empties=empties)
    return SplitSource(layout if sees_its_lines else tokens, layout).save(context)


def note_compiled(context: FastContext, nvcc: NvccSteps, source: SplitSource) -> None:
    """Let the next front end know that the cache has this host half."""
    step_cache.note(context, _compiled(context, nvcc, source.code))


def _compiled(context: FastContext, nvcc: NvccSteps, code: str) -> str:
    return digest_of(["compiled", step_cache.key_of(context, nvcc.host_compiler, code.encode())])


def translate_whole(
    context: FastContext, runner: CommandRunner, nvcc: NvccSteps, *, empties: bool
) -> None:
    whole, shaken = value_after(nvcc.preprocess, "-o"), context.path("shaken.ii")
    is_shaken = actions.shake_file(context, runner, whole, "host", empties=empties, into=shaken)
    _run_cudafe(runner, nvcc, shaken if is_shaken else whole)


def _split(
    context: FastContext, runner: CommandRunner, nvcc: NvccSteps, unit: str, empties: bool
) -> bool:
    """Write the host source. Returns whether moving the user's lines could change the program."""
    from .split import split

    parts = split(
        unit,
        context.headers,
        allows_lambdas="--extended-lambda" in nvcc.cudafe,
        empties=empties,
        memo=partial(step_cache.memoised, context, runner),
    )
    safety_checks.note_removed(context, "host", parts.shaken)
    reduced = Path(context.path("cuda-only.ii"))
    reduced.write_bytes(parts.for_cudafe.encode("latin-1"))
    _run_cudafe(runner, nvcc, "-w", str(reduced))  # cicc gives the warnings that are real
    Path(nvcc.host_source).write_bytes(parts.join(_read(nvcc.host_source)).encode("latin-1"))
    return parts.sees_its_lines


def give_up_split(context: FastContext, runner: CommandRunner, printed: str, why: str) -> None:
    """Forget a failure, and what it printed after `printed`. The whole unit shows if it is real."""
    result = runner.result
    if result.was_killed:
        raise StepFailedError
    why = why or "".join(first_error(result.output[len(printed) :])[:1])
    result.remarks.append(f"{context.source}: cudafe++ reads the host code too: {why}")
    result.status, result.output = 0, printed
    Path(context.path(_SPLIT)).unlink(missing_ok=True)


def _run_cudafe(runner: CommandRunner, nvcc: NvccSteps, *arguments: str) -> None:
    whole = value_after(nvcc.preprocess, "-o")
    argv = [word for word in nvcc.cudafe if word not in ("--gen_module_id_file", whole)]
    runner.run([*argv, *arguments])
    require_whole(runner, [nvcc.host_source])


def _read(path: str) -> str:
    return Path(path).read_bytes().decode("latin-1")
