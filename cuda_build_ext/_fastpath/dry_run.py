"""Read the commands that `nvcc --dryrun` says it would run."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass

Argv = tuple[str, ...]


class UnexpectedStepsError(Exception):
    """nvcc would do something other than the usual steps."""


@dataclass(frozen=True)
class DevicePass:
    """From the source to the PTX of one virtual target, and on to its machine code."""

    preprocess: Argv
    cicc: Argv
    ptxas: tuple[Argv, ...]


@dataclass(frozen=True)
class NvccSteps:
    variables: dict[str, str]
    preprocess: Argv
    cudafe: Argv
    device_passes: tuple[DevicePass, ...]
    fatbinary: Argv
    host: Argv


def value_after(argv: Argv, flag: str) -> str:
    if flag not in argv[:-1]:
        raise UnexpectedStepsError(f"{os.path.basename(argv[0])} has no {flag}")
    return argv[argv.index(flag) + 1]


def parse_dry_run(text: str) -> NvccSteps:
    variables: dict[str, str] = {}
    commands: dict[str, list[Argv]] = {}
    for line in text.splitlines():
        if not line.startswith("#$ "):
            raise UnexpectedStepsError(f"nvcc said: {line}")
        if assignment := re.match(r"#\$ (\w+)=(.*)", line):
            variables[assignment[1]] = assignment[2]
        else:
            argv = _split(line[3:], variables)
            commands.setdefault(_role(argv), []).append(argv)

    def only(role: str, among: list[Argv] | None = None) -> Argv:
        found = commands.get(role, []) if among is None else among
        if len(found) != 1:
            raise UnexpectedStepsError(f"nvcc has {len(found)} {role} steps where one is usual")
        return found[0]

    def feeding(consumer: Argv) -> Argv:
        made = [
            each for each in commands.get("preprocess", []) if value_after(each, "-o") in consumer
        ]
        return only("preprocess", made)

    def fed_by(cicc: Argv) -> tuple[Argv, ...]:
        return tuple(each for each in commands.get("ptxas", []) if value_after(cicc, "-o") in each)

    passes = tuple(
        DevicePass(feeding(each), each, fed_by(each)) for each in commands.get("cicc", [])
    )
    cudafe = only("cudafe++")
    steps = NvccSteps(variables, feeding(cudafe), cudafe, passes, only("fatbinary"), only("host"))
    accounted_for = 4 + sum(2 + len(each.ptxas) for each in passes)
    if not passes or accounted_for != sum(map(len, commands.values())):
        raise UnexpectedStepsError("nvcc has steps beyond the usual ones")
    return steps


def _split(line: str, variables: dict[str, str]) -> Argv:
    line = line.replace('"$CICC_PATH/', f'"{variables.get("CICC_PATH", "")}/', 1)
    if re.search(r"[$`]", line) or re.search(r"[<>|&;*?]", re.sub(r'"(?:[^"\\]|\\.)*"', "", line)):
        raise UnexpectedStepsError("one of nvcc's steps needs a shell")
    try:
        argv = tuple(shlex.split(line))
    except ValueError as error:
        raise UnexpectedStepsError(f"one of nvcc's steps can't be read: {error}") from None
    if not argv:
        raise UnexpectedStepsError("one of nvcc's steps is empty")
    return argv


def _role(argv: Argv) -> str:
    name = os.path.basename(argv[0])
    if name in ("cudafe++", "cicc", "ptxas", "fatbinary"):
        return name
    return "preprocess" if "-E" in argv else "host" if "-c" in argv else name
