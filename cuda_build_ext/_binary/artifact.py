"""Read the libraries and records of a wheel, a file, a directory or an installed module."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from .._errors import BuildError
from .._toolchain.torch_install import Framework
from . import elf, pe
from .build_record import RECORD_FILE, BuildRecord, checked_record, is_torch_dll, read_records
from .fatbin import device_code, rocm_architectures
from .import_check import choose

MAX_LIBRARY_SIZE = 4 * 1024**3  # unpacked, in a wheel
_MAX_TEXT_SIZE = 16 * 1024**2


def is_library(name: str, platform: str = sys.platform) -> bool:
    """Return whether a file's name is that of a shared library, by default for this platform."""
    if platform == "win32":
        return name.lower().endswith((".pyd", ".dll"))
    return re.search(r"\.so(?:\.[\d.]+)?$", name) is not None


@contextlib.contextmanager
def open_binary(path: str) -> Iterator[elf.Elf | pe.Pe]:
    """Read a library for Linux or Windows during a block."""
    if pe.is_pe(path):
        with pe.open_pe(path) as file:
            yield file
    else:
        yield elf.read_elf(path)


class Library:
    """The facts about one shared library. Reading a damaged one raises `BuildError`."""

    def __init__(self, file: elf.Elf | pe.Pe) -> None:
        self.machine = file.machine
        self.images = device_code(file)
        self.rocm_archs = rocm_architectures(file)
        self.file: elf.Elf | None = None  # a library for Windows isn't kept open
        self.imports: dict[str, list[str]] = {}  # for Windows, the names it takes from each DLL
        self.undefined: list[str] = []
        self.versions_needed: dict[str, list[str]] = {}
        self.record: BuildRecord | None = None
        if isinstance(file, pe.Pe):
            self.imports = file.imports()
            self.needed = list(self.imports)
            return
        self.file = file
        self.needed = file.dynamic_strings(elf.DT_NEEDED)
        self.undefined = file.required_names()
        self.versions_needed = file.versions_needed()
        comment = file.data(file.section_named(".comment"))
        self.record = checked_record(BuildRecord.from_comment(comment), file)

    @property
    def is_for_windows(self) -> bool:
        return self.file is None

    @property
    def uses_torch(self) -> bool:
        """Whether it links to one of torch's libraries."""
        return any(
            name.startswith(("libc10", "libtorch")) or is_torch_dll(name) for name in self.needed
        )


@dataclass
class Artifact:
    """The wheel, library or module that is inspected."""

    name: str
    libraries: dict[str, Library] = field(default_factory=dict)  # by path
    records: list[BuildRecord] = field(default_factory=list)  # several, for a merged wheel
    metadata: str = ""  # of its distribution
    is_wheel: bool = False
    notes: list[str] = field(default_factory=list)

    def add(self, path: str, contents: bytes | None = None) -> None:
        """Read a library from `contents`, or else from its path."""
        try:
            if contents is None:
                with open_binary(path) as file:
                    self.libraries[path] = Library(file)
            else:
                kind = pe.Pe if contents.startswith(pe.MAGIC) else elf.Elf
                self.libraries[path] = Library(kind(contents))
        except BuildError as error:
            raise BuildError(f"{path}: {error.summary}") from None

    def add_record(self, text: str | bytes | None) -> None:
        """Parse the build record, if any. One that can't be read becomes a note."""
        try:
            self.records = read_records(text) if text else []
        except BuildError as error:
            self.notes.append(error.summary)

    def select(self, torch: Framework | None) -> tuple[BuildRecord | None, str]:
        """Return the build that this torch would load, and why it can't, or "" if it can.

        For a merged wheel, this also drops the libraries of the other builds.
        """
        if not self.records:
            return self._select_by_libraries(torch)
        record, why = choose(self.records, torch) if torch else (self.records[0], "")
        other_labels = [f".{other.variant}." for other in self.records if other is not record]
        selected = {}
        for path, library in self.libraries.items():
            if not any(label in path for label in other_labels):
                selected[path] = library
        if selected:
            self.libraries = selected
        return record, why

    def _select_by_libraries(self, torch: Framework | None) -> tuple[BuildRecord | None, str]:
        """Return the first of the libraries' own records that doesn't fit, or else the first."""
        records = [library.record for library in self.libraries.values() if library.record]
        if not records:
            return None, ""
        if torch is not None:
            for record in records:
                _, why = choose([record], torch)
                if why:
                    return record, why
        return records[0], ""


