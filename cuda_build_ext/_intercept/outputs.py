"""Write what a caller expects, and have its build system ask again when our choices change.

`--arch` changes an object and not its command, so make and ninja would keep the old one. The cache
therefore lists each file that a call has made, with a digest of the choices. A command with other
choices dates those files back, which is the one thing that every build system notices.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from .._cache.store import Store, digest_of
from .._files import replacing
from .call import CompileCall, DepfileRequest, quoted_for_make
from .session import Surroundings

_KIND = "outputs"
_LONG_AGO = 315_619_200  # 2 January 1980, since a zip file can hold no older time


def write_outputs(call: CompileCall, data: bytes, inputs: Iterable[str]) -> None:
    """Write a call's object, and its depfile if it wants one."""
    if call.depfile:
        text = depfile_text(call.depfile, call.source, inputs)
        _write(call.depfile.path, os.fsencode(text))
    _write(call.output, data)


def _write(path: str, data: bytes) -> None:
    """Write atomically, so that an interrupted build leaves no part that looks up to date."""
    with replacing(Path(path)) as staged:
        staged.write_bytes(data)


def depfile_text(request: DepfileRequest, source: str, inputs: Iterable[str]) -> str:
    """Return a rule for make, in which the source comes first."""
    paths = [quoted_for_make(path) for path in dict.fromkeys([source, *inputs])]
    rules = [" ".join(request.targets) + ": " + " \\\n ".join(paths)]
    if request.has_phony_targets:
        rules += [f"{header}:" for header in paths[1:]]
    return "\n".join(rules) + "\n"


def remember(output: str, surroundings: Surroundings) -> None:
    """Note that a file is being made with this session's choices."""
    settings = surroundings.settings
    if settings.cache and settings.cache_dir:
        path = os.path.realpath(output)
        about = {"format": 1, "path": path, "choices": surroundings.session.choices}
        Store(settings.cache_dir).put(_KIND, digest_of(path), about)


def outdate(store: Store, choices: str, directories: Iterable[str]) -> None:
    """Date back each file in these directories that a call has made with other choices."""
    prefixes = tuple(os.path.join(os.path.realpath(directory), "") for directory in directories)
    for entry in store.entries(_KIND):
        path = entry.about["path"]
        with contextlib.suppress(OSError):
            if not os.path.isfile(path):
                entry.path.unlink()
            elif entry.about["choices"] != choices and path.startswith(prefixes):
                os.utime(path, (_LONG_AGO, _LONG_AGO))
                entry.path.unlink()
