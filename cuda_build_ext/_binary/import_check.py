"""Write, read and remove import checks.

An import check is a package that has an extension's name, and lies beside its library. Python
imports it in the library's place. It imports torch, checks that the library fits, and loads that.
Its code is `_resources/import_check.py`, with the facts of one build filled in.
"""

from __future__ import annotations

import ast
import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._errors import BuildError
from .._files import write_atomically
from .._process import read_text
from .._resources import import_check as template
from .._toolchain.torch_install import Framework
from .build_record import BuildRecord
from .empty_module import module_kind

_MARK = b"# Written by cuda-build-ext."
_BUILT_PREFIX = "BUILT: dict[str, object] = "  # starts the line that has the build's facts
_LOADS_BY_PATH = re.compile("load_library|CDLL")


def choose(records: Sequence[BuildRecord], torch: Framework) -> tuple[BuildRecord, str]:
    """Return the build that the import check would load, or the first and why none fits."""
    cuda = str(torch.cuda) if torch.cuda else None
    builds = [vars(record) for record in records]
    position, why = template.choose(builds, torch.version, cuda, torch.has_cxx11_abi, torch.hip)
    return records[position], why


def path_for(library: str) -> Path:
    """Return where a library's import check goes: in a package with the module's name."""
    directory, name = os.path.split(library)
    return Path(directory, name.partition(".")[0], "__init__.py")


def is_import_check(path: str | Path) -> bool:
    """Return whether a file is an import check, or one of the files that are written with it."""
    try:
        with open(path, "rb") as file:
            return file.read(len(_MARK)) == _MARK
    except OSError:
        return False


def built_in(text: bytes) -> dict[str, Any] | None:
    """Return the facts that an import check has about its library, or None for any other file."""
    if not text.startswith(_MARK):
        return None
    try:
        literal = re.findall(r"(?m)^BUILT: .*? = (.*)$", text.decode())[0]
        built = dict(ast.literal_eval(literal))
    except (ValueError, SyntaxError, LookupError, TypeError):
        return None
    return built if "library" in built and "distribution" in built else None


def text_for(built: Mapping[str, object]) -> str:
    """Return the code of an import check with these facts."""
    text = Path(template.__file__).read_text(encoding="utf-8")
    return text.replace(_BUILT_PREFIX + "{}", _BUILT_PREFIX + repr(built))


def write(library: str, module: str, distribution: str, record: BuildRecord) -> None:
    """Write the import check for a library that goes into a wheel."""
    path = path_for(library)
    if path.exists() and not is_import_check(path):
        raise BuildError(f"{module} is both an extension and the package {path.parent}")
    built = {
        "torch": record.torch,
        "torch_cuda": record.torch_cuda,
        "cxx11_abi": record.cxx11_abi,
        "stable_abi": record.stable_abi,
        "library": os.path.basename(library),
        "distribution": distribution,
    }
    if record.torch_hip:
        built["torch_hip"] = record.torch_hip
    _write(path, built)


def write_editable(library: str, distribution: str, *, uses_torch: bool, rebuilds: bool) -> None:
    """Write an import check that finds its library through the project's records.

    The other values serve only if those records are gone.
    """
    path = path_for(library)
    built = {
        "library": os.path.basename(library),
        "distribution": distribution,
        "project": os.path.relpath(os.curdir, os.path.realpath(path.parent)),
        "uses_torch": uses_torch,
        "rebuilds": rebuilds,
    }
    _write(path, built)
    gitignore = path.with_name(".gitignore")
    if not gitignore.exists():
        gitignore.write_bytes(_MARK + b"\n/.gitignore\n/__init__.py\n/__pycache__/\n")


def _write(path: Path, built: Mapping[str, object]) -> None:
    # Python reuses bytecode if the source has the same size and time to the second. A new check
    # may match in both, so the bytecode must go.
    shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
    write_atomically(path, text_for(built).encode())
    _copy_type_stub(path, is_editable="project" in built)


def _copy_type_stub(check: Path, *, is_editable: bool) -> None:
    """Copy the extension's `.pyi` into the check's package, which hides it from type checkers."""
    original = check.parent.with_suffix(".pyi")
    copy = check.with_suffix(".pyi")
    if not original.is_file():
        _remove_type_stub(copy)
        return
    copy.unlink(missing_ok=True)
    text = original.read_bytes()
    # The copy is one package deeper, so each relative import needs one more dot.
    adjusted = re.sub(rb"(?m)^(\s*from\s+)\.", rb"\1..", text)
    if is_editable and adjusted == text:
        copy.symlink_to(Path(os.pardir, original.name))  # so that it follows edits
    else:
        copy.write_bytes(_MARK + b"\n" + adjusted)


def _remove_type_stub(copy: Path) -> None:
    if copy.is_symlink() or is_import_check(copy):
        copy.unlink()


def remove(library: str) -> None:
    """Remove an earlier install's check, which would vouch for a library that is replaced."""
    path = path_for(library)
    if not is_import_check(path):
        return
    path.unlink()
    _remove_type_stub(path.with_suffix(".pyi"))
    gitignore = path.with_name(".gitignore")
    if is_import_check(gitignore):
        gitignore.unlink()
    shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
    with contextlib.suppress(OSError):  # the project may have files of its own there
        path.parent.rmdir()


def can_watch(library: str, module: str, python_files: Sequence[str]) -> bool:
    """Return whether an editable install can have an import check without breaking the project."""
    path = path_for(library)
    if path.exists() and not is_import_check(path):
        return False
    for file in python_files:
        if not is_import_check(file):
            text = read_text(Path(file))
            if "find_spec" in text and _LOADS_BY_PATH.search(text):
                return False
    return is_imported(library, module, python_files)


def is_imported(library: str, module: str, python_files: Iterable[str]) -> bool:
    """Return whether the project loads a library by `import`, and not by its path.

    A project that loads it by its path may get that path from `find_spec`, which would give the
    import check's.
    """
    kind = module_kind(library, module.rpartition(".")[2])
    if kind == "empty":  # a library of operators can be loaded both ways
        return not any(_LOADS_BY_PATH.search(read_text(Path(path))) for path in python_files)
    return kind == "own"
