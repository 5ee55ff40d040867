"""See to it that an editable install is built again after an edit: by an import, and by uv."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._environment import read_environment
from .._setuptools import setup_run
from .._setuptools.build_inputs import ONE_OFF_SETTINGS
from .._setuptools.source_files import project_files
from . import pyproject
from .project import Project, Purpose

# uv watches these, unless the project has a list of its own.
_DEFAULT_CACHE_KEYS = ["pyproject.toml", "setup.py", "setup.cfg"]


@contextlib.contextmanager
def traced(project: Project, config_settings: Mapping[str, Any] | None) -> Iterator[None]:
    """Trace what the project reads inside this block, so that an import can tell it has changed."""
    if project.purpose is not Purpose.EDITABLE:
        yield
        return
    command = ["-m", "cuda_build_ext", "build"]
    for name, value in project.options.items():
        if name.replace("_", "-") not in ONE_OFF_SETTINGS:
            command.append(f"-C{name}={value}")
    arguments = setup_run.setup_arguments(config_settings)
    if arguments:
        command.append(f"-C--build-option={shlex.join(arguments)}")
    run = setup_run.SetupRun(command, "pip install", read_environment().variables)
    with setup_run.started(run):
        yield


def cache_keys_warning(project: Project) -> str | None:
    """Return a warning if uv would not rebuild the project after an edit to one of its files."""
    settings = pyproject.table("tool", "uv")
    if settings.get("reinstall-package") or settings.get("reinstall"):
        return None
    native_files: set[str] = set()
    for extension in project.extensions:
        native_files.update(project_files(extension))
    build_scripts = set(filter(os.path.exists, _DEFAULT_CACHE_KEYS))
    watched = _files_matching(settings.get("cache-keys", _DEFAULT_CACHE_KEYS))
    unwatched = (native_files | build_scripts) - watched
    if not unwatched:
        return None
    keys = [*_DEFAULT_CACHE_KEYS, "uv.lock"]
    for path in sorted(native_files):
        keys.append(f"{Path(path).parts[0]}/**" if os.sep in path else path)
    return (
        f"warning: uv won't rebuild after an edit to {min(unwatched)}\n"
        f"  fix:  in [tool.uv], have these in cache-keys: {json.dumps(list(dict.fromkeys(keys)))}"
    )


def _files_matching(cache_keys: list[Any]) -> set[str]:
    """Return the files that uv's `cache-keys` match. Their globs may have `{a,b}`."""
    named = [key.get("file") if isinstance(key, dict) else key for key in cache_keys]
    patterns = [pattern for pattern in named if isinstance(pattern, str)]
    files: set[str] = set()
    while patterns:
        pattern = patterns.pop()
        braces = re.fullmatch(r"(.*)\{([^{}]*)\}(.*)", pattern)
        if braces:
            patterns += [braces[1] + choice + braces[3] for choice in braces[2].split(",")]
        else:
            files.update(map(os.path.normpath, glob.glob(pattern, recursive=True)))
    return files
