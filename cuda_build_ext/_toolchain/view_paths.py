"""Turn paths that lead into a toolkit view into the real ones.

The cache and the fast path know CUDA's headers by their real paths, and a binary must load after
its view is gone. Every intercepted call imports this module, so it imports little.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from itertools import pairwise

from .._proxies import VIEWS_DIRECTORY, behind_proxy, view_containing

FACTS_FILE = "view.json"
REAL_BIN = "real-bin"
_SEARCH_FLAG = re.compile(r"(-I|-isystem=?|)(/.*)", re.DOTALL)
# As in `-Wl,-rpath,DIR`, `-Wl,-rpath -Wl,DIR` and `-Xlinker -rpath -Xlinker DIR`.
_RUN_PATH = re.compile(r"-(?:rpath|R)(?:[=, ]|-Xlinker|-Wl)*([^\s,]+)")
_LIBRARY_DIR = re.compile(rf"([^:]*/{VIEWS_DIRECTORY}/[\w-]+)(?:/[^:]*)?/lib(?:64)?/?(?![^:])")


def real_directories(view: str, name: str) -> list[str]:
    """List what is behind a view's "top", "include" or "lib64". A deleted view has nothing."""
    try:
        with open(os.path.join(view, FACTS_FILE), encoding="utf-8") as file:
            return list(json.load(file)[name])
    except OSError:
        return []


def without_view(value: str) -> str:
    """Return the real toolkit or compiler for a variable's value that is a view or a proxy."""
    if view_containing(value) == value:
        return next(iter(real_directories(value, "top")), value)
    return behind_proxy(value)


def real_include_dirs(directory: str) -> list[str]:
    """List the directories that one in a view stands for. Any other stands for itself."""
    view = view_containing(directory)
    if view is None:
        return [directory]
    inside = re.sub(r"^targets/[^/]+/", "", os.path.relpath(directory, view))
    top, _, rest = inside.partition("/")
    if top != "include":
        return [os.path.realpath(directory)]
    paths = (os.path.join(real, rest).rstrip("/") for real in real_directories(view, "include"))
    return list(filter(os.path.isdir, paths)) or [directory]


def with_real_include_dirs(flags: Sequence[str]) -> tuple[str, ...]:
    """Apply `real_include_dirs` to the directories of `-I` and `-isystem`."""
    result = []
    for previous, flag in pairwise(["", *flags]):
        found = _SEARCH_FLAG.fullmatch(flag)
        if not (found and (found[1] or previous in ("-I", "-isystem"))):
            result.append(flag)
            continue
        first, *others = real_include_dirs(found[2])
        result.append(found[1] + first)
        for directory in others:
            result += ["-isystem", directory]
    return tuple(result)


def flags_for_added_headers(view: str, flags: Sequence[str], *, is_cuda: bool) -> list[str]:
    """Return flags for the headers that a view adds to its toolkit's, if a call searches those.

    nvcc always does. CMake finds the real toolkit behind a view, and gives g++ that directory.
    The flags must come last, so that they hide none of the toolkit's own headers.
    """
    own, *added = real_directories(view, "include") or [""]
    named = filter(None, map(_SEARCH_FLAG.fullmatch, flags))
    searched = {os.path.realpath(found[2]) for found in named} if added else set()
    result = []
    if is_cuda or own in searched:
        for directory in added:
            if directory not in searched:
                result += ["-isystem", directory]
    return result


def with_real_run_paths(link_flags: Sequence[str]) -> tuple[str, ...]:
    """Put the real directories in the place of a view's on the loader's search path."""

    def real(found: re.Match[str]) -> str:
        return ":".join(real_directories(found[1], "lib64")) or found[0]

    result: list[str] = []
    for flag in link_flags:
        start = " ".join(result[-2:])  # it may hold the option whose value this flag is
        for found in reversed(list(_RUN_PATH.finditer(f"{start} {flag}"))):
            begin, end = (position - len(start) - 1 for position in found.span(1))
            if begin >= 0:
                flag = flag[:begin] + _LIBRARY_DIR.sub(real, flag[begin:end]) + flag[end:]
        result.append(flag)
    return tuple(result)


def real_run_paths(link_flags: Sequence[str]) -> list[str]:
    """List the directories behind each view that these flags put on the loader's search path."""
    directories = []
    for listed in _RUN_PATH.findall(" ".join(link_flags)):
        for view in filter(None, map(view_containing, listed.split(":"))):
            directories += real_directories(view, "lib64")
    return list(dict.fromkeys(directories))
