"""Cut a preprocessor's output at a line of its source."""

from __future__ import annotations

import re

_MARKER = re.compile(r'# (\d+) ("[^\n]*")( [12])?([ 34]*)$')


def cut_at_line(unit: str, wanted: int) -> tuple[str, str] | None:
    """The output before and from that line, which must follow the source's last `#include`.

    The second half starts with a line marker and then code, however GCC laid out the gap.
    """
    source = unit.partition("\n")[0].split(" ", 2)[-1]
    position = max(unit.rfind(f" {source} 2\n"), 0)
    position = unit.rfind("\n", 0, position) + 1
    file, line, flags, end = "", 0, "", None
    while position < len(unit):
        following = unit.find("\n", position) + 1 or len(unit)
        text = unit[position:following].rstrip("\n")
        if marker := _MARKER.match(text):
            line, file, flags = int(marker[1]), marker[2], marker[4]
            if marker[3]:  # it enters or leaves a header, so it belongs to the first half
                end = following
        elif text.strip() and file == source and line >= wanted:
            return unit[: end or position], f"# {line} {source}{flags}\n{unit[position:]}"
        else:
            line += 1
            end = following if text.strip() else end
        position = following
    return None
