"""Read and write the cache on disk, and cache the hashes of files in it.

Entries are written atomically, checked when read, and pruned oldest first.
No method raises for a cache that is full, read-only or damaged. Such a cache only misses.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import stat
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import BuildError
from .._files import file_digest, replacing

FORMAT = "v1"
MAX_VARIANTS = 16
# An entry's file holds the magic number, a SHA-256 checksum and the body. The body holds the length
# of the compressed JSON, that JSON, and the payload.
_MAGIC = b"cbe1"
_BODY_START = len(_MAGIC) + 32
_LENGTH_BYTES = 8
_ABANDONED_AFTER = 3600  # seconds, for a staged file whose writer died
# The kinds whose files must keep their own names.
_ONE_DIRECTORY_EACH = ("kernels", "libraries", "sources", "wrappers")


def digest_of(value: object) -> str:
    """Return the SHA-256 of bytes, or of any other value's JSON."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()


class Entry(NamedTuple):
    """One stored file: `about` is its JSON part, and `payload` the bytes after that."""

    path: Path
    about: Any
    payload: bytes


class Usage(NamedTuple):
    """How many entries of one kind there are, and their size in bytes."""

    entries: int
    size: int


class Store:
    """A cache directory, with entries by kind and key.

    A key can have several variants, such as an object for each state of its headers. Each variant
    is a file of its own, so that writers never need a lock.
    """

    def __init__(self, directory: str) -> None:
        self.top = Path(directory)
        self.directory = self.top / FORMAT
        self.has_grown = False
        self.write_error: OSError | None = None

    def get(self, kind: str, key: str) -> Entry | None:
        """Read an entry that has no variants, and mark it as used."""
        entry = self._read(self._path(kind, key, ""))
        if entry is not None:
            self.mark_used(entry.path)
        return entry

    def variants(self, kind: str, key: str) -> Iterator[Entry]:
        """Read a key's variants, the most recently used first."""
        return filter(None, map(self._read, self._variant_paths(kind, key)))

    def entries(self, kind: str) -> Iterator[Entry]:
        """Read every entry of one kind."""
        return filter(None, map(self._read, (self.directory / kind).glob("*/[!.]*")))

    def put(
        self, kind: str, key: str, about: object, payload: bytes = b"", variant: str = ""
    ) -> None:
        """Write an entry. A failure is only noted, in `write_error`."""
        path = self._path(kind, key, variant)
        packed = zlib.compress(json.dumps(about).encode(), 1)
        body = len(packed).to_bytes(_LENGTH_BYTES, "little") + packed + payload
        try:
            mode = self._make_directories(path.parent) & 0o666
            with replacing(path, mode) as staged:
                staged.write_bytes(_MAGIC + _checksum(path, body) + body)
        except OSError as error:
            self.write_error = error
            return
        self.has_grown = True
        if variant:
            for surplus in self._variant_paths(kind, key)[MAX_VARIANTS:]:
                _remove(surplus)

    def prepare(self, kind: str, key: str) -> Path | None:
        """Make room for a file that isn't an entry. Return the file's path, or None on failure."""
        path = self._path(kind, key, "")
        return path if self.prepare_directory(path.parent) else None

    def prepare_directory(self, directory: Path) -> bool:
        """Make a directory in the cache, and say whether that worked."""
        try:
            self._make_directories(directory)
        except OSError:
            return False
        return True

    def _make_directories(self, directory: Path) -> int:
        """Make a directory and its parents, and return their mode.

        They get the mode of the top directory, so that no umask opens them to more users.
        """
        for parent in reversed((self.top, *self.top.parents)):
            if not parent.is_dir():
                parent.mkdir(mode=0o755, exist_ok=True)
        mode = self.top.stat().st_mode & 0o777
        for level in (self.directory, directory.parent, directory):
            level.mkdir(mode=mode, exist_ok=True)
        return mode

    def mark_used(self, path: Path) -> None:
        """Make this file the last that pruning removes."""
        with contextlib.suppress(OSError):
            os.utime(path)

    def usage(self) -> dict[str, Usage]:
        """Count the files of each kind."""
        sizes: dict[str, list[int]] = {}
        for path, status in self._files():
            sizes.setdefault(path.relative_to(self.directory).parts[0], []).append(status.st_size)
        return {kind: Usage(len(sizes[kind]), sum(sizes[kind])) for kind in sorted(sizes)}

    def prune(self, limit: int) -> None:
        """Remove the least recently used files until the rest fit in `limit` bytes."""
        files = sorted(self._files(), key=lambda file: file[1].st_mtime_ns)
        excess = sum(status.st_size for _, status in files) - limit
        for path, status in files:
            if path.suffix == ".part":
                is_surplus = time.time() - status.st_mtime > _ABANDONED_AFTER
            else:
                is_surplus = excess > 0
            if is_surplus and _remove(path):
                excess -= status.st_size
                if path.parent.parent.name in _ONE_DIRECTORY_EACH:
                    with contextlib.suppress(OSError):
                        path.parent.rmdir()

    def clear(self) -> None:
        """Remove every entry. Other files in the directory that the user named are left alone."""
        shutil.rmtree(self.directory, ignore_errors=True)

    def _path(self, kind: str, key: str, variant: str) -> Path:
        return self.directory / kind / key[:2] / (f"{key}.{variant}" if variant else key)

    def _variant_paths(self, kind: str, key: str) -> list[Path]:
        """List the files of a key's variants, the most recently used first."""
        used = []
        with contextlib.suppress(OSError), os.scandir(self._path(kind, key, "").parent) as listing:
            for file in listing:
                if file.name.startswith(key + "."):
                    with contextlib.suppress(OSError):
                        used.append((file.stat().st_mtime_ns, Path(file.path)))
        return [path for _, path in sorted(used, reverse=True)]

    def _read(self, path: Path) -> Entry | None:
        """Read an entry. A damaged one is removed."""
        try:
            data = path.read_bytes()
        except OSError:
            return None
        body = memoryview(data)[_BODY_START:]
        if data[:_BODY_START] != _MAGIC + _checksum(path, body):
            _remove(path)
            return None
        json_end = _LENGTH_BYTES + int.from_bytes(body[:_LENGTH_BYTES], "little")
        about = json.loads(zlib.decompress(body[_LENGTH_BYTES:json_end]))
        return Entry(path, about, bytes(body[json_end:]))

    def _files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for directory, _, names in os.walk(self.directory):
            for name in names:
                with contextlib.suppress(OSError):
                    yield Path(directory, name), os.stat(os.path.join(directory, name))


