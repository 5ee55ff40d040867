"""Write a result as one file, read it back, and check that it fits the process that loads it.

The file has three lines and then the library: the format's name and version, the SHA-256 of all
that follows that line, and JSON. docs/reference/formats.md lists the keys.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import os
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from .._binary import elf, verdict
from .._binary.artifact import Artifact, Library
from .._cache import permissions
from .._cache.store import Store
from .._environment import Environment, read_environment
from .._errors import BuildError, SettingError
from .._files import replacing
from .._resources.import_check import mismatch
from .._toolchain.architectures import Arch, any_can_run
from .._toolchain.gpus import Gpu, visible_gpus
from .._toolchain.resources import cpu_identity
from .cache import Facts
from .loading import LibraryGoneError, imported_torch
from .machine import known_gpus, visible_capabilities
from .request import Kind

FORMAT = 1
_FIRST_LINE = re.compile(rb"cuda-build-ext result (\d{1,9})\n")
_SHORT_LINE = 80  # bytes; the first two lines are shorter
_RECORD_KEYS = ("torch", "torch_cuda", "cxx11_abi", "stable_abi")

_File = str | os.PathLike[str] | IO[bytes]


def write(file: _File, name: str, library: Path, kind: Kind, facts: Facts) -> str:
    """Write a result, and return its digest. A path gets the whole file or none of it."""
    if kind == "executable":
        raise SettingError(
            f"{name} can't be saved: an executable finds torch's libraries only by their paths",
            fix="copy the file at the result's path",
        )
    try:
        code = library.read_bytes()
    except FileNotFoundError:
        raise LibraryGoneError(library) from None
    record = Library(elf.Elf(code)).record
    assert record is not None
    requires = {
        "python": facts["python"],
        "torch": {key: asdict(record)[key] for key in _RECORD_KEYS},
        "cpu": facts["cpu"],
    }
    about = {"name": name, "kind": kind, "requires": requires, "facts": facts}
    body = json.dumps(about, sort_keys=True).encode() + b"\n" + code
    digest = hashlib.sha256(body).hexdigest()
    contents = f"cuda-build-ext result {FORMAT}\n{digest}\n".encode() + body
    if isinstance(file, (str, os.PathLike)):
        with replacing(Path(file)) as staged:
            staged.write_bytes(contents)
    else:
        file.write(contents)
    return digest


def unpack(file: _File, expected_digest: str | None) -> tuple[dict[str, Any], Path]:
    """Check a saved result, and return its JSON and the path of a private copy of its library."""
    with _opened(file) as (stream, place):
        body = _checked_body(stream, place, expected_digest)
    line, _, code = body.partition(b"\n")
    about = _parse(line, place)
    digest = hashlib.sha256(code).hexdigest()
    library = Path(permissions.private_directory(), digest[:24], f"{about['name']}.so")
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with replacing(library, 0o755) as staged:
            staged.write_bytes(code)
    return about, library


@contextlib.contextmanager
def _opened(file: _File) -> Iterator[tuple[IO[bytes], str]]:
    """Yield the open file, and what messages call it."""
    if isinstance(file, (str, os.PathLike)):
        with open(file, "rb") as stream:
            yield stream, os.fspath(file)
    else:
        yield file, "the file"


def _checked_body(stream: IO[bytes], place: str, expected_digest: str | None) -> bytes:
    """Return all that follows the digest, once that is known to be what was saved."""
    first = _FIRST_LINE.fullmatch(stream.readline(_SHORT_LINE))
    if first is None:
        raise BuildError(f"{place} is not a saved result", fix="write it with BuildResult.save")
    if int(first[1]) != FORMAT:
        raise BuildError(
            f"{place} has format {int(first[1])}, and this cuda-build-ext reads format {FORMAT}",
            fix="install the version of cuda-build-ext that saved it",
        )
    stated, body = stream.readline(_SHORT_LINE), stream.read()
    digest = hashlib.sha256(body).hexdigest()
    if stated != f"{digest}\n".encode():
        raise BuildError(
            f"{place} is damaged: its contents don't have its hash", fix="copy or save it again"
        )
    if expected_digest is not None and expected_digest.lower() != digest:
        raise BuildError(f"{place} is another result: its hash is {digest}, not {expected_digest}")
    return body


def _parse(line: bytes, place: str) -> dict[str, Any]:
    """Read the JSON. Its name becomes a file's, so it must not lead to another directory."""
    try:
        about: dict[str, Any] = json.loads(line)
        is_valid = (
            about["kind"] in ("module", "operators")
            and not {os.sep, "\0"} & set(about["name"])
            and about["facts"].keys() >= Facts.__required_keys__
            and about["requires"]["torch"].keys() >= set(_RECORD_KEYS)
        )
        about["requires"] = {key: about["requires"][key] for key in ("python", "torch", "cpu")}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        is_valid = False
    if not is_valid:
        raise BuildError(f"{place} has its hash, but BuildResult.save did not write it")
    return about


