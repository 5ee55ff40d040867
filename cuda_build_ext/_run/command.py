"""`cuda-build-ext run`: start a command in which our builder takes the place of torch's."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import _stderr_forwarding
from .._build.context import BuildContext
from .._environment import RUN_VARIABLE
from .._errors import SettingError
from .._intercept import proxies
from .._log import write_message
from .._toolchain.architectures import Arch, ArchList, format_list
from .._toolchain.locations import find_executables, search_path
from .._toolchain.toolkits import Toolkit

_HOOK_DIRECTORY = Path(__file__).with_name("site")
# The command may use another Python or an isolated environment, which then imports these from ours.
_SHARED_PACKAGES = ("cuda_build_ext", "ninja", "packaging", "psutil", "tomli")
# The statuses that a shell exits with.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127


def exec_command(command: Sequence[str], arch: str | None, context: BuildContext) -> int:
    """Replace this process by the command. If that fails, return the status that a shell would."""
    variables = hooked_environment(context, arch, command)
    executable = shutil.which(command[0], path=variables.get("PATH"))
    if executable is None and os.path.exists(command[0]):
        write_message(f"error: {command[0]}: not an executable\n")
        return _NOT_EXECUTABLE
    if executable is None:
        write_message(f"error: {command[0]}: command not found\n")
        return _NOT_FOUND
    # uv would reuse a wheel that it built for another torch or other architectures, and only
    # turning off its whole cache prevents that. uv then uses a temporary cache, so a link into
    # that cache would break.
    if "UV_NO_CACHE" not in variables:
        variables.update(UV_NO_CACHE="1", UV_LINK_MODE="copy")
    if sys.platform == "win32":  # where exec starts a new process and returns at once
        return subprocess.call([executable, *command[1:]], env=variables)
    # Python ignores these two signals, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execve(executable, list(command), variables)
    except OSError as error:
        write_message(f"error: {command[0]}: {error.strerror}\n")
        return _NOT_EXECUTABLE


def hooked_environment(
    context: BuildContext,
    arch: str | None,
    arguments: Sequence[str] = (),
    *,
    forwards_stderr: bool = True,
    **hook_settings: object,
) -> dict[str, str]:
    """Return all the environment variables for a process that is to have the import hook.

    `arch` is the value of `--arch`, and `arguments` are those of the command, which may name a
    project's directory. `hook_settings` are added to the JSON that the hook reads.
    """
    environment = context.environment
    variables = dict(environment.variables)
    python_path = [str(_HOOK_DIRECTORY), variables.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, python_path))
    variables["CUDA_BUILD_EXT_REPAIR"] = environment.get("CUDA_BUILD_EXT_REPAIR") or "1"
    variables.update(arch_variables(arch, context))
    forced = variables.get("CUDA_BUILD_EXT_FORCE_ARCHS", "").strip() or None
    toolkit = _toolkit(context)
    if toolkit:
        variables.update(_toolkit_variables(toolkit, forced, context))
    stderr = _stderr_forwarding.start() if forwards_stderr else None
    view = proxies.make_view(context, toolkit) if proxies.can_intercept(context) else None
    if view:
        projects = [os.curdir, *(argument.partition("[")[0] for argument in arguments)]
        directory = os.path.dirname(stderr) if stderr else None
        session = proxies.start_session(context, forced, directory, filter(os.path.isdir, projects))
        variables.update(proxies.proxy_variables(view, context), **session.to_variables())
    elif toolkit and not find_executables("nvcc", environment):  # a setup.py may look for it there
        directory = os.path.dirname(toolkit.nvcc)
        variables["PATH"] = os.pathsep.join([*search_path(environment), directory])
        context.reporter.notice(f"adding {directory} to PATH")
    variables[RUN_VARIABLE] = json.dumps(
        {
            "packages": _shared_package_directories(),
            "stderr": stderr,
            "torch": context.framework.version if context.framework else None,
            **hook_settings,
        }
    )
    return variables


def arch_variables(arch: str | None, context: BuildContext) -> dict[str, str]:
    """Return the variables that give the value of `--arch` to a build and to its setup.py."""
    if arch is None:
        return {}
    forced = _expand_archs(arch, context)
    return {"CUDA_BUILD_EXT_FORCE_ARCHS": forced, "TORCH_CUDA_ARCH_LIST": forced}


def _expand_archs(text: str, context: BuildContext) -> str:
    """Return the value of `--arch` as a list of numbers, such as "8.0;9.0+PTX"."""
    given = ArchList.parse(text)
    if given.keywords or given.families:
        return format_list(context.architecture_chooser.from_list(text, "--arch").archs)
    # Numbers aren't checked against our toolkit, because the command's Python may have another.
    return format_list(given.archs)


def _toolkit(context: BuildContext) -> Toolkit | None:
    """Return the toolkit for the command's builds, or warn that there is none."""
    reporter, torch = context.reporter, context.framework
    if torch is not None and torch.cuda is None:
        if not torch.is_rocm:
            reporter.warn(f"{torch} is a CPU-only build, so no CUDA code can be built")
        return None
    toolkit = context.toolkit_chooser.choose()
    if not isinstance(toolkit, Toolkit):
        reporter.warn("no working nvcc was found; cuda-build-ext doctor says how to get one")
        return None
    return toolkit


def _toolkit_variables(
    toolkit: Toolkit, forced: str | None, context: BuildContext
) -> dict[str, str]:
    """Return the variables that persuade a project to build its CUDA code, and for which GPUs."""
    environment, reporter = context.environment, context.reporter
    variables = {}
    if "FORCE_CUDA" not in environment.variables and not context.gpus:
        variables["FORCE_CUDA"] = "1"
        reporter.notice("setting FORCE_CUDA=1, as there is a toolkit and no GPU")
    for_cmake = _cmake_architectures(toolkit, forced, context)
    if for_cmake and not environment.get("CUDAARCHS"):  # CMake would take nvcc's oldest
        variables["CUDAARCHS"] = for_cmake
    return variables


def _cmake_architectures(toolkit: Toolkit, forced: str | None, context: BuildContext) -> str:
    """Spell the forced or listed architectures, or else the GPUs', as CMake does. It may be ""."""
    listed, _ = (forced, "") if forced else context.requested_architectures or ("", "")
    try:
        named = ArchList.parse(listed).named if listed else [gpu.arch for gpu in context.gpus]
    except SettingError:  # the build that needs the list reports this
        return ""
    # Older releases of CMake refuse a suffix. Only a forced list brings it back.
    if not forced and any(arch.suffix for arch in named):
        return ""
    numbers = [
        Arch(*arch.capability).number + ("" if arch.ptx or not listed else "-real")
        for arch in named
        if arch.with_ptx(False) in toolkit.archs
    ]
    return ";".join(dict.fromkeys(numbers))


def _shared_package_directories() -> dict[str, str]:
    """Map each shared package that is installed to the directory that holds it."""
    directories = {}
    for name in _SHARED_PACKAGES:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            directories[name] = str(Path(spec.origin).parents[1])
    return directories
