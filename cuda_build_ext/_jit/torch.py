"""Make the JIT request for a torch extension from the arguments of `build` or `build_inline`."""

from __future__ import annotations

import functools
import importlib.util
import math
import os
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from .._environment import Environment
from .._errors import BuildError, SettingError
from .._settings import Settings
from .._settings.tables import parse_size
from .inline import InlineSource, may_hold_headers
from .loading import imported_torch
from .machine import known_gpus
from .request import JitRequest, Kind, absolute, as_list, split_flags

if TYPE_CHECKING:
    from .._build.context import BuildContext
    from .._request import ExtensionSpec
    from .._toolchain.torch_install import Framework


_LEAST_MEMORY = 1024**2  # bytes; a smaller limit was meant in another unit


class Options(NamedTuple):
    """The arguments of `load` that change what is built, apart from the sources."""

    extra_cflags: tuple[str, ...]
    extra_cuda_cflags: tuple[str, ...]
    extra_ldflags: tuple[str, ...]
    extra_include_paths: tuple[str, ...]
    with_cuda: bool | None
    is_python_module: bool
    is_standalone: bool


def torch_version() -> tuple[Any, str]:
    """Return `torch.version` and torch's path. A process that only builds needn't import torch."""
    found = None if "torch" in sys.modules else _read_torch_version()
    return found or (imported_torch().version, imported_torch().__file__)


@functools.cache
def _read_torch_version() -> tuple[Any, str] | None:
    import runpy

    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    path = os.path.join(os.path.dirname(spec.origin), "version.py")
    return (SimpleNamespace(**runpy.run_path(path)), spec.origin) if os.path.isfile(path) else None


