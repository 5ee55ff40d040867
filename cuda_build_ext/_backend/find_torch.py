"""Find the torch that a backend build is for, which build isolation usually hides."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from .._config.read import read_environment
from .._console.reporter import write_message
from .._context import current_settings
from .._model.build_isolation import is_isolated
from .._model.errors import BuildError
from .._probe.destination import installers_destination, named_destination, torch_of
from .._probe.torch_install import torch_folder

_EXPLICIT = "-C torch-python=/path/to/the/environment"


class _Finder:
    """Finds modules in another environment, without putting that environment on `sys.path`."""

    def __init__(self, site: Path, *, for_torch: bool) -> None:
        self._site = str(site)
        self._for_torch = for_torch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        # A setup.py that imports torch needs torch's dependencies too. Those come from the second
        # finder, which is asked last, so that the build's own requirements win.
        wanted = name == "torch" if self._for_torch else "torch" in sys.modules
        return PathFinder.find_spec(name, [self._site]) if wanted and path is None else None


@contextlib.contextmanager
def destination_torch() -> Iterator[BuildError | None]:
    """Make imports inside this block find the torch of the environment being installed into.

    Yields None, or if there is no torch, the error to raise should the build turn out to need one.
    """
    folder, problem = _choose()
    if folder is None:
        yield problem
        return
    first, last = _Finder(folder.parent, for_torch=True), _Finder(folder.parent, for_torch=False)
    sys.meta_path[:] = [first, *sys.meta_path, last]
    try:
        yield None
    finally:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in (first, last)]


def _choose() -> tuple[Path | None, BuildError | None]:
    """Return torch's folder, or else an error that says why there is none."""
    environment = read_environment()
    named = current_settings(environment).torch_python
    visible = torch_folder()
    if named is None and visible is not None and not is_isolated(visible.parts):
        return _announced(visible, "the build is not isolated"), None
    destination = (
        named_destination(named, environment) if named else installers_destination(environment)
    )
    if destination is not None and (folder := torch_of(destination, environment)):
        return _announced(folder, f"{destination.python}, {destination.how}"), None
    if visible is not None and named is None:
        return _announced(visible, "a build requirement of the project"), None
    if destination is None:
        return None, BuildError(
            "this build needs torch, and the installer doesn't tell which environment it is for",
            fix=f"add {_EXPLICIT} to the command, or --no-build-isolation",
        )
    return None, BuildError(
        f"this build needs torch, and {destination} has none",
        fix=f"{destination.python} -m pip install torch, then try again; or add {_EXPLICIT}",
    )


def _announced(folder: Path, how: str) -> Path:
    write_message(f"cuda-build-ext: using the torch in {folder.parent} ({how})\n")
    return folder
