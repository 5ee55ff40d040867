"""Find the files that an extension is built from, without running a compiler.

An sdist ships `project_files`. An editable install watches `possible_inputs` if the cache has no
manifest of the build. Both err towards too many files.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from setuptools import Extension

from .._files import relative_path
from .._plan.project_flags import macro_flag
from .._toolchain.flags import (
    Option,
    Trait,
    host_options,
    parse_gcc_args,
    parse_nvcc_args,
    values_with,
)
from .._toolchain.torch_install import torch_directory
from .extension import TorchExtension, declaration_of

_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".tpp")
_SKIPPED_DIRECTORIES = ("build", "dist", "site-packages", "node_modules")
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
_INCLUDE_ANYWHERE = re.compile(rb'#[ \t]*include[ \t]*["<]([^">\n]+)')
_PATH_LIKE = re.compile(rb"[\w./+-]+")
_RESPONSE_FILE = re.compile(r"(?:^|[,=])@([^,]+)")
# The machine's own directories under a prefix. A source may name a file such as /proc/cpuinfo.
_INSTALLED_DIRECTORIES = (
    "include lib lib64 targets extras bin sbin share etc proc sys dev run".split()
)


def all_flags(extension: Extension, compiler: str | None = None) -> list[str]:
    """List the extension's macros as flags, and its flags for "cxx", "nvcc" or every compiler."""
    given: Any = extension.extra_compile_args or []
    if not isinstance(given, Mapping):
        groups = [given]
    elif compiler is None:
        groups = list(given.values())
    else:
        groups = [given.get(compiler)]
    if compiler is None:
        groups += [flags for _, flags in declaration_of(extension).source_flags]
    flags = [macro_flag(macro) for macro in extension.define_macros]
    for group in groups:
        flags += map(str, group or ())
    return flags


def options_in(flags: Sequence[str]) -> list[Option]:
    """Parse flags both as the host compiler's and as nvcc's, since a plain list goes to both."""
    for_nvcc = parse_nvcc_args(flags)
    return [*parse_gcc_args(flags), *for_nvcc, *host_options(for_nvcc)]


def with_response_files(flags: Sequence[str]) -> list[str]:
    """Return the flags, followed by the path and the flags of each response file that they name."""
    result = list(flags)
    seen: set[str] = set()
    while True:
        named = [option.value for option in options_in(result) if option.name == "-optf"]
        named += [path for flag in result for path in _RESPONSE_FILE.findall(flag)]
        paths = {path for listed in named for path in listed.split(",")} - seen
        if not paths:
            return result
        seen |= paths
        for path in sorted(paths):
            with contextlib.suppress(OSError, ValueError):  # the compiler will say what is wrong
                result += [path, *shlex.split(os.fsdecode(Path(path).read_bytes()))]


def include_directories(extension: Extension, flags: Sequence[str]) -> list[str]:
    """List the extension's include directories, and those that these flags add."""
    directories = [*extension.include_dirs, *values_with(Trait.SEARCH_PATH, options_in(flags))]
    return list(dict.fromkeys(str(directory) for directory in directories if directory))


def project_files(extension: Extension) -> list[str]:
    """List an extension's files under the current directory, as relative paths.

    They are its sources, every header beside a source or under an include directory, and every
    file that those `#include` by name, under any `#if`.
    """
    flags = all_flags(extension)
    directories = _in_project(include_directories(extension, flags))
    listed = [*extension.sources, *extension.depends]
    if isinstance(extension, TorchExtension):
        listed += extension.other_sources
    for name in values_with(Trait.FORCED_INCLUDE, options_in(flags)):
        listed += [os.path.join(directory, name) for directory in ("", *directories)]
    pending = _in_project(path for path in listed if os.path.isfile(path))
    for directory in {os.path.dirname(path) or os.curdir for path in pending}:
        beside = Path(directory).glob("*")
        pending += _in_project(path for path in beside if path.suffix in _HEADER_SUFFIXES)
    for directory in directories:
        pending += _in_project(_files_under(directory, _HEADER_SUFFIXES))

    found: set[str] = set()
    while pending:
        path = pending.pop()
        if path in found or not os.path.isfile(path):
            continue
        found.add(path)
        searched = [os.path.dirname(path), *directories]
        for name in map(os.fsdecode, _INCLUDE.findall(Path(path).read_bytes())):
            pending += _in_project(os.path.join(directory, name) for directory in searched)
    return sorted(found)


