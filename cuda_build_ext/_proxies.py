"""Recognise the proxies that stand in for compilers, so that our own builds use the real ones.

A proxy is a script named after a compiler, which hands each call to `_intercept`. The proxies lie
in the `bin` directory of a toolkit view, and each has a hidden link to its compiler beside it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

VIEWS_DIRECTORY = "views-v1"  # a view is recognised by this parent, even after it was deleted
NAMED_SUFFIX = "-named"  # ends the name of a view whose toolkit the user has named
# While this is set, a proxy only starts its compiler. Every compiler that we start has it.
BYPASS_VARIABLE = "CUDA_BUILD_EXT_BYPASS"


def view_containing(path: str) -> str | None:
    """Return the top directory of the view that a path leads into, if it does."""
    before, marker, after = path.rpartition(f"/{VIEWS_DIRECTORY}/")
    if not (marker and after):
        return None
    return before + marker + after.partition("/")[0]


def is_our_choice(path: str) -> bool:
    """Return whether a variable such as `CUDA_HOME` has this value only because `run` set it."""
    view = view_containing(path)
    return view is not None and not view.endswith(NAMED_SUFFIX)


def link_to_compiler(proxy: str) -> str:
    """Return the path of the link that leads from a proxy to its compiler."""
    directory, name = os.path.split(proxy)
    return os.path.join(directory, f".{name}.real")


def behind_proxy(path: str) -> str:
    """Return the compiler that a proxy stands for. Any other path is returned as it is."""
    if view_containing(path) and os.path.islink(link_to_compiler(path)):
        return os.readlink(link_to_compiler(path))
    return path


def bypassing_proxies(variables: Mapping[str, str]) -> dict[str, str]:
    """Return variables under which no call comes back to us.

    The proxies also leave PATH, as a compiler may be a wrapper that runs the next one on it.
    """
    result = {**variables, BYPASS_VARIABLE: "1"}
    if "PATH" in result:
        directories = result["PATH"].split(os.pathsep)
        result["PATH"] = os.pathsep.join(each for each in directories if not view_containing(each))
    return result