@dataclass(frozen=True)
class Requirements:
    """What a saved library needs of the process that loads it."""

    name: str
    python: str  # its SOABI, which names the kind of processor too
    torch: dict[str, object]  # as in a build record
    cpu: str  # the CPU's description, if a flag such as -march=native ties the library to it

    def check(self, path: Path) -> None:
        """Raise `BuildError` unless the library fits. Then get this process ready to load it."""
        torch, environment = imported_torch(), read_environment()
        python = sysconfig.get_config_var("SOABI")
        if python != self.python:
            raise self._error(f"it was built for {self.python}, and this is {python}", "Python")
        version, has_cxx11_abi = str(torch.__version__), torch.compiled_with_cxx11_abi()
        why = mismatch(self.torch, version, torch.version.cuda, has_cxx11_abi)
        if why:
            raise self._error(why, "torch")
        if self.cpu and self.cpu != cpu_identity():
            raise self._error("a flag such as -march=native ties it to another CPU", "CPU")
        artifact = Artifact(self.name)
        artifact.add(str(path))
        (library,) = artifact.libraries.values()
        for gpu in _gpus(library, environment):
            for problem in verdict.run_problems(artifact, [gpu], None):
                archs = f"archs={str(gpu.arch)!r}"
                raise BuildError(
                    f"{self.name} can't run on {problem.summary}", fix=f"build it with {archs}"
                )
        _load_nvidia_libraries(library, Path(torch.__file__).parents[1])

    def _error(self, why: str, what: str) -> BuildError:
        fix = f"build it again with the {what} that is to load it"
        return BuildError(f"{self.name} can't be loaded: {why}", fix=fix)


def _gpus(library: Library, environment: Environment) -> list[Gpu]:
    """List the visible GPUs, without initialising CUDA in this process."""
    if not library.images:
        return []
    gpus = known_gpus()
    if gpus is None:
        capabilities = visible_capabilities(environment, Store(permissions.private_directory()))
        gpus = [Gpu("this GPU", Arch(*capability)) for capability in capabilities]
    machine_code = [image.arch for images in library.images for image in images]
    machine_code = [arch for arch in machine_code if not arch.ptx]
    if all(any_can_run(machine_code, gpu.arch) for gpu in gpus):
        return gpus
    return visible_gpus(environment) or gpus  # slower, and tells whether the driver can take PTX


def _load_nvidia_libraries(library: Library, site_packages: Path) -> None:
    """Load what a library needs from NVIDIA's wheels. Its run paths name the builder's copies."""
    if not (library.file and library.file.dynamic_strings(elf.DT_RUNPATH, elf.DT_RPATH)):
        return
    for name in library.needed:
        for directory in site_packages.glob("nvidia/*/lib"):
            with contextlib.suppress(OSError):  # if it is nowhere, loading the library says so
                ctypes.CDLL(str(directory / name))
