"""Read, rewrite and repair wheel files."""

from __future__ import annotations

import base64
import copy
import csv
import hashlib
import io
import os
import re
import sys
import sysconfig
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .._build.context import BuildContext
from .._environment import Environment
from .._errors import BuildError
from .._files import replacing
from .._process import run_capture

MAX_SIZE = 8 * 1024**3  # unpacked
REPAIR_TOOLS = ("auditwheel>=6.4", "patchelf")
# torch loads all of these itself. A second copy in the wheel would be huge, and would clash.
_LOADED_BY_TORCH = """
    libtorch*.so libc10*.so libshm.so libgomp.so* libcuda.so* libcudart.so* libcublas*.so*
    libcudnn*.so* libcufft*.so* libcufile*.so* libcupti.so* libcurand.so* libcusolver*.so*
    libcusparse*.so* libnccl.so* libnvJitLink.so* libnvrtc*.so* libnvshmem*.so* libnvToolsExt.so*
""".split()


class Member(NamedTuple):
    """One file of a wheel."""

    info: zipfile.ZipInfo  # its mode and time
    data: bytes


def read_members(wheel: Path, version: str) -> dict[str, Member]:
    """Return a wheel's files by name, as if the wheel had this version. RECORD is left out."""
    own_version = wheel.name.split("-")[1]
    versioned_directory = re.compile(rf"^([^/]+)-{re.escape(own_version)}(\.dist-info|\.data)/")
    members = {}
    with zipfile.ZipFile(wheel) as archive:
        if sum(info.file_size for info in archive.infolist()) > MAX_SIZE:
            raise BuildError(f"it unpacks to more than {MAX_SIZE // 1024**3} GiB")
        for info in archive.infolist():
            name = versioned_directory.sub(rf"\1-{version}\2/", info.filename)
            if info.is_dir() or is_in_dist_info(name, "RECORD"):
                continue
            data = archive.read(info)
            if is_in_dist_info(name, "METADATA"):
                lines = {f"Version: {own_version}": f"Version: {version}"}
                data = replace_header_lines(data, lines)
            members[name] = Member(info, data)
    return members


def write_wheel(path: Path, members: Mapping[str, Member]) -> None:
    """Write these files and their RECORD. A failure leaves no wheel behind."""
    # By convention, the metadata comes last.
    names = sorted(members, key=lambda name: (".dist-info/" in name, name))
    ordered = {name: members[name] for name in names}
    metadata = next(name for name in names if is_in_dist_info(name, "METADATA"))
    record_name, record = metadata.removesuffix("METADATA") + "RECORD", io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    for name, member in ordered.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(member.data).digest()).rstrip(b"=")
        rows.writerow([name, f"sha256={digest.decode()}", len(member.data)])
    rows.writerow([record_name, "", ""])
    ordered[record_name] = members[metadata]._replace(data=record.getvalue().encode())
    with replacing(path) as staged, zipfile.ZipFile(staged, "w") as archive:
        for name, member in ordered.items():
            info = copy.copy(member.info)
            info.filename = name
            archive.writestr(info, member.data)


def copy_wheel(wheel: Path, directory: Path, version: str, lines: Mapping[str, str]) -> None:
    """Copy a wheel into a directory with another version, and replace some lines of METADATA."""
    members = read_members(wheel, version)
    for name, member in members.items():
        if is_in_dist_info(name, "METADATA"):
            members[name] = member._replace(data=replace_header_lines(member.data, lines))
    project, _, tags = wheel.name.split("-", 2)
    write_wheel(directory / f"{project}-{version}-{tags}", members)


def is_in_dist_info(path: str, name: str) -> bool:
    """Return whether a path in a wheel is the file with this name in its `.dist-info`."""
    return re.fullmatch(rf"[^/]+\.dist-info/{re.escape(name)}", path) is not None


def replace_header_lines(metadata: bytes, replacements: Mapping[str, str]) -> bytes:
    """Replace whole lines in the header of a METADATA file, and leave its description alone."""
    text = metadata.decode("utf-8", "surrogateescape").replace("\r\n", "\n")  # as from Windows
    header, gap, description = text.partition("\n\n")
    lines = [replacements.get(line, line) for line in header.split("\n")]
    return ("\n".join(lines) + gap + description).encode("utf-8", "surrogateescape")


def repair_for_manylinux(wheel: Path, context: BuildContext) -> Path:
    """Run auditwheel on a wheel, and return the path of the result."""
    directory = wheel.parent / "repaired"
    argv = [sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", str(directory), str(wheel)]
    for pattern in _LOADED_BY_TORCH:
        argv += ["--exclude", pattern]
    path = os.pathsep.join([context.environment.get("PATH") or "", sysconfig.get_path("scripts")])
    environment = Environment({**context.environment.variables, "PATH": path})
    result = run_capture(argv, environment, timeout=1800)
    repaired = list(directory.glob("*.whl"))
    if not result.ok or len(repaired) != 1:
        raise BuildError(
            "auditwheel couldn't repair the wheel",
            *result.text.strip().splitlines()[-3:],
            fix="pip install auditwheel patchelf, and build in a manylinux image",
        )
    return repaired[0]
