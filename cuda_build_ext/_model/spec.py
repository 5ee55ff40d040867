"""What a front asks for."""

from __future__ import annotations

from dataclasses import dataclass

CUDA_SUFFIXES = (".cu", ".cuh")


@dataclass(frozen=True)
class ExtensionSpec:
    """One shared library or program. A relative path starts at the request's root."""

    name: str
    output: str
    sources: tuple[str, ...]
    include_dirs: tuple[str, ...] = ()
    macros: tuple[str, ...] = ()  # -D and -U flags whose text reaches every compiler unchanged
    base_flags: tuple[str, ...] = ()  # before all others, for C and C++ sources
    cxx_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    archs: str | None = None  # the targets that the project needs, as a list
    source_archs: tuple[tuple[str, str], ...] = ()
    late_macros: tuple[str, ...] = ()  # after the project's flags
    device_link_flags: tuple[str, ...] | None = None
    base_link_flags: tuple[str, ...] = ("-shared",)
    extra_objects: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    depends: tuple[str, ...] = ()  # further files whose change means a rebuild
    uses_framework: bool = True
    uses_cuda_runtime: bool = False
    optional: bool = False

    @property
    def has_cuda_sources(self) -> bool:
        return any(source.endswith(CUDA_SUFFIXES) for source in self.sources)

    @property
    def needs_toolkit(self) -> bool:
        return self.uses_cuda_runtime or self.has_cuda_sources


@dataclass(frozen=True)
class BuildRequest:
    root: str  # absolute; compilers run here
    specs: tuple[ExtensionSpec, ...]
    jobs: int | None = None
