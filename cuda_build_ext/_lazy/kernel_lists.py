"""Lists of kernels as text: the one that first use keeps in the cache, and those of `--export`.

After the heading, a line has a GPU's architecture and a kernel's mangled name. In place of a name,
`*PATH` stands for the whole of a source. Names last when a package is built again, as numbers
don't, and lists can be joined with `cat`.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from .._errors import BuildError
from .._toolchain.architectures import Arch
from .bundle import WHOLE, Bundle, Kernel
from .kernel_store import KernelDirectory, KernelStore

HEADING = "# cuda-build-ext kernel list 1"
_LINE = re.compile(r"(\d{1,2})\.(\d)\s+(\S.*)", re.ASCII)

Entry = tuple[Arch, str]


def format_list(entries: Iterable[Entry]) -> str:
    """Return the text of a list."""
    lines = [f"{gpu} {name}" for gpu, name in sorted(set(entries))]
    return "\n".join([HEADING, *lines, ""])


def parse_list(text: str, place: str) -> set[Entry]:
    """Return a list's entries. Raises `BuildError` for a line that is none."""
    entries = set()
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        line = line.removeprefix("\ufeff")  # as Windows saves each of the lists that were joined
        if line.startswith(HEADING[:-1]) and line != HEADING:
            raise BuildError(
                f"{place} is a list in an unknown format", fix="upgrade cuda-build-ext"
            )
        if not line or line.startswith("#"):
            continue
        found = _LINE.fullmatch(line)
        if found is None:
            raise BuildError(
                f"{place}, line {number}, is not an architecture and a kernel's name: {line[:80]}",
                fix="make the list with: cuda-build-ext warm PACKAGE --export FILE",
            )
        entries.add((Arch(int(found[1]), int(found[2])), found[3]))
    return entries


def kernels_named(bundle: Bundle, entries: Iterable[Entry]) -> dict[Entry, list[Kernel]]:
    """Return the kernels that each entry names. File-local ones can share a name."""
    by_name: dict[str, list[tuple[str, int]]] = {}
    for digest in bundle.digests:
        source = bundle.source(digest)
        by_name.setdefault(f"*{source.path}", []).append((digest, WHOLE))
        for number, name in enumerate(source.kernels):
            by_name.setdefault(name, []).append((digest, number))
    return {
        (gpu, name): [Kernel(digest, gpu, number) for digest, number in by_name.get(name, ())]
        for gpu, name in entries
    }


def note_use(store: KernelStore, kernel: Kernel) -> None:
    """Add a kernel to the cache's list of those that were used, if the cache can be written."""
    bundle = store.bundle
    entry = kernel.gpu, kernel.name_in(bundle) or f"*{bundle.source(kernel.digest).path}"
    if store.writable is None or entry in used_before(store):
        return
    # Each writer appends whole lines in one call, so that it needs no lock.
    with contextlib.suppress(OSError):
        path, mode = _list_in(store.writable, bundle), store.writable.mode & 0o666
        with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, mode), "wb", 0) as file:
            file.write(os.fsencode(f"{entry[0]} {entry[1]}\n"))


def used_before(store: KernelStore) -> set[Entry]:
    """Return what earlier runs of this extension have used. A damaged line is passed over."""
    entries = set()
    for cache in store.caches:
        with contextlib.suppress(OSError):
            for line in os.fsdecode(_list_in(cache, store.bundle).read_bytes()).splitlines():
                with contextlib.suppress(BuildError):
                    entries |= parse_list(line, "")
    return entries


def _list_in(cache: KernelDirectory, bundle: Bundle) -> Path:
    return cache.path / f"{bundle.extension.replace(os.sep, '.')}.used"
