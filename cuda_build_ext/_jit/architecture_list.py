"""Keep a program's own `TORCH_CUDA_ARCH_LIST` from leaving the user's GPUs without code."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from .._environment import Environment
from .._errors import SettingError
from .machine import Capability

if TYPE_CHECKING:
    from .._toolchain.architectures import Arch

_VARIABLE = "TORCH_CUDA_ARCH_LIST"


def with_users_gpus(environment: Environment, gpus: Callable[[], list[Capability]]) -> Environment:
    """Return the variables for a load, after the program may have overwritten the user's list.

    The program's list is kept, since people narrow a Docker image's that way, and the visible GPUs
    are added. A library blanks the list to build for the GPUs, so with none the user's list counts.
    """
    if _VARIABLE not in environment.variables:
        return environment
    listed, inherited = environment.get(_VARIABLE), _inherited_list()
    if listed == inherited:
        return environment
    if listed is None:
        listed = None if gpus() else inherited
    elif gpus() and runs_on(listed, gpus()) is False:
        listed += ";native"
    return replace(environment, variables={**environment.variables, _VARIABLE: listed or ""})


def runs_on(archs: str, gpus: Iterable[Capability]) -> bool | None:
    """Return whether a list has code for all these GPUs, or None if only a build can tell."""
    from .._toolchain.architectures import Arch, any_can_run

    built = spelled_out(archs)
    if built is None:
        return None
    return all(any_can_run(built, Arch(*gpu)) for gpu in gpus)


def spelled_out(archs: str) -> list[Arch] | None:
    """Return a list's architectures, or None if it has a keyword or a mistake."""
    from .._toolchain.architectures import ArchList

    try:
        typed = ArchList.parse(archs)
    except SettingError:
        return None
    return None if typed.keywords else typed.named


def _inherited_list() -> str | None:
    """Return the list that this process started with. psutil is too slow to import here."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        return None
    return Environment(dict(entry.partition("=")[::2] for entry in entries)).get(_VARIABLE)
