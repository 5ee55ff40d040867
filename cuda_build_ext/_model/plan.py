"""A plan: the commands that make each binary, less the names of their temporary files."""

from __future__ import annotations

from dataclasses import dataclass

from .arch import Arch
from .toolchain import Compiler, Framework, Toolkit


@dataclass(frozen=True)
class CompileCommand:
    source: str
    flags: tuple[str, ...]
    compiler: Compiler  # nvcc's host compiler, for a CUDA source
    toolkit: Toolkit | None = None  # set for a CUDA source
    # Preprocessor flags that nvcc would mangle. They reach its host compiler in a file.
    verbatim_flags: tuple[str, ...] = ()
    target_count: int = 1
    depends: tuple[str, ...] = ()

    @property
    def program(self) -> str:
        return self.toolkit.nvcc if self.toolkit else self.compiler.path


@dataclass(frozen=True)
class LinkCommand:
    linker: Compiler
    leading_flags: tuple[str, ...]
    trailing_flags: tuple[str, ...]  # after the objects
    device_link_flags: tuple[str, ...] | None = None


@dataclass(frozen=True)
class ExtensionPlan:
    name: str
    output: str
    compiles: tuple[CompileCommand, ...]
    link: LinkCommand
    toolkit: Toolkit | None = None
    archs: tuple[Arch, ...] = ()
    optional: bool = False


@dataclass(frozen=True)
class BuildPlan:
    root: str
    extensions: tuple[ExtensionPlan, ...]
    framework: Framework | None
