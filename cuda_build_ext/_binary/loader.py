"""Predict what the dynamic loader would do with a binary, without loading it.

`Loader` finds libraries, `Scope` finds the symbols that none of them defines, and
`explain_undefined` says what is known about each of those.
"""

from __future__ import annotations

import ctypes
import functools
import glob
import os
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._environment import Environment
from .._errors import BuildError
from .._process import run_capture
from .._toolchain.torch_install import Framework
from . import cxx_names
from .cxx_runtime import CXX_RUNTIME
from .elf import DT_NEEDED, DT_RPATH, DT_RUNPATH, Elf, read_elf
from .hints import ANOTHER_TORCH, Diagnosis, old_cxx_runtime

# Python's own RPATH can bring another libstdc++ than the system's, such as conda's, so a child
# Python loads it and prints its path.
_PRINT_CXX_RUNTIME = """
import ctypes
ctypes.CDLL("libstdc++.so.6")
mapped = (line.split(None, 5)[5] for line in open("/proc/self/maps") if "libstdc++" in line)
print(next(mapped))
"""
# The driver's libraries are on the machine that has the GPU, which this one need not be.
_DRIVER_SYMBOLS = {"libcuda.so.1": r"cu[A-Z]", "libnvidia-ml.so.1": r"nvml[A-Z]"}
# torch loads this with RTLD_GLOBAL. Its other libraries serve only those that link to them.
_LOADED_GLOBALLY = "libtorch_global_deps.so"

_MAX_SYMBOLS_SHOWN = 20
_MAX_NAME_WIDTH = 400
_MAX_OVERLOADS = 15  # that are demangled for each undefined symbol
_NOT_DEFINED = Diagnosis(
    "it is declared, but none of the extension's sources or libraries defines it",
    "define it as it is declared, or add its source or library to the extension",
)
_ABI_FIX = (
    "compile everything with torch's ABI: remove _GLIBCXX_USE_CXX11_ABI from the project's flags "
    "and sources, and build again"
)


class Binary(NamedTuple):
    """An ELF file, and the path at which it is or will be installed."""

    path: str
    file: Elf

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


def read_binary(path: str | None) -> Binary | None:
    """Read a library. Return None if it is missing or isn't ELF, as a linker script isn't."""
    if not path:
        return None
    try:
        return Binary(path, read_elf(path))
    except (OSError, BuildError):
        return None


def run_paths(binary: Binary) -> list[str]:
    """Return the directories in a binary's RUNPATH and RPATH, with `$ORIGIN` expanded."""
    origin = os.path.dirname(binary.path)
    listed = ":".join(binary.file.dynamic_strings(DT_RUNPATH, DT_RPATH))
    directories = filter(None, listed.split(":"))
    return [re.sub(r"\$\{?ORIGIN\}?", lambda _: origin, directory) for directory in directories]


class Loader:
    """The dynamic loader's search for libraries, in a Python that has imported the framework."""

    def __init__(self, environment: Environment, framework: Framework | None) -> None:
        self.environment = environment
        # Importing the framework loads its own libraries and those of NVIDIA's wheels.
        self.framework_dirs: list[str] = []
        if framework is not None:
            site = glob.escape(os.path.dirname(framework.root))
            in_wheels = sorted(glob.glob(f"{site}/nvidia/*/lib"))
            self.framework_dirs = [*framework.library_dirs, *in_wheels]

    def find(self, name: str, directories: Sequence[str]) -> str | None:
        """Return the path of a needed library, looking in the framework and `directories` first."""
        if name == CXX_RUNTIME and self._cxx_runtime:
            return self._cxx_runtime
        library_path = (self.environment.get("LD_LIBRARY_PATH") or "").split(os.pathsep)
        python_lib = os.path.join(sys.base_prefix, "lib")
        return (
            _first_file(name, [*self.framework_dirs, *directories, *library_path, python_lib])
            or self._ldconfig_cache.get(name)
            or _first_file(name, _default_directories())
        )

    def find_in_framework(self, name: str) -> str | None:
        """Return the path of a library that comes with the framework."""
        return _first_file(name, self.framework_dirs)

    @functools.cached_property
    def _cxx_runtime(self) -> str | None:
        command = [sys.executable, "-I", "-S", "-c", _PRINT_CXX_RUNTIME]
        result = run_capture(command, self.environment)
        return result.last_line if result.ok else None

    @functools.cached_property
    def _ldconfig_cache(self) -> dict[str, str]:
        listing = run_capture(["/sbin/ldconfig", "-p"], self.environment).text
        paths: dict[str, str] = {}
        for name, path in re.findall(r"^\t(\S+) \(.*64.*\) => (.+)$", listing, re.MULTILINE):
            if name not in paths and os.path.isfile(path):  # the cache outlives a removed library
                paths[name] = path
        return paths


