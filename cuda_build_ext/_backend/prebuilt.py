"""Use a wheel that the project has published in place of compiling, if one matches in every way."""

from __future__ import annotations

import contextlib
import http.client
import re
import shutil
import time
import urllib.parse
import urllib.request
import zipfile
import zlib
from pathlib import Path

from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version
from setuptools import Extension

from .._binary import import_check
from .._binary.build_record import RECORD_FILE, read_records
from .._build.context import BuildContext
from .._build.coverage import source_needs
from .._errors import BuildError, SettingError
from .._files import file_digest, publish
from .._request import ExtensionSpec, uses_cuda
from .._setuptools.extension import declaration_of
from .._setuptools.source_files import all_flags
from .._setuptools.translate import with_source_tables
from .._toolchain.architecture_choice import SourceNeeds, why_ruled_out
from .._toolchain.architectures import Arch, ArchList, any_can_run, canonical, format_list
from .._toolchain.torch_install import Framework
from . import metadata
from .project import Project
from .source_hash import SOURCES_FILE, SourceHash, UntrackedError
from .wheel_files import copy_wheel, is_in_dist_info

INDEX = "SHA256SUMS"
SILENCE_LIMIT = 15  # seconds without a byte
TIME_LIMIT = 600  # seconds for one download
INDEX_LIMIT = 4 * 1024**2
METADATA_LIMIT = 64 * 1024**2
WHEEL_LIMIT = 4 * 1024**3
_INDEX_LINE = re.compile(r"^([0-9a-fA-F]{64}) [ *]?(?:\./)?([\w.+!-]+)\s*$", re.MULTILINE)


def find(project: Project) -> Path | None:
    """Fetch and check a matching wheel. If there is none, say why and return None."""
    context = project.context
    pattern, torch = context.settings.prebuilt, context.framework
    if pattern is None or pattern == "off" or torch is None or not project.extensions:
        return None
    place = _fill_in(pattern, project, torch)
    try:
        sources = project.hash_sources()
    except UntrackedError as error:
        context.reporter.info(f"compiling, as no prebuilt wheel can be checked: {error.summary}")
        return None
    reasons = []
    try:
        candidates = _candidates(place, project)
    except BuildError as error:
        candidates = []
        reasons.append(error.summary)
    for digest, name in candidates:
        try:
            wheel = _fetch_wheel(place, name, digest, project)
            _check(wheel, sources, project, torch)
        except BuildError as error:
            reasons.append(f"{name}: {error.summary}")
        else:
            context.reporter.info(f"using the prebuilt {name}")
            return wheel
    why = "; ".join(reasons) or f"{INDEX} lists none of this version for this Python and platform"
    context.reporter.info(f"compiling, as no prebuilt wheel fits: {why}")
    return None


def deliver(wheel: Path, directory: Path, project: Project) -> None:
    """Copy a prebuilt wheel into a directory, with the version and pin that a build would give."""
    version = Version(project.distribution.get_version())
    lines = {}
    if not project.may_pin_torch:
        torch = project.context.torch
        lines[f"Requires-Dist: {metadata.exact_requirement(torch)}"] = "Requires-Dist: torch"
        pin = metadata.torch_requirement(project.extensions, torch)
        lines[f"Requires-Dist: {pin}"] = "Requires-Dist: torch"
    if lines or parse_wheel_filename(wheel.name)[1] != version:
        copy_wheel(wheel, directory, str(version), lines)
    else:
        shutil.copyfile(wheel, directory / wheel.name)


def _fill_in(pattern: str, project: Project, torch: Framework) -> str:
    """Replace the placeholders in the `prebuilt` setting."""
    values = {
        "name": project.distribution.get_name(),
        "version": Version(project.distribution.get_version()).public,
        "torch": str(torch.short_version),
        "cuda": "cu{}{}".format(*torch.cuda) if torch.cuda else "cpu",
    }
    for name in re.findall(r"\{([^}]*)\}", pattern):
        if name not in values:
            known = ", ".join(f"{{{key}}}" for key in values)
            raise SettingError(f"prebuilt: {{{name}}} is not a placeholder", fix=f"use {known}")
    return re.sub(r"\{(\w+)\}", lambda found: values[found[1]], pattern).rstrip("/")


def _candidates(place: str, project: Project) -> list[tuple[str, str]]:
    """List the hash and name of each wheel in the index that pip would accept, best first."""
    listing = _download(place, INDEX, project, INDEX_LIMIT).read_text("utf-8-sig", errors="replace")
    distribution = project.distribution
    published_version = Version(project.labelled_version or distribution.get_version())
    wanted = canonicalize_name(distribution.get_name()), published_version
    ranks = {tag: rank for rank, tag in enumerate(sys_tags())}
    found = []
    for digest, filename in _INDEX_LINE.findall(listing):
        with contextlib.suppress(InvalidWheelFilename):
            name, version, _, tags = parse_wheel_filename(filename)
            rank = min((ranks[tag] for tag in tags if tag in ranks), default=None)
            if (name, version) == wanted and rank is not None:
                found.append((rank, digest.lower(), filename))
    return [(digest, filename) for _, digest, filename in sorted(found)]


def _fetch_wheel(place: str, name: str, digest: str, project: Project) -> Path:
    """Return the wheel that has this hash, from the cache if an earlier hook has downloaded it."""
    path = Path(project.scratch, name)
    store = project.context.store if re.match("https?://", place) else None
    cached = store.prepare("prebuilt", digest) if store else None
    with contextlib.suppress(OSError):
        if store and cached and file_digest(shutil.copyfile(cached, path)) == digest:
            store.mark_used(cached)
            return path
    if file_digest(_download(place, name, project, WHEEL_LIMIT)) != digest:
        raise BuildError(f"its hash is not the one in {INDEX}")
    with contextlib.suppress(OSError):
        if store and cached:
            publish(str(path), str(cached))
            store.prune(project.context.settings.cache_size)
    return path


