"""The witness of a whole JIT build: made from those of its steps, and checked in full."""

from __future__ import annotations

import os
import re
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._cache.file_hashes import FileHashes
from .._cache.manifest import Files, Manifest
from .._cache.store import Store
from .._model.plan import ExtensionPlan
from .._model.toolchain import Framework

_SHARED_LIBRARY = re.compile(r"\.so(?:\.\d+)*$")


def merge(manifests: Iterable[Manifest], root: str, *, root_lasts: bool) -> dict[str, Any]:
    """With absolute paths. Shared libraries are left out: they are looked up again at each load."""
    merged: dict[str, Any] = {"contents": {}, "is_file": {}, "absent": {}}
    for manifest in manifests:
        for part, entries in vars(manifest).items():
            for path, value in entries.items():
                if (root_lasts or os.path.isabs(path)) and not _SHARED_LIBRARY.search(path):
                    full = os.path.join(root, path)
                    if part == "absent":
                        value = sorted({*value, *merged[part].get(full, ())})
                    merged[part][full] = value
    return merged


def toolchain(extension: ExtensionPlan, framework: Framework | None) -> list[str]:
    """The files and folders that an image made for running may lack."""
    paths = [sysconfig.get_path("include"), *(framework.include_dirs if framework else ())]
    for compiler in (extension.link.linker, *(each.compiler for each in extension.compiles)):
        paths += [*compiler.programs, *compiler.include_dirs, *compiler.library_dirs]
    if toolkit := extension.toolkit:
        paths += [*toolkit.programs, *toolkit.include_dirs, *toolkit.library_dirs, toolkit.root]
    return sorted({spelled for path in paths for spelled in (path, os.path.realpath(path))})


def still_holds(stored: Mapping[str, Any], tools: Sequence[str], store: Store) -> bool:
    prefixes = tuple(tools)

    def present(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {
            path: value
            for path, value in entries.items()
            if not path.startswith(prefixes) or os.path.exists(path)
        }

    digests = FileHashes(store)
    manifest = Manifest(present(stored["contents"]), present(stored["is_file"]), stored["absent"])
    holds = Files(os.sep, digests).stale_reason(manifest) is None
    digests.save()
    return holds