def as_torch_arguments(ours: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the arguments that torch's functions lack by the directories and flags they mean."""
    arguments = dict(ours)

    def extend(name: str, items: Iterable[str]) -> None:
        arguments[name] = [*as_list(arguments.get(name)), *items]

    packages = as_list(arguments.pop("include_packages", None))
    if packages:
        from .._toolchain.nvidia_libraries import package_include_dirs

        extend("extra_include_paths", package_include_dirs(packages, None))
    if arguments.pop("openmp", False):
        from .._request import openmp_flags

        cflags, cuda_cflags, ldflags = openmp_flags()
        extend("extra_cflags", cflags)
        extend("extra_cuda_cflags", cuda_cflags)
        extend("extra_ldflags", ldflags)
    return arguments


def make_request(
    given: Mapping[str, Any], sources: Sequence[str], inline: Mapping[str, InlineSource]
) -> JitRequest:
    """Read and check the arguments that `build` and `build_inline` share."""
    arguments = as_torch_arguments(given)
    name, directory = arguments["name"], arguments.get("build_directory")
    directory = os.path.abspath(directory) if directory else None
    include_paths = absolute(arguments.get("extra_include_paths"))
    if inline and directory and may_hold_headers(directory, inline.values()):
        include_paths += (directory,)
    options = Options(
        extra_cflags=split_flags(arguments.get("extra_cflags")),
        extra_cuda_cflags=split_flags(arguments.get("extra_cuda_cflags")),
        extra_ldflags=split_flags(arguments.get("extra_ldflags")),
        extra_include_paths=include_paths,
        with_cuda=arguments.get("with_cuda"),
        is_python_module=arguments.get("is_python_module", True),
        is_standalone=arguments.get("is_standalone", False),
    )
    _check_arguments(name, options)
    if not (sources or inline):
        raise SettingError(f"{name} has no sources")
    version, path = torch_version()
    return JitRequest(
        name=name,
        kind=_kind(options),
        framework_id=f"torch {version.__version__} {version.git_version} {path}",
        options={**options._asdict(), "COMMON_NVCC_FLAGS": _changed_nvcc_flags()},
        sources=sources,
        inline=inline,
        describe_framework=_describe_torch,
        make_spec=partial(_make_spec, name, options),
        known_gpus=known_gpus(),
        build_directory=directory,
        verbose=arguments.get("verbose", False),
        archs=_read_archs(arguments.get("archs")),
        timeout=_read_timeout(arguments.get("timeout")),
        memory_limit=_read_memory_limit(arguments.get("memory_limit")),
    )


def _kind(options: Options) -> Kind:
    if options.is_standalone:
        return "executable"
    return "module" if options.is_python_module else "operators"


def _read_archs(archs: object) -> str | None:
    if archs is None:
        return None
    from .._toolchain.architectures import ArchList

    text = ";".join(map(str, archs)) if isinstance(archs, (list, tuple)) else str(archs)
    try:
        ArchList.parse(text)
    except SettingError as error:
        raise SettingError(f"archs: {error.summary}", fix=error.fix) from None
    return text


def _read_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    if not (isinstance(timeout, (int, float)) and 0 < timeout <= math.inf):
        raise SettingError(f"timeout is {timeout!r}", fix="give a number of seconds above 0")
    return timeout


def _read_memory_limit(limit: object) -> int | None:
    if limit is None:
        return None
    size = parse_size(limit)
    if size < _LEAST_MEMORY:
        raise SettingError(
            f"memory_limit is {limit!r}, which means {size} bytes", fix='give a size such as "4G"'
        )
    return size


def _check_arguments(name: str, options: Options) -> None:
    if options.is_python_module and options.is_standalone:
        raise SettingError(
            "is_python_module and is_standalone exclude each other",
            fix="pass is_python_module=False",
        )
    if not isinstance(name, str):
        raise SettingError(f"the name {name!r} is not a string")
    is_file_name = bool(name.strip(".")) and os.sep not in name
    is_valid = name.isidentifier() if options.is_python_module else is_file_name
    if not (is_valid and name.isascii()):
        raise SettingError(f"{name!r} can't name an extension", fix="use letters, digits and _")


def _changed_nvcc_flags() -> tuple[str, ...] | None:
    """Return torch's `COMMON_NVCC_FLAGS` if the caller has edited that list, and else None."""
    if "torch.utils.cpp_extension" not in sys.modules:
        return None
    from .._toolchain.torch_install import USUAL_NVCC_FLAGS, nvcc_flags

    flags = nvcc_flags()
    return None if flags == USUAL_NVCC_FLAGS else flags


def _describe_torch(environment: Environment, settings: Settings) -> Framework | None:
    from .._build.context import installed_torch

    return installed_torch(environment, settings)


def _make_spec(
    name: str, options: Options, sources: tuple[str, ...], context: BuildContext
) -> ExtensionSpec:
    """Describe the extension with the macros and libraries that torch's loader would give it."""
    from .._request import ExtensionSpec, rpath_flags, uses_cuda

    if context.environment.get("TORCH_DONT_CHECK_COMPILER_ABI") not in (None, "0"):
        context.reporter.notice(
            "TORCH_DONT_CHECK_COMPILER_ABI has no effect here: "
            "-allow-unsupported-compiler lifts nvcc's limit"
        )
    libraries = ["c10", "torch_cpu", "torch"]
    if options.with_cuda or uses_cuda(sources) or _implies_cuda(options, context):
        libraries += ["c10_cuda", "torch_cuda", "cudart"]
    spec = ExtensionSpec(
        name=name,
        output="",
        sources=sources,
        include_dirs=options.extra_include_paths,
        system_include_dirs=(sysconfig.get_path("include"),),
        system_includes=True,
        cxx_flags=options.extra_cflags,
        nvcc_flags=options.extra_cuda_cflags,
        libraries=tuple(libraries),
        link_flags=options.extra_ldflags,
    )
    if options.is_standalone:
        # No `import torch` loads an executable's libraries for it.
        rpath = rpath_flags([*context.torch.library_dirs, *context.torch.cuda_library_dirs])
        return replace(spec, base_link_flags=(), link_flags=(*spec.link_flags, *rpath))
    macros = (f"-DTORCH_EXTENSION_NAME={name}", "-DTORCH_API_INCLUDE_EXTENSION_H")
    return replace(spec, macros=macros, libraries=(*spec.libraries, "torch_python"))


def _implies_cuda(options: Options, context: BuildContext) -> bool:
    """Return whether it links to one of NVIDIA's libraries, and a toolkit can provide that."""
    from .._request import is_cuda_library

    linked = (flag.removeprefix("-l") for flag in options.extra_ldflags if flag.startswith("-l"))
    if options.with_cuda is not None or not any(map(is_cuda_library, linked)):
        return False
    try:
        return context.toolkit is not None
    except BuildError:  # the caller may have named the directories, and need no toolkit
        return False