def _checksum(path: Path, body: bytes | memoryview) -> bytes:
    """Hash an entry's body and its name, so that a renamed entry counts as damaged."""
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(body)
    return checksum.digest()


def _remove(path: Path) -> bool:
    """Delete a file, and return whether that worked."""
    try:
        path.unlink()
    except OSError:
        return False
    return True


# Within one tick of a file system's clock, a file can change again and keep its times.
_SETTLED_AFTER_NS = 2_500_000_000
# torch's libraries take seconds to read. Above this size, only what a linker sees is hashed.
_LARGE_LIBRARY = 32 * 1024**2
_SHT_GNU_VERSYM = 0x6FFFFFFF


def is_settled(changed_ns: int) -> bool:
    """Return whether a file changed so long ago that a further change would alter its times."""
    return time.time_ns() - changed_ns > _SETTLED_AFTER_NS


class FileHashes:
    """Hashes files, and reuses a hash until the file's inode, size, mtime or ctime changes.

    The store has one entry of hashes for each directory.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._directories: dict[str, dict[str, list[str]]] = {}
        self._changed: set[str] = set()

    def of(self, path: str) -> str | None:
        """Hash the file at an absolute path. Return None unless it is regular and readable."""
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        directory, _, name = path.rpartition("/")
        signature = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        known = self._known_in(directory)
        if name in known and known[name][0] == signature:
            return known[name][1]
        is_old = is_settled(max(status.st_ctime_ns, status.st_mtime_ns))
        digest = None
        if status.st_size > _LARGE_LIBRARY and ".so" in name:
            digest = _hash_interface(path)
        digest = digest or _hash_file(path)
        if digest is not None and is_old:
            known[name] = [signature, digest]
            self._changed.add(directory)
        return digest

    def save(self) -> None:
        """Store the hashes that are new."""
        for directory in self._changed:
            self._store.put("hashes", digest_of(directory), self._directories[directory])
        self._changed.clear()

    def _known_in(self, directory: str) -> dict[str, list[str]]:
        """Return the stat signature and the hash of each known file in a directory, by name."""
        if directory not in self._directories:
            entry = self._store.get("hashes", digest_of(directory))
            self._directories[directory] = entry.about if entry else {}
        return self._directories[directory]


def _hash_interface(path: str) -> str | None:
    """Hash a shared library's soname, dependencies and symbols. Return None for other files."""
    from .._binary import elf  # not at the top: a warm JIT load seldom needs it

    kinds = (elf.SHT_DYNAMIC, elf.SHT_DYNSYM, elf.SHT_GNU_VERDEF, _SHT_GNU_VERSYM)
    try:
        library = elf.read_elf(path)
        tables = [library.section(kind) for kind in kinds]
        tables.append(library.sections[tables[0].link])  # the names that those refer to
        return digest_of(b"".join(map(library.data, tables)))[:32] if tables[0].size else None
    except (OSError, BuildError, IndexError):
        return None


def _hash_file(path: str) -> str | None:
    try:
        return file_digest(path)[:32]
    except OSError:
        return None
