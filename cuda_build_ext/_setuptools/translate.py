"""Turn what setuptools would hand to its compiler into an `ExtensionSpec`."""

from __future__ import annotations

import copy
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from setuptools import Extension

from .._build.context import BuildContext
from .._errors import SettingError
from .._plan.project_flags import defined_macros, macro_flag
from .._request import ExtensionSpec, is_cuda_source, openmp_flags, rpath_flags, uses_cuda
from .._settings.tables import unknown_key
from .._toolchain import nvidia_libraries
from .._toolchain.architecture_flags import names_architectures, without_architectures
from .._toolchain.compilers import split_command
from .declarations import sources_matching
from .extension import TorchExtension, declaration_of

_FLAG_GROUPS = ("cxx", "nvcc", "nvcc_dlink", "sycl")
_TORCH_LIBRARIES = {"c10", "torch", "torch_cpu", "torch_python"}


class CallRecorder:
    """Has a `compiler` that records its calls and runs nothing.

    setuptools' own `build_extension` runs with that compiler, so Cython still does its part.
    """

    def __init__(self, compiler: Any) -> None:
        self.compiler = copy.copy(compiler)
        self.compiler.compile = self._compile
        self.compiler.link_shared_object = self._link
        self.compile_call: dict[str, Any] = {}
        self.link_call: dict[str, Any] = {}

    def _compile(self, sources: Sequence[str], **arguments: Any) -> list[str]:
        self.compile_call = {"sources": sources, **arguments}
        return []

    def _link(self, objects: Sequence[str], output: str, **arguments: Any) -> None:
        self.link_call = {"objects": objects, "output": output, **arguments}


def to_spec(extension: Extension, recorder: CallRecorder, context: BuildContext) -> ExtensionSpec:
    """Make a spec from an extension and the calls that were recorded for it."""
    compiler, compile_call, link_call = recorder.compiler, recorder.compile_call, recorder.link_call
    sources = _strings(compile_call["sources"])
    groups = flag_groups(extension, context)
    debug = ("-g",) if compile_call.get("debug") else ()

    def merged(call: Mapping[str, Any], name: str) -> tuple[Any, ...]:
        """Return the extension's values, and then those that were set on the command itself."""
        return (*(call.get(name) or ()), *getattr(compiler, name))

    macros = tuple(map(macro_flag, merged(compile_call, "macros")))
    include_dirs = _strings(merged(compile_call, "include_dirs"))
    library_dirs = _strings(merged(link_call, "library_dirs"))
    libraries = _strings(merged(link_call, "libraries"))
    # torch's constructors add the directories of the toolkit that torch guessed. They are dropped,
    # but only from an extension that gets our toolkit's directories in their place.
    guessed: tuple[str, ...] = ()
    if not isinstance(extension, TorchExtension) and uses_cuda(sources, libraries):
        guessed = _torchs_guess_at_the_toolkit()
    spec = ExtensionSpec(
        name=extension.name,
        output=os.fspath(link_call["output"]),
        sources=sources,
        include_dirs=tuple(directory for directory in include_dirs if directory not in guessed),
        macros=macros,
        base_flags=(*_base_flags(compiler.compiler_so, context), *debug),
        cxx_flags=groups["cxx"],
        nvcc_flags=(*debug, *groups["nvcc"]),
        late_macros=_torch_macros(extension, [*macros, *groups["cxx"], *groups["nvcc"]], context),
        device_link_flags=groups.get("nvcc_dlink"),
        base_link_flags=(*split_command(compiler.linker_so).flags, *debug),
        extra_objects=_strings(merged(link_call, "objects")),
        library_dirs=tuple(directory for directory in library_dirs if directory not in guessed),
        libraries=libraries,
        link_flags=(
            *rpath_flags(_strings(merged(link_call, "runtime_library_dirs"))),
            *_strings(link_call.get("extra_postargs") or ()),
        ),
        depends=tuple(filter(os.path.isfile, _strings(extension.depends))),
        language=link_call.get("target_lang"),
        uses_framework=uses_torch(extension, sources, include_dirs, context),
        optional=bool(extension.optional),
        is_module=True,
    )
    return with_source_tables(spec, extension, context)


def with_source_tables(
    spec: ExtensionSpec, extension: Extension, context: BuildContext
) -> ExtensionSpec:
    """Add what an extension declares about its architectures and its single sources."""
    declared = declaration_of(extension)
    if isinstance(extension, TorchExtension) and extension.is_cpu_variant:
        declared = replace(declared, archs=None, source_archs=(), supported_archs=())

    def matching(pattern: str, key: str) -> tuple[str, ...]:
        return sources_matching(pattern, key, extension, spec.sources, context)

    source_archs: dict[str, str] = {}
    for pattern, archs in declared.source_archs:
        source_archs = {**dict.fromkeys(matching(pattern, "source-archs"), archs), **source_archs}
    whole = tuple(filter(is_cuda_source, spec.sources)) or spec.sources
    supported = [
        (pattern, constraint, matching(pattern, "supported-archs") if pattern else whole)
        for pattern, constraint in declared.supported_archs
    ]
    source_flags: dict[str, tuple[str, ...]] = {}
    for pattern, flags in declared.source_flags:
        for source in matching(pattern, "source-flags"):
            source_flags[source] = (*source_flags.get(source, ()), *flags)
    for source, flags in source_flags.items():
        shared = spec.nvcc_flags if is_cuda_source(source) else spec.cxx_flags
        if is_cuda_source(source) and (declared.archs or names_architectures(flags)):
            shared = without_architectures(shared)
        source_flags[source] = (*shared, *flags)
    return replace(
        spec,
        archs=declared.archs,
        source_archs=tuple(source_archs.items()),
        supported_archs=tuple(supported),
        source_flags=tuple(source_flags.items()),
    )