def _in_project(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Return those paths that are the project's own, relative to the current directory."""
    inside = []
    for path in map(relative_path, paths):
        parts = path.split(os.sep)
        if not os.path.isabs(path) and parts[0] != os.pardir and "site-packages" not in parts:
            inside.append(path)
    return inside


def _files_under(top: str, suffixes: tuple[str, ...]) -> Iterator[str]:
    """Yield the files with these suffixes, except in build directories and virtual environments."""
    for directory, subdirectories, names in os.walk(top):
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith(".")
            and name not in _SKIPPED_DIRECTORIES
            and not os.path.exists(os.path.join(directory, name, "pyvenv.cfg"))
        ]
        yield from (os.path.join(directory, name) for name in names if name.endswith(suffixes))


def possible_inputs(extension: Extension, flags: Sequence[str]) -> set[str]:
    """Return every file that a build with these flags may read, except the installed ones.

    They are the extension's files, the files that the flags name, and the files that any of those
    name in turn. They may lie outside the project.
    """
    options = options_in(flags)
    names = [*project_files(extension), *extension.sources, *extension.extra_objects]
    names += [option.value for option in options]
    names += _file_names_in(os.fsencode(" ".join(flags)))
    names += _static_library_names(extension, options)
    if any(str(source).endswith(".pyx") for source in extension.sources):
        names += _files_under(os.curdir, (".pxd", ".pxi"))  # `cimport` doesn't name a file
    searched = [*include_directories(extension, flags), *_library_directories(extension, options)]
    directories = [directory for directory in searched if directory and not is_installed(directory)]

    found: set[str] = set()
    pending = {(os.curdir, str(name)) for name in names}
    while pending:
        own_directory, name = pending.pop()
        for directory in (own_directory, os.curdir, *directories):
            path = os.path.join(directory, name)
            if not os.path.isfile(path) or is_installed(path):
                continue
            if os.pardir in path:  # after a link, `..` can't simply be dropped
                path = os.path.realpath(path)
            path = relative_path(path)
            if path not in found:
                found.add(path)
                named = _file_names_in(Path(path).read_bytes())
                pending.update((os.path.dirname(path), other) for other in named)
    return found


def _static_library_names(extension: Extension, options: Sequence[Option]) -> Iterator[str]:
    """Yield the file names that libraries such as `x`, `sub/x` and `:libx.a` may stand for."""
    from_flags = [option.value for option in options if option.name == "-l"]
    for library in (*extension.libraries, *from_flags):
        directory, name = os.path.split(library)
        yield os.path.join(directory, name[1:] if name.startswith(":") else f"lib{name}.a")


def _library_directories(extension: Extension, options: Sequence[Option]) -> Iterator[str]:
    """Yield the `-L` directories, including those that `-Wl,` passes on to the linker."""
    yield from map(str, extension.library_dirs)
    previous = ""
    for option in options:
        if option.name == "-L" or previous == "-L":
            yield option.value
        elif option.value.startswith(("-L", "--library-path=")):
            yield option.value.removeprefix("-L").removeprefix("--library-path=")
        previous = option.value


def _file_names_in(text: bytes) -> set[str]:
    """Return the names that a text includes, and each of its tokens that has a dot."""
    # A thin archive is the one binary file that names others. Each name ends with a slash.
    if b"\0" in text[:256] and not text.startswith(b"!<thin>"):
        return set()
    tokens = [token.rstrip(b"/") for token in _PATH_LIKE.findall(text) if b"." in token]
    return set(map(os.fsdecode, [*tokens, *_INCLUDE_ANYWHERE.findall(text)]))


def is_installed(path: str) -> bool:
    """Return whether a path belongs to the system, Python, a Python package or a CUDA toolkit."""
    parts = Path(relative_path(path)).parts
    if "site-packages" in parts or "dist-packages" in parts:
        return True
    full, project = Path(os.path.abspath(path)), Path.cwd()
    if any(full.is_relative_to(directory) for directory in _package_directories(project)):
        return True
    if os.pardir in parts and not os.path.isabs(path):  # such a path moves with the project
        return False
    return any(
        directory.name in _INSTALLED_DIRECTORIES
        and not project.is_relative_to(directory)
        and _is_install_prefix(directory.parent)
        for directory in (full, *full.parents)
    )


@functools.cache
def _package_directories(project: Path) -> list[Path]:
    """List where packages lie outside site-packages, as torch may, or after `pip --target`."""
    directories = [Path(entry) for entry in sys.path if any(Path(entry).glob("*.dist-info"))]
    torch = torch_directory()
    if torch is not None:
        directories.append(torch)
    directories = [Path(os.path.abspath(directory)) for directory in directories]
    return [directory for directory in directories if not project.is_relative_to(directory)]


@functools.cache
def _is_install_prefix(directory: Path) -> bool:
    if str(directory) in ("/", "/usr", "/usr/local", sys.prefix, sys.base_prefix):
        return True
    return os.path.exists(directory / "bin/nvcc") or os.path.exists(directory / "conda-meta")
