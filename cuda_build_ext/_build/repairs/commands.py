"""Change compile and link commands as repairs say."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ..._plan.commands import CompileCommand, LinkCommand
from ..._toolchain.flags import nvcc_would_mangle
from .placement import place
from .table import REPAIRS, Repair

_INCLUDE = Path(__file__).with_name("include")


def repaired_compile(
    command: CompileCommand, repairs: Collection[Repair], store_header: Callable[[str], Path]
) -> CompileCommand:
    """Apply repairs in the table's order, so that the order of the errors doesn't matter.

    `store_header` writes a generated header, under a name that depends only on its text.
    """
    ordered = [repair for repair in REPAIRS.values() if repair in repairs]
    directories = [_INCLUDE / repair.directory for repair in ordered if repair.directory]
    forced: list[str] = []

    def force_generated(text: str) -> None:
        generated = store_header(text)
        directories.append(generated.parent)
        forced.append(generated.name)

    for repair in ordered:
        if repair.generate:
            force_generated(repair.generate(command))
    for repair, _, text in place(command, [repair for repair in ordered if repair.includes]):
        if any(header.startswith("repairs/") for header in repair.includes):
            directories.append(_INCLUDE / "forced")
        if text:
            force_generated(text)
        else:
            forced += repair.includes
    search_flags = []
    for directory in dict.fromkeys(directories):
        search_flags += ["-isystem", str(directory)]
    return _with_flags(command, ordered, forced, search_flags)


def changes_compile(command: CompileCommand, repair: Repair) -> bool:
    """Return whether a repair would change this command."""
    if repair.includes or repair.directory or repair.generate:
        return True
    return _with_flags(command, [repair], (), ()) != command


def _with_flags(
    command: CompileCommand,
    repairs: Sequence[Repair],
    forced_headers: Sequence[str],
    search_flags: Sequence[str],
) -> CompileCommand:
    """Return the command with the repairs' flags, and likewise its variant at its own standard."""
    flags = []
    for header in forced_headers:
        flags += ["-include", header]
    flags += _without_dropped(command.flags, repairs)
    for repair in repairs:
        flags += [f"-D{define}" for define in repair.defines]
    for repair in repairs:
        flags += _compiler_flags(repair, command)
    verbatim_flags = list(command.verbatim_flags)
    if command.toolkit is not None and any(map(nvcc_would_mangle, search_flags)):
        verbatim_flags += search_flags
    else:
        flags += search_flags
    own = command.at_own_standard
    if own is not None:
        own = _with_flags(own, repairs, forced_headers, search_flags)
    return replace(
        command, flags=tuple(flags), verbatim_flags=tuple(verbatim_flags), at_own_standard=own
    )


def _compiler_flags(repair: Repair, command: CompileCommand) -> tuple[str, ...]:
    """Return the flags that a repair has for this command's compiler."""
    if command.toolkit is None:
        return repair.cxx_flags
    return repair.cuda_13_flags if command.toolkit.release.major >= 13 else ()


def repaired_link(command: LinkCommand, repairs: Collection[Repair]) -> LinkCommand:
    """Return the link command without the arguments that the repairs drop."""
    return replace(
        command,
        leading_flags=_without_dropped(command.leading_flags, repairs),
        trailing_flags=_without_dropped(command.trailing_flags, repairs),
    )


def _without_dropped(flags: Sequence[str], repairs: Collection[Repair]) -> tuple[str, ...]:
    for repair in repairs:
        if repair.drops:
            flags = [flag for flag in flags if not re.fullmatch(repair.drops, flag)]
    return tuple(flags)
