"""Pass our choice of toolkit, architectures and flags on to torch's builder and loader."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from setuptools import Extension

from .. import _patches
from .._build.compile import THREADS_SINCE
from .._build.context import BuildContext
from .._build.coverage import report
from .._build.other_builder import ninja_on_path, torch_original
from .._environment import exported
from .._plan.project_flags import defined_macros, macro_flag, with_standard
from .._request import is_cuda_source, uses_cuda
from .._settings.declared import DeclaredExtension
from .._toolchain.architecture_flags import (
    ARCH_OPTIONS,
    codes_in,
    names_architectures,
    without_architectures,
)
from .._toolchain.architectures import format_list
from .._toolchain.flags import last_value, parse_nvcc_args, to_arguments
from .._toolchain.msvc import variables_for_cl
from .extension import CUDA_LIBRARIES, TorchExtension, declaration_of
from .interception import Interception
from .translate import flag_groups


@contextlib.contextmanager
def environment_for_torch(
    context: BuildContext,
    platform: str,
    nvcc_flags: Sequence[str] | None,
    intercepted: Interception | None,
    jobs: int | None = None,
) -> Iterator[None]:
    """Set this process's variables for one build by torch.

    `nvcc_flags` is None if the build needs no toolkit.
    """
    budget = context.budget(jobs)
    variables = {"MAX_JOBS": str(budget.jobs or budget.slots())}
    if intercepted:
        variables.update(intercepted.variables)
    if platform == "win32":
        for_cl = None if nvcc_flags is None else context.toolkit
        variables.update(variables_for_cl(context.environment, for_cl, context.reporter))

    def extend(name: str, directories: Sequence[str]) -> None:
        present = variables.get(name) or context.environment.get(name)
        variables[name] = os.pathsep.join(filter(None, (present, *directories)))

    with contextlib.ExitStack() as stack:
        if nvcc_flags is not None:
            toolkit, torch = context.toolkit, context.torch
            home = intercepted.view if intercepted else toolkit.root
            stack.enter_context(_patches.torch_cuda_home(home))
            variables["CUDA_HOME"] = home
            if not (intercepted and intercepted.reaches_nvcc and names_architectures(nvcc_flags)):
                archs = context.architectures(nvcc_flags).archs
                variables["TORCH_CUDA_ARCH_LIST"] = format_list(archs)
            # torch would use a ccache on PATH, which misses edits that only one nvcc pass sees.
            variables["TORCH_NO_COMPILER_WRAPPER"] = "1"
            if sys.platform == "linux":
                headers = (*toolkit.include_dirs, *toolkit.system_include_dirs)
                headers += torch.cuda_include_dirs
                extend("CPLUS_INCLUDE_PATH", [path for path in headers if path != "/usr/include"])
                libraries = [*toolkit.library_dirs, *torch.cuda_library_dirs]
                extend("LIBRARY_PATH", [*libraries, f"{home}/lib64", f"{home}/lib64/stubs"])
        stack.enter_context(exported(variables))
        stack.enter_context(ninja_on_path())
        yield


def extension_for_torch(
    original: Extension,
    changed_in_torch: Collection[str],
    changed_in_compiler: Collection[str],
    context: BuildContext,
    *,
    intercepts_nvcc: bool = False,
) -> Extension:
    """Return a copy of an extension with the flags and libraries that torch's builder needs.

    With `intercepts_nvcc`, the project's architecture flags stay for its patch to find. Each call
    gets our choice later, from the flags that the patch has given it.
    """
    groups = {key: list(flags) for key, flags in flag_groups(original, context).items()}
    extension = copy.copy(original)
    extension.optional = False  # our command deals with a failure
    if isinstance(extension, TorchExtension):
        _apply_torchs_constructor(extension, context)
    macros = [*map(macro_flag, extension.define_macros), *groups["cxx"], *groups["nvcc"]]
    if "Py_LIMITED_API" in defined_macros(macros):
        # torch's builder would define it again, for its own oldest Python. setuptools takes the
        # library's name from the original extension.
        extension.py_limited_api = False
    if isinstance(original, TorchExtension) or "torch" in original.libraries:
        for key in ("cxx", "nvcc"):
            groups[key] = _with_raised_standard(groups[key], context)
    if not context.torch.is_rocm and uses_cuda(original.sources):
        nvcc = _with_declared_architectures(groups["nvcc"], declaration_of(extension), context)
        if not (intercepts_nvcc and names_architectures(nvcc)):
            nvcc = _nvcc_flags_for(extension, nvcc, changed_in_torch, context)
        if not intercepts_nvcc:
            nvcc += _threads_flags(nvcc, len(list(extension.sources)), context)
        groups["nvcc"] = nvcc
        _add_device_link(groups, original.library_dirs)
    flags: Any = groups
    # The project's changes to the compiler expect the flags in the form that the project gave.
    if changed_in_compiler and not isinstance(original.extra_compile_args, Mapping):
        flags = _as_one_list_if_possible(groups, original)
    extension.extra_compile_args = flags
    return extension


def _apply_torchs_constructor(extension: TorchExtension, context: BuildContext) -> None:
    """Let torch's constructor add this platform's GPU libraries, and convert sources for ROCm."""
    libraries = list(extension.libraries)
    if extension.is_cuda:
        libraries = [library for library in libraries if library not in CUDA_LIBRARIES]
    constructor = torch_original("CUDAExtension" if extension.is_cuda else "CppExtension")
    # For ROCm, the constructor rewrites the headers in these directories if they lie inside the
    # project, as those of a torch in `.venv` do.
    torch_dirs = set(map(os.path.realpath, context.torch.include_dirs))
    own_dirs = [path for path in extension.include_dirs if os.path.realpath(path) not in torch_dirs]
    made = constructor(
        extension.name,
        list(extension.sources),
        include_dirs=own_dirs,
        library_dirs=list(extension.library_dirs),
        libraries=libraries,
        py_limited_api=extension.py_limited_api,
    )
    made.include_dirs = [*extension.include_dirs, *made.include_dirs]
    for name in ("sources", "include_dirs", "library_dirs", "libraries"):
        setattr(extension, name, list(dict.fromkeys(getattr(made, name))))


def _with_raised_standard(flags: list[str], context: BuildContext) -> list[str]:
    """Raise a C++ standard that is too old for torch. If there is none, torch's builder adds it."""
    as_for_gcc = [flag.replace("/std:", "-std=") for flag in flags]
    raised = with_standard(as_for_gcc, context.torch, context.reporter)
    return [
        new.replace("-std=", "/std:") if "/std:" in old else new
        for old, new in zip(flags, raised, strict=False)
    ]


