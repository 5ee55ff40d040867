"""A build plan, which holds the commands that make each binary, and its `compile_commands.json`.

The commands name no temporary files, so that the same plan has the same cache keys in every build.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from .._binary.build_record import BuildRecord
from .._isolation import isolated_root
from .._log import Reporter
from .._toolchain.architectures import Arch, Architectures
from .._toolchain.compilers import Compiler
from .._toolchain.flags import (
    FORWARDED_TO_HOST,
    Option,
    host_options,
    nvcc_would_mangle,
    parse_gcc_args,
    parse_nvcc_args,
    to_arguments,
)
from .._toolchain.toolkits import Toolkit
from .._toolchain.torch_install import Framework

CXX_SUFFIXES = (".cpp", ".cc", ".cxx")


@dataclass(frozen=True)
class CompileCommand:
    """How one source is compiled."""

    source: str
    flags: tuple[str, ...]
    compiler: Compiler  # nvcc's host compiler, for a CUDA source
    toolkit: Toolkit | None = None  # set for a CUDA source
    # Preprocessor flags that nvcc would mangle. They reach its host compiler in a file.
    verbatim_flags: tuple[str, ...] = ()
    architecture_count: int = 1
    depends: tuple[str, ...] = ()
    directory: str = "."  # where it runs, and so where its relative paths start
    # If the C++ standard was raised: the command with the project's standard, to try if this fails.
    at_own_standard: CompileCommand | None = None

    @property
    def executable(self) -> str:
        """The path of nvcc for a CUDA source, and otherwise that of the compiler."""
        return self.toolkit.nvcc if self.toolkit else self.compiler.path

    @cached_property
    def options(self) -> list[Option]:
        """All its options. A CUDA source has nvcc's options first, and then the host compiler's."""
        if self.toolkit is None:
            return parse_gcc_args(self.flags)
        own = parse_nvcc_args(self.flags)
        return [*own, *parse_gcc_args(self.verbatim_flags), *host_options(own)]


@dataclass(frozen=True)
class LinkCommand:
    """How the objects of one extension are linked."""

    linker: Compiler
    leading_flags: tuple[str, ...]
    trailing_flags: tuple[str, ...]  # after the objects
    device_link_flags: tuple[str, ...] | None = None

    @cached_property
    def options(self) -> list[Option]:
        """The options of the link, followed by those of any device link."""
        on_host = parse_gcc_args([*self.leading_flags, *self.trailing_flags])
        return [*on_host, *parse_nvcc_args(self.device_link_flags or ())]


@dataclass(frozen=True)
class ExtensionPlan:
    """The commands that make one shared library or executable."""

    name: str
    output: str
    compiles: tuple[CompileCommand, ...]
    link: LinkCommand
    toolkit: Toolkit | None = None
    archs: tuple[Arch, ...] = ()
    optional: bool = False
    repairs: tuple[str, ...] = ()  # the names of the repairs that it needed
    record: BuildRecord | None = None  # embedded in the binary, if that uses torch
    is_module: bool = False  # Python should be able to import it
    # How the architectures of each CUDA source were chosen, by the `source` of its command.
    architectures: Mapping[str, Architectures] = field(default_factory=dict)


@dataclass(frozen=True)
class BuildPlan:
    """All that one build makes. Its commands run in `root`."""

    root: str
    extensions: tuple[ExtensionPlan, ...]
    framework: Framework | None
    force: bool = False  # compile and link even what the cache has
    jobs: int | None = None
    is_partial: bool = False  # as in `BuildRequest`
    # Another build system links. Each extension has one source, and its output is that object.
    only_compiles: bool = False
    is_installed: bool = False  # its binaries become part of a package, as a JIT load's don't


def flags_without_threads(command: CompileCommand) -> tuple[str, ...]:
    """Return a command's flags without nvcc's `--threads`, which doesn't affect the output."""
    if command.toolkit is None:
        return command.flags
    return to_arguments(option for option in parse_nvcc_args(command.flags) if option.name != "-t")


def needs_wrapper_source(command: CompileCommand, root: str) -> bool:
    """Return whether this source must be compiled through a wrapper file that includes it.

    nvcc hands a source's real path to a shell, which would expand a `$` in it.
    """
    if command.toolkit is None:
        return False
    real_path = os.path.realpath(os.path.join(root, command.source))
    return nvcc_would_mangle(command.source) or re.search(r'[$`\\"\n]', real_path) is not None


def write_compile_commands(plan: BuildPlan, reporter: Reporter) -> None:
    """Write `compile_commands.json` into the project's directory, with an entry for each source."""
    entries = []
    for extension in plan.extensions:
        for command in extension.compiles:
            arguments = _without_isolated_paths(clang_arguments(command), plan, reporter)
            entries.append({"directory": plan.root, "file": command.source, "arguments": arguments})
    text = json.dumps(entries, indent=1, ensure_ascii=False)
    Path(plan.root, "compile_commands.json").write_bytes(os.fsencode(text + "\n"))


def clang_arguments(command: CompileCommand) -> list[str]:
    """Spell a compile command as Clang would take it."""
    if command.toolkit is None:
        return [command.executable, *command.flags, "-c", command.source]
    flags = ["-xcuda", f"--cuda-path={command.toolkit.root}", "-Wno-unknown-cuda-version"]
    flags += command.verbatim_flags
    options = parse_nvcc_args(command.flags)
    for option in options:
        if option.name in FORWARDED_TO_HOST:
            flags += [option.name, option.value]
        elif option.name == "-std":
            flags.append(f"-std={option.value}")
        elif option.name == "-rdc" and option.value == "true":
            flags.append("-fgpu-rdc")
    archs = " ".join(option.value for option in options if option.name in ("-gencode", "-arch"))
    first_arch = re.search(r"(?:sm|compute)_(\d+a?)", archs)
    if first_arch:
        flags.append(f"--cuda-gpu-arch=sm_{first_arch[1]}")
    return ["clang++", *flags, "-c", command.source]


def _without_isolated_paths(
    arguments: Sequence[str], plan: BuildPlan, reporter: Reporter
) -> list[str]:
    """Replace each directory of an isolated build by the user's own copy, or else leave it out.

    The installer deletes those directories before an editor could read them.
    """
    root = isolated_root()
    if root is None:
        return list(arguments)
    user_site = os.path.dirname(plan.framework.root) if plan.framework else root
    result: list[str] = []
    for option in parse_gcc_args(arguments):
        *leading, last = option.arguments
        flag, separator, path = last.partition(f"{root}/")
        if not separator:
            result += option.arguments
            continue
        in_site = path.partition("/site-packages/")[2]
        if not in_site:
            continue
        user_copy = f"{user_site}/{in_site}"
        if not user_site.startswith(root) and os.path.exists(user_copy):
            result += [*leading, flag + user_copy]
        else:
            reporter.notice(
                f"compile_commands.json leaves out {in_site}, which only the build has; "
                "install its package beside torch"
            )
    return result
