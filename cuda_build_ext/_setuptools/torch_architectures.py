"""Choose the sources and architectures of an extension that torch's builder is to compile.

That builder gives all sources of an extension the same flags.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import replace

from setuptools import Extension

from .._build.context import BuildContext
from .._build.coverage import select_sources
from .._errors import BuildError
from .._request import ExtensionSpec, uses_cuda
from .._toolchain.architectures import Architectures, format_list
from .extension import TorchExtension, as_macros, declaration_of
from .translate import flag_groups, with_source_tables

_SPLIT_FIX = "make those sources an extension of their own"


def select(
    original: Extension, context: BuildContext, *, is_patched: bool
) -> tuple[Extension, Architectures | None]:
    """Return the extension without what is left out, and its architectures if they are known.

    A project that patches the builder may change each source's flags, so those prove nothing.
    Raises `LeftOutError` if no kernel is left.
    """
    declared, torch = declaration_of(original), context.framework
    if declared.source_flags:  # without them, it could be another program
        raise BuildError(
            f"torch's builder compiles {original.name}, and can't carry out its source-flags",
            fix=_SPLIT_FIX,
        )
    is_declared = declared.archs or declared.supported_archs
    if not (torch and torch.cuda and uses_cuda(original.sources)) or (
        is_patched and not is_declared
    ):
        return original, None
    groups = flag_groups(original, context)
    sources = tuple(map(str, original.sources))
    spec = ExtensionSpec(original.name, "", sources, nvcc_flags=groups["nvcc"])
    spec = replace(with_source_tables(spec, original, context), source_archs=())
    selection = select_sources(spec, context)
    chosen = _shared(selection.architectures.values(), spec.name)
    if not (is_declared and isinstance(original, TorchExtension)):
        return original, chosen
    extension = copy.copy(original)
    extension.sources = list(selection.spec.sources)
    defines = [macro.removeprefix("-D") for macro in selection.spec.macros]
    extension.define_macros = [*original.define_macros, *as_macros(defines)]
    extension.declared = replace(declared, archs=format_list(chosen.archs))
    return extension, chosen


def _shared(choices: Iterable[Architectures], name: str) -> Architectures:
    """Return one choice that suits every source. 9.0a does for one that needs only 9.0."""
    distinct = list(dict.fromkeys(choices))
    if len(distinct) == 1:
        return distinct[0]
    capabilities = {frozenset(arch.capability for arch in each.archs) for each in distinct}
    if len(capabilities) > 1:
        raise BuildError(
            f"torch's builder compiles {name}, and can't give its sources different architectures",
            *map(str, distinct),
            fix=f"build for one GPU at a time, or {_SPLIT_FIX}",
        )
    ordered = sorted(arch for each in distinct for arch in each.archs)
    merged = Architectures.of({arch.capability: arch for arch in ordered}.values(), "")
    return replace(distinct[0], archs=merged.archs, flags=merged.flags)
