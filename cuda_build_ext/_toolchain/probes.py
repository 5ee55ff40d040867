"""Run a program for a fact about this machine, once for all the processes of an `install`.

`install` asks nvcc and the driver before it starts the installer, and saves their answers for the
builds. Starting the driver alone can take a second.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._environment import RUN_VARIABLE, Environment
from .._process import CapturedOutput, read_text, run_capture

# These variables can change an answer, as can PATH and those that compilers read. A wrapper script
# may choose its toolkit by a variable such as CUDA_HOME.
_AFFECTS_ANSWERS = re.compile(r"LD_.*|CUDA(?!_BUILD_EXT_).*|CONDA_PREFIX")
_answers: dict[str, str] = {}  # the latest that this process got, by the command


def deciding_variables(environment: Environment) -> dict[str, str]:
    """Return the variables on which an answer depends, apart from PATH."""
    variables = environment.read_by_compilers()
    for name, value in environment.variables.items():
        if _AFFECTS_ANSWERS.fullmatch(name):
            variables[name] = value
    return variables


def run_probe(argv: Sequence[str], environment: Environment) -> CapturedOutput:
    """Return a command's output. It is the saved one, unless setup.py has changed a variable."""
    command = json.dumps(list(argv))
    saved = _saved(environment.get(RUN_VARIABLE))
    if command in saved.get("answers", ()) and saved["variables"] == deciding_variables(
        environment
    ):
        return CapturedOutput(True, saved["answers"][command])
    output = run_capture(argv, environment)
    if output.ok:
        _answers[command] = output.text
    return output


def save(path: Path, variables: Mapping[str, str]) -> None:
    """Write this process's answers for those that it starts with these variables."""
    saved = {"variables": deciding_variables(Environment(variables)), "answers": _answers}
    path.write_text(json.dumps(saved), encoding="utf-8")


@functools.cache
def _saved(run_variable: str | None) -> dict[str, Any]:
    """Read the file that `CUDA_BUILD_EXT_RUN` names. It is gone once `install` has ended."""
    try:
        return dict(json.loads(read_text(Path(json.loads(run_variable or "{}")["probes"]))))
    except (ValueError, KeyError, TypeError):
        return {}
