"""Find the environment that an isolated build will be installed into, and the torch that it has.

Under pip, that environment is pip's own. Under uv, it follows from the command, and a project's
environment may not exist yet: uv.lock then says which torch it will have.
"""

from __future__ import annotations

import json
import os
import re
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.requirements import Requirement

from .._environment import Environment
from .._errors import BuildError
from .._isolation import is_isolated
from .._process import read_text, run_capture
from .._toolchain.locations import find_executables
from .installer import NAME_THE_ENVIRONMENT, Installer, requirements_on_torch
from .pyproject import read_toml, strings_in
from .uv_request import script_metadata

_TORCH_QUERY = """
import importlib.metadata, importlib.util, json, sysconfig
spec = importlib.util.find_spec("torch")
version = next((torch.version for torch in importlib.metadata.distributions(name="torch")), None)
print(json.dumps([spec and spec.origin, version, sysconfig.get_config_var("SOABI")]))
"""
# Where an environment has its Python. On Windows, conda puts it at the top.
_PYTHONS = ("bin/python", "Scripts/python.exe", "python.exe")
# pip sets these to hide the environment from the build.
_ISOLATING_VARIABLES = ("PYTHONPATH", "PYTHONNOUSERSITE")
# The options of uv that bear on which Python it takes.
_INTERPRETER_OPTIONS = """
    --python --system --managed-python --no-managed-python --python-preference
    --config-file --no-config --project --cache-dir --no-cache
""".split()
# These choose among the packages of a lock file, which may hold one torch for each extra.
_SELECTING_OPTIONS = """
    --extra --all-extras --no-extra --group --no-group --only-group --all-groups
    --no-default-groups --dev --no-dev --only-dev --package --all-packages
""".split()


class InstalledTorch(NamedTuple):
    """A torch's directory, and its version as installers see it: PyPI's has no `+cu130` there."""

    directory: Path
    version: str | None


class OtherPythonError(BuildError):
    """An environment's torch is for another version of Python than this build is."""


@dataclass(frozen=True)
class TargetEnvironment:
    """The Python that a package is being installed for."""

    python: str
    reason: str  # why this one, for messages

    def __str__(self) -> str:
        return f"{self.python} ({self.reason})"

    def find_torch(self, environment: Environment) -> InstalledTorch | None:
        """Ask this Python where its torch is. Raises `BuildError` if its ABI isn't the build's."""
        variables = dict(environment.variables)
        for name in _ISOLATING_VARIABLES:
            variables.pop(name, None)
        # In the root directory, no project's own `torch` directory can be found by accident.
        argv = [self.python, "-c", _TORCH_QUERY]
        result = run_capture(argv, Environment(variables), directory=os.sep)
        if not result.ok or not result.last_line.startswith("["):
            raise BuildError(f"{self} can't be run: {result.last_line}")
        origin, version, abi = json.loads(result.last_line)
        if not origin:
            return None
        build_abi = sysconfig.get_config_var("SOABI")
        if abi != build_abi:
            raise OtherPythonError(
                f"{self} is {abi}, and this build is for {build_abi}",
                fix="run the installer with that Python",
            )
        return InstalledTorch(Path(origin).parent, version)


def named_environment(path: str, environment: Environment) -> TargetEnvironment:
    """Find the Python that the setting `torch-python` names. Raises `BuildError`."""
    path = os.path.expanduser(path)
    python = path
    if os.path.isdir(path):
        candidates = (os.path.join(path, name) for name in _PYTHONS)
        python = next(filter(os.path.isfile, candidates), path)
    found = find_executables(python, environment)
    if not found:
        raise BuildError(
            f"torch-python: {path} is not a Python or an environment's directory",
            f"a relative path starts at {os.getcwd()}",
        )
    return TargetEnvironment(found[0], "torch-python")


