"""Read 64-bit PE files, which are Windows' `.pyd` and `.dll` libraries.

Every read is checked against the size of the file, and damaged input raises `BuildError`.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._errors import BuildError

MAGIC = b"MZ"
# Named as `platform.machine()` names them on Windows.
_MACHINES = {0x14C: "x86", 0x8664: "AMD64", 0xAA64: "ARM64"}
_64_BIT = 0x20B
_BY_ORDINAL = 1 << 63  # marks an import that has a number and no name
_MAX_NAME = 64 * 1024
_MAX_SECTIONS = 96  # Windows' own limit


class _Section(NamedTuple):
    name: bytes
    size: int  # in memory
    address: int
    stored_size: int  # in the file, where it is padded
    offset: int


def _damaged(why: str) -> BuildError:
    return BuildError(f"it is not a readable PE file: {why}")


class Pe:
    """The PE file in a buffer. All but the headers is read only when asked for."""

    def __init__(self, buffer: bytes | mmap.mmap) -> None:
        self._buffer = buffer
        # Tables and names can overlap, so a damaged file could yield them almost without end.
        self._budget = 8 * len(buffer)
        if buffer[:2] != MAGIC:
            raise _damaged("it doesn't start as one")
        (start,) = self._unpack("<I", 0x3C)
        signature, machine, count, header_size, kind = self._unpack("<4sHH12xH2xH", start)
        if signature != b"PE\0\0" or count > _MAX_SECTIONS:
            raise _damaged("its header is damaged")
        self.machine = _MACHINES.get(machine, f"type {machine}")
        if kind != _64_BIT:
            raise BuildError(f"it is for 32-bit {self.machine} processors")
        self._exports_address, self._imports_address = self._unpack("<I4xI", start + 136)
        table = start + 24 + header_size
        rows = (self._unpack("<8sIIII", table + 40 * number) for number in range(count))
        self._sections = [_Section(*row) for row in rows]

    def section(self, name: str) -> bytes:
        """Return a section's contents, or nothing. The linker cuts names to eight characters."""
        for section in self._sections:
            if section.name.rstrip(b"\0") == name.encode()[:8]:
                end = section.offset + min(section.size, section.stored_size)
                if end > len(self._buffer):
                    raise _damaged("it is truncated")
                return self._buffer[section.offset : end]
        return b""

    def imports(self) -> dict[str, list[str]]:
        """Map each library that it needs to the names that it takes from that one."""
        imports: dict[str, list[str]] = {}
        for lookups, name, addresses in self._table("<I8xII", self._imports_address):
            names = imports.setdefault(self._name(name), [])
            for (entry,) in self._table("<Q", lookups or addresses):
                if not entry & _BY_ORDINAL:
                    names.append(self._name(entry + 2))  # a hint for the loader comes first
        return imports

    def exports(self) -> set[str]:
        """Return the names that it offers to other libraries."""
        if not self._exports_address:
            return set()
        count, names = self._unpack("<24xI4xI", self._offset(self._exports_address))
        rows = itertools.islice(self._table("<I", names), count)
        return {self._name(address) for (address,) in rows}

    def _table(self, layout: str, address: int) -> Iterator[tuple[Any, ...]]:
        """Yield the rows at an address, up to one of zeros. There is no table at address 0."""
        if address:
            for offset in itertools.count(self._offset(address), struct.calcsize(layout)):
                row = self._unpack(layout, offset)
                if not any(row):
                    return
                yield row

    def _name(self, address: int) -> str:
        start = self._offset(address)
        end = self._buffer.find(b"\0", start, start + _MAX_NAME)
        if end < 0:
            raise _damaged("its names are damaged")
        self._spend(end - start)
        return self._buffer[start:end].decode("utf-8", "surrogateescape")

    def _offset(self, address: int) -> int:
        """Return the place in the file of an address in memory."""
        for section in self._sections:
            if 0 <= address - section.address < section.stored_size:
                return section.offset + address - section.address
        raise _damaged("an address lies in no section")

    def _unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        self._spend(struct.calcsize(layout))
        try:
            return struct.unpack_from(layout, self._buffer, offset)
        except struct.error:
            raise _damaged("it is truncated") from None

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise _damaged("its tables overlap")


def is_pe(path: str | os.PathLike[str]) -> bool:
    """Return whether a file starts as Windows' binaries do."""
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


@contextlib.contextmanager
def open_pe(path: str | os.PathLike[str]) -> Iterator[Pe]:
    """Map a file into memory during a block. Until then, Windows lets nobody replace the file."""
    if not is_pe(path):
        raise _damaged("it doesn't start as one")
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
        yield Pe(buffer)
