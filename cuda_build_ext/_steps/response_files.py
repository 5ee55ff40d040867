"""Pass a long command line in a file."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

# Linux allows at least 128 KiB for a whole command, and that much for one that a shell is given.
LIMIT = 120 * 1024


def for_gcc(path: Path, flags: Sequence[str]) -> str:
    quoted = ('"' + re.sub(r'(["\\])', r"\\\1", flag) + '"\n' for flag in flags)
    path.write_bytes(os.fsencode("".join(quoted)))
    return f"@{path}"


def within_limits(argv: Sequence[str], folder: str) -> Sequence[str]:
    """Only a link's command can be that long, as planning refuses so many options."""
    if sum(len(word) + 3 for word in argv) <= LIMIT or not {"-Wl,-t", "-dlink"} & set(argv):
        return argv
    path = Path(folder, f"{os.urandom(8).hex()}.rsp")
    if "-dlink" not in argv:
        return [argv[0], for_gcc(path, argv[1:])]
    # nvcc would put the objects into one shell command. nvlink can read their names itself.
    objects = [word for word in argv[1:] if word.startswith(folder) and word.endswith("/unit.o")]
    listed = set(objects[1:])
    path.write_text("\n".join(objects[1:]))
    return [*(word for word in argv if word not in listed), "-Xnvlink", f"--options-file={path}"]