def installer_environment(installer: Installer) -> TargetEnvironment | None:
    """Find the Python that runs pip or `python -m build`."""
    if not is_isolated(Path(sys.prefix).parts):
        return TargetEnvironment(sys.executable, "the Python that runs the installer")
    config = read_text(Path(sys.prefix, "pyvenv.cfg"))
    made_by = re.search(r"^command = (.+?) -m venv ", config, re.MULTILINE)
    if made_by:
        return TargetEnvironment(made_by[1], "the Python that made the build environment")
    # Before Python 3.11, pyvenv.cfg doesn't say which Python made the environment.
    if installer.program and os.path.basename(installer.program[0]).startswith("python"):
        found = find_executables(installer.program[0], installer.environment)
        if found:
            return TargetEnvironment(found[0], "the Python that runs the installer")
    return None


def uv_pip_environment(uv: Installer) -> TargetEnvironment | None:
    """Find the environment that `uv pip` works on. Raises `BuildError` if uv doesn't say."""
    # uv weighs flags, variables and several files, so it is asked rather than imitated. With -v,
    # it names even the default environment.
    arguments = uv.arguments(*_INTERPRETER_OPTIONS, "--target", "--prefix")
    failure = "uv doesn't tell which environment this build is for"
    output = uv.run("pip", "list", "-v", *arguments, failure=failure, fix=NAME_THE_ENVIRONMENT)
    found = re.search(r"(?m)Using \w+ \S+ environment at:? (.+)$", output)
    if found:
        return _environment_at(Path(uv.directory, found[1]), f"chosen by {uv}")
    if uv.has("--target", "--prefix"):  # these need no environment
        return None
    raise BuildError(failure, fix=NAME_THE_ENVIRONMENT)


def uv_named_environment(uv: Installer) -> TargetEnvironment | None:
    """Return the Python whose path `--python` or `UV_PYTHON` gives. A version alone gives None."""
    named = uv.request.last_value("--python") or uv.environment.get("UV_PYTHON") or ""
    if os.sep not in named:
        return None
    return TargetEnvironment(os.path.join(uv.directory, os.path.expanduser(named)), "named to uv")


def active_environment(uv: Installer) -> TargetEnvironment | None:
    """Return the virtual or conda environment that was active when uv started, if any."""
    prefix = uv.environment.get("VIRTUAL_ENV") or uv.environment.get("CONDA_PREFIX")
    if not prefix:
        return None
    return _environment_at(Path(uv.directory, prefix), "the active environment")


def _environment_at(prefix: Path, reason: str) -> TargetEnvironment | None:
    # A prefix such as /usr may hold several Pythons. uv builds with the one that it installs for.
    versioned = f"bin/python{sys.version_info.major}.{sys.version_info.minor}"
    for name in (versioned, *_PYTHONS):
        if (prefix / name).is_file():
            return TargetEnvironment(str(prefix / name), reason)
    return None


