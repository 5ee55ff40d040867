"""The bundle: all that a library needs in order to compile its kernels later, as a zip file.

    sources/DIGEST.json    a `Source`: its kernels, and the commands that compile them
    chunks/DIGEST          a piece of preprocessed text, compressed
    library.json           the format's version, the extension's name, and the order of the sources
    __main__.py, cuda_build_ext/    the program that `runtime.c` starts

Each object has a bundle of the first two kinds, and the link joins them. The sources of one project
include nearly the same headers, so their text is cut where headers start, and stored once.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from .._binary.build_record import LAZY_SECTION
from .._binary.elf import Elf, read_elf
from .._errors import BuildError
from .._toolchain.architectures import Arch, can_run

FORMAT = 1
WHOLE = -1  # in place of a kernel's number: all of a source's kernels and variables, in one module
_HEADER_START = re.compile(rb'\n# 1 "[^"\n]*?([^"/\n]*)" 1')
_HEADERS_PER_CHUNK = 8  # on average
_INDEX = "library.json"


@dataclass(frozen=True)
class DevicePass:
    """What cicc needs to write a source's PTX for one virtual architecture."""

    cicc: list[str]  # its arguments, which name files in the current directory
    unit_file: str
    ptx_file: str
    # The chunks of the guarded text. A tree-shaken text is followed by the whole one, to try next.
    texts: list[list[str]]
    ids: list[int]  # of each kernel, for `guard.with_picked`


@dataclass(frozen=True)
class Target:
    """One of the images that a complete build would hold."""

    number: str  # such as "90a"
    device_pass: str
    ptxas: list[str]  # its arguments, or none if the image is PTX
    fatbinary: list[str]

    @property
    def arch(self) -> Arch:
        return Arch.from_number(self.number).with_ptx(not self.ptxas)


@dataclass(frozen=True)
class Source:
    """A CUDA source whose kernels are deferred. A kernel's number is its place in `kernels`."""

    path: str
    kernels: list[str]  # mangled names, sorted
    names_variables: bool  # whether its host code names a device variable to CUDA
    module_id: str
    passes: dict[str, DevicePass]
    targets: list[Target]
    nvcc_version: str  # such as "13.0.88"
    nvcc_directory: str  # where the build found it; the first place to look
    builder: str  # a digest of the code that deferred it

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()

    @classmethod
    def from_json(cls, text: bytes) -> Source:
        values = json.loads(text)
        values["passes"] = {name: DevicePass(**each) for name, each in values["passes"].items()}
        values["targets"] = [Target(**each) for each in values["targets"]]
        return cls(**values)

    def target_for(self, gpu: Arch) -> Target | None:
        """Return the image that the driver would take for a GPU: the closest, and not PTX."""
        fitting = [target for target in self.targets if can_run(target.arch, gpu)]

        def preference(target: Target) -> tuple[bool, tuple[int, int], bool]:
            arch = target.arch
            return not arch.ptx, arch.capability, arch.suffix == "a"

        return max(fitting, key=preference, default=None)


def content_digest(data: bytes) -> str:
    """Return the name under which a chunk or a source is stored."""
    return hashlib.sha256(data).hexdigest()[:32]


def write_chunks(text: bytes, directory: Path) -> list[str]:
    """Store a text's chunks in a directory, and return their names in order."""
    # A header's name decides whether a chunk starts there, so that all texts are cut alike.
    cuts = [0]
    for header in _HEADER_START.finditer(text):
        if zlib.crc32(header[1]) % _HEADERS_PER_CHUNK == 0:
            cuts.append(header.start())
    names = []
    for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True):
        chunk = text[start:end]
        names.append(content_digest(chunk))
        path = directory / names[-1]
        if not path.exists():
            path.write_bytes(zlib.compress(chunk, 3))
    return names


def pack_source(source: Source, chunks: Mapping[str, Path]) -> tuple[str, bytes]:
    """Return a source's digest, and the bundle for its object."""
    description = source.to_json()
    digest = content_digest(description)
    members = {f"chunks/{name}": path.read_bytes() for name, path in chunks.items()}
    return digest, _zip({f"sources/{digest}.json": description, **members})


def pack_library(extension: str, parts: Iterable[bytes], program: Mapping[str, bytes]) -> bytes:
    """Join the bundles of a library's objects, and add the files of the program."""
    members: dict[str, bytes] = {}
    for part in parts:
        with zipfile.ZipFile(io.BytesIO(part)) as archive:
            for name in archive.namelist():
                if name not in members:
                    members[name] = archive.read(name)
    digests = [Path(name).stem for name in members if name.startswith("sources/")]
    index = {"format": FORMAT, "extension": extension, "sources": digests}
    return _zip({_INDEX: json.dumps(index).encode(), **members, **program})


def _zip(members: Mapping[str, bytes]) -> bytes:
    """Return a zip file that has no time in it, so that equal builds give equal bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            method = zipfile.ZIP_STORED if name.startswith("chunks/") else zipfile.ZIP_DEFLATED
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return buffer.getvalue()


class Bundle:
    """The bundle of one library. A damaged one raises `BuildError` when it is read."""

    def __init__(self, data: bytes, library: str) -> None:
        self.library = library
        self._sources: dict[str, Source] = {}
        try:
            self._archive = zipfile.ZipFile(io.BytesIO(data))
        except zipfile.BadZipFile as error:
            raise self._damaged(error) from None
        index = json.loads(self._read(_INDEX))
        if index["format"] != FORMAT:
            raise BuildError(
                f"{library} holds deferred kernels in format {index['format']}, which is unknown "
                "here",
                fix="upgrade cuda-build-ext",
            )
        self.extension: str = index["extension"]
        self.digests: list[str] = index["sources"]

    def source(self, digest: str) -> Source:
        """Return the description of one of its sources."""
        if digest not in self._sources:
            self._sources[digest] = Source.from_json(self._read(f"sources/{digest}.json"))
        return self._sources[digest]

    def text(self, chunks: Sequence[str]) -> str:
        """Return the text that these chunks make up, decoded as Latin-1."""
        pieces = (zlib.decompress(self._read(f"chunks/{name}")) for name in chunks)
        return b"".join(pieces).decode("latin-1")

    def _read(self, name: str) -> bytes:
        try:
            return self._archive.read(name)  # this checks the member's CRC
        except (KeyError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> BuildError:
        summary = f"the source of the deferred kernels in {self.library} is damaged: {error}"
        return BuildError(summary, fix="install its package again")


def bundle_in(file: Elf, library: str) -> Bundle | None:
    """Return the bundle of the library at this path, or None if it has no deferred kernel."""
    data = file.data(file.section_named(LAZY_SECTION))
    return Bundle(data, os.path.realpath(library)) if data else None


def read_bundle(library: str) -> Bundle | None:
    """Return the same for a library on disk."""
    return bundle_in(read_elf(library), library)


@dataclass(frozen=True, order=True)
class Kernel:
    """One kernel of a bundle's source, or else the `WHOLE` of that source, for one kind of GPU."""

    digest: str  # of the source
    gpu: Arch
    number: int

    def name_in(self, bundle: Bundle) -> str:
        """Return its mangled name. The whole of a source has an empty one."""
        return "" if self.number == WHOLE else bundle.source(self.digest).kernels[self.number]

    def describe(self, bundle: Bundle) -> str:
        """Return how a message names it in full."""
        path = bundle.source(self.digest).path
        if self.number == WHOLE:
            return f"all kernels of {path}"
        return f"the kernel {self.name_in(bundle)} of {path}"
