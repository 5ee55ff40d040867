"""The object that each link adds: the build record, and a module for a library of operators."""

from __future__ import annotations

import contextlib
import re
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._model.errors import BuildError
from .._model.gcc_args import parse_gcc_args, to_arguments
from .._model.plan import ExtensionPlan
from .._probe.elf import SHT_SYMTAB, read_elf
from .runner import CommandRunner

_REGISTERS_OPERATORS = re.compile(r"_ZN5torch7LibraryC|aoti_torch_library_init")
_CHOOSES_MACHINE = re.compile(r"-m|-B|--sysroot|--?target|--gcc-|-fcf-protection")
# Both symbols are weak: the project may have its own module in a library that it links, and a C++
# program that has no Python may load this library too.
_MODULE = """
#if __has_include(<Python.h>)
#include <Python.h>
#pragma weak PyModuleDef_Init
static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, 0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "NAME", 0, 0, 0, slots};
PyMODINIT_FUNC __attribute__((weak)) PyInit_NAME(void) { return PyModuleDef_Init(&definition); }
#endif
"""


def added_objects(
    extension: ExtensionPlan, objects: Sequence[str], output: str, runner: CommandRunner
) -> list[str]:
    """Compile the addition beside `output`. An extension that doesn't use torch gets none."""
    if extension.record is None:
        return []
    text = f'#ident "{replace(extension.record, repairs=extension.repairs).to_comment()}"\n'
    name = extension.name.rpartition(".")[2]
    if extension.is_module and name.isascii() and _only_registers_operators(objects):
        text += _MODULE.replace("NAME", name)
    source, made = Path(f"{output}.record", "record.cpp"), f"{output}.record.o"
    source.parent.mkdir(exist_ok=True)
    source.write_text(text, encoding="ascii")
    # The link's other flags may force a header in, or put the temporary folder into the object.
    options = parse_gcc_args(extension.link.leading_flags)
    flags = [*to_arguments(o for o in options if _CHOOSES_MACHINE.match(o.name)), "-w", "-fPIC"]
    flags += [f"-I{sysconfig.get_path(kind)}" for kind in ("include", "platinclude")]
    runner.run([extension.link.linker.path, *flags, "-c", str(source), "-o", made])
    return [made]


def _only_registers_operators(objects: Sequence[str]) -> bool:
    registers = False
    for path in objects:
        with contextlib.suppress(BuildError):  # Clang's objects for LTO aren't ELF files
            names = [symbol.name for symbol in read_elf(path).symbols(SHT_SYMTAB)]
            if any(name.startswith("PyInit_") for name in names):
                return False
            registers = registers or any(map(_REGISTERS_OPERATORS.match, names))
    return registers
