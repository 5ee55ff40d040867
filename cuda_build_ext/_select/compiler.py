"""Pick a C++ compiler that both nvcc and the framework's headers accept."""

from __future__ import annotations

from collections.abc import Iterable

from .._console.reporter import Reporter
from .._model.errors import BuildError
from .._model.toolchain import Compiler, Toolkit, Unusable

# The first majors that know each `-std=c++NN` well enough.
_OLDEST = {17: {"gcc": 9, "clang": 7}, 20: {"gcc": 10, "clang": 10}}


def choose_compiler(
    demanded: Compiler | Unusable | None,
    preferred: Iterable[Compiler | Unusable],
    installed: Iterable[Compiler | Unusable],
    toolkit: Toolkit | None,
    standard: int,
    reporter: Reporter,
) -> Compiler:
    """A `demanded` compiler that doesn't fit is an error. A `preferred` one is passed over."""
    if isinstance(demanded, Compiler) and not _objection(demanded, toolkit, standard):
        return demanded
    rejected = []
    fitting = None
    for candidate in (each for group in (preferred, installed) for each in group):
        if objection := _objection(candidate, toolkit, standard):
            rejected.append(f"{candidate.path} (from {candidate.origin}): {objection}")
        elif isinstance(candidate, Compiler):
            fitting = candidate
            break
    if demanded is not None:
        raise BuildError(
            f"the compiler chosen by {demanded.origin} can't be used",
            f"{demanded.path}: {_objection(demanded, toolkit, standard)}",
            fix=f"set {demanded.origin} to {fitting.path}" if fitting else _install(toolkit),
        )
    if fitting is None:
        summary = "no installed C++ compiler fits" if rejected else "no C++ compiler was found"
        raise BuildError(summary, *rejected, fix=_install(toolkit))
    for reason in rejected:
        reporter.warn(f"using {fitting} in place of {reason}")
    return fitting


def _objection(candidate: Compiler | Unusable, toolkit: Toolkit | None, standard: int) -> str:
    if isinstance(candidate, Unusable):
        return candidate.why
    name = f"{candidate.family} {candidate.release}"
    if candidate.release.major < _OLDEST.get(min(standard, 20), {}).get(candidate.family, 0):
        return f"{name} is too old for C++{standard}"
    if toolkit is not None and toolkit.newest_host:
        if candidate.family == "other":
            return "nvcc needs GCC or Clang"
        newest = toolkit.newest_host.get(candidate.family)
        if newest is not None and candidate.release.major > newest:
            return f"{name} is too new for nvcc {toolkit.release}, which stops at {newest}"
    return ""


def _install(toolkit: Toolkit | None) -> str:
    newest = toolkit.newest_host.get("gcc") if toolkit else None
    if newest is None:
        return "apt install g++  (or: conda install -c conda-forge gxx)"
    return f"apt install g++-{newest}  (or: conda install -c conda-forge gxx={newest})"
