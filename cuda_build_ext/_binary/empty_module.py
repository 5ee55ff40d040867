"""The empty Python module that lets a library which only registers operators be imported.

Workers import this module, so it must stay quick to import, and need only the standard library.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from .elf import STB_WEAK, read_elf
from .pe import is_pe, open_pe

# The constructor of `torch::Library`, as GCC and MSVC name it, and its kin in the stable ABI.
_REGISTERS_OPERATORS = re.compile(
    r"_ZN5torch7LibraryC|\?\?0Library@torch@@|aoti_torch_library_init"
)
_WINDOWS_MARK = "cuda_build_ext_empty_module"
# Both symbols are weak: the project may have its own module in a library that it links, and a C++
# program that has no Python may load this library too. Windows has no weak exports, so there a
# further export tells this module from a project's own.
_SOURCE = """
#if __has_include(<Python.h>)
#include <Python.h>
#ifdef _WIN32
extern "C" __declspec(dllexport) void MARK(void) {}
#define WEAK_MODULE
#else
#pragma weak PyModuleDef_Init
#define WEAK_MODULE __attribute__((weak))
#endif
static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, 0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "NAME", 0, 0, 0, slots};
PyMODINIT_FUNC WEAK_MODULE PyInit_NAME(void) { return PyModuleDef_Init(&definition); }
#endif
"""


def source(name: str) -> str:
    """Return the C++ source of an empty module with this name, which has no dots."""
    return _SOURCE.replace("MARK", _WINDOWS_MARK).replace("NAME", name)


def is_wanted_by(symbols: Collection[str]) -> bool:
    """Return whether code with these symbols registers operators, and defines no Python module."""
    if any(name.startswith("PyInit_") for name in symbols):
        return False
    return any(map(_REGISTERS_OPERATORS.match, symbols))


def dynamic_symbols(library: str) -> list[str]:
    """List the names that a linked library imports or exports. Raises `BuildError`."""
    if not is_pe(library):
        return [symbol.name for symbol in read_elf(library).symbols()]
    with open_pe(library) as file:
        return [*file.exports(), *(name for names in file.imports().values() for name in names)]


def module_kind(library: str, name: str) -> str | None:
    """Return "own" or "empty" for the Python module that a library defines, or else None."""
    init_function = f"PyInit_{name}"
    if is_pe(library):
        with open_pe(library) as file:
            exports = file.exports()
        if init_function not in exports:
            return None
        return "empty" if _WINDOWS_MARK in exports else "own"
    for symbol in read_elf(library).symbols():
        if symbol.name == init_function and symbol.section:
            return "empty" if symbol.binding == STB_WEAK else "own"
    return None
