"""Join wheels of one project that were built for different versions of torch or CUDA."""

from __future__ import annotations

import functools
import posixpath
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from .._binary import import_check
from .._binary.build_record import RECORD_FILE, BuildRecord, merged_json, read_records
from .._binary.elf import DT_NEEDED, Elf
from .._errors import BuildError
from .._version import Version
from .metadata import TORCH_PIN
from .source_hash import SOURCES_FILE, SourceHash
from .wheel_files import Member, read_members, write_wheel

_TORCH_PIN = re.compile(f"(?m)^Requires-Dist: {TORCH_PIN}$".encode())
# Stands for the pin while wheels are compared. No real METADATA has a NUL.
_PIN_PLACEHOLDER = b"Requires-Dist: torch\0"
_INFO = ".dist-info/"
_DAMAGE = (OSError, EOFError, KeyError, InvalidWheelFilename, zipfile.BadZipFile, zlib.error)
_GLIBC_OF_OLD_TAGS = {"manylinux1": "2_5", "manylinux2010": "2_12", "manylinux2014": "2_17"}


@dataclass
class _Wheel:
    """One of the inputs, with its version's label and its pin on torch taken out."""

    path: Path
    filename: tuple[str, ...]  # the name, the public version, the Python tag, the ABI tag
    platforms: set[str]
    record: BuildRecord
    sources: SourceHash | None  # None in a wheel from before 0.2.0
    shared: dict[str, Member]  # must be the same in every wheel
    libraries: dict[str, Member]  # under their new names
    checks: dict[str, dict[str, object]]  # what each import check knows, by its path


def merge(paths: Sequence[Path], directory: Path) -> Path:
    """Write the merged wheel into a directory, and return its path. Raises `BuildError`."""
    wheels = sorted(map(_read, paths), key=lambda wheel: _oldest_torch(wheel.record))
    for one, other in combinations(wheels, 2):
        difference = _difference(one, other)
        if difference:
            raise BuildError(f"{one.path} and {other.path} can't be merged: {difference}")
        if one.record.variant == other.record.variant:
            raise BuildError(
                f"{one.path} and {other.path} are for the same torch and CUDA", fix="leave one out"
            )
    platforms = _shared_platforms(wheels)
    path = directory / f"{'-'.join(wheels[0].filename)}-{'.'.join(platforms)}.whl"
    if path.resolve() in (wheel.path.resolve() for wheel in wheels):
        raise BuildError(f"the merged wheel would replace {path}", fix="give -o another directory")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        write_wheel(path, _merged_members(wheels, platforms))
    except OSError as error:
        raise BuildError(f"{path} can't be written: {error}") from None
    return path


def _shared_platforms(wheels: Sequence[_Wheel]) -> list[str]:
    """List the wheels' platform tags on which all of them run. Raises `BuildError` for none."""
    offered = set.union(*(wheel.platforms for wheel in wheels))
    platforms = [tag for tag in sorted(offered) if all(_runs_on(wheel, tag) for wheel in wheels)]
    if not platforms:
        listed = " and ".join(".".join(sorted(wheel.platforms)) for wheel in wheels)
        raise BuildError(f"the wheels can't be merged: their platform tags are {listed}")
    return platforms


def _merged_members(wheels: Sequence[_Wheel], platforms: Sequence[str]) -> dict[str, Member]:
    """Return the files of the merged wheel, by name."""
    members = dict(wheels[0].shared)
    for wheel in wheels:
        members |= wheel.libraries
    for name in wheels[0].checks:
        text = import_check.text_for({"builds": [wheel.checks[name] for wheel in wheels]})
        members[name] = members[name]._replace(data=text.encode())

    project, version, python, abi = wheels[0].filename
    info = f"{project}-{version}{_INFO}"
    records = [wheel.record for wheel in wheels]
    metadata = members[f"{info}METADATA"]
    pin = f"Requires-Dist: {requirement(records)}".encode()
    members[f"{info}METADATA"] = metadata._replace(
        data=metadata.data.replace(_PIN_PLACEHOLDER, pin)
    )
    members[info + RECORD_FILE] = metadata._replace(data=merged_json(records).encode())
    hashes = [wheel.sources for wheel in wheels if wheel.sources]
    if hashes:
        joined = functools.reduce(SourceHash.joined_with, hashes)
        members[info + SOURCES_FILE] = metadata._replace(data=joined.to_json().encode())
    tags = [f"{python}-{abi}-{platform}" for platform in platforms]
    members[f"{info}WHEEL"] = _with_tags(members[f"{info}WHEEL"], tags)
    return members


def requirement(records: Sequence[BuildRecord]) -> str:
    """Return the narrowest requirement that admits every torch that one of these builds serves."""
    versions = sorted(set(map(_oldest_torch, records)))
    stable = [_oldest_torch(record) for record in records if record.stable_abi]
    bounds = [f">={versions[0]}.0.dev0"]
    if stable:  # that build serves every later version too
        versions = [version for version in versions if version <= min(stable)]
    else:
        bounds.append(f"<{versions[-1].major}.{versions[-1].minor + 1}")
    for low, high in pairwise(versions):
        first_skipped = low.minor + 1 if low.major == high.major else 0
        bounds += [f"!={high.major}.{minor}.*" for minor in range(first_skipped, high.minor)]
    return "torch" + ",".join(bounds)


def _oldest_torch(record: BuildRecord) -> Version:
    """Return the oldest torch that a build serves."""
    return Version(*map(int, re.findall(r"\d{1,9}", record.stable_abi or record.torch)[:2]))


