"""Spell out the command that builds a library or a wheel again."""

from __future__ import annotations

import os
import shlex
import site
import subprocess
import sys
import sysconfig
from importlib.metadata import Distribution, PathDistribution
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from .._binary.hints import REINSTALL, REINSTALL_FOR_GPU
from .._process import read_text
from .installed_packages import source_requirement

# Quotes arguments for this platform's shell.
_join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join


def spelled_out(advice: str, library: str) -> str:
    """Replace the general command in some advice by the one for this file, if that is known."""
    for general, options in ((REINSTALL, []), (REINSTALL_FOR_GPU, ["--arch", "native"])):
        if general in advice:
            return advice.replace(general, _command(Path(library).absolute(), options) or general)
    return advice


def _command(library: Path, options: list[str]) -> str | None:
    arguments = ["cuda-build-ext", "install", *options, "--no-deps"]
    if library.suffix == ".whl":
        try:
            name, version, _, _ = parse_wheel_filename(library.name)
        except InvalidWheelFilename:
            return None
        return _join([*arguments, f"{name}=={version.public}"])  # an sdist has no local label
    distribution = _owner(library)
    if distribution is not None:
        installed_in = os.path.realpath(str(distribution.locate_file("")))
        if installed_in == os.path.realpath(site.getusersitepackages()):
            arguments.append("--user")
        elif installed_in != os.path.realpath(sysconfig.get_path("platlib")):
            arguments += ["--upgrade", "--target", installed_in]
        return _join([*arguments, *source_requirement(distribution)])
    for directory in library.parents:  # it was built in place, as by an editable install
        if directory.name in ("site-packages", "dist-packages"):
            break
        if (directory / "setup.py").is_file():
            build = [sys.executable, "setup.py", "build_ext", "--inplace", "--force"]
            command = ["cuda-build-ext", "run", *options, "--", *build]
            return f"({_join(['cd', str(directory)])} && {_join(command)})"
    return None


def _owner(library: Path) -> Distribution | None:
    """Return the distribution whose RECORD lists a library."""
    for directory in library.parents:
        row = f"\n{library.relative_to(directory).as_posix()},"
        for record in directory.glob("*.dist-info/RECORD"):
            if row in f"\n{read_text(record)}":
                return PathDistribution(record.parent)
    return None