def flag_groups(extension: Extension, context: BuildContext) -> dict[str, tuple[str, ...]]:
    """Return `extra_compile_args` by compiler. It always has the keys "cxx" and "nvcc"."""
    flags: Any = extension.extra_compile_args or []
    if not isinstance(flags, Mapping):
        flags = {"cxx": flags, "nvcc": flags}
    groups: dict[str, tuple[str, ...]] = {"cxx": (), "nvcc": ()}
    for key, values in flags.items():
        place = f"{extension.name}: extra_compile_args[{key!r}]"
        if isinstance(values, str):
            raise SettingError(f"{place} must be a list", fix=f"write {values.split()}")
        if key not in _FLAG_GROUPS and values:  # torch ignores these, so we can only warn
            context.reporter.warn(f"ignoring flags: {unknown_key(place, str(key), _FLAG_GROUPS)}")
        groups[key] = tuple(filter(None, _strings(values or ())))
    return groups


def _strings(values: Iterable[object]) -> tuple[str, ...]:
    return tuple(map(str, values))


def _base_flags(command: Sequence[str], context: BuildContext) -> list[str]:
    return without_pythons_flags(split_command(command).flags, context)


def without_pythons_flags(flags: Sequence[str], context: BuildContext) -> list[str]:
    """Return setuptools' own flags without Python's `-g`, which makes compiles slow and large."""
    unwanted = {"-Wstrict-prototypes"}  # it is for C only
    python_flags = (sysconfig.get_config_var("CFLAGS") or "").split()
    environment = context.environment
    user_flags = (*environment.arguments("CFLAGS"), *environment.arguments("CPPFLAGS"))
    if "-g" in python_flags and "-g" not in user_flags:
        unwanted.add("-g")
    return [flag for flag in flags if flag not in unwanted]


def _torch_macros(
    extension: Extension, flags: Sequence[str], context: BuildContext
) -> tuple[str, ...]:
    """Return the macros that torch's builder defines for every extension."""
    macros = ["-DTORCH_API_INCLUDE_EXTENSION_H"]
    is_defined = "Py_LIMITED_API" in defined_macros(flags)
    if extension.py_limited_api and context.framework and not is_defined:
        macros.append(f"-DPy_LIMITED_API={context.framework.oldest_python}")
    return (*macros, f"-DTORCH_EXTENSION_NAME={extension.name.rpartition('.')[2]}")


def uses_torch(
    extension: Extension, sources: Sequence[str], include_dirs: Sequence[str], context: BuildContext
) -> bool:
    """Return whether an extension needs torch's headers and flags. A plain `Extension` may."""
    if isinstance(extension, TorchExtension) or _TORCH_LIBRARIES & set(extension.libraries):
        return True
    torch = context.framework
    if torch is None:
        return False
    # torch's builder gives its CUDA flags to every .cu file, so such a file may rely on them.
    has_cuda = torch.cuda is not None and uses_cuda(sources)
    return has_cuda or not set(torch.own_header_dirs).isdisjoint(include_dirs)


def _torchs_guess_at_the_toolkit() -> tuple[str, ...]:
    """List the toolkit directories that torch's constructors add. We may choose another toolkit."""
    home = getattr(sys.modules.get("torch.utils.cpp_extension"), "CUDA_HOME", None)
    if not home or not os.path.isfile(os.path.join(home, "include", "cuda_runtime.h")):
        return ()
    return tuple(os.path.join(home, name) for name in ("include", "lib64", "lib"))


def package_include_dirs(extension: Extension, context: BuildContext) -> list[str]:
    """List the include directories of the extension's `include_packages`.

    Raises `BuildError` if a package has none.
    """
    names = extension.include_packages if isinstance(extension, TorchExtension) else ()
    torch_root = context.framework.root if context.framework else None
    return nvidia_libraries.package_include_dirs(names, torch_root)


def with_dependencies(original: Extension, context: BuildContext) -> Extension:
    """Return the extension, or a copy to which `include_packages` and `openmp` were applied."""
    directories = package_include_dirs(original, context)
    has_openmp = isinstance(original, TorchExtension) and original.openmp
    if not (directories or has_openmp):
        return original
    extension: Any = copy.copy(original)
    # The packages come before torch, because under conda torch's directories may have other copies.
    torch_dirs = context.framework.include_dirs if context.framework else ()
    listed = list(original.include_dirs)
    first = list(itertools.takewhile(lambda directory: directory not in torch_dirs, listed))
    extension.include_dirs = [*first, *directories, *listed[len(first) :]]
    if has_openmp:
        given: Any = original.extra_compile_args
        groups = given if isinstance(given, Mapping) else flag_groups(original, context)
        flags = openmp_flags()
        extension.extra_compile_args = {
            **groups,
            "cxx": _appended(groups.get("cxx"), flags.cxx),
            "nvcc": _appended(groups.get("nvcc"), flags.nvcc),
        }
        extension.extra_link_args = [*original.extra_link_args, *flags.link]
    return extension  # type: ignore[no-any-return]


def _appended(flags: Any, more: tuple[str, ...]) -> Any:
    """Add to a list of flags. A string stays as it is, for `flag_groups` to refuse."""
    return flags if isinstance(flags, str) else [*(flags or ()), *more]
