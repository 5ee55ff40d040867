"""The step that links an extension, with its device link if it has one.

Workers import this module, so it must stay quick to import, and need only the standard library.
"""

from __future__ import annotations

import contextlib
import os
import re
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._binary import empty_module
from .._binary.elf import SHT_SYMTAB, read_elf
from .._errors import BuildError
from .._plan.commands import ExtensionPlan
from .._toolchain.flags import nvcc_would_mangle, parse_gcc_args, to_arguments
from .compile import response_file
from .scheduler.step import CommandRunner

# Linux allows at least 128 KiB for a whole command, and that much for one that a shell is given.
MAX_COMMAND = 120 * 1024


def trace_file(output: str) -> str:
    """Return the path at which the link step lists the files that the linker opened."""
    return output + ".trace"


def link(
    extension: ExtensionPlan, objects: Sequence[str], output: str, runner: CommandRunner
) -> None:
    """Link these objects into `output`, after a device link if the extension has one."""
    command = extension.link
    if command.device_link_flags is not None and extension.toolkit is not None:
        linked = output + ".dlink.o"
        runner.run(
            device_link_argv(extension.toolkit.nvcc, objects, command.device_link_flags, linked)
        )
        objects = [*objects, linked]
    objects = [*objects, *_record_objects(extension, objects, output, runner)]
    arguments = [*command.leading_flags, *objects, *command.trailing_flags, "-o", output, "-Wl,-t"]
    if _is_too_long(arguments):
        arguments = [response_file(Path(output + ".rsp"), arguments)]
    trace = runner.run([command.linker.path, *arguments], capture=True)
    Path(trace_file(output)).write_bytes(trace)


def device_link_argv(
    nvcc: str, objects: Sequence[str], flags: Sequence[str], output: str
) -> list[str]:
    """Return the command of a device link. Any further files that it needs go beside `output`."""
    flags = [_through_symlink(flag, f"{output}.{number}") for number, flag in enumerate(flags)]
    if _is_too_long([*objects, *flags]):
        # nvcc would put the objects into one shell command. nvlink can read their names itself.
        Path(output + ".rsp").write_text("\n".join(objects[1:]))
        objects = [objects[0], "-Xnvlink", f"--options-file={output}.rsp"]
    return [nvcc, *objects, *flags, "--objdir-as-tempdir", "-o", output]


def _is_too_long(arguments: Sequence[str]) -> bool:
    return sum(len(argument) + 3 for argument in arguments) > MAX_COMMAND


def _through_symlink(flag: str, link: str) -> str:
    """Return the flag. If it is a `-L` that nvcc would mangle, point it at a new symlink `link`."""
    if not (flag.startswith("-L") and nvcc_would_mangle(flag)):
        return flag
    if not os.path.lexists(link):
        os.symlink(os.path.abspath(flag[2:]), link)
    return f"-L{link}"


_CHOOSES_MACHINE = re.compile(r"-m|-B|--sysroot|--?target|--gcc-|-fcf-protection")


def machine_flags(extension: ExtensionPlan) -> tuple[str, ...]:
    """Return the link's flags with which a source of our own must be compiled to join it."""
    # Its other flags may force a header in, or put the temporary directory into the object.
    options = parse_gcc_args(extension.link.leading_flags)
    return to_arguments(option for option in options if _CHOOSES_MACHINE.match(option.name))


def _record_objects(
    extension: ExtensionPlan, objects: Sequence[str], output: str, runner: CommandRunner
) -> list[str]:
    """Compile an object with the build record, and with an empty module if one is needed.

    Return its path in a list, which is empty for an extension that doesn't use torch.
    """
    if extension.record is None:
        return []
    record = replace(extension.record, repairs=extension.repairs)
    text = f'#ident "{record.to_comment()}"\n'
    name = extension.name.rpartition(".")[2]
    if extension.is_module and name.isascii() and _only_registers_operators(objects):
        text += empty_module.source(name)
    source = Path(f"{output}.record", "record.cpp")
    record_object = f"{output}.record.o"
    source.parent.mkdir(exist_ok=True)
    source.write_text(text, encoding="ascii")
    flags = [*machine_flags(extension), "-w", "-fPIC"]
    flags += [f"-I{sysconfig.get_path(kind)}" for kind in ("include", "platinclude")]
    runner.run([extension.link.linker.path, *flags, "-c", str(source), "-o", record_object])
    return [record_object]


def _only_registers_operators(objects: Sequence[str]) -> bool:
    """Return whether the objects register operators with torch, and define no Python module."""
    names = []
    for path in objects:
        with contextlib.suppress(BuildError):  # Clang's objects for LTO aren't ELF files
            names += [symbol.name for symbol in read_elf(path).symbols(SHT_SYMTAB)]
    return empty_module.is_wanted_by(names)
