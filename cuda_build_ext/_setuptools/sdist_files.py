"""The files that an extension is built from, for sdists and for telling stale wheels."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from setuptools import Extension

from .._model.gcc_args import parse_gcc_args

_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".tpp")
_NOT_THE_PROJECTS = ("build", "dist", "site-packages", "node_modules")
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


def project_files(extension: Extension) -> list[str]:
    """Relative to the current folder, and only those inside it. No compiler is needed.

    That is every header beside a source or under an include folder, and whatever else they
    `#include` by name, whichever `#if` it is under.
    """
    listed = [*extension.sources, *extension.depends, *getattr(extension, "other_sources", ())]
    in_flags = [flag.value for flag in parse_gcc_args(all_flags(extension)) if flag.name == "-I"]
    folders = list(_inside([*extension.include_dirs, *filter(None, in_flags)]))
    pending = list(_inside(listed))
    for folder in {os.path.dirname(each) or os.curdir for each in pending}:
        pending += _inside(each for each in Path(folder).glob("*") if each.suffix in _HEADERS)
    for folder in folders:
        pending += _inside(_headers_under(folder))
    found: set[str] = set()
    while pending:
        path = pending.pop()
        if path not in found and os.path.isfile(path):
            found.add(path)
            names = map(os.fsdecode, _INCLUDE.findall(Path(path).read_bytes()))
            homes = [os.path.dirname(path), *folders]
            pending += _inside(os.path.join(home, name) for name in names for home in homes)
    return sorted(found)


def _inside(paths: Iterable[str | os.PathLike[str]]) -> Iterator[str]:
    for path in map(os.path.relpath, paths):
        parts = path.split(os.sep)
        if parts[0] != os.pardir and "site-packages" not in parts:
            yield path


def _headers_under(top: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [
            each
            for each in subfolders
            if not each.startswith(".") and each not in _NOT_THE_PROJECTS
            if not os.path.exists(os.path.join(folder, each, "pyvenv.cfg"))
        ]
        yield from (os.path.join(folder, name) for name in names if name.endswith(_HEADERS))


def all_flags(extension: Extension) -> list[str]:
    """Those for any compiler, and the extension's macros as flags."""
    given: Any = extension.extra_compile_args or []
    groups = given.values() if isinstance(given, Mapping) else [given]
    macros = (
        f"-D{name}" + f"={value}" * (value is not None) for name, value in extension.define_macros
    )
    return [*macros, *(str(flag) for group in groups for flag in group or ())]