@dataclass(frozen=True)
class UvWorkspace:
    """The project that a command of uv works on, which need not be the one being built."""

    uv: Installer
    start: Path  # where uv starts to look for the project

    @classmethod
    def of(cls, uv: Installer) -> UvWorkspace:
        """Return the workspace of a command."""
        if uv.command == "build" and uv.operands:
            named = uv.operands[0]
        else:
            named = uv.request.last_value("--project") or uv.environment.get("UV_PROJECT") or ""
        return cls(uv, Path(os.path.abspath(Path(uv.directory, named))))

    @property
    def projects(self) -> list[Path]:
        """The directories with a pyproject.toml, nearest first, unless the command ignores them."""
        if self._script() is not None or self.uv.has("--no-project") or not self.start.is_dir():
            return []
        directories = (self.start, *self.start.parents)
        return [directory for directory in directories if (directory / "pyproject.toml").exists()]

    @property
    def lock(self) -> Path | None:
        """The uv.lock that the command follows, if any."""
        projects = self.projects
        for directory in projects:
            lock = directory / "uv.lock"
            if lock.is_file():
                # A project may lie inside another without being a member of its workspace.
                is_own = directory == projects[0]
                return lock if is_own or _is_member(projects[0], lock) else None
        return None

    @property
    def environment(self) -> TargetEnvironment | None:
        """The project's environment, if it exists."""
        variables, lock = self.uv.environment, self.lock
        active = variables.get("VIRTUAL_ENV") if self.uv.has("--active") else None
        named = active or variables.get("UV_PROJECT_ENVIRONMENT") or ".venv"
        root = lock.parent if lock else self.start
        return _environment_at(root / named, "the project's")

    def torch_requirements(self) -> list[Requirement]:
        """List what the command's script or the nearest pyproject.toml asks of torch."""
        projects = self.projects
        if projects:
            metadata = read_toml(projects[0] / "pyproject.toml").get("project", {})
        else:
            metadata = self._script() or {}
        return requirements_on_torch(strings_in(metadata, "dependencies"))

    def locked_torch(self, scratch: str) -> str | None:
        """Return the version of the torch that the command would install, if any."""
        if self.lock is None or "torch" in self.uv.values("--no-install-package"):
            return None
        listing = Path(scratch, "pylock.toml")
        arguments = "--format", "pylock.toml", "--output-file", str(listing)
        self._run("export", *arguments, failure=f"uv can't read {self.lock}")
        for package in read_toml(listing).get("packages", ()):
            if package["name"] == "torch" and "version" in package:
                if "marker" not in package or Marker(package["marker"]).evaluate():
                    return str(package["version"])
        return None

    def install_torch(self, prefix: Path) -> TargetEnvironment | None:
        """Make an environment with only the locked torch and what that needs.

        uv builds before it installs. The files are linked from its cache, where the running command
        is putting them anyway, so nothing is downloaded twice.
        """
        assert self.lock is not None
        packages = read_toml(self.lock)["package"]
        others = {package["name"] for package in packages} - _torch_and_dependencies(packages)
        self._run(
            "sync",
            "--no-active",
            f"--python={os.path.realpath(sys.executable)}",
            *(f"--no-install-package={name}" for name in sorted(others)),
            failure="uv can't install the locked torch for the build",
            UV_PROJECT_ENVIRONMENT=str(prefix),
        )
        return _environment_at(prefix, "made from uv.lock")

    def _script(self) -> dict[str, Any] | None:
        """Return the inline metadata (PEP 723) of the script that the command is for, if any."""
        uv = self.uv
        named = uv.values("--script")
        if uv.command == "run":  # where --script takes no value
            named = [name for name in uv.operands if name.endswith(".py") or uv.has("--script")]
        if not named or not os.path.isfile(Path(uv.directory, named[0])):
            return None
        return script_metadata(read_text(Path(uv.directory, named[0])))

    def _run(self, command: str, *arguments: str, failure: str, **variables: str) -> None:
        """Run a command of uv on the lock as it is, with the user's choice of extras and groups."""
        uv = self.uv
        options = ["--frozen", f"--project={self.start}", *uv.source_arguments()]
        options += uv.arguments(*_SELECTING_OPTIONS)
        options += [f"--extra={extra}" for extra in uv.values("--optional")]  # from `uv add`
        # A CI job often sets UV_LOCKED, which uv refuses beside --frozen.
        variables["UV_LOCKED"] = "0"
        if is_isolated(Path(sys.prefix).parts):
            # The build environment is in the cache, also in the temporary one of --no-cache.
            options.append(f"--cache-dir={Path(sys.prefix).parents[1]}")
            variables["UV_NO_CACHE"] = "0"
        else:
            options += uv.arguments("--cache-dir", "--no-cache")
        options += arguments
        uv.run(command, *options, failure=failure, fix=NAME_THE_ENVIRONMENT, **variables)


def _is_member(project: Path, lock: Path) -> bool:
    """Return whether a lock file lists a project as a member of its workspace."""
    path = os.path.relpath(project, lock.parent)
    for package in read_toml(lock).get("package", ()):
        source = package.get("source", {})
        if path in (source.get("editable"), source.get("virtual")):
            return True
    return False


def _torch_and_dependencies(packages: list[dict[str, Any]]) -> set[str]:
    """Return the names of torch and of every package that it may need, from those of a uv.lock."""
    needed, pending = set(), ["torch"]
    while pending:
        name = pending.pop()
        needed.add(name)
        for package in packages:
            if package["name"] == name:
                extras = package.get("optional-dependencies", {}).values()
                for group in (package.get("dependencies", ()), *extras):
                    pending += {dependency["name"] for dependency in group} - needed
    return needed
