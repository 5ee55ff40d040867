"""Declare the keys of an extension, and read `[[tool.cuda-build-ext.extensions]]`.

`CppExtension` and `CUDAExtension` take the same keys as arguments.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .._errors import SettingError
from .._version import Version
from .tables import (
    ARCHS,
    ARCHS_BY_SOURCE,
    DEFINES,
    EXTENSIONS_KEY,
    FLAGS,
    FLAGS_BY_SOURCE,
    SUPPORTED_ARCHS,
    SWITCH,
    SWITCH_OR_VERSION,
    TABLE_PLACE,
    TEXT,
    TEXTS,
    Kind,
    key,
    project_table,
    read_table,
)


@dataclass(frozen=True)
class CpuVariant:
    """The keys of an extension's `cpu` table."""

    sources: tuple[str, ...] = key(
        (), TEXTS, "Compile these files or globs instead of the extension's sources."
    )
    defines: tuple[str, ...] = key((), DEFINES, "Define these macros instead of the extension's.")
    libraries: tuple[str, ...] = key((), TEXTS, "Link these libraries instead of the extension's.")


def _parse_cpu_variant(value: object) -> CpuVariant:
    if not isinstance(value, Mapping) or not value.get("sources"):
        raise SettingError("this must be a table with sources", fix='write { sources = ["a.cpp"] }')
    return CpuVariant(**read_table(CpuVariant, value, str))


CPU_VARIANT = Kind("table", {"$ref": "#/$defs/cpu"}, _parse_cpu_variant)


@dataclass(frozen=True)
class DeclaredExtension:
    """The keys of one extension's table."""

    name: str = key(
        "", TEXT, "Give the module this dotted name, such as `demo._C`. It is required."
    )
    sources: tuple[str, ...] = key(
        (),
        TEXTS,
        "Compile these files or globs, in which `**` matches any directories. It is required.",
    )
    include_dirs: tuple[str, ...] = key((), TEXTS, "Search these directories for headers.")
    include_packages: tuple[str, ...] = key(
        (), TEXTS, "Use the headers of these installed Python packages, such as `nvidia-cutlass`."
    )
    defines: tuple[str, ...] = key(
        (), DEFINES, "Define these macros in every source. Write each as `NAME` or `NAME=value`."
    )
    libraries: tuple[str, ...] = key((), TEXTS, "Link these libraries, such as `cuda` or `cudnn`.")
    library_dirs: tuple[str, ...] = key((), TEXTS, "Search these directories for libraries.")
    cxx_flags: tuple[str, ...] = key((), FLAGS, "Pass these flags to the C++ compiler.")
    nvcc_flags: tuple[str, ...] = key((), FLAGS, "Pass these flags to nvcc.")
    source_flags: tuple[tuple[str, tuple[str, ...]], ...] = key(
        (),
        FLAGS_BY_SOURCE,
        "Pass each glob's flags to the compiler of the sources that match it, after the "
        "extension's flags.",
    )
    link_flags: tuple[str, ...] = key((), FLAGS, "Pass these flags to the linker.")
    depends: tuple[str, ...] = key(
        (), TEXTS, "Ship these further files or globs in the sdist, and rebuild when they change."
    )
    generate: tuple[str, ...] = key(
        (), FLAGS, "Run this command to write sources or headers, before any glob is matched."
    )
    openmp: bool = key(
        False, SWITCH, "Compile and link with OpenMP, without which `at::parallel_for` is serial."
    )
    supported_archs: tuple[tuple[str, str], ...] = key(
        (),
        SUPPORTED_ARCHS,
        "Say which architectures the code supports, as in `>=8.0,<10.0` or `9.0a;10.0f`, for the "
        "extension or in a table of globs for its sources. The first glob that matches counts. "
        "What supports none of the wanted architectures is left out.",
    )
    archs: str | None = key(
        None,
        ARCHS,
        "Always build for these architectures, and for any further ones that the user needs.",
    )
    source_archs: tuple[tuple[str, str], ...] = key(
        (),
        ARCHS_BY_SOURCE,
        "Build the sources that match each glob for that glob's architectures. "
        "The first glob that matches counts.",
    )
    rdc: bool = key(
        False,
        SWITCH,
        "Compile and link relocatable device code, so that a kernel can call into other sources.",
    )
    limited_api: bool | Version = key(
        False,
        SWITCH_OR_VERSION,
        "Use Python's limited API, so that one wheel serves this version of Python and later "
        "ones. `true` means the oldest Python that torch supports.",
    )
    stable_abi: bool | Version = key(
        False,
        SWITCH_OR_VERSION,
        "Use torch's stable ABI, so that one wheel serves this version of torch and later ones. "
        "`true` means the version that it is built with.",
    )
    optional: bool = key(False, SWITCH, "If this extension fails to build, warn and go on.")
    cpu: CpuVariant | None = key(None, CPU_VARIANT, "Build this variant for a CPU-only torch.")


def declared_extensions(project: str) -> tuple[DeclaredExtension, ...]:
    """Read and check the extensions in the pyproject.toml of this directory."""
    place = f"{TABLE_PLACE}.{EXTENSIONS_KEY}"
    tables = project_table(project).get(EXTENSIONS_KEY, [])
    if isinstance(tables, Mapping):  # it was written with single brackets
        tables = [tables]
    if not isinstance(tables, list) or not all(isinstance(table, Mapping) for table in tables):
        raise SettingError(
            f"{place} must be a list of tables",
            fix="start each with [[tool.cuda-build-ext.extensions]]",
        )
    extensions: dict[str, DeclaredExtension] = {}
    for index, table in enumerate(tables):
        extension = _read_extension(table, f"{place}[{index}]")
        if extension.name in extensions:
            raise SettingError(f"{place}[{index}].name: {extension.name} is declared twice")
        extensions[extension.name] = extension
    return tuple(extensions.values())


def _read_extension(table: Mapping[str, object], place: str) -> DeclaredExtension:
    """Parse and check one extension's table. `place` tells an error where the table is."""
    values = read_table(DeclaredExtension, table, lambda name: f"{place}.{name}")
    extension = DeclaredExtension(**values)
    if not extension.name:
        raise SettingError(f"{place} has no name")
    if not extension.sources:
        raise SettingError(f"{place} has no sources")
    if not all(part.isidentifier() for part in extension.name.split(".")):
        raise SettingError(f"{place}.name: {extension.name!r} is not a module name like demo._C")
    return extension
