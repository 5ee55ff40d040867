"""Work out the witness of a compile or a link that has just run."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._model.nvcc_args import host_flags, parse_nvcc_args
from .._model.plan import CompileCommand, LinkCommand
from .manifest import Files, Manifest

_INCLUDE = re.compile(
    rb'#[ \t]*(?:include(?:_next)?|import|embed)\b[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|.)'
)
_PROBE = re.compile(
    rb'(?:has_include|HAS_INCLUDE|has_embed)\w*\s*\(\s*(?:"([^"\n]+)"|<([^>\n]+)>|(\w))'
)
_CLOCK = re.compile(rb"\b__(?:DATE|TIME)__\b")
_UNTRACKED = re.compile(rb'\b__TIMESTAMP__\b|\.incbin\b|"\s*\.include\b')
_SEARCH_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter")


class UncacheableError(Exception):
    """Nothing that we can record would tell when this result is out of date."""


@dataclass(frozen=True)
class _Scan:
    names: frozenset[str]
    quoted: frozenset[str]
    has_computed_include: bool
    has_computed_probe: bool


def compile_manifest(
    compile: CompileCommand,
    read: Iterable[str],
    files: Files,
    installed: Sequence[str],
    *,
    clock_is_fixed: bool,
) -> list[Manifest]:
    """For the installed headers, which many sources have in common, and then for the rest.

    `installed` are the folders of torch and the toolkit, whose headers are well-behaved.
    """
    read = dict.fromkeys(read)
    contents = _contents([*read, *compile.depends], files)
    scans = {path: _scan(files.full(path), contents[path]) for path in read}
    homes = (os.path.dirname(path) for path, scan in scans.items() if scan.has_computed_include)
    folders = list(dict.fromkeys([*_search_folders(compile), *homes]))
    trusted = tuple(os.path.join(each, "") for each in (*installed, *compile.compiler.include_dirs))
    common, own = Manifest(), Manifest()
    for path, digest in contents.items():
        is_installed = path.startswith(trusted)
        (common if is_installed else own).contents[path] = digest
        if path in scans and not files.full(path).startswith(trusted):
            _refuse_untracked(path, scans[path], files, clock_is_fixed=clock_is_fixed)
    forced = {*_values(_preprocessor_flags(compile), ("-include", "-imacros")), "cuda_runtime.h"}
    for manifest, names in ((common, set()), (own, forced)):
        _record_searches(manifest, names, scans, folders, files)
        _add_twins(manifest, contents, files)
    return [common, own]


def _record_searches(
    manifest: Manifest,
    forced: set[str],
    scans: Mapping[str, _Scan],
    folders: Sequence[str],
    files: Files,
) -> None:
    names = set(forced)
    quoted = {os.curdir: set(forced)}
    for path in manifest.contents.keys() & scans.keys():
        names |= scans[path].names
        quoted.setdefault(os.path.dirname(path), set()).update(scans[path].quoted)
    # A name that a macro spelled is known only by the path that it led to.
    for prefix in (os.path.join(folder, "") for folder in folders):
        names.update(path[len(prefix) :] for path in manifest.contents if path.startswith(prefix))
    relative = [name for name in names if not name.startswith("/")]
    manifest.is_file.update({name: os.path.isfile(name) for name in names.difference(relative)})
    for folder in folders:
        files.record_search(manifest, folder, relative)
    for folder, own in quoted.items():
        files.record_search(manifest, folder, (name for name in own if not name.startswith("/")))


def link_manifest(link: LinkCommand, traced: Iterable[str], files: Files) -> Manifest:
    flags = [*link.leading_flags, *link.trailing_flags, *(link.device_link_flags or ())]
    flags = [
        part for flag in flags for part in (flag.split(",") if flag.startswith("-Wl,") else [flag])
    ]
    opened = [path for path in traced if files.digest(path)]
    if not opened:
        raise UncacheableError("the linker didn't list its inputs")
    manifest = Manifest(contents=_contents(opened, files))
    names = {os.path.basename(path) for path in opened}
    for library in _values(flags, ("-l",)):
        names |= {library[1:]} if library[0] == ":" else {f"lib{library}.so", f"lib{library}.a"}
    for folder in dict.fromkeys([*_values(flags, ("-L",)), *link.linker.library_dirs]):
        files.record_search(manifest, folder, names)
    # nvlink's inputs and linker scripts aren't traced, so every candidate counts as read.
    manifest.contents.update(
        _contents((path for path, is_file in manifest.is_file.items() if is_file), files)
    )
    for path in (each for each in manifest.contents if each.endswith(".a")):
        with open(files.full(path), "rb") as archive:
            if archive.read(7) == b"!<thin>":
                raise UncacheableError(f"{path} is a thin archive")
    return manifest


def _contents(paths: Iterable[str], files: Files) -> dict[str, str]:
    contents = {}
    for path in paths:
        if (digest := files.digest(path)) is None:
            raise UncacheableError(f"its input {path} can't be read")
        contents[path] = digest
    return contents


def _add_twins(manifest: Manifest, read: Iterable[str], files: Files) -> None:
    """`#pragma once` skips a copy of a header unlisted, and GCC prefers a precompiled one."""
    basenames = {os.path.basename(path) for path in read}
    for path, is_file in manifest.is_file.items():
        if is_file and os.path.basename(path) in basenames and (digest := files.digest(path)):
            manifest.contents[path] = digest
    for path in manifest.contents:
        folder, name = os.path.split(path)
        if name.lower() + ".gch" in files.listing(folder):
            raise UncacheableError(f"{path} has a precompiled header")


def _preprocessor_flags(compile: CompileCommand) -> list[str]:
    if compile.toolkit is None:
        split = (flag.split(",") if flag.startswith("-Wp,") else [flag] for flag in compile.flags)
        return [part for parts in split for part in parts]
    options = parse_nvcc_args(compile.flags)
    lists = (each for each in options if each.name in ("-I", "-isystem", "-include"))
    own = [word for each in lists for value in each.value.split(",") for word in (each.name, value)]
    return [*compile.verbatim_flags, *host_flags(options), *own]


def _search_folders(compile: CompileCommand) -> list[str]:
    folders = [
        *_values(_preprocessor_flags(compile), _SEARCH_FLAGS),
        *compile.compiler.include_dirs,
    ]
    if compile.toolkit:
        folders += [*compile.toolkit.include_dirs, *compile.toolkit.system_include_dirs]
    # GCC drops a leading `./` from the paths that it lists.
    return list(dict.fromkeys(re.sub(r"^(?:\./+|\.$)+", "", each) for each in folders))


def _values(flags: Sequence[str], options: tuple[str, ...]) -> list[str]:
    values = []
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        if option := next((each for each in options if flag.startswith(each)), None):
            values.append(flag[len(option) :].removeprefix("=") or following)
    return list(filter(None, values))


@functools.lru_cache(maxsize=50_000)
def _scan(path: str, digest: str) -> _Scan:
    """`digest` only keeps an edited file from being answered from memory."""
    text = Path(path).read_bytes()
    includes = _INCLUDE.findall(text)
    probes = _PROBE.findall(text) if b"has_" in text or b"HAS_INCLUDE" in text else []
    spelled = [(each[0], each[1]) for each in (*includes, *probes)]
    return _Scan(
        names=frozenset(
            os.fsdecode(quoted or angled) for quoted, angled in spelled if quoted or angled
        ),
        quoted=frozenset(os.fsdecode(quoted) for quoted, _ in spelled if quoted),
        has_computed_include=(b"", b"") in includes,
        has_computed_probe=any(computed for _, _, computed in probes),
    )


def _refuse_untracked(path: str, scan: _Scan, files: Files, *, clock_is_fixed: bool) -> None:
    text = Path(files.full(path)).read_bytes()
    if found := _UNTRACKED.search(text) or (not clock_is_fixed and _CLOCK.search(text)):
        raise UncacheableError(f"{path} uses {found[0].decode()}")
    if scan.has_computed_probe and not re.search(rb"#\s*define\s+\w*(?i:has_include)", text):
        raise UncacheableError(f"{path} gives __has_include a macro")
