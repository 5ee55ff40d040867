"""Windows, macOS, ROCm and SYCL: make our checks and choices, and let torch's builder compile."""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from ..choose.targets import TARGET_OPTIONS
from ..execute.plain import THREADS_SINCE
from ..pipeline import Machine
from ..plan.flags import with_standard
from ..probe.environment import exported
from ..probe.msvc import variables_for_cl
from ..probe.torch_install import missing_torch
from ..values.nvcc_options import last_value, read_options, to_words
from ..values.request import CUDA_SUFFIXES
from .extension import CUDA_LIBRARIES, TorchExtension
from .takeover.originals import torchs_own
from .translate import flag_groups

PLATFORM = sys.platform


def is_needed(extensions: Sequence[Extension], machine: Machine) -> bool:
    has_sycl = any(str(source).endswith(".sycl") for each in extensions for source in each.sources)
    return PLATFORM != "linux" or has_sycl or bool(machine.framework and machine.framework.is_rocm)


def build(command: build_ext, machine: Machine) -> None:
    if machine.framework is None:
        raise missing_torch()
    variables = {"MAX_JOBS": str(machine.budget().jobs or machine.budget().slots())}
    if PLATFORM == "win32":
        variables.update(variables_for_cl(machine.environment))
    if any(_needs_nvcc(each, machine) for each in command.extensions):
        variables["CUDA_HOME"] = machine.toolkit.root
    machine.reporter.info("torch's builder compiles here, without our cache and fast path")
    with exported(variables):
        from torch.utils import cpp_extension

        if "CUDA_HOME" in variables:  # it may have been imported, and have guessed, before
            cpp_extension.CUDA_HOME = variables["CUDA_HOME"]
        builder: Any = torchs_own("BuildExtension")(command.distribution)
        vars(builder).update(vars(command))
        builder.extensions = [_prepared(each, machine) for each in command.extensions]
        # A subclass's own build_extension still runs, and reaches torch's patched compiler.
        builder.build_extension = command.build_extension
        builder.build_extensions()


def _needs_nvcc(extension: Extension, machine: Machine) -> bool:
    if machine.framework is not None and machine.framework.is_rocm:
        return False
    has_cuda = any(str(source).endswith(CUDA_SUFFIXES) for source in extension.sources)
    return has_cuda or "cudart" in extension.libraries


def _prepared(original: Extension, machine: Machine) -> Extension:
    assert machine.framework is not None
    extension: Any = copy.copy(original)
    if isinstance(original, TorchExtension) and original.is_cuda:
        # torch's constructor adds this platform's GPU libraries, and hipifies for ROCm.
        made = torchs_own("CUDAExtension")(
            original.name,
            list(original.sources),
            include_dirs=list(original.include_dirs),
            library_dirs=list(original.library_dirs),
            libraries=[each for each in original.libraries if each not in CUDA_LIBRARIES],
            py_limited_api=original.py_limited_api,
        )
        for name in ("sources", "include_dirs", "library_dirs", "libraries"):
            setattr(extension, name, list(dict.fromkeys(getattr(made, name))))
    groups = {key: list(flags) for key, flags in flag_groups(original, machine).items()}
    if isinstance(original, TorchExtension) or "torch" in original.libraries:
        for key in ("cxx", "nvcc"):
            groups[key] = _raised(groups[key], machine)
    if _needs_nvcc(original, machine):
        groups["nvcc"] = _with_targets(groups["nvcc"], machine, len(extension.sources))
    extension.extra_compile_args = groups
    return extension  # type: ignore[no-any-return]


def _raised(flags: list[str], machine: Machine) -> list[str]:
    """Raise a standard that the project names. torch's builder adds one where it names none."""
    assert machine.framework is not None
    spelled = [flag.replace("/std:", "-std=") for flag in flags]
    raised = with_standard(
        spelled, machine.framework.cxx_standard, str(machine.framework), machine.reporter
    )
    return [
        new.replace("-std=", "/std:") if "/std:" in old else new
        for old, new in zip(flags, raised, strict=False)
    ]


def _with_targets(flags: list[str], machine: Machine, files: int) -> list[str]:
    targets = machine.targets(tuple(flags))
    machine.reporter.info(f"targets {targets}")
    options = [each for each in read_options(flags) if each.name not in TARGET_OPTIONS]
    result = [*to_words(options), *targets.flags]
    if machine.toolkit.release >= THREADS_SINCE and last_value(options, "-t") is None:
        result += ["--threads", str(machine.budget().nvcc_threads(files, len(targets.archs)))]
    return result
