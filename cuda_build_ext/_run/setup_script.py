"""What `run` does for a project's setup.py: fake a GPU, and notice a missing extension."""

from __future__ import annotations

import functools
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

from .._build.context import BuildContext, current_context
from .._environment import RUN_VARIABLE
from .._errors import BuildError
from .._process import read_text
from .._toolchain.architectures import Arch

# These setuptools commands may see a fake GPU. Any other, such as `test`, runs the project's own
# program, which must get true answers.
_PACKAGING_COMMAND = re.compile(r"build|dist|install|develop|editable|egg_info|clean")
_COMPILING_COMMANDS = {"bdist_wheel", "editable_wheel", "build", "build_ext", "install"}


def is_project_code(frame: FrameType, root: Path) -> bool:
    """Return whether a frame runs code of the project in `root`, not of an installed package."""
    # setuptools runs a setup.py as a string, so the code object doesn't know its file.
    path = Path(os.path.abspath(frame.f_globals.get("__file__") or os.sep))
    installed = {"site-packages", "dist-packages", "cuda_build_ext"}
    return path.is_relative_to(root) and installed.isdisjoint(path.relative_to(root).parts)


def fake_gpus(torch: Any, script: str) -> None:
    """Have `torch.cuda` describe one GPU for each architecture, but only to this project's code."""
    if not re.search(r"\b(?:setuptools|distutils)\b", read_text(Path(script))):
        return  # an ordinary program that happens to be named setup.py
    gpus = FakeGpus(current_context(quiet=True, for_a_build=True), Path(script).parent)
    fakes: dict[str, Callable[..., object]] = {
        "is_available": lambda: True,
        "device_count": lambda: len(gpus.archs),
        "current_device": lambda: 0,
        "get_device_capability": gpus.capability,
        "get_device_name": gpus.name,
        "get_device_properties": gpus.properties,
    }
    for name, fake in fakes.items():
        setattr(torch.cuda, name, gpus.wrap(getattr(torch.cuda, name), fake))


class FakeGpus:
    """The GPUs that a setup.py is told of, oldest first."""

    def __init__(self, context: BuildContext, project: Path) -> None:
        self._context = context
        self._project = project

    @functools.cached_property
    def archs(self) -> list[Arch]:
        """The fake GPUs' architectures. There are none with a real GPU, or with no way to build."""
        context = self._context
        is_wanted = context.environment.get("FORCE_CUDA") not in (None, "0")
        if not (is_wanted and context.framework and context.framework.cuda) or context.gpus:
            return []
        try:
            chosen = context.architectures().archs
        except BuildError:
            return []
        return sorted({Arch(arch.major, arch.minor) for arch in chosen})

    def wrap(
        self, original: Callable[..., object], fake: Callable[..., object]
    ) -> Callable[..., object]:
        """Return a function that calls `fake` for the project's build, and otherwise `original`."""

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> object:
            caller = sys._getframe(1)
            is_project_build = is_project_code(caller, self._project) and _is_packaging(caller)
            if not (is_project_build and self.archs):
                return original(*args, **kwargs)
            self._context.reporter.notice(
                "telling setup.py that there is a GPU, so that it builds its CUDA code; "
                "FORCE_CUDA=0 stops that"
            )
            return fake(*args, **kwargs)

        return wrapper

    def capability(self, device: Any = None) -> tuple[int, int]:
        """Return a compute capability. As in torch, `device` may be None, 1, "cuda:1" and so on."""
        index = int(re.sub(r"\D", "", str(device)) or 0)
        if index >= len(self.archs):
            raise AssertionError("Invalid device id")  # as torch does
        if not (self._context.settings.force_archs or self._context.requested_architectures):
            self._context.reporter.warn(
                f"setup.py asks which GPU this is, and may build for {self.archs[0]} alone\n"
                "  fix:  name the GPU that it will run on, as in --arch 9.0"
            )
        return self.archs[index].major, self.archs[index].minor

    def name(self, device: Any = None) -> str:
        major, minor = self.capability(device)
        return f"NVIDIA GPU of compute capability {major}.{minor}"

    def properties(self, device: Any = None) -> SimpleNamespace:
        major, minor = self.capability(device)
        return SimpleNamespace(name=self.name(device), major=major, minor=minor)


def _is_packaging(frame: FrameType | None) -> bool:
    """Return whether each setuptools command on the stack, if any, builds or packages."""
    while frame is not None:
        if frame.f_code.co_name == "run_command":
            if not _PACKAGING_COMMAND.search(str(frame.f_locals.get("command"))):
                return False
        frame = frame.f_back
    return True


def _is_installed_at_once() -> bool:
    """Return whether a wheel is for `install`, which unpacks it and so needn't compress it."""
    is_under_install = "built" in json.loads(os.environ.get(RUN_VARIABLE, "{}"))
    return is_under_install and "setuptools.build_meta" in sys.modules


def before_commands(distribution: Any, script: str) -> None:
    """Prepare for the commands that a setup.py is about to run."""
    if "develop" in distribution.commands:
        # setuptools hands this command to pip, which would hide torch from the build. Despite the
        # variable's name, pip reads 0 as "no isolation".
        os.environ.setdefault("PIP_NO_BUILD_ISOLATION", "0")
    if _COMPILING_COMMANDS.isdisjoint(distribution.commands):
        return
    if "bdist_wheel" in distribution.commands and _is_installed_at_once():
        if hasattr(distribution.get_command_class("bdist_wheel"), "supported_compressions"):
            options = distribution.get_option_dict("bdist_wheel")
            options["compression"] = ("cuda-build-ext install", "stored")
    name = distribution.get_name()
    if ".whl" in read_text(Path(script)):
        from .published_wheels import check_downloads  # few builds need what that imports

        check_downloads(name)
    names_an_extension = re.search(r"(?:CUDA|Cpp)Extension\b", read_text(Path(script)))
    if names_an_extension and not distribution.ext_modules:
        current_context(quiet=True, for_a_build=True).reporter.warn(
            f"{name} is being built with no extension, although its setup.py names one; "
            "it may need a variable of its own"
        )
