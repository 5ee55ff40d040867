"""List the device code in a binary's `.nv_fatbin` section."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from .._model.arch import Arch
from .._model.errors import BuildError
from .._model.release import Release

_MAGIC = struct.pack("<I", 0xBA55ED50)
_CONTAINER = struct.Struct("<4sHHQ")  # magic, version, header size, size of the entries
# Kind, header size, payload size, minor and major of the format, target, flags.
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")
_PTX, _MACHINE_CODE = 1, 2
_SUFFIXES = {0x100000: "a", 0x200000: "f"}


@dataclass(frozen=True)
class Image:
    """The machine code or PTX of one source for one target."""

    arch: Arch  # with `ptx` set, this image is PTX and not machine code
    ptx_version: Release | None = None
    is_empty: bool = False  # known to hold no function, as the stub that nvcc's link adds


def read_images(section: bytes) -> list[tuple[Image, ...]]:
    """Return a tuple of images for each compiled source. Raises `BuildError` for damage."""
    sources = []
    at = section.find(_MAGIC)
    try:
        while at >= 0:
            _, _, header, size = _CONTAINER.unpack_from(section, at)
            end = at + header + size
            if header < _CONTAINER.size or end > len(section):
                raise struct.error("a size is out of range")
            sources.append(tuple(_entries(section, at + header, end)))
            at = section.find(_MAGIC, end)
    except struct.error as error:
        raise BuildError(f"its device code is damaged: {error}") from None
    return [images for images in sources if images]


def _entries(section: bytes, at: int, end: int) -> Iterator[Image]:
    """Yield the images of the container between these offsets."""
    while at < end:
        kind, header, size, minor, major, number, flags = _ENTRY.unpack_from(section, at)
        if header < _ENTRY.size or at + header + size > end:
            raise struct.error("a size is out of range")
        suffix = next((letter for bit, letter in _SUFFIXES.items() if flags & bit), "")
        arch = Arch(number // 10, number % 10, suffix)
        if kind == _PTX:
            yield Image(arch.with_ptx(), Release(major, minor))
        elif kind == _MACHINE_CODE:
            start, stop = at + header, at + header + size
            is_plain = section.startswith(b"\x7fELF", start)  # not compressed
            yield Image(arch, is_empty=is_plain and section.find(b".text.", start, stop) < 0)
        at += header + size


def cuda_of_ptx(version: Release) -> Release:
    """The first CUDA release that knows this PTX version."""
    irregular = {(8, 6): Release(12, 7), (8, 7): Release(12, 8), (8, 8): Release(12, 9)}
    return irregular.get(version) or Release(version.major + 4, version.minor)
