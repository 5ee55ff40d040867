"""Run pip or uv on the user's arguments, in a way that leaves torch as it is.

Both get constraints that pin torch, but some commands get past a constraint. So pip is also patched
in its own process, by `pip_resolver.py`, and uv is first asked for a dry run.
"""

from __future__ import annotations

import importlib.metadata
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from .._backend.install_request import Option, Request, as_arguments
from .._backend.installer import Installer
from .._backend.uv_request import named_files, split_uv_command
from .._environment import Environment
from .._errors import BuildError
from .._log import write_message
from .._process import read_text
from .pip_resolver import OUTCOME_VARIABLE, REFUSAL

# `install` gives uv its own form of each of these options.
_REPLACED_FOR_UV = """
    --cache-dir --link-mode --build-isolation --no-build-isolation --constraints --reinstall
    --directory
""".split()
# These would change what uv prints, or they conflict with the options of the dry run.
_OMITTED_FROM_DRY_RUN = """
    --dry-run --check --quiet --verbose --color --no-color --output-format
""".split()
_FILE_OPTIONS = ("--requirements", "--constraints", "--overrides", "--excludes")


@dataclass(frozen=True)
class Outcome:
    """How one command of the installer ended."""

    status: int
    named: set[str] = field(default_factory=set)  # the packages that its arguments asked for
    is_conflict: bool = False  # no set of packages fits both the requirements and this torch


