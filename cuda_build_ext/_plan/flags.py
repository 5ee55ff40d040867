"""Repairs to a project's flags."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from .._console.reporter import Reporter
from .._model.nvcc_args import nvcc_would_mangle, parse_nvcc_args, to_arguments
from .._model.plan import CompileCommand

_STANDARD = re.compile(r"(?:^|(?<=[=, ]))(c|gnu)\+\+(\d[\da-z])(?=$|[, ])")
_DRAFT_NAMES = {"0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26, "98": -2}
_PATH_FLAGS = ("-I", "-L", "-isystem", "-iquote", "-include", "-idirafter")


def with_standard(flags: Iterable[str], needed: int, who: str, reporter: Reporter) -> list[str]:
    """Raise each `-std` to C++`needed`, and add one if there is none."""

    def raised(found: re.Match[str]) -> str:
        year = int(found[2]) if found[2].isdigit() else needed
        if _DRAFT_NAMES.get(found[2], year) >= needed:
            return found[0]
        reporter.notice(f"raising -std={found[0]} to {found[1]}++{needed}, which {who} needs")
        return f"{found[1]}++{needed}"

    result: list[str] = []
    for flag in flags:
        is_standard = result[-1:] in (["-std"], ["--std"]) or re.search(
            r"(?:^|[=, ])--?std[= ]", flag
        )
        result.append(_STANDARD.sub(raised, flag) if is_standard else flag)
    if not any(re.match(r"--?std\b(?!lib)", flag) for flag in result):
        result.append(f"-std=c++{needed}")
    return result


def local_path(path: str, root: str) -> str:
    """Inside the project, a path is relative, so that nothing built depends on where that lies."""
    prefix = os.path.join(root, "")
    if root != os.sep and os.path.join(path, "").startswith(prefix):
        path = path[len(prefix) :].lstrip(os.sep) or os.curdir
    return os.path.join(os.curdir, path) if path.startswith(("-", "@")) else path


def local_flags(flags: Iterable[str], root: str) -> list[str]:
    result: list[str] = []
    for flag in flags:
        joined = next((name for name in _PATH_FLAGS if flag.startswith(name + os.sep)), None)
        if joined:
            flag = joined + local_path(flag[len(joined) :], root)
        elif result and result[-1] in _PATH_FLAGS:
            flag = local_path(flag, root)
        result.append(flag)
    return result


def flags_without_threads(compile: CompileCommand) -> tuple[str, ...]:
    if compile.toolkit is None:
        return compile.flags
    return to_arguments(each for each in parse_nvcc_args(compile.flags) if each.name != "-t")


def needs_wrapper_source(compile: CompileCommand, root: str) -> bool:
    """nvcc hands the source's full path to a shell, which would expand a `$` in it."""
    if compile.toolkit is None:
        return False
    full = os.path.realpath(os.path.join(root, compile.source))
    return nvcc_would_mangle(compile.source) or re.search(r'[$`\\"\n]', full) is not None
