"""Windows, macOS, ROCm and SYCL: make our checks and choices, and let torch's builder compile."""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from .._compat.originals import torchs_own
from .._config.read import exported
from .._context import BuildContext
from .._model.nvcc_args import last_value, parse_nvcc_args, to_arguments
from .._model.spec import uses_cuda
from .._plan.flags import with_standard
from .._probe.msvc import variables_for_cl
from .._select.targets import TARGET_OPTIONS
from .._steps.compile import THREADS_SINCE
from .extension import CUDA_LIBRARIES, TorchExtension
from .translate import flag_groups

PLATFORM = sys.platform


def is_needed(extensions: Sequence[Extension], context: BuildContext) -> bool:
    """Whether torch's builder must do the compiling."""
    has_sycl = any(str(source).endswith(".sycl") for ext in extensions for source in ext.sources)
    return PLATFORM != "linux" or has_sycl or bool(context.framework and context.framework.is_rocm)


def build(command: build_ext, context: BuildContext) -> None:
    """Build the command's extensions with torch's builder, using our toolkit and targets."""
    is_rocm = context.torch.is_rocm
    variables = {"MAX_JOBS": str(context.budget().jobs or context.budget().slots())}
    if PLATFORM == "win32":
        variables.update(variables_for_cl(context.environment))
    if not is_rocm and any(uses_cuda(ext.sources, ext.libraries) for ext in command.extensions):
        variables["CUDA_HOME"] = context.toolkit.root
    context.reporter.info("torch's builder compiles here, without our cache and fast path")
    with exported(variables):
        from torch.utils import cpp_extension

        if "CUDA_HOME" in variables:  # it may have been imported, and have guessed, before
            cpp_extension.CUDA_HOME = variables["CUDA_HOME"]
        builder: Any = torchs_own("BuildExtension")(command.distribution)
        vars(builder).update(vars(command))
        builder.extensions = [_prepared(ext, context) for ext in command.extensions]
        # A subclass's own build_extension still runs, and reaches torch's patched compiler.
        builder.build_extension = command.build_extension
        builder.build_extensions()


def _prepared(original: Extension, context: BuildContext) -> Extension:
    """Return a copy of an extension with the flags and libraries that torch's builder needs."""
    extension: Any = copy.copy(original)
    if isinstance(original, TorchExtension) and original.is_cuda:
        # torch's constructor adds this platform's GPU libraries, and hipifies for ROCm.
        made = torchs_own("CUDAExtension")(
            original.name,
            list(original.sources),
            include_dirs=list(original.include_dirs),
            library_dirs=list(original.library_dirs),
            libraries=[library for library in original.libraries if library not in CUDA_LIBRARIES],
            py_limited_api=original.py_limited_api,
        )
        for name in ("sources", "include_dirs", "library_dirs", "libraries"):
            setattr(extension, name, list(dict.fromkeys(getattr(made, name))))
    groups = {key: list(flags) for key, flags in flag_groups(original, context).items()}
    if isinstance(original, TorchExtension) or "torch" in original.libraries:
        for key in ("cxx", "nvcc"):
            groups[key] = _with_raised_standard(groups[key], context)
    if not context.torch.is_rocm and uses_cuda(original.sources, original.libraries):
        groups["nvcc"] = _with_targets(groups["nvcc"], context, len(extension.sources))
    extension.extra_compile_args = groups
    return extension  # type: ignore[no-any-return]


def _with_raised_standard(flags: list[str], context: BuildContext) -> list[str]:
    """Raise a standard that the project names. torch's builder adds one where it names none."""
    spelled = [flag.replace("/std:", "-std=") for flag in flags]
    raised = with_standard(spelled, context.torch, context.reporter)
    return [
        new.replace("-std=", "/std:") if "/std:" in old else new
        for old, new in zip(flags, raised, strict=False)
    ]


def _with_targets(flags: list[str], context: BuildContext, files: int) -> list[str]:
    """Replace the target flags by the chosen ones, and add `--threads`."""
    targets = context.targets(tuple(flags))
    context.reporter.info(f"targets {targets}")
    options = [option for option in parse_nvcc_args(flags) if option.name not in TARGET_OPTIONS]
    result = [*to_arguments(options), *targets.flags]
    if context.toolkit.release >= THREADS_SINCE and last_value(options, "-t") is None:
        result += ["--threads", str(context.budget().nvcc_threads(files, len(targets.archs)))]
    return result
