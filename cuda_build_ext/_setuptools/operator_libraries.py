"""Make a library of operators importable when setuptools links it, as our own link does."""

from __future__ import annotations

import copy
import os
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import _patches
from .._binary import empty_module
from .._errors import BuildError


def adding_empty_modules(compiler: Any) -> _patches.Patch:
    """Inside this block, link an empty module into each library that only registers operators.

    Only the linked library tells whether it needs one, as MSVC's objects have a private format.
    Such a library is therefore linked twice.
    """
    link = compiler.link_shared_object

    def link_with_module(objects: Sequence[str], output: str, *args: Any, **kwargs: Any) -> None:
        link(objects, output, *args, **kwargs)
        name = os.path.basename(output).partition(".")[0]
        if objects and name.isascii() and name.isidentifier() and _lacks_module(output):
            module = _compile_module(compiler, name, os.path.dirname(objects[0]))
            os.unlink(output)  # or else setuptools may take it for up to date
            link([*objects, module], output, *args, **kwargs)

    return _patches.shared_object_linker(compiler, link_with_module)


def _lacks_module(library: str) -> bool:
    try:
        return empty_module.is_wanted_by(empty_module.dynamic_symbols(library))
    except (BuildError, OSError):  # it is for macOS, or a project's own link has put it elsewhere
        return False


def _compile_module(compiler: Any, name: str, directory: str) -> str:
    """Compile an empty module in a directory, and return the path of its object."""
    source = Path(directory, f"{name}_empty_module.cpp")
    source.write_text(empty_module.source(name), encoding="ascii")
    # The methods that torch's builder and the project have replaced expect an extension's flags.
    plain = copy.copy(compiler)
    for attribute, value in vars(compiler).items():
        if callable(value):
            delattr(plain, attribute)
    # setuptools would repeat the source's whole path below the directory, and Windows limits that.
    built = str(source.with_suffix(plain.obj_extension))
    plain.object_filenames = lambda *_, **__: [built]
    macros: list[tuple[str, str]] = []
    if sys.platform == "win32" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
        # Otherwise Python.h links one version's DLL, even into an abi3 library.
        macros.append(("Py_LIMITED_API", "0x03090000"))
    plain.compile([str(source)], macros=macros)
    return built
