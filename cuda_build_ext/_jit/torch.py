"""A JIT order for a torch extension, and loading its result."""

from __future__ import annotations

import importlib.util
import os
import shlex
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from .._model.arch import Arch
from .._model.errors import BuildError, SettingError
from .request import JitRequest, build_or_load

if TYPE_CHECKING:
    from .._config.environment import Environment
    from .._config.settings import Settings
    from .._context import BuildContext
    from .._model.spec import ExtensionSpec
    from .._model.toolchain import Framework

Flags = Iterable[str] | str | None
_modules: dict[str, ModuleType] = {}  # by the library's digest
_names_loaded: set[str] = set()
_libraries: dict[str, str] = {}


class Options(NamedTuple):
    cflags: tuple[str, ...]
    cuda_cflags: tuple[str, ...]
    ldflags: tuple[str, ...]
    include_paths: tuple[str, ...]
    with_cuda: bool | None
    is_python_module: bool
    is_standalone: bool


def split_flags(flags: Flags) -> tuple[str, ...]:
    """torch's loader hands each item to a shell, so one item may hold several flags."""
    items = [flags] if isinstance(flags, str) else flags or ()
    try:
        return tuple(word for item in items for word in shlex.split(str(item)))
    except ValueError as error:
        raise SettingError(f"the flags {flags!r} can't be split: {error}") from None


def absolute(paths: Any) -> tuple[str, ...]:
    listed = [paths] if isinstance(paths, (str, os.PathLike)) else paths or ()
    return tuple(os.path.abspath(os.fspath(each).strip()) for each in listed)


def imported_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise BuildError(f"torch can't be imported: {error}", fix="pip install torch") from error
    return torch


def visible_gpus() -> list[tuple[str, Arch]]:
    cuda = imported_torch().cuda
    return [
        (cuda.get_device_name(number), Arch(*cuda.get_device_capability(number)))
        for number in range(cuda.device_count())
    ]


def build_and_load(
    name: str,
    sources: Sequence[str],
    inline: Mapping[str, str],
    options: Options,
    build_directory: str | os.PathLike[str] | None,
    verbose: bool,
) -> Any:
    if options.is_python_module and options.is_standalone:
        raise SettingError(
            "is_python_module and is_standalone exclude each other",
            fix="pass is_python_module=False",
        )
    is_valid = (
        name.isidentifier() if options.is_python_module else name.strip(".") and os.sep not in name
    )
    if not (is_valid and name.isascii()):
        raise SettingError(f"{name!r} can't name an extension", fix="use letters, digits and _")
    if not (sources or inline):
        raise SettingError(f"{name} has no sources")
    torch = imported_torch()
    request = JitRequest(
        name=name,
        filename=name if options.is_standalone else f"{name}.so",
        identity=[
            options,
            str(torch.__version__),
            torch.version.git_version,
            torch.__file__,
            _changed_nvcc_flags(),
        ],
        sources=sources,
        inline=inline,
        framework=_framework,
        describe=lambda context, listed: _spec(name, listed, options, context),
        gpus=visible_gpus,
        folder=os.fspath(build_directory) if build_directory else None,
        verbose=verbose,
    )
    if options.is_standalone:
        return build_or_load(request, lambda program: str(program.resolve(strict=True)))
    return build_or_load(
        request, (lambda path: _import(name, path)) if options.is_python_module else _load_operators
    )


def _changed_nvcc_flags() -> tuple[str, ...] | None:
    if "torch.utils.cpp_extension" not in sys.modules:
        return None
    from .._probe.torch_install import USUAL_NVCC_FLAGS, nvcc_flags

    return None if nvcc_flags() == USUAL_NVCC_FLAGS else nvcc_flags()


def _framework(environment: Environment, settings: Settings) -> Framework | None:
    from .._context import installed_torch

    return installed_torch(environment, settings)


def _spec(
    name: str, sources: tuple[str, ...], options: Options, context: BuildContext
) -> ExtensionSpec:
    from .._model.spec import CUDA_SUFFIXES, ExtensionSpec

    has_cuda = options.with_cuda or any(each.endswith(CUDA_SUFFIXES) for each in sources)
    libraries = [
        "c10",
        "torch_cpu",
        "torch",
        *(["c10_cuda", "torch_cuda", "cudart"] * bool(has_cuda)),
    ]
    macros = [f"-DTORCH_EXTENSION_NAME={name}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
    link_flags = list(options.ldflags)
    if options.is_standalone:
        assert context.framework is not None
        folders = [*context.framework.library_dirs, *context.framework.cuda_library_dirs]
        link_flags += [
            word for each in folders for word in ("-Xlinker", "-rpath", "-Xlinker", each)
        ]
    return ExtensionSpec(
        name=name,
        output="",
        sources=sources,
        include_dirs=(*options.include_paths, sysconfig.get_path("include")),
        macros=() if options.is_standalone else tuple(macros),
        base_flags=("-fPIC", *context.environment.words("CFLAGS")),
        cxx_flags=options.cflags,
        nvcc_flags=options.cuda_cflags,
        base_link_flags=(
            *(["-shared"] * (not options.is_standalone)),
            *context.environment.words("LDFLAGS"),
        ),
        libraries=(*libraries, *(["torch_python"] * (not options.is_standalone))),
        link_flags=tuple(link_flags),
        uses_cuda_runtime=bool(has_cuda),
    )


def _import(name: str, library: Path) -> ModuleType:
    digest = library.parent.name
    if digest not in _modules:
        # pybind11 remembers a module by its full name, and the entry point goes by the last part.
        is_taken = name in _names_loaded or name in sys.modules
        spec = importlib.util.spec_from_file_location(
            f"_{digest}.{name}" if is_taken else name, library
        )
        assert spec and spec.loader
        _names_loaded.add(name)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.__name__ = name
        _modules[digest] = module
    return _modules[digest]


def _load_operators(library: Path) -> str:
    """Once per content: registering an operator twice ends the process."""
    digest = library.parent.name
    if digest not in _libraries:
        imported_torch().ops.load_library(str(library))
        _libraries[digest] = str(library)
    return _libraries[digest]
