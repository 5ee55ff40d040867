"""Find the C and C++ compilers, and run each to learn its version and its directories."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .._environment import Environment
from .._files import replacing
from .._process import run_capture
from .._version import Version
from .flags import nvcc_would_mangle
from .locations import conda_prefixes, find_executables, is_compiler_cache, search_path

# The macros with the major and the minor version. Clang defines GCC's too, so it comes first.
_VERSION_MACROS = {
    "clang": ("__clang_major__", "__clang_minor__"),
    "gcc": ("__GNUC__", "__GNUC_MINOR__"),
}
# These compilers define GCC's or Clang's macros, but nvcc doesn't treat them as either.
_IMITATOR_MACROS = ("__INTEL_COMPILER", "__INTEL_LLVM_COMPILER", "__NVCOMPILER")
_COMPILER_NAME = re.compile(r"(?:.*-)?(?:g?cc|[gc]\+\+|clang(?:\+\+)?)(?:-[\d.]+)?")


@dataclass(frozen=True)
class Compiler:
    """A C or C++ compiler that works, with the directories that it searches by default."""

    path: str
    family: str  # "gcc", "clang" or "other"
    version: Version
    origin: str  # how it was found, such as "CXX"
    flags: tuple[str, ...] = ()  # from a value such as CXX="g++ -m64"
    include_dirs: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    executables: tuple[str, ...] = ()  # the files whose contents are its identity

    def __str__(self) -> str:
        return f"{self.family} {self.version} ({self.path})"


@dataclass(frozen=True)
class Unusable:
    """A toolkit, compiler or launcher that was named or found, and doesn't work."""

    path: str
    origin: str
    why: str


class CompilerCommand(NamedTuple):
    """A value such as `nice -n 5 g++ -m64`, split into its wrapper, its compiler and its flags."""

    wrapper: tuple[str, ...]
    compiler: str
    flags: tuple[str, ...]


def split_command(arguments: Sequence[str]) -> CompilerCommand:
    """Split a command that isn't empty into its wrapper, its compiler and its flags."""
    index = _compiler_index(arguments)
    return CompilerCommand(
        tuple(arguments[:index]), arguments[index], tuple(arguments[index + 1 :])
    )


def _compiler_index(arguments: Sequence[str]) -> int:
    """Find the first argument with a compiler's name, or else the last before the first flag."""
    previous = ""
    for index, argument in enumerate(arguments):
        is_value = "=" in argument or previous in ("-x", "-B", "-I", "-L")
        if not (is_value or argument.startswith("-")):
            if _COMPILER_NAME.fullmatch(os.path.basename(argument)):
                return index
        previous = argument
    for index, argument in enumerate(arguments):
        if argument.startswith(("-", "@")):
            return max(index - 1, 0)
    return len(arguments) - 1


def installed(environment: Environment, toolkit_root: str | None) -> Iterator[str]:
    """Yield the path of the default C++ compiler, and then those of the others, newest first."""
    seen = set()
    for path in _candidates(environment, toolkit_root):
        real = os.path.realpath(path)
        if real not in seen and not is_compiler_cache(path):
            seen.add(real)
            yield path


def _candidates(environment: Environment, toolkit_root: str | None) -> Iterator[str]:
    """Yield every path that may be a C++ compiler, with duplicates."""
    for name in ("c++", "g++"):
        yield from find_executables(name, environment)
    directories = search_path(environment)
    if toolkit_root:
        directories.append(os.path.join(toolkit_root, "bin"))
    directories += [os.path.join(prefix, "bin") for prefix in conda_prefixes(environment)]
    for pattern in ("g++-[0-9]*", "*-conda-linux-gnu-g++", "clang++", "clang++-[0-9]*"):
        paths = []
        for directory in directories:
            paths += glob.glob(f"{glob.escape(directory)}/{pattern}")
        yield from sorted(paths, key=_version_in_name, reverse=True)
    yield from sorted(glob.glob("/opt/rh/*toolset-*/root/usr/bin/g++"), reverse=True)


def _version_in_name(path: str) -> int:
    """Return the 12 of `g++-12`, or 0 for a name with no version."""
    found = re.search(r"-(\d+)[.\d]*$", path)
    return int(found[1]) if found else 0


def describe(
    environment: Environment,
    script_directories: Callable[[], Iterable[str]],
    command: Sequence[str],
    origin: str,
    language: str,
) -> Compiler | Unusable:
    """Run a compiler to find out what it is. `command` is a value such as `CXX`, once split.

    nvcc takes its host compiler as one path, so a compiler with a wrapper is run through a script
    in one of `script_directories`.
    """

    def unusable(why: str) -> Unusable:
        return Unusable(" ".join(command), origin, why)

    wrapper, name, flags = split_command(command)
    wrapper = _effective_wrapper(wrapper)
    found = _resolve(wrapper[0] if wrapper else name, environment)
    if not found:
        return unusable("there is no such executable")
    path = found[0]
    wrapped_files = []
    if wrapper:
        # Compilers run in other directories too, so a relative path would be lost.
        arguments = [path, *map(_absolute_if_file, (*wrapper[1:], name))]
        wrapped_files = _files_named_in(arguments, environment)
        script = wrapper_script(arguments, script_directories())
        if script is None:
            return unusable("there is no directory for a script that starts it")
        path = script

    argv = [path, *flags]
    result = run_capture([*argv, "-E", "-dM", "-v", "-x", language, os.devnull], environment)
    if not result.ok:
        return unusable(f"it can't compile {language.upper()}: {result.last_line}")
    identity = _family_and_version(result.text)
    if identity is None:
        return unusable("it is neither GCC nor Clang")
    family, version = identity
    return Compiler(
        path=path,
        family=family,
        version=version,
        origin=origin,
        flags=flags,
        include_dirs=_include_dirs(result.text),
        library_dirs=_library_dirs(result.text),
        executables=(*_executables(argv, result.text, environment), *wrapped_files),
    )


