"""The private folder in which one build makes its files, and publishing out of it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    # Its name passes through nvcc's shell, so it must be plain.
    parent = os.path.realpath(tempfile.gettempdir())
    folder = tempfile.mkdtemp(
        prefix="cuda-build-ext-",
        dir=parent if re.fullmatch(r"[\w/.+-]+", parent, re.ASCII) else "/tmp",
    )
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(source: str, destination: str) -> None:
    """Copy, then rename into place: overwriting a library crashes processes that have it loaded."""
    folder, name = os.path.split(os.path.abspath(destination))
    os.makedirs(folder, exist_ok=True)
    handle, staged = tempfile.mkstemp(prefix=f".{name[:100]}.", suffix=".part", dir=folder)
    os.close(handle)
    try:
        shutil.copyfile(source, staged)
        os.chmod(staged, 0o755)
        os.replace(staged, destination)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(staged)
        raise