def _default_directories() -> list[str]:
    """Return the directories that the loader searches even if ldconfig was never run."""
    multiarch = sysconfig.get_config_var("MULTIARCH") or ""
    return [f"/lib/{multiarch}", "/lib64", f"/usr/lib/{multiarch}", "/usr/lib64"]


def _first_file(name: str, directories: Iterable[str]) -> str | None:
    paths = (os.path.join(directory, name) for directory in directories if directory)
    return next(filter(os.path.isfile, paths), None)


@dataclass(frozen=True)
class Scope:
    """Everything that can define a binary's symbols when Python imports it after the framework."""

    binary: Binary
    loader: Loader
    bundled: Mapping[str, Binary] = field(default_factory=dict)  # shipped with it, by file name
    link_dirs: Sequence[str] = ()  # for libraries that the loader finds only once installed

    def undefined(self) -> list[str]:
        """Return the symbols that nothing defines.

        Return none if a needed library is missing, since that library might define any of them.
        """
        names = [name for name in self.binary.file.required_names() if not _is_in_python(name)]
        if not names:
            return []
        for soname, library in self.libraries():
            if library is not None:
                names = [name for name in names if not library.file.defines(name)]
            elif soname in _DRIVER_SYMBOLS:
                names = [name for name in names if not re.match(_DRIVER_SYMBOLS[soname], name)]
            else:
                return []
            if not names:
                break
        return names

    def libraries(self) -> Iterator[tuple[str, Binary | None]]:
        """Yield the name and file of each library that gets loaded with it, breadth first."""
        queue = deque(_needed_by(self.binary, ()))
        if self.loader.find_in_framework(_LOADED_GLOBALLY):
            queue.append((_LOADED_GLOBALLY, ()))
        seen = set()
        while queue:
            name, directories = queue.popleft()
            if name in seen:
                continue
            seen.add(name)
            library = self._find(name, directories)
            yield name, library
            if library is not None:
                queue += _needed_by(library, directories)

    def _find(self, name: str, directories: Sequence[str]) -> Binary | None:
        library = self.bundled.get(name) or read_binary(self.loader.find(name, directories))
        for directory in self.link_dirs:
            if library is None:
                library = read_binary(os.path.join(directory, name))
        return library


def _needed_by(binary: Binary, inherited: Sequence[str]) -> list[tuple[str, Sequence[str]]]:
    """Return each library that a binary needs, with the directories to search for it first."""
    directories = (*run_paths(binary), *inherited)
    return [(name, directories) for name in binary.file.dynamic_strings(DT_NEEDED)]


def _is_in_python(name: str) -> bool:
    """Return whether this process offers the symbol to whatever it loads.

    That covers Python, be it static or in libpython, and what a program has loaded with
    RTLD_GLOBAL before a JIT build.
    """
    try:
        ctypes.pythonapi[name]
    except (AttributeError, ValueError):
        return False
    return True


class Undefined(NamedTuple):
    """A symbol that nothing defines."""

    name: str  # demangled
    why: Diagnosis
    needs_cxx11_abi: bool = False  # it has the old ABI's name, and its definition the new one's


def explain_undefined(
    scope: Scope, symbols: Sequence[str], siblings: Sequence[Binary], *, is_just_built: bool = False
) -> list[Undefined]:
    """Demangle and explain as many of these symbols as a message has room for.

    `siblings` are the binaries that are built or shipped with this one. This reads many libraries,
    so call it only after a failure.
    """
    symbols = symbols[:_MAX_SYMBOLS_SHOWN]
    linked = [library for _, library in scope.libraries() if library is not None]
    linkable = _linkable_libraries(scope)
    searched = [scope.binary, *linked, *linkable]
    overloads = {symbol: _overloads(symbol, searched) for symbol in symbols}
    to_demangle = list(symbols)
    for found in overloads.values():
        to_demangle += found
    names = cxx_names.demangled(to_demangle, scope.loader.environment)

    explained = []
    for symbol in symbols:
        undefined = _abi_mismatch(symbol, overloads[symbol], names)
        if undefined is None:
            why = _unlinked_definition(symbol, siblings, linkable)
            undefined = Undefined(names[symbol], why or _other_cause(symbol, scope, is_just_built))
        explained.append(undefined)
    return explained


