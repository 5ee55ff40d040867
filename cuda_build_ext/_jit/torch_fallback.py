"""Let torch's own loader compile, as it must for Windows, macOS, ROCm and SYCL."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

from .._build.context import BuildContext, installed_torch
from .._build.coverage import nothing_would_run, report, why_useless
from .._build.other_builder import FOR_PLATFORM, check_settings, ninja_on_path, torch_original
from .._environment import Environment, exported, read_environment
from .._errors import SettingError
from .._log import Reporter, reporter_for
from .._request import uses_cuda
from .._settings import Settings, read_settings
from .._toolchain.architecture_flags import names_architectures, without_architectures
from .._toolchain.locations import NVCC
from .._toolchain.msvc import variables_for_cl
from .._toolchain.toolkits import Toolkit, describe
from .loading import imported_torch
from .request import Strings, as_list


def delegate_to_torch(function: str, arguments: Mapping[str, Any]) -> Any:
    """Call torch's own `load` or `load_inline`."""
    environment = read_environment()
    settings = read_settings(environment)
    reporter = reporter_for(verbose=settings.verbose, quiet=True)
    require_leave_to_compile(settings)
    check_settings(settings, "torch's loader", FOR_PLATFORM, reporter)
    has_cuda = arguments.get("cuda_sources") or uses_cuda(arguments.get("sources", ()))
    if has_cuda:
        name, given = arguments["name"], arguments["extra_cuda_cflags"]
        flags = _with_architectures(name, given, environment, settings, reporter)
        arguments = {**arguments, "extra_cuda_cflags": flags}
    original = torch_original(function)
    # An older torch has fewer parameters. It gets an unknown one only if that one is in use.
    accepted = inspect.signature(original).parameters
    passed = {name: value for name, value in arguments.items() if name in accepted or value}
    variables: dict[str, str] = {}
    if sys.platform == "win32":
        toolkit = _torchs_toolkit(environment) if has_cuda else None
        variables = variables_for_cl(environment, toolkit, reporter)
    with exported(variables), ninja_on_path():
        return original(**passed)


def require_leave_to_compile(settings: Settings) -> None:
    """Raise if compiling is forbidden. torch's loader can't be told only to look in its cache."""
    if settings.compile == "never":
        raise SettingError(
            "CUDA_BUILD_EXT_COMPILE=never, and this load is left to torch, which may compile",
            fix="unset CUDA_BUILD_EXT_COMPILE",
        )


def _torchs_toolkit(environment: Environment) -> Toolkit | None:
    """Describe the toolkit that torch's loader has chosen, if it has one that works."""
    root = torch_original("CUDA_HOME")
    found = describe(os.path.join(root, "bin", NVCC), "torch", environment) if root else None
    return found if isinstance(found, Toolkit) else None


def _with_architectures(
    name: str, flags: Strings, environment: Environment, settings: Settings, reporter: Reporter
) -> Strings:
    """Return nvcc's flags with our architectures, unless torch would choose the same itself."""
    has_setting = settings.archs or settings.force_archs
    if imported_torch().version.hip is not None:
        if has_setting:
            reporter.warn(
                "archs and force-archs apply only to CUDA; for ROCm, set PYTORCH_ROCM_ARCH"
            )
        return flags
    # torch joins the items with spaces for a shell, so splitting at spaces keeps any quoting.
    arguments = []
    for item in as_list(flags):
        arguments += str(item).split(" ")
    if not (has_setting or names_architectures(arguments)):
        return flags
    context = BuildContext(environment, settings, reporter, installed_torch(environment, settings))
    chosen = context.architectures(arguments)
    useless = why_useless([chosen])
    if useless:
        raise nothing_would_run({name: useless}, context)
    report(name, chosen, reporter)
    return [*without_architectures(arguments), *chosen.flags]