def _effective_wrapper(wrapper: Sequence[str]) -> tuple[str, ...]:
    """Return the wrapper to run, without any compiler cache. It is empty if none is needed."""
    arguments = tuple(argument for argument in wrapper if not is_compiler_cache(argument))
    if arguments and "=" in arguments[0]:  # an assignment, which a Makefile's shell would take
        return ("env", *arguments)
    if len(arguments) == 1 and os.path.basename(arguments[0]) == "env":
        return ()
    return arguments


def _resolve(name: str, environment: Environment) -> list[str]:
    """List the executables that a name may mean, passing over links to a compiler cache."""
    if os.sep in name and os.path.isdir(name):  # -ccbin may name the compiler's directory
        name = os.path.join(name, "g++")
    found = find_executables(name, environment)
    if not found and is_compiler_cache(name):
        return find_executables(os.path.basename(name), environment)
    return found


def _absolute_if_file(argument: str) -> str:
    return os.path.abspath(argument) if os.path.isfile(argument) else argument


def _files_named_in(arguments: Iterable[str], environment: Environment) -> list[str]:
    """List the real paths of the files and executables that a wrapper's arguments name."""
    paths = []
    for argument in arguments:
        if os.path.isfile(argument):
            paths.append(argument)
        else:
            paths += find_executables(argument, environment)[:1]
    return [os.path.realpath(path) for path in paths]


def _family_and_version(output: str) -> tuple[str, Version] | None:
    """Identify a compiler by its predefined macros. Return None unless it is like GCC or Clang."""
    macros = dict(re.findall(r"^#define (\w+) (\d+)$", output, re.MULTILINE))
    is_imitator = any(name in macros for name in _IMITATOR_MACROS)
    for family, (major, minor) in _VERSION_MACROS.items():
        if major in macros:
            version = Version(int(macros[major]), int(macros.get(minor, 0)))
            return ("other" if is_imitator else family), version
    return None


def _include_dirs(output: str) -> tuple[str, ...]:
    """Read the default include directories. Missing ones count, as a header could appear there."""
    listed = re.search(r'(?s)#include "\.\.\." search starts here:\n(.*?)End of search', output)
    found = re.findall(r"^ (.+)$", listed[1], re.MULTILINE) if listed else []
    found += re.findall(r'^ignoring nonexistent directory "(.*)"$', output, re.MULTILINE)
    return tuple(found)


def _library_dirs(output: str) -> tuple[str, ...]:
    """Read the compiler's library directories, and add those that the linker searches itself."""
    found = re.search(r"^LIBRARY_PATH=(.*)$", output, re.MULTILINE)
    directories = found[1].split(os.pathsep) if found else []
    return (*directories, "/usr/local/lib", "/usr/local/lib64", "/usr/lib", "/usr/lib64")


def _executables(argv: Sequence[str], output: str, environment: Environment) -> tuple[str, ...]:
    """List the files that identify a compiler: its driver, compiler proper, `as` and `ld`."""
    # The driver's -v output names the compiler proper, even behind a wrapper script.
    names = [argv[0], *re.findall(r'^ "?(/[^"\n]*?)"? (?:-E|-cc1) ', output, re.MULTILINE)]
    for tool in ("as", "ld"):
        names.append(run_capture([*argv, f"-print-prog-name={tool}"], environment).last_line)
    paths = []
    for name in names:
        paths += find_executables(name, environment)[:1]
    return tuple(dict.fromkeys(map(os.path.realpath, paths)))


def wrapper_script(
    command: Sequence[str], directories: Iterable[str], name: str = ""
) -> str | None:
    """Write a script that runs `command`, into the first directory from which it can be run.

    Its path reaches nvcc's flags and so the cache key, and therefore depends only on the command.
    Without a `name`, it is named after the compiler, which is the command's last argument.
    """
    text = os.fsencode(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    digest = hashlib.sha256(text).hexdigest()[:24]
    for directory in directories:
        path = Path(directory, digest, name or os.path.basename(command[-1]))
        with contextlib.suppress(OSError):
            _write_script(path, text)
            if os.access(path, os.X_OK) and not nvcc_would_mangle(str(path)):
                return str(path)
    return None


def _write_script(path: Path, text: bytes) -> None:
    """Write a script atomically. If it exists, only mark it as used, so that pruning spares it."""
    if path.is_file() and path.read_bytes() == text:
        os.utime(path)
        return
    path.parent.mkdir(mode=0o755, exist_ok=True)
    with replacing(path, 0o755) as staged:
        staged.write_bytes(text)
        staged.chmod(0o755)
