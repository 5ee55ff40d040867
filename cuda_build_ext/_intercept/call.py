"""Parse a compiler's command line, and tell whether it is one compile that we understand.

Only listed options are understood. Any other could read or write a file that we don't know of.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .._toolchain.flags import (
    Option,
    Trait,
    host_options,
    parse_gcc_args,
    parse_nvcc_args,
    to_arguments,
)

_CXX_SUFFIXES = (".cpp", ".cc", ".cxx")
_MAX_RESPONSE_FILE = 1024**2  # characters

# The options that say what to make of a source, under the names by which GCC knows them.
_NVCC_SYNONYMS = {
    "--compile": "-c",
    "--device-c": "-dc",
    "--output-file": "-o",
    "--x": "-x",
    "--generate-dependencies-with-compile": "-MD",
    "--generate-nonsystem-dependencies-with-compile": "-MMD",
    "--generate-dependency-targets": "-MP",
    "--dependency-output": "-MF",
    "--dependency-target-name": "-MT",
}
_SWITCHES = ("-c", "-dc", "-MD", "-MMD", "-MP")
_WITH_VALUE = ("-o", "-x", "-MF", "-MT", "-MQ")

# Besides the fast path's options, these are known to change nothing but the object.
_ALSO_FOR_GCC = re.compile(
    r"-g(?:3|gdb\d?|dwarf-\d)|-f(?:no-)?(?:lto(?:=\w+)?|fat-lto-objects|exceptions|color-diagnostics"
    r"|(?:tree|ipa|loop|inline|strict)-[a-z-]+|sanitize=[a-z,-]+)|-m[\w.=+-]+|-stdlib=\S+"
    r"|-Xassembler --noexecstack"
)
_ALSO_FOR_NVCC = re.compile(r"-G|--device-debug|-X(?:ptxas|fatbin) [\w=, -]+|--machine=64")
_WRITES_A_FILE = re.compile(r"-fdiagnostics-.*(?:-file|-output)")
# Repairs and advice read the compiler's messages, which these options would colour.
_COLOURS = re.compile(r"-fdiagnostics-color.*|-fcolor-diagnostics")

# The directories and files in which CMake, Meson and Autoconf test a compiler.
_PROBE = re.compile(r"CMakeScratch|CMakeTmp|CompilerId|cmTC_|meson-private|\bconftest\b")
_PLAIN_ARGUMENT = r"""(?:-I|-isystem=?)?"[^"\\]*"|[^\s"'\\]+"""


class DepfileRequest(NamedTuple):
    """The list of headers that a caller wants, as a rule for make."""

    path: str
    targets: tuple[str, ...]  # as they are to be written
    has_system_headers: bool
    has_phony_targets: bool


class CompileCall(NamedTuple):
    """A request to compile one source to one object. Its paths are as the caller spelled them."""

    compiler: str
    is_cuda: bool
    source: str
    flags: tuple[str, ...]  # without those for the mode, the output and the depfile
    output: str
    depfile: DepfileRequest | None

    @property
    def options(self) -> list[Option]:
        """All its options. nvcc's come before those that it hands to the host compiler."""
        if not self.is_cuda:
            return parse_gcc_args(self.flags)
        own = parse_nvcc_args(self.flags)
        return [*own, *host_options(own)]


def is_nvcc(compiler: str) -> bool:
    """Return whether a compiler takes nvcc's options, going by its name."""
    return os.path.basename(compiler).startswith("nvcc")


def is_probe(arguments: Sequence[str], directory: str) -> bool:
    """Return whether a build system makes this call to learn what the compiler can do."""
    paths = [argument for argument in arguments if not argument.startswith("-")]
    return any(map(_PROBE.search, (directory, *paths)))


def full_arguments(
    compiler: str, arguments: Sequence[str], variables: Mapping[str, str]
) -> list[str] | None:
    """Return the arguments with those from response files and from nvcc's variables.

    Return None if a response file can't be read, or if its quoting could be read in two ways.
    """
    try:
        if not is_nvcc(compiler):
            return list(_expand_for_gcc(arguments))
        # nvcc splits these variables at blanks, and ignores quotes.
        before = variables.get("NVCC_PREPEND_FLAGS", "").split()
        after = variables.get("NVCC_APPEND_FLAGS", "").split()
        return list(_expand_for_nvcc([*before, *arguments, *after]))
    except (OSError, ValueError):
        return None


def _expand_for_gcc(arguments: Sequence[str]) -> Iterator[str]:
    for argument in arguments:
        if argument.startswith("@"):
            yield from _read_response_file(argument[1:])
        else:
            yield argument


def _expand_for_nvcc(arguments: Sequence[str]) -> Iterator[str]:
    for option in parse_nvcc_args(arguments):
        if option.name == "-optf":
            for path in option.value.split(","):
                yield from _read_response_file(path)
        else:
            yield from option.arguments


def _read_response_file(path: str) -> list[str]:
    """Return a response file's arguments. It may quote whole paths, and name no further file."""
    if not os.path.isfile(path):  # what we read from a pipe would be lost to the compiler
        raise ValueError(path)
    with open(path, encoding="utf-8") as file:
        text = file.read(_MAX_RESPONSE_FILE)
    is_plain = re.fullmatch(rf"\s*(?:(?:{_PLAIN_ARGUMENT})(?:\s+|\Z))*", text)
    is_nested = re.search(r"(?:^|\s)(?:@|-optf|--options-file)", text)
    if len(text) == _MAX_RESPONSE_FILE or is_nested or not is_plain:
        raise ValueError(path)
    return [argument.replace('"', "") for argument in re.findall(_PLAIN_ARGUMENT, text)]


