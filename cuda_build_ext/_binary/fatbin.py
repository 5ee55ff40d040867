"""List the device code in a binary.

nvcc embeds a fatbin for each source: a container with one image, of machine code or of PTX, for
each architecture.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from .._errors import BuildError
from .._toolchain.architectures import Arch
from .._version import Version
from .elf import Elf
from .pe import Pe

_MAGIC = struct.pack("<I", 0xBA55ED50)
_CONTAINER = struct.Struct("<4sHHQ")  # magic, version, header size, size of the entries
# Kind, header size, payload size, minor and major of the format, architecture, flags.
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")
# What registers a container with the runtime: magic, version, its address, and one more pointer.
_WRAPPER = struct.Struct("<4xIQ8x")
_DEVICE_LINKED = 2  # the version of a wrapper whose container a device link made
# The kinds of entry.
_PTX = 1
_MACHINE_CODE = 2
_SUFFIXES = {0x100000: "a", 0x200000: "f"}  # by their bit in the flags


@dataclass(frozen=True)
class Image:
    """The machine code or PTX of one source for one architecture."""

    arch: Arch  # with `ptx` set, this image is PTX and not machine code
    ptx_version: Version | None = None
    is_empty: bool = False  # known to hold no function, like the stub that nvcc's link adds
    cubin: slice | None = field(default=None, compare=False)  # in its section, if not compressed


def device_code(file: Elf | Pe) -> list[tuple[Image, ...]]:
    """Return a tuple of images for each compiled source. Raises `BuildError` for damage.

    A device link makes only machine code. The PTX of its relocatable sources stays in a section
    of their own, from which the runtime links it for any other GPU.
    """
    if isinstance(file, Pe):
        return read_images(file.section(".nv_fatbin"))
    section = file.section_named(".nv_fatbin")
    relocatable = _containers(file.data(file.section_named("__nv_relfatbin")))
    if not relocatable:
        return read_images(file.data(section))
    containers = _containers(file.data(section))
    linked: list[Image] = []
    for address in _device_linked(file):
        linked += containers.pop(address - section.address, ())
    linked_archs = {image.arch for image in linked}
    sources = []
    for images in relocatable.values():
        # Machine code that wasn't linked marks a library for many GPUs, such as cudadevrt.
        if all(image.arch.ptx or image.arch in linked_archs for image in images):
            ptx = [image for image in images if image.arch.ptx]
            sources.append((*linked, *ptx))
    if not sources:
        sources = [tuple(linked)]
    return [images for images in (*containers.values(), *sources) if images]


def read_images(section: bytes) -> list[tuple[Image, ...]]:
    """Return the images of each container in a section that has any."""
    return [images for images in _containers(section).values() if images]


def _device_linked(file: Elf) -> Iterator[int]:
    """Yield the address of each container that a device link made."""
    section = file.section_named(".nvFatBinSegment")
    data = file.data(section)
    addends = file.addends()
    for offset in range(0, len(data) - _WRAPPER.size + 1, _WRAPPER.size):
        version, address = _WRAPPER.unpack_from(data, offset)
        if version == _DEVICE_LINKED:
            # In a shared library, the pointer's value is in its relocation.
            yield addends.get(section.address + offset + 8, address)


def _containers(section: bytes) -> dict[int, tuple[Image, ...]]:
    """Return the images of each container in a section, by the container's offset."""
    containers = {}
    offset = section.find(_MAGIC)
    try:
        while offset >= 0:
            _, _, header_size, size = _CONTAINER.unpack_from(section, offset)
            end = offset + header_size + size
            if header_size < _CONTAINER.size or end > len(section):
                raise struct.error("a size is out of range")
            containers[offset] = tuple(_entries(section, offset + header_size, end))
            offset = section.find(_MAGIC, end)
    except struct.error as error:
        raise BuildError(f"its device code is damaged: {error}") from None
    return containers


def _entries(section: bytes, offset: int, end: int) -> Iterator[Image]:
    """Yield the images of the container between these offsets."""
    while offset < end:
        kind, header_size, size, minor, major, number, flags = _ENTRY.unpack_from(section, offset)
        start = offset + header_size
        stop = start + size
        if header_size < _ENTRY.size or stop > end:
            raise struct.error("a size is out of range")
        suffix = next((letter for bit, letter in _SUFFIXES.items() if flags & bit), "")
        arch = Arch(number // 10, number % 10, suffix)
        if kind == _PTX:
            yield Image(arch.with_ptx(), Version(major, minor))
        elif kind == _MACHINE_CODE and section.startswith(b"\x7fELF", start):
            is_empty = section.find(b".text.", start, stop) < 0
            yield Image(arch, is_empty=is_empty, cubin=slice(start, stop))
        elif kind == _MACHINE_CODE:  # compressed
            yield Image(arch)
        offset = stop


def cuda_of_ptx(version: Version) -> Version:
    """Return the first version of CUDA that knows this version of PTX."""
    irregular = {(8, 6): Version(12, 7), (8, 7): Version(12, 8), (8, 8): Version(12, 9)}
    return irregular.get(version) or Version(version.major + 4, version.minor)


def rocm_architectures(file: Elf | Pe) -> list[str] | None:
    """List the AMD GPUs that a binary has code for, or return None if it has no code for ROCm.

    The list is empty if that code is compressed.
    """
    if isinstance(file, Pe):
        section = file.section(".hip_fatbin")
    else:
        section = file.data(file.section_named(".hip_fatbin"))
    if not section:
        return None
    names = re.findall(rb"-amdgcn-amd-amdhsa--(gfx[0-9a-f]{3,4})", section)
    return sorted({name.decode() for name in names})
