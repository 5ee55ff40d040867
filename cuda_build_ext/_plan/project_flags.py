"""Read and adjust a project's flags: the C++ standard, macros and paths."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from .._log import Reporter
from .._request import ExtensionSpec, is_cuda_source
from .._settings import Settings
from .._toolchain.flags import (
    Trait,
    parse_gcc_args,
    parse_nvcc_args,
    to_arguments,
)
from .._toolchain.torch_install import Framework
from .._version import Version

_STANDARD = re.compile(r"(?:^|(?<=[=, ]))(c|gnu)\+\+(\d[\da-z])(?=$|[, ])")
# The year of each standard whose name is no year. C++98 counts as older than C++03.
_STANDARD_YEARS = {"0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26, "98": -2}
_NAMES_STANDARD = re.compile(r"(?:^|[=, ])--?std[= ]")


def with_standard(flags: Iterable[str], framework: Framework, reporter: Reporter) -> list[str]:
    """Raise each `-std` to the C++ standard that the framework needs, or add one."""
    needed = framework.cxx_standard

    def raised(found: re.Match[str]) -> str:
        year = int(found[2]) if found[2].isdigit() else needed
        if _STANDARD_YEARS.get(found[2], year) >= needed:
            return found[0]
        newer = f"{found[1]}++{needed}"
        reporter.notice(f"raising -std={found[0]} to {newer}, which {framework} needs")
        return newer

    result: list[str] = []
    previous = ""
    for flag in flags:  # -std may also be inside another flag, as in -Xcompiler=-O2,-std=c++14
        if previous in ("-std", "--std") or _NAMES_STANDARD.search(flag):
            result.append(_STANDARD.sub(raised, flag))
        else:
            result.append(flag)
        previous = flag
    return with_default_standard(result, framework)


def with_default_standard(flags: list[str], framework: Framework) -> list[str]:
    """Add the framework's C++ standard to flags that name none."""
    is_named = any(re.match(r"--?std\b(?!lib)", flag) for flag in flags)
    return flags if is_named else [*flags, f"-std=c++{framework.cxx_standard}"]


def macro_flag(macro: tuple[object, ...]) -> str:
    """Spell a setuptools macro: `(name, value)`, `(name, None)`, or `(name,)` to undefine."""
    if len(macro) == 1:
        return f"-U{macro[0]}"
    return f"-D{macro[0]}" if macro[1] is None else f"-D{macro[0]}={macro[1]}"


def defined_macros(flags: Iterable[str]) -> dict[str, str]:
    """Return the last value that `-D` gives to each macro. `-DNAME` gives an empty string."""
    macros = {}
    for option in parse_gcc_args(flags):
        if option.name == "-D":
            name, _, value = option.value.partition("=")
            macros[name] = value
    return macros


def number_macro(flags: Iterable[str], name: str) -> int | None:
    """Return the value of a macro that `-D` defines as a whole number, in any of C's spellings."""
    try:
        return int(defined_macros(flags).get(name, "").strip("()").rstrip("uUlL"), 0)
    except ValueError:
        return None


def stable_abi_floor(
    sources: Iterable[str | os.PathLike[str]],
    cxx_flags: Sequence[str],
    nvcc_flags: Sequence[str],
    torch: Framework,
) -> Version | None:
    """Return the oldest torch that loads these sources, if their flags ask for the stable ABI.

    A source that doesn't ask may use all that the installed torch has.
    """
    floors = []
    for source in sources:
        flags = nvcc_flags if is_cuda_source(source) else cxx_flags
        floors.append(_requested_stable_abi(flags, torch))
    if not any(floors):
        return None
    return max(floor or torch.short_version for floor in floors)


def _requested_stable_abi(flags: Sequence[str], torch: Framework) -> Version | None:
    """Return the version of torch's stable ABI that these flags ask for, if any."""
    packed = number_macro(flags, "TORCH_TARGET_VERSION")
    if packed is not None:  # its highest byte is the major version, and the next is the minor
        return Version(packed >> 56, packed >> 48 & 0xFF)
    return torch.short_version if "TORCH_STABLE_ONLY" in defined_macros(flags) else None


def for_source(spec: ExtensionSpec, source: str) -> ExtensionSpec:
    """Return the spec as one source sees it: with that source's own flags, if it has any."""
    flags = dict(spec.source_flags).get(source)
    if flags is None:
        return spec
    if is_cuda_source(source):
        return replace(spec, nvcc_flags=flags, source_flags=())
    return replace(spec, cxx_flags=flags, source_flags=())


def with_settings(spec: ExtensionSpec, settings: Settings, cuda: Version | None) -> ExtensionSpec:
    """Add the flags that settings such as `debug` stand for. They override the project's flags."""
    source_flags = []
    for source, _ in spec.source_flags:
        alone = with_settings(for_source(spec, source), settings, cuda)
        source_flags.append(
            (source, alone.nvcc_flags if is_cuda_source(source) else alone.cxx_flags)
        )
    spec = replace(spec, source_flags=tuple(source_flags))
    cxx_flags, nvcc_flags = list(spec.cxx_flags), list(spec.nvcc_flags)
    if settings.debug:
        cxx_flags += ["-g", "-O0"]
        # nvcc refuses or warns of a second -O, and of line numbers beside -G.
        replaced = ("-O", "-lineinfo", "--generate-line-info", "-G", "-g")
        options = [option for option in parse_nvcc_args(nvcc_flags) if option.name not in replaced]
        nvcc_flags = [*to_arguments(options), "-g", "-O0", "-G"]
    elif settings.lineinfo:
        nvcc_flags.append("-lineinfo")
    if settings.resources:
        nvcc_flags.append("-Xptxas=--verbose")
    # Only CUDA 13 is sure to run on a driver that can unpack this.
    if settings.compress and cuda and cuda.major >= 13:
        nvcc_flags += ["-Xfatbin=-compress-all", "--compress-mode=size"]
    # The number is fixed, so that the binary doesn't depend on this machine's cores.
    if settings.split_compile and cuda and cuda >= Version(12, 1) and not settings.debug:
        nvcc_flags.append("--split-compile=8")
    return replace(spec, cxx_flags=tuple(cxx_flags), nvcc_flags=tuple(nvcc_flags))


def local_path(path: str, root: str) -> str:
    """Make a path inside the project relative, so that moving the project changes no output."""
    prefix = os.path.join(root, "")
    if root != os.sep and os.path.join(path, "").startswith(prefix):
        path = path[len(prefix) :].lstrip(os.sep) or os.curdir
    if path.startswith(("-", "@")):  # a compiler would take it for an option
        return os.path.join(os.curdir, path)
    return path


def local_flags(flags: Sequence[str], root: str) -> list[str]:
    """Apply `local_path` to the directories and headers that these flags name.

    The flags may be nvcc's, so they are edited in place and not rebuilt from GCC's options.
    """
    replacements = {}  # maps an option's arguments to what the last of them becomes
    for option in parse_gcc_args(flags):
        if option.name == "-L" or option.traits & (Trait.SEARCH_PATH | Trait.FORCED_INCLUDE):
            if os.path.isabs(option.value) or len(option.arguments) == 2:
                joined_name = option.arguments[-1].removesuffix(option.value)
                replacements[option.arguments] = joined_name + local_path(option.value, root)
    return [
        replacements.get((previous, flag)) or replacements.get((flag,), flag)
        for previous, flag in pairwise(["", *flags])
    ]