def _linkable_libraries(scope: Scope) -> list[Binary]:
    """Return the libraries of the framework and of the linker's directories, and libstdc++."""
    paths: list[str | None] = []
    for directory in dict.fromkeys([*scope.loader.framework_dirs, *scope.link_dirs]):
        paths += sorted(glob.glob(f"{glob.escape(directory)}/lib*.so*"))
    paths.append(scope.loader.find(CXX_RUNTIME, ()))  # which the C compiler's link leaves out
    return list(filter(None, map(read_binary, paths)))


def _overloads(symbol: str, binaries: Sequence[Binary]) -> dict[str, Binary]:
    """Return the defined symbols that have this one's qualified name, with the binary of each."""
    parts = cxx_names.name_parts(symbol)
    if not parts:
        return {}
    mangled = "".join(f"{len(part)}{part}" for part in parts)
    found: dict[str, Binary] = {}
    for binary in binaries:
        for name in binary.file.names_containing(mangled):
            if cxx_names.name_parts(name) == parts and binary.file.defines(name):
                found.setdefault(name, binary)
                if len(found) == _MAX_OVERLOADS:
                    return found
    return found


def _abi_mismatch(
    symbol: str, overloads: Mapping[str, Binary], names: Mapping[str, str]
) -> Undefined | None:
    """Explain the symbol if one of its overloads is the same function under the other C++ ABI."""
    for other, binary in overloads.items():
        if cxx_names.differ_in_abi(names[symbol], names[other]):
            has_old_abi = "cxx11" not in symbol
            used, defined = ("old C++", "C++11") if has_old_abi else ("C++11", "old C++")
            cause = f"it has the {used} ABI, and {binary.name} defines it with the {defined} ABI"
            return Undefined(names[symbol], Diagnosis(cause, _ABI_FIX), has_old_abi)
    return None


def _unlinked_definition(
    symbol: str, siblings: Sequence[Binary], linkable: Sequence[Binary]
) -> Diagnosis | None:
    """Name the binary that defines the symbol, if there is one that isn't linked."""
    for sibling in siblings:
        if sibling.file.defines(symbol):
            return Diagnosis(
                f"{sibling.name} defines it, and isn't linked to this one",
                "add its source here too, or load that library first with RTLD_GLOBAL",
            )
    for library in linkable:
        if library.file.defines(symbol):
            link_name = library.name.removeprefix("lib").partition(".so")[0]
            return Diagnosis(
                f"{library.name} defines it, and isn't linked",
                f'add "{link_name}" to the libraries',
            )
    return None


def _other_cause(symbol: str, scope: Scope, is_just_built: bool) -> Diagnosis:
    """Explain a symbol that no library here defines: it may be from another version of one."""
    if cxx_names.is_in_torch(symbol) and not is_just_built:
        return ANOTHER_TORCH
    if cxx_names.is_in_standard_library(symbol):
        runtime = read_binary(scope.loader.find(CXX_RUNTIME, ()))
        needed = scope.binary.file.versions_needed().get(CXX_RUNTIME, ())
        if runtime is not None and not runtime.file.versions_defined().issuperset(needed):
            return old_cxx_runtime(needed, scope.binary.file)
    return _NOT_DEFINED


def undefined_symbols_error(subject: str, undefined: Sequence[Undefined], total: int) -> BuildError:
    """Return one error for a binary's `total` undefined symbols, grouped by their causes."""
    names_by_cause: dict[Diagnosis, list[str]] = {}
    for symbol in undefined:
        names_by_cause.setdefault(symbol.why, []).append(_shortened(symbol.name))
    details = []
    for why, names in names_by_cause.items():
        details += [f"undefined symbol: {name}" for name in dict.fromkeys(names)]
        details += [f"cause: {why.cause}", f"fix:  {why.fix}"]
    summary = f"{subject} can't be loaded: nothing defines {total} of its symbols"
    if total > len(undefined):
        summary += f"; the first {len(undefined)} are"
    # The last group's fix is the error's own, which `BuildError` prints.
    return BuildError(summary, *details[:-1], fix=list(names_by_cause)[-1].fix)


def _shortened(name: str) -> str:
    return name if len(name) <= _MAX_NAME_WIDTH else f"{name[:_MAX_NAME_WIDTH]}..."
