"""Find the headers that installed Python packages bring."""

from __future__ import annotations

import importlib.metadata
import os
import re
import sys
from collections.abc import Iterable
from pathlib import PurePath

from .._model.errors import BuildError, SettingError

_NAME = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9._-]*[A-Za-z0-9])?")
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh")
_NOT_FOR_USERS = {os.pardir, "test", "tests", "example", "examples"}


def site_folders(framework_root: str | None) -> list[str]:
    """List where packages are installed: for this Python, and beside the framework.

    In an isolated build, the first hold the build requirements, and the last the user's packages.
    """
    beside = [os.path.dirname(framework_root)] if framework_root else []
    return list(dict.fromkeys(map(os.path.abspath, (*sys.path, *beside))))


def include_dirs(names: Iterable[str], framework_root: str | None) -> list[str]:
    """List the `include` folders of the packages with these names, as pip knows them."""
    sites = site_folders(framework_root)
    return [folder for name in names for folder in _include_dirs(name, sites)]


def _include_dirs(name: str, sites: list[str]) -> list[str]:
    """List one package's outermost folders named `include` that hold headers, shallowest first."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise SettingError(
            f"include-packages: {name!r} is not a package's name",
            fix="write the name alone, and pin its version in build-system.requires",
        )
    package = next(iter(importlib.metadata.distributions(name=name, path=sites)), None)
    if package is None:
        raise BuildError(
            f"include-packages: {name} is not installed",
            fix=f"pip install {name}; in a project, also add it to build-system.requires",
        )
    headers = (file.parts for file in package.files or () if file.suffix in _HEADERS)
    found = {parts[: parts.index("include") + 1] for parts in headers if "include" in parts}
    wanted = sorted(filter(_NOT_FOR_USERS.isdisjoint, found), key=lambda parts: (len(parts), parts))
    if not wanted:
        raise BuildError(
            f"include-packages: {name} {package.version} lists no header in a folder named include",
            fix="name the folder that has its headers as an include folder",
        )
    return [str(package.locate_file(PurePath(*parts))) for parts in wanted]
