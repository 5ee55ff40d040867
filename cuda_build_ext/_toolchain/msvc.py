"""Find Visual Studio's C++ compiler, and the variables of a developer prompt for it."""

from __future__ import annotations

import functools
import glob
import os
import re
import subprocess
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .._environment import Environment
from .._errors import BuildError
from .._log import Reporter
from .._process import run_capture
from .._version import Version
from .locations import find_executables
from .toolkits import Toolkit

INSTALL_BUILD_TOOLS = (
    "winget install Microsoft.VisualStudio.2022.BuildTools --override "
    '"--passive --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"'
)
_CL_IN_VISUAL_STUDIO = "VC/Tools/MSVC/*/bin/Hostx64/x64/cl.exe"
_CL_COMPONENT = "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"
_PROMPT_TARGET = "VSCMD_ARG_TGT_ARCH"  # a developer prompt sets it to the processor it builds for
_X64_PROMPT = "the x64 Native Tools Command Prompt"


@dataclass(frozen=True)
class Msvc:
    """A cl.exe, and the variables to add so that nvcc, setuptools and torch all use that one."""

    cl: str
    variables: Mapping[str, str]
    is_from_prompt: bool = False  # the user chose it, by setting up the environment

    @property
    def version(self) -> Version | None:
        """The version of its toolset, such as 14.44, if its path tells."""
        numbers = _toolset(self.cl)
        return Version(*numbers[:2]) if numbers else None


def variables_for_cl(
    environment: Environment, toolkit: Toolkit | None, reporter: Reporter
) -> dict[str, str]:
    """Return the variables with which torch's builder finds cl.exe. Raises `BuildError`."""
    if sysconfig.get_platform() == "win-arm64":  # setuptools knows its tools, and it has no CUDA
        return {}
    msvc = find_msvc(environment, toolkit)
    problem = too_new(msvc, toolkit) if toolkit else None
    if problem:  # only a warning, as the project's flags may tell nvcc to try anyway
        reporter.warn_or_raise(problem, strict=False)
    return dict(msvc.variables)


def find_msvc(environment: Environment, toolkit: Toolkit | None = None) -> Msvc:
    """Return the active prompt's compiler, or else the newest that the toolkit accepts.

    Raises `BuildError` if there is none at all.
    """
    on_path = find_executables("cl.exe", environment)
    target = environment.get(_PROMPT_TARGET)
    if target == "x86":
        raise BuildError(
            "this developer prompt builds for 32-bit x86, and torch is 64-bit",
            fix=f"use an ordinary prompt, or {_X64_PROMPT}",
        )
    installed = [] if on_path and target else _installed(environment)
    # With this variable, setuptools takes the environment as it is.
    if on_path and (environment.get("DISTUTILS_USE_SDK") or not installed):
        return Msvc(on_path[0], {"DISTUTILS_USE_SDK": "1"}, is_from_prompt=True)
    if not installed:
        raise BuildError(
            "Visual Studio's C++ compiler, cl.exe, was not found", fix=INSTALL_BUILD_TOOLS
        )
    usual = _activated(installed[0], environment)
    if toolkit is None or _is_accepted(usual.cl, toolkit):
        return usual
    for cl in installed:
        if _is_accepted(cl, toolkit):
            toolset = ".".join(map(str, _toolset(cl)))
            return _activated(cl, environment, f"-vcvars_ver={toolset}")
    return usual


def too_new(msvc: Msvc, toolkit: Toolkit) -> BuildError | None:
    """Return the error for a compiler that this toolkit's headers refuse, or else None."""
    if _is_accepted(msvc.cl, toolkit):
        return None
    newest = toolkit.newest_host["msvc"] - 1900
    if msvc.is_from_prompt:
        fix = "use an ordinary prompt, where an installed compiler that fits is chosen"
    elif newest >= 49:
        fix = INSTALL_BUILD_TOOLS
    else:  # the present Visual Studio 2022 is itself too new
        fix = "in the Visual Studio Installer, add the component MSVC v142 (14.29) for x64"
    return BuildError(
        f"MSVC {msvc.version} is too new for nvcc {toolkit.release}, which takes up to 14.{newest}",
        f"cl.exe: {msvc.cl}",
        fix=fix,
    )


def _is_accepted(cl: str, toolkit: Toolkit) -> bool:
    """Return whether nvcc takes this compiler. Toolset 14.44 has the `_MSC_VER` 1944."""
    numbers, newest = _toolset(cl), toolkit.newest_host.get("msvc")
    return not numbers or newest is None or 1900 + numbers[1] <= newest


def _toolset(cl: str) -> list[int]:
    """Return the numbers of the toolset in a compiler's path, or none for an unusual path."""
    found = re.search(r"MSVC[\\/](\d+)\.(\d+)\.(\d+)[\\/]", cl, re.IGNORECASE)
    return [int(number) for number in found.groups()] if found else []


def _installed(environment: Environment) -> list[str]:
    """List the cl.exe of each toolset of each Visual Studio, the newest first."""
    listed, usual = [], []
    query = ["-prerelease", "-products", "*", "-requires", _CL_COMPONENT]
    for variable in ("PROGRAMFILES", "PROGRAMFILES(X86)"):
        program_files = environment.get(variable)
        if program_files is None:
            continue
        base = os.path.join(program_files, "Microsoft Visual Studio")
        vswhere = os.path.join(base, "Installer", "vswhere.exe")
        argv = [vswhere, "-utf8", *query, "-property", "installationPath"]
        result = run_capture(argv, environment)
        if result.ok:
            for line in filter(None, result.text.splitlines()):
                listed += glob.glob(f"{glob.escape(line)}/{_CL_IN_VISUAL_STUDIO}")
        usual += glob.glob(f"{glob.escape(base)}/*/*/{_CL_IN_VISUAL_STUDIO}")
    return sorted(map(os.path.normpath, listed or usual), key=_toolset, reverse=True)


def _activated(cl: str, environment: Environment, option: str = "") -> Msvc:
    """Set up a developer prompt for the Visual Studio that has this compiler.

    Without an `option` that names a toolset, Visual Studio takes its default one.
    """
    script = Path(cl).parents[5].with_name("Auxiliary") / "Build" / "vcvarsall.bat"
    changed = _run_vcvarsall(str(script), option, frozenset(environment.variables.items()))
    found = find_executables("cl.exe", Environment(changed))
    if found and _PROMPT_TARGET in changed:
        return Msvc(found[0], {**changed, "DISTUTILS_USE_SDK": "1"})
    # setuptools runs the script too, and then shows what is wrong with it.
    path = os.pathsep.join([os.path.dirname(cl), environment.get("PATH") or ""])
    return Msvc(cl, {"PATH": path})


@functools.cache  # it takes seconds, and each extension asks
def _run_vcvarsall(
    script: str, option: str, variables: frozenset[tuple[str, str]]
) -> dict[str, str]:
    """Return the variables that the script changes, which are none if it fails."""
    before = dict(variables)
    try:
        # Only as UTF-16, which /u asks for, does cmd print every character.
        listing = subprocess.check_output(
            f'cmd /u /c call "{script}" x64 {option} && set',
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            env=before,
        ).decode("utf-16-le", "replace")
    except (OSError, subprocess.CalledProcessError):
        return {}
    changed = {}
    for name, value in re.findall(r"^([\w()]+)=(.*?)\r?$", listing, re.MULTILINE):
        # Only the first line of a value is read.
        if before.get(name.upper(), "").partition("\n")[0] != value:
            changed[name.upper()] = value
    return changed