@dataclass(frozen=True)
class Runner:
    """An installer, with the environment variables under which its builds use our builder."""

    installer: Installer
    variables: dict[str, str]
    scratch: Path

    def install(self, arguments: Sequence[str]) -> Outcome:
        """Run the installer's install command with these arguments."""
        constraints = self.scratch / "torch.txt"
        torch = next(iter(importlib.metadata.distributions(name="torch")), None)
        lines = torch_constraints(torch) if torch else []
        constraints.write_text("\n".join(lines), encoding="utf-8")
        if self.installer.name == "pip":
            return self._install_with_pip(arguments, constraints)
        return self._install_with_uv(arguments, constraints)

    def _install_with_pip(self, arguments: Sequence[str], constraints: Path) -> Outcome:
        """Pass the arguments on unchanged, and read the outcome that `pip_resolver` writes."""
        path = self.scratch / "outcome.json"
        path.unlink(missing_ok=True)
        ours = ["--use-pep517", "--no-build-isolation", f"--constraint={constraints}"]
        status = self._call([*ours, *arguments], {**self.variables, OUTCOME_VARIABLE: str(path)})
        outcome = json.loads(read_text(path) or "{}")
        return Outcome(status, set(outcome.get("named", ())), outcome.get("is_conflict", False))

    def _install_with_uv(self, arguments: Sequence[str], constraints: Path) -> Outcome:
        """Ask uv what it would do, and let it do that unless that changes torch."""
        uv, environment = self.installer.program[0], self.installer.environment
        _, given, _ = split_uv_command(uv, ["pip", "install", *arguments], environment)
        request = Request(options=given)
        options = uv_options(request, environment, constraints, self.scratch / "uv-cache")
        options = [self._rereadable(option, number) for number, option in enumerate(options)]

        plan = self._dry_run(options)
        named = plan.named
        if _installs_a_lock_file(request):
            # uv doesn't resolve a lock file, which names every package that a reinstall installs.
            named = self._dry_run([*options, ("--reinstall", None)]).installed
        if plan.status == 0 and request.has("--reinstall"):
            options += [("--reinstall-package", name) for name in sorted(named - {"torch"})]
            plan = self._dry_run(options)
        if plan.status != 0:
            write_message(plan.message)
            return Outcome(_shell_status(plan.status), is_conflict=plan.is_conflict)
        if plan.changes_torch(installs_elsewhere=request.has("--target", "--prefix")):
            write_message(f"error: {REFUSAL}\n")
            return Outcome(1, is_conflict=plan.is_conflict)
        return Outcome(self._call(as_arguments(options), self.variables), named)

    def _dry_run(self, options: Sequence[Option]) -> UvPlan:
        """Run uv without installing. Raise `BuildError` if its output can't be understood."""
        kept = [(flag, value) for flag, value in options if flag not in _OMITTED_FROM_DRY_RUN]
        # uv logs what was asked for only when it resolves. It skips resolving if everything is
        # installed, unless some package is to be reinstalled.
        force_resolving = "--reinstall-package=cuda-build-ext-no-such-package"
        ours = ["--dry-run", "--color=never", force_resolving]
        # To learn a project's metadata, uv may build its wheel, which the real run then installs.
        # So the dry run gets all of the user's variables too.
        result = subprocess.run(
            [*install_command(self.installer), *ours, *as_arguments(kept)],
            env={**self.variables, "RUST_LOG": "uv_resolver=debug"},
            cwd=self.installer.directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        plan = UvPlan(result.returncode, result.stdout)
        if plan.status == 0 and not plan.is_understood:
            raise BuildError(
                "uv's dry run doesn't say whether this command would change torch",
                *plan.message.splitlines()[-5:],
                fix="uv pip install pip, which install then uses in place of uv",
            )
        return plan

    def _rereadable(self, option: Option, number: int) -> Option:
        """If an option names a pipe, copy its text to a file, because uv is run more than once."""
        flag, name = option
        if name is None or flag not in _FILE_OPTIONS:
            return option
        path = Path(self.installer.directory, name)
        if name == "-":
            data = sys.stdin.buffer.read()
        elif name == "/dev/stdin" or name.startswith("/dev/fd/") or path.is_fifo():
            data = path.read_bytes()
        else:
            return option
        copy = self.scratch / f"piped-{number}.txt"
        copy.write_bytes(data)
        return flag, str(copy)

    def _call(self, arguments: Sequence[str], variables: dict[str, str]) -> int:
        argv = [*install_command(self.installer), *arguments]
        # A shell passes `-r <(...)` as an open file descriptor.
        status = subprocess.call(argv, env=variables, cwd=self.installer.directory, close_fds=False)
        return _shell_status(status)


def install_command(installer: Installer) -> list[str]:
    """Return the start of a command that installs into this Python's environment."""
    if installer.name == "uv":
        return [*installer.program, "pip", "install", f"--python={sys.executable}"]
    return [*installer.program, "install"]


def torch_constraints(torch: importlib.metadata.Distribution) -> list[str]:
    """Return constraints that pin torch, and hold its dependencies within its bounds."""
    constraints = [f"torch==={Version(torch.version)}"]  # `==2.14.1` also matches 2.14.1+cu128
    for text in torch.requires or ():
        requirement = Requirement(text)
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            constraints.append(f"{requirement.name}{requirement.specifier}")
    return constraints


def _shell_status(returncode: int) -> int:
    """Return the status that a shell would report, which is 128 + N after signal N."""
    return returncode if returncode >= 0 else 128 - returncode


def uv_options(
    request: Request, environment: Environment, constraints: Path, cache: Path
) -> list[Option]:
    """Return the user's options for uv, with ours added. `constraints` is the file for torch."""
    options = [(flag, value) for flag, value in request.options if flag not in _REPLACED_FOR_UV]
    options += [
        ("--no-build-isolation", None),
        # With an empty cache, uv can't reuse a wheel that it built for another torch.
        ("--cache-dir", str(cache)),
        ("--link-mode", "copy"),
    ]
    # Our option would hide UV_CONSTRAINT, so that variable's files become options too.
    constraint_files = named_files(request, "--constraints", environment)
    if not _installs_a_lock_file(request):  # uv takes no constraints beside a lock file
        constraint_files.append(str(constraints))
    options += [("--constraints", name) for name in constraint_files]
    return options


def _installs_a_lock_file(request: Request) -> bool:
    return any(Path(name).match("pylock*.toml") for name in request.values("--requirements"))


@dataclass(frozen=True)
class UvPlan:
    """What uv would do, read from the exit status and the output of its dry run."""

    status: int
    text: str

    @property
    def message(self) -> str:
        """What uv would have printed without its debug log."""
        return re.sub(r"(?m)^(DEBUG|INFO|WARN) .*\n", "", self.text)

    @property
    def named(self) -> set[str]:
        """The packages that the command asks for directly, even those that are installed."""
        return set(re.findall(r"Adding direct dependency: ([a-z0-9-]+)", self.text))

    @property
    def installed(self) -> set[str]:
        """The packages that uv would install (+) or reinstall (~)."""
        return set(re.findall(r"(?m)^ [+~] ([a-z0-9-]+)", self.text))

    @property
    def removed(self) -> set[str]:
        """The packages that uv would remove (-) or reinstall (~)."""
        return set(re.findall(r"(?m)^ [-~] ([a-z0-9-]+)", self.text))

    @property
    def is_understood(self) -> bool:
        """Whether the output lists the packages that would change, or says that none would."""
        if self.installed or self.removed:
            return True
        # uv may only want to note that a package which is there already has now been asked for.
        intentions = set(re.findall(r"(?m)^Would (.*)$", self.text))
        return bool(intentions) and intentions <= {"make no changes", "update installer metadata"}

    @property
    def is_conflict(self) -> bool:
        """Whether the requirements rule one another out, or want a torch from a URL."""
        if "No solution found" not in self.text:
            return "\n + torch @ " in self.text
        # uv says the same of a package that doesn't exist.
        names_torch = re.search(r"(?<![\w-])torch(?![\w-])", self.message)
        return bool(names_torch) or not re.search(r"not found in|no versions? of", self.message)

    def changes_torch(self, *, installs_elsewhere: bool) -> bool:
        """Return whether the environment's torch would change.

        Another directory, such as that of `--target`, may get a torch of its own.
        """
        return "torch" in self.removed or ("torch" in self.installed and not installs_elsewhere)
