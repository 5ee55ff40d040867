"""The installer that runs a hook.

PEP 517 tells a backend nothing about the environment that its wheel is for, or about what else is
being installed. The installer is the hook's parent process, so both are read from its command line.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import psutil
from packaging.requirements import InvalidRequirement, Requirement

from .._environment import Environment
from .._errors import BuildError
from .._log import write_message
from .._process import run_capture
from .install_request import Request, as_arguments, read_pip_request
from .uv_request import read_uv_request

NAME_THE_ENVIRONMENT = "add -C torch-python=/path/to/the/environment to the command"
# Any other command of uv that builds something works on a project, and follows its uv.lock.
_UV_COMMANDS_WITHOUT_LOCK = ("pip", "tool", "build", "venv")
_TIME_LIMIT = 3600  # seconds; a command may download torch


@dataclass(frozen=True)
class Installer:
    """A command of pip or uv. With no `name`, it is another frontend, such as `python -m build`."""

    name: str = ""
    program: tuple[str, ...] = ()  # what starts the installer, such as `python -m pip`
    command_line: tuple[str, ...] = ()  # what follows `program`
    directory: str = os.curdir
    environment: Environment = field(default_factory=lambda: Environment({}))
    is_parent: bool = False  # of this process

    def __str__(self) -> str:
        return f"{self.name} {self.command}"

    @functools.cached_property
    def request(self) -> Request:
        """What the command asks for. Raises `BuildError` if pip can't say."""
        arguments, directory = self.command_line, self.directory
        if self.name == "pip":
            return read_pip_request(self.program, arguments, directory, self.environment)
        if self.name == "uv":
            return read_uv_request(self.program[0], arguments, directory, self.environment)
        return Request()

    @property
    def command(self) -> str:
        """The subcommand, such as "install", "sync" or "pip install"."""
        return self.request.command

    @property
    def operands(self) -> list[str]:
        return self.values("")

    @property
    def uses_lock(self) -> bool:
        """Whether this is one of the commands of uv that work from uv.lock."""
        return self.name == "uv" and not self.command.startswith(_UV_COMMANDS_WITHOUT_LOCK)

    @property
    def installs_dependencies(self) -> bool:
        return self.command in ("install", "pip install") and not self.has("--no-deps")

    @property
    def overrides_torch(self) -> bool:
        """Whether uv is told to disregard what packages require of torch."""
        return self.name == "uv" and bool(requirements_on_torch(self.request.overrides))

    def has(self, *flags: str) -> bool:
        """Return whether the command has one of these options, which go by their long names."""
        return self.request.has(*flags)

    def values(self, *flags: str) -> list[str]:
        """Return the values of these options, in their order."""
        return self.request.values(*flags)

    def arguments(self, *flags: str) -> list[str]:
        """Return the command's options that are among `flags`, to pass them on to another."""
        return as_arguments([option for option in self.request.options if option[0] in flags])

    def source_arguments(self) -> list[str]:
        """Return the arguments that say where the installer gets packages."""
        return self.request.source_arguments

    def build_requirement_arguments(self) -> list[str]:
        """Return the arguments with which the installer would install a build requirement."""
        constraints = [f"--constraint={name}" for name in self.request.build_constraint_files]
        cache = self.arguments("--cache-dir", "--no-cache")
        return [*self.source_arguments(), *cache, *constraints]

    def torch_requirements(self, from_packages: Sequence[Requirement] = ()) -> list[Requirement]:
        """List what the command asks of torch, given what its packages require of torch."""
        request = self.request
        required = requirements_on_torch(request.overrides)
        if not required:
            required = [*from_packages, *requirements_on_torch(request.requirements)]
        return [*required, *requirements_on_torch(request.constraints)]

    def run(self, *arguments: str, failure: str, fix: str, **variables: str) -> str:
        """Run the installer with other arguments, and return its output.

        If that fails, raise a `BuildError` whose summary is `failure`.
        """
        inherited = dict(self.environment.variables)
        for name in ("RUST_LOG", "FORCE_COLOR", "CLICOLOR_FORCE"):  # they change what uv prints
            inherited.pop(name, None)
        environment = Environment({**inherited, "NO_COLOR": "1", **variables})
        result = run_capture([*self.program, *arguments], environment, _TIME_LIMIT, self.directory)
        if not result.ok:
            raise BuildError(failure, *result.text.strip().splitlines()[-5:], fix=fix)
        return result.text

    def print_to_installer(self, message: str) -> None:
        """Print on the installer's own stderr, as it hides the output of a hook that succeeds."""
        text = f"cuda-build-ext: {message}\n"
        stderr = f"/proc/{os.getppid()}/fd/2"
        with contextlib.suppress(OSError):
            # In a regular file, the installer would write over this text.
            if self.is_parent and not os.path.isfile(stderr):
                descriptor = os.open(stderr, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
                with open(descriptor, "w", encoding="utf-8", errors="replace") as file:
                    file.write(text)
                return
        write_message(text)


def requirements_on_torch(requirements: Sequence[object]) -> list[Requirement]:
    """Return the requirements on torch that apply to this Python, without their markers."""
    found = []
    for text in requirements:
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(str(text))
            applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
            if requirement.name.lower() == "torch" and applies:
                requirement.marker = None
                found.append(requirement)
    return found


def running_installer() -> Installer:
    """Describe the installer that started this process."""
    try:
        parent = _as_started(psutil.Process(_as_started(psutil.Process()).ppid()))
        argv, directory, variables = parent.cmdline(), parent.cwd(), parent.environ()
        uv = parent.exe() if parent.name() in ("uv", "uv.exe") else None
    except (psutil.Error, OSError):
        return Installer()
    variables.pop("UV_WORKING_DIR", None)  # uv has already changed to that directory
    environment = Environment(variables)
    if uv:
        return Installer("uv", (uv,), tuple(argv[1:]), directory, environment, is_parent=True)
    # Python and its own options may come before pip.
    for length, argument in enumerate(argv[:6], 1):
        if _names_pip(argument):
            program, rest = tuple(argv[:length]), tuple(argv[length:])
            return Installer("pip", program, rest, directory, environment, is_parent=True)
    if argv and os.sep in argv[0]:
        argv[0] = os.path.join(directory, argv[0])
    return Installer("", tuple(argv[:1]), directory=directory, environment=environment)


def _as_started(process: psutil.Process) -> psutil.Process:
    """Return the launcher behind a process, or else the process itself.

    On Windows, a virtual environment's python.exe only starts the real one, with its arguments.
    """
    if sys.platform != "win32":
        return process
    with contextlib.suppress(psutil.Error):
        parent = process.parent()
        if parent and parent.cmdline()[1:] == process.cmdline()[1:]:
            return parent
    return process


def _names_pip(argument: str) -> bool:
    pattern = r"(-m)?pip[\d.]*(\.exe)?|pip\.pyz|__pip-runner__\.py"
    return bool(re.fullmatch(pattern, os.path.basename(argument)))
