"""Carry out the keys of an extension that depend on its files or on torch.

They are `generate`, the globs, `cpu`, `limited-api` and `stable-abi`. The constructors can't do so,
as they must work with no torch, and before any source has been generated.
"""

from __future__ import annotations

import fnmatch
import glob
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath

from setuptools import Extension

from .._build.context import BuildContext
from .._errors import SettingError
from .._files import relative_path
from .._request import is_cuda_library, is_cuda_source, uses_cuda
from .._settings.declared import CpuVariant, DeclaredExtension
from .._version import Version
from . import reads
from .extension import CUDA_LIBRARIES, Sources, TorchExtension, as_macros
from .generate import generator_files

_FIRST_STABLE_TORCH = Version(2, 9)


def unfinished(extensions: Iterable[object]) -> list[TorchExtension]:
    """List the extensions for which `finish` has something to do."""
    found = []
    for extension in extensions:
        if isinstance(extension, TorchExtension) and not extension.is_finished:
            keys = extension.declared
            has_globs = any(map(_is_glob, [*extension.sources, *extension.depends]))
            if has_globs or keys.generate or keys.cpu or keys.limited_api or keys.stable_abi:
                found.append(extension)
    return found


def finish(extension: TorchExtension, context: BuildContext, *, is_for_sdist: bool = False) -> None:
    """Complete an extension in place, once its `generate` command has run."""
    declared = extension.declared
    extension.is_finished = True
    extension.sources = _expand(extension.sources)
    extension.depends = _expand(extension.depends)
    cpu_sources = _expand(declared.cpu.sources) if declared.cpu else []
    extension.other_sources = (*extension.sources, *cpu_sources, *generator_files(declared))
    why_cpu = None if is_for_sdist else _reason_for_cpu_variants(context)
    if declared.cpu and why_cpu:
        context.reporter.warn(f"building the CPU-only variant of {extension.name}: {why_cpu}")
        _use_cpu_variant(extension, declared.cpu, cpu_sources)
    extension.define_macros = [*extension.define_macros, *_abi_macros(extension, context)]


def files_matching(pattern: str) -> list[str]:
    """List the files that match a glob. An editable build then watches the glob."""
    traced = reads.current()
    if traced is not None:
        traced.globs.add(os.path.join(glob.escape(os.getcwd()), pattern.replace("\\", "/")))
    # A file's exact name wins over reading it as a glob.
    for spelled in (glob.escape(pattern), pattern, pattern.replace("\\", "/")):
        matches = sorted(filter(os.path.isfile, glob.glob(spelled, recursive=True)))
        if matches:
            return list(map(os.path.normpath, matches))
    return []


def _is_glob(path: str | os.PathLike[str]) -> bool:
    return glob.has_magic(os.fspath(path)) and not os.path.isfile(path)


def _expand(paths: Sources) -> list[str]:
    """Replace each glob by its matches. One with none stays, for the build to report as missing."""
    expanded: list[str] = []
    for path in map(str, paths):
        matches = files_matching(path) if _is_glob(path) else []
        expanded += matches or [path]
    return list(dict.fromkeys(expanded))


def _reason_for_cpu_variants(context: BuildContext) -> str | None:
    """Say why each extension's `cpu` table applies, or return None if it doesn't."""
    torch = context.framework
    if context.settings.cpu_only:
        return "cpu-only is set"
    is_forced = context.environment.get("FORCE_CUDA") not in (None, "0")
    if torch is not None and torch.cuda is None and not torch.is_rocm and not is_forced:
        return f"{torch} has no CUDA"
    return None


def _use_cpu_variant(extension: TorchExtension, cpu: CpuVariant, sources: list[str]) -> None:
    """Put the variant's sources, macros and libraries in the place of the extension's."""
    extension.sources = sources
    extension.define_macros = as_macros(cpu.defines)
    extension.is_cuda = uses_cuda(sources) or any(map(is_cuda_library, cpu.libraries))
    extension.libraries = [*cpu.libraries, *extension.torch_libraries]
    if extension.is_cuda:
        extension.libraries += CUDA_LIBRARIES
    extension.is_cpu_variant = True


def _abi_macros(extension: TorchExtension, context: BuildContext) -> list[tuple[str, str | None]]:
    """Return the macros that select Python's limited API and torch's stable ABI."""
    declared, torch = extension.declared, context.framework
    defines = []
    if isinstance(declared.limited_api, Version):
        defines.append("Py_LIMITED_API=0x{:02X}{:02X}0000".format(*declared.limited_api))
    oldest = declared.stable_abi
    if oldest is True:
        oldest = torch.short_version if torch else False
    if isinstance(oldest, Version):
        if oldest < _FIRST_STABLE_TORCH or (torch and torch.short_version < oldest):
            raise SettingError(
                f"{extension.name}: stable-abi is {oldest}, and must lie between "
                f"{_FIRST_STABLE_TORCH} and the version of {torch or 'torch'}"
            )
        defines.append("TORCH_TARGET_VERSION=0x{:02x}{:02x}000000000000".format(*oldest))
        if extension.is_cuda:
            defines.append("USE_CUDA")  # without it, the stable headers hide their CUDA functions
    return as_macros(defines)


def sources_matching(
    pattern: str, key: str, extension: Extension, sources: Sequence[str], context: BuildContext
) -> tuple[str, ...]:
    """Return the sources that a glob in one of an extension's tables is about.

    A glob may match none, since `generate` or a condition in setup.py can leave files out.
    """
    if key == "source-archs":
        sources = list(filter(is_cuda_source, sources))
    wanted = PurePath(relative_path(pattern.replace("\\", "/"))).parts
    matches = []
    for source in sources:
        parts = PurePath(relative_path(source)).parts
        if parts == wanted or _matches(parts, wanted):
            matches.append(source)
    if not (matches or getattr(extension, "is_cpu_variant", False)):
        kind = "CUDA sources" if key == "source-archs" else "sources"
        context.reporter.warn(f"{extension.name}: {key}: {pattern!r} matches none of its {kind}")
    return tuple(matches)


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Return whether a path's parts match a glob's, in which `**` stands for any number of them."""
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(_matches(parts[start:], pattern[1:]) for start in range(len(parts) + 1))
    return (
        bool(parts) and fnmatch.fnmatch(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
    )


def with_own_paths(extension: TorchExtension) -> DeclaredExtension:
    """Return an extension's keys with all its paths, near which `generate` may write."""
    return replace(
        extension.declared,
        sources=tuple(map(str, extension.sources)),
        depends=tuple(map(os.fspath, extension.depends)),
        include_dirs=tuple(map(os.fspath, extension.include_dirs)),
    )