def find_artifact(name: str) -> Artifact:
    """Read the wheel, file, directory or module with this name, or raise `BuildError`."""
    artifact = Artifact(name)
    try:
        if os.path.isfile(name) and name.endswith(".whl"):
            _read_wheel(artifact)
        else:
            for path in _library_paths(name):
                artifact.add(str(path))
            _read_distribution(artifact)
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
        raise BuildError(f"{name} can't be read: {error}") from None
    if not artifact.libraries:
        system = "Windows" if _platform_of(name) == "win32" else "Linux"
        raise BuildError(f"{name} holds no shared library for {system}")
    return artifact


def _platform_of(name: str) -> str:
    """Return the platform that a wheel's name gives, and for anything else this platform."""
    if not name.endswith(".whl"):
        return sys.platform
    tag = name.rpartition("-")[2]
    if tag.startswith("win"):
        return "win32"
    return "linux" if "linux" in tag else sys.platform


def _read_wheel(artifact: Artifact) -> None:
    """Add a wheel's libraries, metadata and build record, without unpacking it to disk."""
    artifact.is_wheel = True
    with zipfile.ZipFile(artifact.name) as archive:
        for member in archive.infolist():
            name = member.filename
            is_text = name.endswith((".dist-info/METADATA", f".dist-info/{RECORD_FILE}"))
            if not (is_text or is_library(name, _platform_of(artifact.name))):
                continue
            limit = _MAX_TEXT_SIZE if is_text else MAX_LIBRARY_SIZE
            if member.file_size > limit:
                raise BuildError(f"{name} unpacks to more than {limit // 1024**2} MiB")
            if member.flag_bits & 1:
                raise BuildError(f"{name} is encrypted")
            data = archive.read(member)
            if name.endswith(RECORD_FILE):
                artifact.add_record(data)
            elif is_text:
                artifact.metadata = data.decode(errors="replace")
            else:
                artifact.add(name, data)


def _library_paths(name: str) -> list[Path]:
    """List the libraries in a file, a directory or an installed module."""
    if os.path.isfile(name):
        return [Path(name).absolute()]
    if os.path.isdir(name):
        return _libraries_under(Path(name).absolute())
    spec = _find_spec(name)
    if spec is None:
        raise BuildError(f"{name} is no file, and no module of {sys.executable}")
    found = []
    for directory in map(Path, spec.submodule_search_locations or ()):
        found += _libraries_under(directory)
        # An import check is a package, and the library that it loads lies beside it.
        found += filter(_is_library_file, directory.parent.glob(f"{directory.name}.*"))
    if not found and spec.origin and is_library(spec.origin):
        found.append(Path(spec.origin))
    return found


def _libraries_under(directory: Path) -> list[Path]:
    return sorted(filter(_is_library_file, directory.rglob("*.*")))


def _is_library_file(path: Path) -> bool:
    return is_library(path.name) and path.is_file()


def _find_spec(name: str) -> ModuleSpec | None:
    """Find a module. Unlike `importlib.util.find_spec`, this doesn't import its parents."""
    top, *inner = name.split(".")
    if not all(part.isidentifier() for part in (top, *inner)):
        return None
    spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    for part in inner:
        if spec is None or spec.submodule_search_locations is None:
            return None
        directories = list(spec.submodule_search_locations)
        # The finder gets only the last part of the name. Given a dotted name, a namespace package
        # would look for its parent in `sys.modules`.
        spec = PathFinder.find_spec(part, directories)
        if spec is not None and spec.origin is None:
            inside = (os.path.join(directory, part) for directory in directories)
            spec.submodule_search_locations = list(filter(os.path.isdir, inside))
    return spec


def _read_distribution(artifact: Artifact) -> None:
    """Add the metadata and build record of the distribution that installed the first library."""
    if not artifact.libraries:
        return
    library = Path(next(iter(artifact.libraries)))
    for site in library.parents:
        row = f"{library.relative_to(site).as_posix()},"
        for listing in site.glob("*.dist-info/RECORD"):
            try:
                if any(line.startswith(row) for line in listing.read_text("utf-8").splitlines()):
                    distribution = importlib.metadata.PathDistribution(listing.parent)
                    artifact.metadata = distribution.read_text("METADATA") or ""
                    artifact.add_record(distribution.read_text(RECORD_FILE))
                    return
            except (OSError, ValueError):
                continue
