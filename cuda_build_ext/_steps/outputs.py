"""Check that nvcc's tools wrote their files whole. On a full disk, several of them exit with 0."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterable
from pathlib import Path

from .runner import CommandRunner

_LEAST_ROOM = 64 * 1024  # with less than this left, a write may just have failed
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH2x")  # the offsets, entry sizes and counts of both tables


def require_whole(runner: CommandRunner, paths: Iterable[str | os.PathLike[str]]) -> None:
    """Fail the step if one of these files is cut short, or may be."""
    for path in map(Path, paths):
        disk = os.statvfs(path.parent)
        free = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
        if disk.f_blocks and free * disk.f_frsize < _LEAST_ROOM:
            raise runner.failure(f"error: can't write {path}: No space left on device")
        if not _is_whole(path):
            raise runner.failure(f"error: {path} is cut short, as after No space left on device")


def _is_whole(path: Path) -> bool:
    if path.suffix == ".cubin":
        return _is_whole_elf(path.read_bytes())
    if path.name.endswith(".stub.c"):
        return re.search(rb"__cudaRegisterAll\w*\(void\) *\{.*\}", path.read_bytes()) is not None
    if path.name.endswith(".fatbin.c"):
        text = path.read_bytes()
        length = re.search(rb"fatbinData\[(\d+)\]", text)
        is_finished = re.search(rb"fatbinData, \w+ \};", text) is not None
        return bool(
            length and is_finished and text.count(b"0x", 0, length.start()) == int(length[1])
        )
    return path.suffix != ".module_id" or path.stat().st_size > 0


def _is_whole_elf(data: bytes) -> bool:
    """ptxas writes the tables of sections and of segments last."""
    if len(data) < _ELF_TABLES.size:
        return False
    segments, sections, segment_size, segment_count, size, count = _ELF_TABLES.unpack_from(data)
    end: int = max(segments + segment_size * segment_count, sections + size * count)
    return end <= len(data)
