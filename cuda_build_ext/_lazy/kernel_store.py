"""Where compiled kernels are kept: beside their library after `warm`, and otherwise in the cache.

Both directories have a file `SOURCE_DIGEST/sm_90.NUMBER` for each kernel. It holds `_MAGIC`, the
CRC-32 of that name and of the fatbin, and the fatbin. An empty fatbin says that the kernel is
in the module of its whole source, whose number is -1. `runtime.c` reads these files too.

In the cache, a kernel that was compiled on a guess has a suffix until it is used. So the first use
of any kernel reaches Python, which adds it to the list from which `warm` works.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .._cache.permissions import unsafe_cache_warning
from .._cache.store import Store
from .._files import replacing
from .._settings import Settings, temporary_cache
from .._toolchain.architectures import Arch
from .bundle import WHOLE, Bundle, Kernel

BESIDE_LIBRARY = ".kernels"  # follows the library's name
_MAGIC = b"cbe kernel 1"
_HEADER_SIZE = len(_MAGIC) + 4
_GUESS = ".guess"
_KIND = "kernels"


class KernelDirectory:
    """One directory of compiled kernels."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, kernel: Kernel, *, is_guess: bool = False) -> bytes | None:
        """Return a kernel's fatbin, or None if its file is missing or damaged."""
        try:
            data = self._file(kernel, is_guess).read_bytes()
        except OSError:
            return None
        fatbin = data[_HEADER_SIZE:]
        return fatbin if data[:_HEADER_SIZE] == _header(kernel, fatbin) else None

    def write(self, kernel: Kernel, fatbin: bytes, *, is_guess: bool = False) -> None:
        """Store a kernel's fatbin, atomically. Raises `OSError`."""
        path = self._file(kernel, is_guess)
        path.parent.mkdir(mode=self.mode, exist_ok=True)
        with replacing(path, self.mode & 0o666) as staged:
            staged.write_bytes(_header(kernel, fatbin) + fatbin)
        if not is_guess:
            self._file(kernel, True).unlink(missing_ok=True)

    @property
    def mode(self) -> int:
        """The directory's permissions, which no umask may widen for what is in it."""
        return self.path.stat().st_mode & 0o777

    @contextlib.contextmanager
    def locked(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        """Hold a lock among processes, and yield whether it was free or has been waited for.

        Linux releases it when its holder dies. It only saves work, so on a file system that
        has no locks everyone gets it.
        """
        import fcntl  # not at the top: `inspect` imports this module on Windows too

        path = self.path / f"{name}.lock"
        path.parent.mkdir(mode=self.mode, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, self.mode & 0o666)
        try:
            is_ours = True
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                is_ours = False
            except OSError:
                pass
            yield is_ours
        finally:
            os.close(descriptor)

    def _file(self, kernel: Kernel, is_guess: bool) -> Path:
        return self.path / (file_name(kernel) + (_GUESS if is_guess else ""))


def file_name(kernel: Kernel) -> str:
    """Return the path of a kernel's file within its directory."""
    return f"{kernel.digest}/sm_{kernel.gpu.number}.{kernel.number}"


def _header(kernel: Kernel, fatbin: bytes) -> bytes:
    checksum = zlib.crc32(fatbin, zlib.crc32(file_name(kernel).encode()))
    return _MAGIC + checksum.to_bytes(4, "little")


class KernelStore:
    """The directories in which one library's kernels may be."""

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self.bundle = bundle
        self.beside_library = KernelDirectory(Path(bundle.library + BESIDE_LIBRARY))
        self.warning: str | None = None
        self._cache_tops = []
        if settings.cache and settings.cache_dir:
            self.warning = unsafe_cache_warning(settings.cache_dir, settings)
            if self.warning is None:
                self._cache_tops.append(settings.cache_dir)
        # A kernel has to be written somewhere, so a read-only cache gets a second one.
        self.writable = _prepare(self._cache_tops[0]) if self._cache_tops else None
        if self.writable is None:
            second = temporary_cache()
            if second:
                self._cache_tops.append(second)
                self.writable = _prepare(second)

    @property
    def caches(self) -> list[KernelDirectory]:
        return [KernelDirectory(Store(top).directory / _KIND) for top in self._cache_tops]

    def holder_of(self, kernel: Kernel) -> KernelDirectory | None:
        """Return a directory in which `runtime.c` can find a kernel as it is."""
        for directory in (self.beside_library, *self.caches):
            if directory.read(kernel) is not None:
                return directory
        return None

    def find(self, kernel: Kernel) -> bytes | None:
        """Return what a kernel's file must hold, if no compiler is needed for that."""
        fatbin = self._find_own(kernel)
        if fatbin is None and kernel.number != WHOLE:
            if self._find_own(replace(kernel, number=WHOLE)) is not None:
                return b""
        return fatbin

    def _find_own(self, kernel: Kernel) -> bytes | None:
        """Return a kernel's fatbin, even a guessed one, or one for a GPU with the same image."""
        target = self.bundle.source(kernel.digest).target_for(kernel.gpu)
        if target is None:
            return None
        gpus = [kernel.gpu, Arch(*target.arch.capability)]
        for gpu in dict.fromkeys(gpus):
            if self.bundle.source(kernel.digest).target_for(gpu) != target:
                continue
            alike = Kernel(kernel.digest, gpu, kernel.number)
            for directory in (self.beside_library, *self.caches):
                for is_guess in (False, True):
                    fatbin = directory.read(alike, is_guess=is_guess)
                    if fatbin is not None:
                        return fatbin
        return None


def _prepare(top: str) -> KernelDirectory | None:
    """Make a cache's directory of kernels. Return None if it can't be written."""
    store = Store(top)
    directory = store.directory / _KIND
    if store.prepare_directory(directory) and os.access(directory, os.W_OK):
        return KernelDirectory(directory)
    return None