def _download(place: str, name: str, project: Project, limit: int) -> Path:
    """Copy a file from a URL or a directory into the scratch directory. `limit` is in bytes."""
    if not re.match(r"(?:https?|file)://", place):
        place = Path(place).expanduser().absolute().as_uri()
    url = f"{place}/{urllib.parse.quote(name)}"
    path = Path(project.scratch, name)
    deadline = time.monotonic() + TIME_LIMIT
    try:
        with (
            urllib.request.urlopen(url, timeout=SILENCE_LIMIT) as response,
            path.open("wb") as file,
        ):
            while block := response.read1(1 << 20):
                file.write(block)
                if file.tell() > limit:
                    raise BuildError(f"{name} is larger than {limit // 1024**2} MiB")
                if time.monotonic() > deadline:
                    raise BuildError(f"{name} took over {TIME_LIMIT} s to fetch")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BuildError(f"{name} can't be fetched: {error}") from None
    return path


def _check(wheel: Path, sources: SourceHash, project: Project, torch: Framework) -> None:
    """Raise `BuildError` unless this wheel can take the place of a build here."""
    stored_record = _read_from_dist_info(wheel, RECORD_FILE)
    if stored_record is None:
        raise BuildError("it has no build record")
    record, mismatch = import_check.choose(read_records(stored_record), torch)
    if mismatch:
        raise BuildError(mismatch)
    if record.lazy:
        raise BuildError("it needs a compiler at run time")
    if not record.sources:
        raise BuildError("its record has no hash of its sources")
    _check_sources(wheel, sources)
    if project.context.settings.manylinux and "manylinux" not in wheel.name:
        raise BuildError("it has no manylinux tag")
    has_code = []
    for extension in project.extensions:
        if extension.name not in record.targets and not declaration_of(extension).supported_archs:
            raise BuildError(f"it lacks {extension.name}")
        listed = record.targets.get(extension.name)
        if listed is None or uses_cuda(extension.sources):
            built = ArchList.parse(listed).archs if listed else ()
            for needs in _source_needs(extension, project.context):
                has_code.append(_check_architectures(built, needs, project.context))
    if has_code and not any(has_code):
        raise BuildError("the project supports none of the wanted architectures")


def _check_sources(wheel: Path, sources: SourceHash) -> None:
    """Raise a `BuildError` that names the difference, unless the wheel is from these sources."""
    stored = _read_from_dist_info(wheel, SOURCES_FILE)
    if stored is None:
        raise BuildError(
            "it was built by a cuda-build-ext before 0.2.0, which could miscompile "
            "relocatable device code, cub::Min and cub::Max"
        )
    published = SourceHash.from_json(stored)
    difference = published.difference(sources) or published.change_on_disk()
    if difference:
        raise BuildError(f"it was built from other sources or options: {difference}")
    if published.other_files is None:
        raise BuildError("its build was not cached, so it isn't known which files that read")


def _read_from_dist_info(wheel: Path, name: str) -> bytes | None:
    """Return a file from a wheel's `.dist-info` directory, if the wheel has it."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                if is_in_dist_info(member.filename, name):
                    if member.file_size > METADATA_LIMIT:
                        raise BuildError(f"its {name} is too large")
                    return archive.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise BuildError(f"it is not a wheel: {error}") from None
    return None


def _source_needs(extension: Extension, context: BuildContext) -> set[SourceNeeds]:
    """Return what the project says about the architectures of an extension's sources."""
    flags = tuple(all_flags(extension, "nvcc"))
    spec = ExtensionSpec(extension.name, "", tuple(map(str, extension.sources)), nvcc_flags=flags)
    return set(source_needs(with_source_tables(spec, extension, context)).values())


def _check_architectures(
    built: tuple[Arch, ...], needs: SourceNeeds, context: BuildContext
) -> bool:
    """Raise `BuildError` unless a wheel has all that a build here would give a source.

    Return whether the source is of use on a wanted GPU. No toolkit is asked, as there may be none.
    """
    lists = context.architecture_lists
    pins = needs.pins(lists)
    typed = ArchList.parse(lists.user.text if lists.user else "native")
    if set(typed.keywords) - {"native"}:
        raise BuildError(f"only nvcc can tell what {typed.keywords[0]} stands for")
    wanted = typed.named
    if typed.keywords and context.gpus and (lists.user or not lists.is_portable):
        wanted += [gpu.arch for gpu in context.gpus]
    elif typed.keywords and not pins:
        wanted += context.torch.archs
    allowed = [gpu for gpu in wanted if not why_ruled_out(gpu, pins, needs.supported)]
    missing = []
    for gpu in allowed:
        fitting = [arch for arch in built if arch in needs.supported.candidates(arch, gpu)]
        if not any_can_run(fitting, gpu):
            missing.append(gpu)
    # Other pins are part of the wheel's hash, and this list may have given way to the builder's.
    if not needs.supported.text and needs.pinned_list(lists) == lists.project:
        exact = pins if lists.project else ([] if pins else typed.named)
        missing += [arch for arch in exact if arch.with_ptx() not in built and arch not in built]
    if missing:
        has = format_list(built) or "no GPU"
        raise BuildError(f"it was built for {has}, and not {format_list(canonical(missing))}")
    return bool(allowed or not wanted)