def parse_compile(compiler: str, arguments: Sequence[str]) -> CompileCall | None:
    """Return the compile that `full_arguments` ask for, or None if they aren't understood."""
    is_cuda = is_nvcc(compiler)
    if "" in arguments:
        return None
    # nvcc's shell would expand these, and no cache key would hold the result.
    if is_cuda and any(re.search(r"[$`]", argument) for argument in arguments):
        return None
    parsed = parse_nvcc_args(arguments) if is_cuda else parse_gcc_args(arguments)
    given, sources, options = _sort_options(parsed, is_cuda)
    is_compile = "-c" in given or (is_cuda and "-dc" in given)
    if not is_compile or len(sources) != 1 or not _are_understood(options, is_cuda):
        return None
    (source,) = sources
    if not _has_our_language(source, given.get("-x"), is_cuda):
        return None
    outputs = given.get("-o") or [os.path.splitext(os.path.basename(source))[0] + ".o"]
    if len(outputs) != 1 or any(value in ("", "-") for value in (*outputs, *given.get("-MF", ()))):
        return None
    depfile = None
    if "-MD" in given or "-MMD" in given:
        depfile = _depfile_request(given, outputs[0])
    elif not given.keys().isdisjoint(("-MF", "-MT", "-MQ", "-MP")):
        return None
    flags = to_arguments(option for option in options if not _COLOURS.fullmatch(option.name))
    if "-dc" in given:
        flags += ("-rdc=true",)
    return CompileCall(compiler, is_cuda, source, flags, outputs[0], depfile)


def _sort_options(
    parsed: Sequence[Option], is_cuda: bool
) -> tuple[dict[str, list[str]], list[str], list[Option]]:
    """Return the values of the options that say what to make, the inputs, and the other options."""
    given: dict[str, list[str]] = {}
    sources, others = [], []
    remaining = iter(parsed)
    for option in remaining:
        name, value = _name_and_value(option, is_cuda)
        if name in _SWITCHES and not value:
            given[name] = []
        elif name in _WITH_VALUE:
            if not value:
                following = next(remaining, None)
                if following and not following.name.startswith("-"):
                    value = following.name
            given.setdefault(name, []).append(value)
        elif option.name.startswith("-"):
            others.append(option)
        else:
            sources.append(option.name)
    return given, sources, others


def _name_and_value(option: Option, is_cuda: bool) -> tuple[str, str]:
    """Name an option that says what to make as GCC does. Any other gets a name that isn't used."""
    if is_cuda:
        name, _, value = option.name.partition("=")
        return ("" if name == "-MQ" else _NVCC_SYNONYMS.get(name, name)), value
    if option.name == "-dc" or option.arguments[0] == "-Xpreprocessor":
        return "", ""
    if option.name.startswith("-o"):
        return "-o", option.name[2:]
    return option.name, option.value


def _are_understood(options: Sequence[Option], is_cuda: bool) -> bool:
    if not is_cuda:
        return all(map(_is_understood_by_gcc, options))
    forwards_unknown = any("forward-unknown-to-host-compiler" in each.name for each in options)
    for option in options:
        if _is_listed(option, _ALSO_FOR_NVCC):
            continue
        # nvcc has a few options that start with -f or -W itself, and none of them writes a file.
        is_for_host = forwards_unknown and option.name.startswith(("-f", "-W", "-pthread"))
        if not (is_for_host and all(map(_is_understood_by_gcc, parse_gcc_args(option.arguments)))):
            return False
    return all(map(_is_understood_by_gcc, host_options(options)))


def _is_understood_by_gcc(option: Option) -> bool:
    return _is_listed(option, _ALSO_FOR_GCC) and not _WRITES_A_FILE.match(option.name)


def _is_listed(option: Option, also: re.Pattern[str]) -> bool:
    if Trait.UNTRACKED in option.traits:
        return False
    spelled = f"{option.name} {option.value}".strip()
    return Trait.FAST in option.traits or also.fullmatch(spelled) is not None


def _has_our_language(source: str, languages: list[str] | None, is_cuda: bool) -> bool:
    """Return whether nvcc would take a source for CUDA, or the other compilers for C++."""
    if not is_cuda:  # nvcc gives its host compiler `-x`, so its own calls are never taken
        return languages is None and source.endswith(_CXX_SUFFIXES)
    if languages is None:
        return source.endswith(".cu")
    return set(languages) == {"cu"}


def _depfile_request(given: Mapping[str, list[str]], output: str) -> DepfileRequest:
    paths = given.get("-MF") or [os.path.splitext(output)[0] + ".d"]
    targets = [*given.get("-MT", ()), *map(quoted_for_make, given.get("-MQ", ()))]
    return DepfileRequest(
        paths[-1],
        tuple(targets or [quoted_for_make(output)]),
        has_system_headers="-MMD" not in given,
        has_phony_targets="-MP" in given,
    )


def quoted_for_make(path: str) -> str:
    """Spell a path as compilers do in a depfile."""
    return re.sub(r"([ \t#])", r"\\\1", path).replace("$", "$$")
