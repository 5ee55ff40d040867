"""Work out the manifest of a compile or a link that has just run."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._model.gcc_args import Option, Trait, parse_gcc_args, values_with
from .._model.plan import CompileCommand, LinkCommand
from .manifest import Files, Manifest, UncacheableError

_INCLUDE = re.compile(
    rb'#[ \t]*(?:include(?:_next)?|import|embed)\b[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|.)'
)
_PROBE = re.compile(
    rb'(?:has_include|HAS_INCLUDE|has_embed)\w*\s*\(\s*(?:"([^"\n]+)"|<([^>\n]+)>|(\w))'
)
_CLOCK = re.compile(rb"\b__(?:DATE|TIME)__\b")
_UNTRACKED = re.compile(rb'\b__TIMESTAMP__\b|\.incbin\b|"\s*\.include\b')


@dataclass(frozen=True)
class _Scan:
    """The header names that one file mentions. A computed name is one that a macro spells."""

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
    """Make two manifests: for the installed headers, which sources share, and for the rest.

    `read` is what the depfiles list. `installed` are the folders of the framework and the toolkit,
    whose headers are known to use nothing that can't be tracked.
    """
    read = dict.fromkeys(read)
    contents = _contents([*read, *compile.depends], files)
    scans = {path: _scan(files.full(path), contents[path]) for path in read}
    homes = (os.path.dirname(path) for path, scan in scans.items() if scan.has_computed_include)
    folders = list(dict.fromkeys([*_search_folders(compile), *homes]))
    trusted = tuple(os.path.join(top, "") for top in (*installed, *compile.compiler.include_dirs))
    common, own = Manifest(), Manifest()
    for path, digest in contents.items():
        is_installed = path.startswith(trusted)
        (common if is_installed else own).contents[path] = digest
        if path in scans and not files.full(path).startswith(trusted):
            _refuse_untracked(path, scans[path], files, clock_is_fixed=clock_is_fixed)
    forced = {*values_with(Trait.FORCED_INCLUDE, compile.options), "cuda_runtime.h"}
    for manifest, names in ((common, set()), (own, forced)):
        _record_searches(manifest, names, scans, folders, files)
        _add_skipped_copies(manifest, contents, files)
    return [common, own]


def _record_searches(
    manifest: Manifest,
    forced: set[str],
    scans: Mapping[str, _Scan],
    folders: Sequence[str],
    files: Files,
) -> None:
    """Record, for each header that the manifest's files name, every place where it could be."""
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
    """Make the manifest of a link. `traced` is what the linker says it opened."""
    for_linker = parse_gcc_args(_values(link.options, "-Xlinker"))
    options = [*link.options, *for_linker]
    opened = [path for path in traced if files.digest(path)]
    if not opened:
        raise UncacheableError("the linker didn't list its inputs")
    manifest = Manifest(contents=_contents(opened, files))
    names = {os.path.basename(path) for path in opened}
    for library in _values(options, "-l"):
        names |= {library[1:]} if library[0] == ":" else {f"lib{library}.so", f"lib{library}.a"}
    for folder in dict.fromkeys([*_values(options, "-L"), *link.linker.library_dirs]):
        files.record_search(manifest, folder, names)
    # nvlink's inputs and linker scripts aren't traced, so every candidate counts as read.
    manifest.contents.update(
        _contents((path for path, is_file in manifest.is_file.items() if is_file), files)
    )
    for path in (path for path in manifest.contents if path.endswith(".a")):
        with open(files.full(path), "rb") as archive:
            if archive.read(7) == b"!<thin>":
                raise UncacheableError(f"{path} is a thin archive")
    return manifest


def _contents(paths: Iterable[str], files: Files) -> dict[str, str]:
    """The digest of each file, by path."""
    contents = {}
    for path in paths:
        if (digest := files.digest(path)) is None:
            raise UncacheableError(f"its input {path} can't be read")
        contents[path] = digest
    return contents


def _add_skipped_copies(manifest: Manifest, read: Iterable[str], files: Files) -> None:
    """Add the copies of headers that were read, and refuse precompiled headers.

    With `#pragma once`, GCC skips an identical copy of a header and leaves it out of the depfile.
    """
    basenames = {os.path.basename(path) for path in read}
    for path, is_file in manifest.is_file.items():
        if is_file and os.path.basename(path) in basenames and (digest := files.digest(path)):
            manifest.contents[path] = digest
    for path in manifest.contents:
        folder, name = os.path.split(path)
        if name.lower() + ".gch" in files.listing(folder):
            raise UncacheableError(f"{path} has a precompiled header")


def _search_folders(compile: CompileCommand) -> list[str]:
    """Every folder in which the compiler may look for a header."""
    folders = [*values_with(Trait.SEARCH_PATH, compile.options), *compile.compiler.include_dirs]
    if compile.toolkit:
        folders += [*compile.toolkit.include_dirs, *compile.toolkit.system_include_dirs]
    # GCC drops a leading `./` from the paths that it lists.
    return list(dict.fromkeys(re.sub(r"^(?:\./+|\.$)+", "", folder) for folder in folders))


def _values(options: Iterable[Option], name: str) -> list[str]:
    return [option.value for option in options if option.name == name and option.value]


@functools.lru_cache(maxsize=50_000)
def _scan(path: str, digest: str) -> _Scan:
    """Find the header names in a file. `digest` makes an edited file miss the memo."""
    text = Path(path).read_bytes()
    includes = _INCLUDE.findall(text)
    probes = _PROBE.findall(text) if b"has_" in text or b"HAS_INCLUDE" in text else []
    spelled = [match[:2] for match in (*includes, *probes)]
    return _Scan(
        names=frozenset(
            os.fsdecode(quoted or angled) for quoted, angled in spelled if quoted or angled
        ),
        quoted=frozenset(os.fsdecode(quoted) for quoted, _ in spelled if quoted),
        has_computed_include=(b"", b"") in includes,
        has_computed_probe=any(computed for _, _, computed in probes),
    )


def _refuse_untracked(path: str, scan: _Scan, files: Files, *, clock_is_fixed: bool) -> None:
    """Raise if a file reads the clock, or reads files in a way that no depfile shows."""
    text = Path(files.full(path)).read_bytes()
    if found := _UNTRACKED.search(text) or (not clock_is_fixed and _CLOCK.search(text)):
        raise UncacheableError(f"{path} uses {found[0].decode()}")
    if scan.has_computed_probe and not re.search(rb"#\s*define\s+\w*(?i:has_include)", text):
        raise UncacheableError(f"{path} gives __has_include a macro")
