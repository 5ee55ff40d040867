"""Change compile and link commands as repairs say."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from .._model.nvcc_args import nvcc_would_mangle
from .._model.plan import CompileCommand, LinkCommand
from .table import REPAIRS, Repair

_INCLUDE = Path(__file__).with_name("include")


def repaired_compile(command: CompileCommand, repairs: Collection[Repair]) -> CompileCommand:
    """Apply repairs in the table's order, so that the order of the errors doesn't matter."""
    if not repairs:
        return command
    ordered = [repair for repair in REPAIRS.values() if repair in repairs]
    forced = [header for repair in ordered for header in repair.includes]
    has_own = any(header.startswith("repairs/") for header in forced)
    names = dict.fromkeys(filter(None, ("forced" * has_own, *(r.folder for r in ordered))))
    search = tuple(flag for name in names for flag in ("-isystem", str(_INCLUDE / name)))
    is_mangled = command.toolkit is not None and any(map(nvcc_would_mangle, search))
    own = command.at_own_standard
    return replace(
        command,
        flags=(
            *(flag for header in forced for flag in ("-include", header)),
            *_without_dropped(command.flags, ordered),
            *(f"-D{define}" for repair in ordered for define in repair.defines),
            *(f for r in ordered for f in _own_flags(r, command)),
            *(() if is_mangled else search),
        ),
        verbatim_flags=(*command.verbatim_flags, *(search if is_mangled else ())),
        at_own_standard=own and repaired_compile(own, repairs),
    )


def _own_flags(repair: Repair, command: CompileCommand) -> tuple[str, ...]:
    if command.toolkit is None:
        return repair.cxx_flags
    return repair.cuda_13_flags if command.toolkit.release.major >= 13 else ()


def repaired_link(command: LinkCommand, repairs: Collection[Repair]) -> LinkCommand:
    return replace(
        command,
        leading_flags=_without_dropped(command.leading_flags, repairs),
        trailing_flags=_without_dropped(command.trailing_flags, repairs),
    )


def _without_dropped(flags: Sequence[str], repairs: Collection[Repair]) -> tuple[str, ...]:
    patterns = [repair.drops for repair in repairs if repair.drops]
    return tuple(flag for flag in flags if not any(re.fullmatch(p, flag) for p in patterns))
