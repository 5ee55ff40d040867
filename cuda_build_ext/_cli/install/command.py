"""`cuda-build-ext install [--arch LIST] [-e] REQUIREMENT… [pip's options]`"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..._backend import nvcc
from ..._backend.installer import Installer, parse_installer
from ..._config.environment import Environment
from ..._console.reporter import write_message
from ..._context import BuildContext, current_context
from ..._model.arch import ArchList
from ..._model.build_isolation import INSTALL_BUILD_FOLDER
from ..._model.errors import BuildError
from ..._probe.locations import find_programs
from ..._probe.process import read_text
from ..._steps.scratch import temporary_folder
from .. import run as under_run
from . import packages

_REINSTALLING = ("--force-reinstall", "--reinstall", "-I", "--ignore-installed")
_ELSEWHERE = ("-t", "--target", "--prefix", "--root", "--user", "--break-system-packages")


def add_to(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "install",
        help="install someone else's project, built for your torch",
        usage="%(prog)s [--arch LIST] [-e] REQUIREMENT... [pip's options]",
        epilog="example: %(prog)s --arch 9.0 torch-scatter",
        allow_abbrev=False,
    )
    parser.add_argument("--arch", metavar="LIST", help="GPU targets, even over the project's own")
    parser.set_defaults(run=run, passed_on=[])


def run(arguments: argparse.Namespace) -> int:
    """Run pip or uv, and check what it installed. Returns 1 if that can't load or run."""
    context = current_context(quiet=True)
    installer = _installer(arguments.passed_on, context)
    with temporary_folder() as scratch:
        session = _Session.start(context, installer, arguments.arch, Path(scratch))
        before = packages.installed(installer)
        if status := session.install(arguments.passed_on):
            return status
        if installer.has("--dry-run"):
            return 0
        reports = session.check(before)
        stale = [report for report in reports if report.is_stale]
        for report in stale:
            if status := session.build_again(report):
                return status
        return packages.show(session.check(before) if stale else reports, context)


def _installer(arguments: Sequence[str], context: BuildContext) -> Installer:
    """Pick this environment's installer, and read the arguments as it would."""
    if context.framework is None:
        raise BuildError(
            f"install builds for the torch of {sys.executable}, which has none",
            fix="install torch first, and cuda-build-ext beside it",
        )
    environment = context.environment
    beside = os.path.join(os.path.dirname(sys.executable), "uv")
    uv = find_programs(beside, environment) or find_programs("uv", environment)
    if importlib.util.find_spec("pip"):
        name, program, command = "pip", [sys.executable, "-m", "pip"], ["install"]
    elif uv:
        name, program, command = "uv", uv[:1], ["pip", "install"]
    else:
        fix = f"{shlex.quote(sys.executable)} -m ensurepip"
        raise BuildError("this environment has neither pip nor uv", fix=fix)
    installer = parse_installer(name, tuple(program), [*command, *arguments], environment, command)
    if not (installer.requirements() or installer.has("-r", "--requirement", "--group")):
        raise BuildError("install needs a requirement", fix="cuda-build-ext install torch-scatter")
    if installer.has("-p", "--python", "--system"):
        raise BuildError(
            "install works on the environment that it runs in",
            fix="install cuda-build-ext in the other one, and run it from there",
        )
    return installer


@dataclass(frozen=True)
class _Session:
    """One `install`: its installer, with the variables and options that keep torch in place."""

    context: BuildContext
    installer: Installer
    variables: dict[str, str]
    scratch: Path

    @classmethod
    def start(
        cls, context: BuildContext, installer: Installer, arch: str | None, scratch: Path
    ) -> _Session:
        overlay = scratch / INSTALL_BUILD_FOLDER
        overlay.mkdir()
        if nvcc.missing_release(context):
            context = nvcc.fetch(nvcc.use_kept(context), installer, overlay)
            variables = {**context.environment.variables, "CUDA_HOME": context.toolkit.root}
            context = replace(context, environment=Environment(variables))
        command = [*_command(installer), *installer.source_arguments()]
        command += ["--no-user"] * (installer.name == "pip")
        requirements = {"command": command, "folder": str(overlay), "working_folder": os.getcwd()}
        variables = under_run.variables_for(
            context, arch, requirements=requirements, built=str(scratch / "built")
        )
        (scratch / "torch.txt").write_text("\n".join(_torch_constraints()))
        return cls(context, installer, variables, scratch)

    def install(self, arguments: Sequence[str]) -> int:
        """Run the installer on the user's arguments, and return its exit status."""
        if not self.installer.has(*_REINSTALLING) or self.installer.has("--no-deps"):
            return self._call(arguments)
        # Otherwise it would download torch again, and put that in place of the user's.
        others = [argument for argument in arguments if argument not in _REINSTALLING]
        return self._call([*arguments, "--no-deps"]) or self._call(others)

    def build_again(self, report: packages.Report) -> int:
        """Build a package from its source, in place of a binary that doesn't fit."""
        name = report.distribution.name
        self.context.reporter.notice(f"building {name} from source: {report.problems[0].summary}")
        kept = [*self.installer.source_arguments(), *self.installer.arguments(*_ELSEWHERE)]
        forced = ["--force-reinstall", "--upgrade", "--no-deps", "--no-binary", name]
        return self._call([*forced, *kept, *packages.source_of(report.distribution)])

    def check(self, before: packages.Snapshot) -> list[packages.Report]:
        built = set(map(canonicalize_name, read_text(self.scratch / "built").split()))
        forced = self.variables.get("CUDA_BUILD_EXT_FORCE_ARCHS")
        archs = ArchList.parse(forced).named if forced else ()
        return packages.check(self.installer, before, built, archs, self.context)

    def _call(self, arguments: Sequence[str]) -> int:
        # uv has no other way to pass over a wheel that it has built. The hook sees to pip.
        own = "--no-cache" if self.installer.name == "uv" else "--use-pep517"
        ours = [flag for flag in (own, "--no-build-isolation") if flag not in arguments]
        constraints = f"--constraint={self.scratch / 'torch.txt'}"
        argv = [*_command(self.installer), *ours, constraints, *arguments]
        status = subprocess.call(argv, env=self.variables)
        if status and "--no-deps" not in arguments:
            write_message(
                f"cuda-build-ext: {self.context.framework} stays as it is. If a requirement above "
                "conflicts with it, or is too old to build, add --no-deps\n"
            )
        return status if status >= 0 else 128 - status


def _command(installer: Installer) -> list[str]:
    for_uv = [f"--python={sys.executable}"] * (installer.name == "uv")
    return [*installer.program, *installer.command.split(), *for_uv]


def _torch_constraints() -> list[str]:
    """Hold torch at its version, and its dependencies at those that it works with."""
    torch = next(iter(importlib.metadata.distributions(name="torch")), None)
    if torch is None:
        return []
    needed = (Requirement(text) for text in torch.requires or ())
    applying = (one for one in needed if not one.marker or one.marker.evaluate({"extra": ""}))
    return [f"torch=={torch.version}", *(f"{one.name}{one.specifier}" for one in applying)]
