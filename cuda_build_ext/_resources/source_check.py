# Written by cuda-build-ext. Do not edit.
"""Tell whether an editable install's sources have changed since its build, and build it again.

The import check runs this file. It needs only the standard library, and imports little unless
something has changed.
"""

from __future__ import annotations

import glob
import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORMAT = 1
FOLDER = ".cuda-build-ext"
INPUTS = "inputs.json"
SETTING = "CUDA_BUILD_EXT_REBUILD_ON_IMPORT"
_REBUILDING = "_CUDA_BUILD_EXT_REBUILDING"  # a setup.py may import the package that it builds


def identity(path: str) -> list[int]:
    """What any edit to a file changes. Empty if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def digest(path: str) -> str | None:
    import hashlib

    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()[:32]  # as in a manifest
    except OSError:
        return None


def matches(root: str, pattern: str) -> list[str]:
    return sorted(glob.glob(pattern, root_dir=root, recursive=True))


def changed(root: str, inputs: dict[str, Any]) -> str:
    """Say what is no longer as the build found it. Empty if nothing is."""
    if inputs.get("format") != FORMAT:
        return f"{FOLDER}/{INPUTS} can't be read"
    for name, (known, contents) in inputs["files"].items():
        path = os.path.join(root, name)
        if (not known or identity(path) != known) and digest(path) != contents:
            return f"{name} has changed"
    for pattern, known in inputs["globs"].items():
        if others := set(known).symmetric_difference(matches(root, pattern)):
            return f"{min(others)} was added or removed"
    return ""


def _read(root: str) -> dict[str, Any]:
    try:
        with open(os.path.join(root, FOLDER, INPUTS), encoding="utf-8") as file:
            return dict(json.load(file))
    except (OSError, ValueError, TypeError):
        return {}


def refresh(root: str, module: str, other_torch: str) -> bool:
    """Rebuild or warn if the build is outdated. Returns whether there may be a new one.

    `other_torch` says why the build doesn't fit the torch that is loaded, if it doesn't.
    """
    inputs = _read(root)
    why = other_torch or changed(root, inputs)
    if not why or _REBUILDING in os.environ:
        return False
    import importlib.util
    import shlex
    import warnings

    asked = os.environ.get(SETTING, "").strip().lower()
    rebuilds = asked in ("1", "true", "yes", "on") if asked else inputs.get("rebuilds")
    is_installed = importlib.util.find_spec("cuda_build_ext") is not None
    if rebuilds and is_installed:
        _rebuild(root, module, inputs, why)
        return True
    if not other_torch:  # that one is an error
        folder = shlex.quote(root)
        fix = f"cuda-build-ext build {folder}" if is_installed else f"pip install -e {folder}"
        warnings.warn(f"{module} is outdated: {why}\n  fix:  {fix}", RuntimeWarning, stacklevel=1)
    return False


def _rebuild(root: str, module: str, inputs: dict[str, Any], why: str) -> None:
    """Build with the last build's settings. Of the processes that wait here together, one does."""
    import fcntl
    import subprocess

    failure = os.path.join(root, FOLDER, "failure.log")
    earlier_failure = identity(failure)
    try:
        with open(os.path.join(root, FOLDER, "lock"), "w", encoding="utf-8") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (now := _read(root)) != inputs and not changed(root, now):
                return
            if identity(failure) == earlier_failure:
                print(f"cuda-build-ext: building {module} again: {why}", file=sys.stderr)
                done = subprocess.run(
                    [
                        sys.executable,
                        "-m",
                        "cuda_build_ext",
                        "build",
                        root,
                        *inputs.get("flags", ()),
                    ],
                    env={**os.environ, **inputs.get("variables", {}), _REBUILDING: "1"},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    check=False,
                )
                if done.returncode == 0:
                    return
                with open(failure, "wb") as file:
                    file.write(done.stdout)
            with open(failure, encoding="utf-8", errors="replace") as log:
                message = log.read().strip()
    except OSError as error:
        message = str(error)
    raise ImportError(f"{module} is outdated, and can't be built:\n{message}", name=module)
