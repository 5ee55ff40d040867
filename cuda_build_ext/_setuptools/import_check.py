"""Put the import check beside a built extension."""

from __future__ import annotations

import ast
import contextlib
import mmap
import os
import re
import shutil
from pathlib import Path

from .._model.build_record import BuildRecord
from .._model.errors import BuildError
from .._model.toolchain import Framework
from .._resources import import_check as template

_MARK = b"# Written by cuda-build-ext."
_BLANK = "BUILT: dict[str, object] = {}"


def mismatch(record: BuildRecord, torch: Framework) -> str:
    """Say why the import check would refuse this torch. Empty if it wouldn't."""
    cuda = str(torch.cuda) if torch.cuda else None
    return template.mismatch(vars(record), torch.version, cuda, torch.has_cxx11_abi)


def path_for(library: str) -> Path:
    """Return where a library's import check goes: in a package with the module's name."""
    folder, name = os.path.split(library)
    return Path(folder, name.partition(".")[0], "__init__.py")


def is_import_check(path: str | Path) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(len(_MARK)) == _MARK
    return False


def library_of(check: Path, distribution: str) -> str | None:
    """Return the library that this file loads, if it is an import check of that distribution."""
    if not is_import_check(check):
        return None
    with contextlib.suppress(ValueError, SyntaxError, LookupError, TypeError):
        line = re.findall(r"(?m)^BUILT: .*? = (.*)$", check.read_text(encoding="utf-8"))[0]
        built = ast.literal_eval(line)
        library = os.path.join(check.parent.parent, built["library"])
        if built["distribution"] == distribution and path_for(library) == check:
            return library
    return None


def write(library: str, module: str, distribution: str, record: BuildRecord) -> None:
    """Write the import check for a library, if that is a Python module."""
    if not _is_importable(library, module):
        return
    path = path_for(library)
    if path.exists() and not is_import_check(path):
        raise BuildError(f"{module} is both an extension and the package {path.parent}")
    built = {
        **{name: vars(record)[name] for name in ("torch", "torch_cuda", "cxx11_abi", "stable_abi")},
        "library": os.path.basename(library),
        "distribution": distribution,
    }
    text = Path(template.__file__).read_text(encoding="utf-8")
    path.parent.mkdir(exist_ok=True)
    # Python reuses bytecode if the source has the same size and time to the second. A new check
    # may match in both, so the bytecode must go.
    shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
    path.write_text(text.replace(_BLANK, f"{_BLANK[:-2]}{built!r}"), encoding="utf-8")


def remove(library: str) -> None:
    """Remove an earlier install's check, which would vouch for a library that is replaced."""
    if is_import_check(path := path_for(library)):
        path.unlink()
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
        with contextlib.suppress(OSError):
            path.parent.rmdir()


def _is_importable(library: str, module: str) -> bool:
    """Whether the library is a Python module. One with only operators is loaded by its path."""
    entry = f"PyInit_{module.rpartition('.')[2]}\0".encode()
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(entry) >= 0
