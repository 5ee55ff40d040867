"""Give a build under `install` the packages that it requires, outside the user's environment.

The installer runs with build isolation off, so that the build sees the user's torch. Each package
that is missing goes into a temporary directory of its own, at the front of `sys.path`.
"""

from __future__ import annotations

import configparser
import contextlib
import functools
import importlib.metadata
import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from .._backend import pyproject
from .._build.context import current_context
from .._cache.store import digest_of
from .._environment import RUN_VARIABLE, Environment
from .._process import read_text, run_capture
from .setup_script import is_project_code

# Modules that old setup.py files import without declaring them, and the package that has each.
_UNDECLARED_IMPORTS = {
    "Cython": "Cython",
    "numpy": "numpy",
    "pkg_resources": "setuptools<81",
    "pybind11": "pybind11",
    "requests": "requests",
    "setuptools_scm": "setuptools_scm",
    "wheel": "wheel",
    "yaml": "PyYAML",
}
_NEVER_FETCHED = ("torch", "cuda-build-ext")
_IMPORT_MACHINERY = re.compile(r"importlib|\.torch_stand_in$")  # the names of its modules
_FETCH_TIMEOUT = 3600  # seconds


def _setup_cfg_requirements() -> list[str]:
    config = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error):  # setuptools reports that
        config.read_string(read_text(Path("setup.cfg")).lstrip("\ufeff"))
    value = config.get("options", "setup_requires", fallback="")
    return value.splitlines() if "\n" in value else value.split(";")


@dataclass(frozen=True)
class Provider:
    """Fetches build requirements with the user's installer and index."""

    command: list[str]  # an install command, without its target directory and its package
    directory: str  # shared by all the builds of one `install`
    working_directory: str  # the user's, where relative paths in the command start
    constraints: list[str]  # the user's build constraints, which the command has too

    def start(self) -> None:
        """Provide what the project in the current directory declares, and later what it imports."""
        self.provide([*pyproject.build_requirements(), *_setup_cfg_requirements()])
        sys.meta_path.append(self)

    def provide(self, requirements: Iterable[str], extras: Collection[str] = ()) -> None:
        """Make these requirements importable, with their dependencies."""
        for requirement in _applicable(requirements, extras):
            self._provide(requirement)

    def _provide(self, declared: Requirement) -> None:
        name = canonicalize_name(declared.name)
        installed = next(iter(importlib.metadata.distributions(name=name)), None)
        # The extension must fit the user's torch and NumPy, whichever the project asks for.
        if name in _NEVER_FETCHED or (name == "numpy" and installed):
            return
        # A fetched package stays, or two requirements could replace it in turn for ever.
        if installed and str(installed.locate_file("")).startswith(self.directory):
            return
        requirement = requirement_to_fetch(declared, self.constraints)
        if installed and _satisfies(installed, requirement):
            if declared.extras:
                self.provide(installed.requires or (), declared.extras)
            return
        site = self._fetch(str(requirement))
        if site:
            _put_first(site)
            for fetched in importlib.metadata.distributions(path=[site]):
                self.provide(fetched.requires or (), declared.extras)

    def _fetch(self, requirement: str) -> str | None:
        """Install one package into a directory of its own, once, and return that directory."""
        site = os.path.join(self.directory, digest_of(requirement)[:16], "site-packages")
        failure = Path(site).with_name("failed")  # with no network, each try takes a while
        if os.path.isdir(site):
            return site
        if failure.exists():
            return None
        context = current_context(quiet=True, for_a_build=True)
        context.reporter.notice(f"fetching {requirement} for the build alone")
        os.makedirs(os.path.dirname(site), exist_ok=True)
        staging = tempfile.mkdtemp(dir=os.path.dirname(site))
        variables = dict(context.environment.variables)
        variables.pop(RUN_VARIABLE, None)  # this installer runs without the import hook
        argv = [*self.command, "--no-deps", f"--target={staging}", requirement]
        result = run_capture(argv, Environment(variables), _FETCH_TIMEOUT, self.working_directory)
        if not result.ok:  # only a warning, as many projects declare what their build never imports
            context.reporter.warn(f"{requirement} can't be fetched: {result.last_line}")
            failure.touch()
            return None
        with contextlib.suppress(OSError):  # uv runs builds in parallel, and another may be first
            os.rename(staging, site)
        return site

    def watch_setup(self, setuptools: Any) -> None:
        """Have `setup()` provide its `setup_requires`, which setuptools leaves to the installer."""
        original = setuptools.setup

        @functools.wraps(original)
        def setup(**attributes: Any) -> Any:
            required = attributes.get("setup_requires") or ()
            self.provide(required.splitlines() if isinstance(required, str) else required)
            return original(**attributes)

        setuptools.setup = setup

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """As the last import finder, fetch a module that the project imports without declaring."""
        if name not in _UNDECLARED_IMPORTS:
            return None
        importer = sys._getframe(1)
        while importer.f_back and _IMPORT_MACHINERY.search(importer.f_globals.get("__name__", "")):
            importer = importer.f_back
        if not is_project_code(importer, Path.cwd()):
            return None
        requirement = _UNDECLARED_IMPORTS[name]
        if name == "pkg_resources":
            # The rest of this package is an older setuptools, which must stay off `sys.path`.
            site = self._fetch(requirement)
            return PathFinder.find_spec(name, [site]) if site else None
        self.provide([requirement])
        return PathFinder.find_spec(name)


def requirement_to_fetch(declared: Requirement, constraints: Iterable[str]) -> Requirement:
    """Return a requirement without its marker and extras, narrowed by the user's constraints."""
    name = canonicalize_name(declared.name)
    requirement = Requirement(declared.name)
    requirement.url = declared.url
    requirement.specifier = declared.specifier
    if not requirement.url:
        for constraint in _applicable(constraints):
            if canonicalize_name(constraint.name) == name:
                requirement.specifier &= constraint.specifier
    if name == "setuptools":  # an upper bound could rule out every release that we work with
        lower = [str(bound) for bound in requirement.specifier if bound.operator in (">", ">=")]
        requirement.specifier = SpecifierSet(",".join(lower))
    return requirement


def _applicable(texts: Iterable[str], extras: Collection[str] = ()) -> Iterator[Requirement]:
    """Parse requirements, and yield those whose marker holds here, with any of these extras."""
    for text in texts:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:  # the backend or the installer reports that
            continue
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield requirement


def _satisfies(installed: Distribution, requirement: Requirement) -> bool:
    if requirement.url:
        return False
    return requirement.specifier.contains(installed.version, prereleases=True)


def _put_first(site: str) -> None:
    """Make a directory's modules and executables win, in this process and in its children."""
    sys.path.insert(0, site)
    for variable, directory in (("PYTHONPATH", site), ("PATH", os.path.join(site, "bin"))):
        os.environ[variable] = os.pathsep.join(filter(None, (directory, os.environ.get(variable))))