def _runs_on(wheel: _Wheel, platform: str) -> bool:
    """Return whether a wheel runs wherever this tag does. A newer glibc runs older binaries."""
    glibc, machine = _parse_platform(platform)
    return any(
        own_machine == machine and own_glibc <= glibc
        for own_glibc, own_machine in map(_parse_platform, wheel.platforms)
    )


def _parse_platform(tag: str) -> tuple[tuple[int, ...], str]:
    """Split a manylinux tag into its glibc and its machine. Any other tag stays whole."""
    family, _, rest = tag.partition("_")
    if family in _GLIBC_OF_OLD_TAGS:
        tag = f"manylinux_{_GLIBC_OF_OLD_TAGS[family]}_{rest}"
    found = re.fullmatch(r"manylinux_(\d+)_(\d+)_(.+)", tag)
    if found is None:
        return (), tag
    return (int(found[1]), int(found[2])), f"manylinux {found[3]}"


def _with_tags(wheel_file: Member, tags: Sequence[str]) -> Member:
    """Return the file WHEEL with these tags in place of its own."""
    lines = [line for line in wheel_file.data.splitlines() if line and not line.startswith(b"Tag:")]
    lines += [f"Tag: {tag}".encode() for tag in tags]
    return wheel_file._replace(data=b"\n".join(lines) + b"\n")


def _read(path: Path) -> _Wheel:
    """Read one of the inputs. Raises a `BuildError` that names it."""
    try:
        return _parse(path)
    except BuildError as error:
        raise BuildError(f"{path} can't be merged: {error.summary}", fix=error.fix) from None
    except _DAMAGE as error:
        raise BuildError(f"{path} can't be read as a wheel: {error}") from None


def _parse(path: Path) -> _Wheel:
    version = parse_wheel_filename(path.name)[1].public
    members = read_members(path, version)
    name, *_, python, abi, platforms = path.stem.split("-")
    info = f"{name}-{version}{_INFO}"
    if info + RECORD_FILE not in members:
        raise BuildError("it has no build record", fix="build it with cuda_build_ext.backend")
    record, *others = read_records(members.pop(info + RECORD_FILE).data)
    if others:
        raise BuildError("it is a merged wheel", fix="name the wheels that it was made from")
    if record.lazy:
        raise BuildError("it needs a compiler at run time", fix="build it with -C lazy=false")
    if not record.sources:
        raise BuildError("its record has no hash of its sources, to compare with the others'")
    stored = members.pop(info + SOURCES_FILE, None)
    sources = SourceHash.from_json(stored.data) if stored else None
    metadata = members[f"{info}METADATA"]
    unpinned = _TORCH_PIN.sub(_PIN_PLACEHOLDER, metadata.data)
    members[f"{info}METADATA"] = metadata._replace(data=unpinned)
    filename = name, version, python, abi
    wheel = _Wheel(path, filename, set(platforms.split(".")), record, sources, members, {}, {})
    _set_libraries_apart(wheel)
    return wheel


def _set_libraries_apart(wheel: _Wheel) -> None:
    """Rename each library that an import check loads. It stays in its directory, for its RPATH."""
    linked_by = {}
    for name, member in wheel.shared.items():
        for needed in _needed_libraries(member.data):
            linked_by[posixpath.basename(needed)] = name
    for name, member in list(wheel.shared.items()):
        built = import_check.built_in(member.data) if name.endswith("/__init__.py") else None
        if built:
            old = str(built["library"])
            if old in linked_by:
                raise BuildError(
                    f"{linked_by[old]} links {old} by its name, which merging would change",
                    fix="compile the shared sources into each extension, or publish the wheels "
                    "separately",
                )
            new = old.replace(".", f".{wheel.record.variant}.", 1)
            directory = posixpath.dirname(posixpath.dirname(name))
            library = wheel.shared.pop(posixpath.join(directory, old))
            wheel.libraries[posixpath.join(directory, new)] = library
            wheel.checks[name] = {**built, "library": new}
            wheel.shared[name] = member._replace(data=b"")
        elif re.match(r"[^/]+\.libs/|[^/]+\.dist-info/sboms/", name):
            # auditwheel added these. It puts a hash into each name, so they can't clash.
            wheel.libraries[name] = wheel.shared.pop(name)
    if not wheel.checks:
        raise BuildError(
            "it has no import check, which would choose among the libraries",
            fix="import the extension in place of loading it by its path, with import-check on",
        )


def _needed_libraries(data: bytes) -> list[str]:
    """List the libraries that a file links, if it is a binary that we can read."""
    try:
        return Elf(data).dynamic_strings(DT_NEEDED)
    except BuildError:
        return []


def _difference(one: _Wheel, other: _Wheel) -> str | None:
    """Say in what two wheels differ, beyond the torch and CUDA that they were built for."""
    for what, left, right in zip(
        ("names", "versions", "Python tags", "ABI tags"), one.filename, other.filename, strict=True
    ):
        if left != right:
            return f"their {what} are {left} and {right}"
    for name in sorted(one.shared.keys() | other.shared.keys()):
        if name not in one.shared or name not in other.shared:
            return f"only one has {name}"
        if one.shared[name].data != other.shared[name].data and not name.endswith("/WHEEL"):
            return f"{name} differs"
    other_sources = "they were built from different sources or options"
    if one.sources and other.sources:
        difference = one.sources.difference(other.sources)
        return f"{other_sources}: {difference}" if difference else None
    if one.sources or other.sources:
        return "only one was built by cuda-build-ext 0.2.0 or later"
    return other_sources if one.record.sources != other.record.sources else None