def _nvcc_flags_for(
    extension: Extension, flags: list[str], changed_in_torch: Collection[str], context: BuildContext
) -> list[str]:
    """Return nvcc's flags with the chosen architectures, unless the project's patch sets those."""
    if "_get_cuda_arch_flags" in changed_in_torch and not names_architectures(flags):
        return flags
    chosen = _with_chosen_architectures(extension.name, flags, context)
    if changed_in_torch and not set(flags).issubset(chosen):
        context.reporter.warn(
            f"the architecture flags of {extension.name} were replaced, and the project's patch "
            "may not find those that it looks for"
        )
    return chosen


def _with_declared_architectures(
    flags: list[str], declared: DeclaredExtension, context: BuildContext
) -> list[str]:
    """Put the `archs` of pyproject.toml into the flags. torch can't honour `source-archs`."""
    if declared.source_archs:
        context.reporter.warn(
            f"torch's builder can't carry out the source-archs of {declared.name}"
        )
    if not declared.archs:
        return flags
    chosen = context.architecture_chooser.from_list(declared.archs, f"the archs of {declared.name}")
    return [*without_architectures(flags), *chosen.flags]


def _with_chosen_architectures(name: str, flags: list[str], context: BuildContext) -> list[str]:
    """Replace the architecture flags by the chosen ones."""
    chosen = context.architectures(tuple(flags))
    report(name, chosen, context.reporter)
    # Flags that are right already stay in place, because a patch may look for them there.
    if _architecture_flags(flags) == chosen.flags:
        return flags
    return [*without_architectures(flags), *chosen.flags]


def _threads_flags(flags: list[str], files: int, context: BuildContext) -> list[str]:
    """Return `--threads` for the architectures of these flags, unless they have that option."""
    archs = {code.arch for code in codes_in(flags)}
    has_threads = last_value(parse_nvcc_args(flags), "-t") is not None
    if has_threads or not archs or context.toolkit.release < THREADS_SINCE:
        return []
    return ["--threads", str(context.budget().nvcc_threads(files, len(archs)))]


def _architecture_flags(flags: list[str]) -> tuple[str, ...]:
    options = parse_nvcc_args(flags)
    return to_arguments(option for option in options if option.name in ARCH_OPTIONS)


def _add_device_link(groups: dict[str, list[str]], library_dirs: Sequence[str]) -> None:
    """Give relocatable device code a device link, for the architectures that it is compiled for."""
    if last_value(parse_nvcc_args(groups["nvcc"]), "-rdc") == "true":
        groups.setdefault("nvcc_dlink", ["-dlink"])
    if "nvcc_dlink" not in groups:
        return
    # ninja runs in the build directory, where a relative path would be lost.
    groups["nvcc_dlink"] += [f"-L{os.path.abspath(directory)}" for directory in library_dirs]
    if not names_architectures(groups["nvcc_dlink"]):
        groups["nvcc_dlink"] += _architecture_flags(groups["nvcc"])


def _as_one_list_if_possible(
    groups: dict[str, list[str]], extension: Extension
) -> list[str] | dict[str, list[str]]:
    """Return one list of flags that suits every source, or else the groups as they are."""
    if "nvcc_dlink" in groups:
        return groups
    if all(map(is_cuda_source, extension.sources)):
        return groups["nvcc"]
    # torch's builder ignores TORCH_CUDA_ARCH_LIST if any flag contains "arch", as `-march` does.
    if uses_cuda(extension.sources) and any("arch" in flag for flag in groups["cxx"]):
        return groups
    return groups["cxx"]
