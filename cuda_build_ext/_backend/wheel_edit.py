"""Change the metadata of a finished wheel, which may be a prebuilt one."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import re
import zipfile
from pathlib import Path


def edited(wheel: Path, version: str, lines: dict[str, str]) -> Path:
    """Write a copy with another version, and other header lines in METADATA. Returns its path."""
    name, old, tags = wheel.name.split("-", 2)
    copy = wheel.parent / "edited" / f"{name}-{version}-{tags}"
    copy.parent.mkdir()
    versioned = re.compile(rf"^([^/]+)-{re.escape(old)}(\.dist-info|\.data)/")
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(copy, "w") as target:
        for member in sorted(source.infolist(), key=lambda file: _is(file, "RECORD")):
            data = source.read(member)
            member.filename = versioned.sub(rf"\1-{version}\2/", member.filename)
            if _is(member, "METADATA"):
                data = _with_lines(data, {f"Version: {old}": f"Version: {version}", **lines})
            if _is(member, "RECORD"):
                rows.writerow([member.filename, "", ""])
                data = record.getvalue().encode()
            elif not member.is_dir():
                digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
                rows.writerow([member.filename, f"sha256={digest.decode()}", len(data)])
            target.writestr(member, data)
    return copy


def _is(member: zipfile.ZipInfo, name: str) -> bool:
    return re.fullmatch(rf"[^/]+\.dist-info/{name}", member.filename) is not None


def _with_lines(metadata: bytes, replacements: dict[str, str]) -> bytes:
    header, gap, description = metadata.decode().partition("\n\n")
    lines = (replacements.get(line, line) for line in header.split("\n"))
    return ("\n".join(lines) + gap + description).encode()
