"""Let two versions of one library live in one process.

GCC marks the static variables of inline functions and templates as unique in the process. An
edited library would then keep the values of the version that was loaded first.
"""

from __future__ import annotations

import re
import struct
from pathlib import Path

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_DYNAMIC_SYMBOLS = 11
_WEAK, _UNIQUE = 2, 10
# These must stay shared with the framework and the standard library.
_NOT_THE_USERS = re.compile(
    rb"_Z(?:GV|T[HWIS])?Z*N?K?(?:S[atsiod]|9__gnu_cxx|2at|3c10|4c10d|5torch|6caffe2|8pybind11"
    rb"|10tensorflow|3tsl|4absl|5Eigen|6google)"
)


def unshare_statics(path: str) -> None:
    data = bytearray(Path(path).read_bytes())
    if not data.startswith(_ELF64_LITTLE_ENDIAN):
        return
    (table,) = struct.unpack_from("<Q", data, 0x28)
    (count,) = struct.unpack_from("<H", data, 0x3C)
    sections = [_SECTION.unpack_from(data, table + n * _SECTION.size) for n in range(count)]
    for _, kind, _, _, start, size, link, *_ in sections:
        for at in range(start, start + size, _SYMBOL.size) if kind == _DYNAMIC_SYMBOLS else ():
            name, info, *_ = _SYMBOL.unpack_from(data, at)
            if info >> 4 == _UNIQUE and not _NOT_THE_USERS.match(data, sections[link][4] + name):
                data[at + 4] = _WEAK << 4 | info & 0xF
    Path(path).write_bytes(data)
