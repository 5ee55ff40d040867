"""Decide whether a source may take the fast path. It takes only what it has been checked with."""

from __future__ import annotations

import os

from .._model.gcc_args import Trait, values_with
from .._model.plan import BuildPlan, CompileCommand
from .._model.release import Release

CHECKED_RELEASES = frozenset(
    map(Release.parse, ("12.8", "12.9", "13.0", "13.1", "13.2", "13.3", "13.4", "13.5"))
)
CXX_SUFFIXES = (".cpp", ".cc", ".cxx")


def reason_to_avoid(command: CompileCommand, plan: BuildPlan) -> str | None:
    """Why the source must be compiled the plain way, if it must."""
    if command.compiler.family != "gcc":
        return "the host compiler is not GCC"
    if command.toolkit is None and not command.source.endswith(CXX_SUFFIXES):
        return "it is not a C++ source"
    headers = plan.framework and plan.framework.shortenable_headers
    searched = values_with(Trait.SEARCH_PATH, command.options)
    folders = (os.path.abspath(os.path.join(plan.root, folder)) for folder in searched)
    if command.toolkit is None and not (headers and os.path.abspath(headers) in folders):
        return "it doesn't use torch's headers"
    if command.toolkit and command.toolkit.release not in CHECKED_RELEASES:
        return f"it has not been checked with nvcc {command.toolkit.release}"
    for option in command.options:
        if Trait.FAST not in option.traits:
            return f"it has not been checked with {' '.join(option.words)}"
    return None
