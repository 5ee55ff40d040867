"""Put the import check beside a built extension."""

from __future__ import annotations

import contextlib
import mmap
import os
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
    folder, name = os.path.split(library)
    return Path(folder, name.partition(".")[0], "__init__.py")


def is_import_check(path: str | Path) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(len(_MARK)) == _MARK
    return False


def write(library: str, module: str, distribution: str, record: BuildRecord) -> None:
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
    # Python trusts bytecode by the second and the size, and a new version may match in both.
    shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
    path.write_text(text.replace(_BLANK, f"{_BLANK[:-2]}{built!r}"), encoding="utf-8")


def remove(library: str) -> None:
    """An earlier editable install's check would vouch for a library that has been replaced."""
    if is_import_check(path := path_for(library)):
        path.unlink()
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
        with contextlib.suppress(OSError):
            path.parent.rmdir()


def _is_importable(library: str, module: str) -> bool:
    """A library of operators has no module in it, and is loaded by its path."""
    entry = f"PyInit_{module.rpartition('.')[2]}\0".encode()
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(entry) >= 0
