"""Temporary directories, atomic writes and file digests."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from ._errors import BuildError
from ._log import write_message

# Maps each live temporary directory to the process that made it. A forked child inherits the
# mapping, and must not take its parent's directories for its own.
_owners: dict[str, int] = {}
# nvcc passes paths through a shell and splits them at commas, and PATH is split at colons.
_PLAIN_PATH = re.compile(r"[\w/.+@-]+", re.ASCII)
# nvcc resolves the links in a source's path, and puts the result between double quotes.
_EXPANDED_IN_QUOTES = re.compile(r'[$`\\"\n]')
_SYSTEM_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm")


@contextlib.contextmanager
def temporary_directory() -> Iterator[str]:
    """Yield a private directory in `TMPDIR`, by a path that compilers can take.

    The directory is removed afterwards. If the build is killed, the watchdog removes it.
    """
    parent = os.path.realpath(tempfile.gettempdir())
    if os.name == "nt" or _PLAIN_PATH.fullmatch(parent):  # on Windows, torch's builder compiles
        with _directory_in(parent) as directory:
            yield directory
        return
    system = _system_directory(parent)
    if _EXPANDED_IN_QUOTES.search(parent):
        _warn_once(f"using {system} in place of {parent}, whose name nvcc's shell would expand")
        with _directory_in(system) as directory:
            yield directory
        return
    # The files still go where the user wants them, and the compilers reach them through a link.
    with _directory_in(parent) as directory, _directory_in(system) as links:
        link = os.path.join(links, "tmp")
        os.symlink(directory, link)
        yield link


@contextlib.contextmanager
def _directory_in(parent: str) -> Iterator[str]:
    directory = make_directory(parent)
    _owners[directory] = os.getpid()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        del _owners[directory]


def _system_directory(refused: str) -> str:
    """Return a writable system temporary directory, to use in place of `refused`."""
    for directory in _SYSTEM_DIRECTORIES:
        if os.access(directory, os.W_OK | os.X_OK):
            return os.path.realpath(directory)
    raise BuildError(
        f"nvcc can't take the name of the temporary directory {refused}, and /tmp can't be written",
        fix="set TMPDIR to a directory whose path has only letters, digits and / . _ + - @",
    )


@functools.cache
def _warn_once(message: str) -> None:
    write_message(f"cuda-build-ext: warning: {message}\n")


def live_directories() -> list[str]:
    """Return the temporary directories that this process is using."""
    return [directory for directory, owner in _owners.copy().items() if owner == os.getpid()]


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a new file to fill, and rename it to `path` if the block succeeds.

    Other processes see the old file or the new one, and never a part. The umask applies to `mode`.
    """
    staged = path.with_name(f".{os.urandom(8).hex()}.part")
    os.close(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
    try:
        yield staged
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    """Write a small file that other processes may be reading. An unchanged one isn't touched."""
    if path.is_file() and path.read_bytes() == data:
        return
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as staged:
        staged.write_bytes(data)


def publish(source: str, destination: str) -> None:
    """Copy a library into place atomically. Overwriting it would crash processes that use it."""
    path = Path(destination).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as staged:
        shutil.copyfile(source, staged)
        staged.chmod(0o755)


def relative_path(path: str | os.PathLike[str]) -> str:
    """Return a path from the current directory. One on another drive of Windows stays absolute."""
    full = os.path.abspath(path)
    if os.path.splitdrive(full)[0].lower() != os.path.splitdrive(os.getcwd())[0].lower():
        return full
    return os.path.relpath(full)


def file_digest(path: str | os.PathLike[str]) -> str:
    """Return the SHA-256 of a file's contents."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def make_directory(parent: str) -> str:
    """Make a directory that is named after this process, and remove those of dead processes."""
    import psutil  # not at the top: workers import this module with only the standard library

    prefix = _prefix()
    for directory in Path(parent).glob(f"{prefix}[0-9]*-*"):
        with contextlib.suppress(OSError, ValueError):
            owner = directory.name.removeprefix(prefix).partition("-")[0]
            if _is_ours(directory) and not psutil.pid_exists(int(owner)):
                shutil.rmtree(directory, ignore_errors=True)
    return tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=parent)


def _is_ours(directory: Path) -> bool:
    """Return whether this user owns a directory. On Windows, each user has their own `TEMP`."""
    return not hasattr(os, "getuid") or directory.lstat().st_uid == os.getuid()


def _prefix() -> str:
    """Return the start of a temporary directory's name.

    It identifies this boot and PID namespace, because a process id means nothing outside them.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"cuda-build-ext-{boot}-{os.stat('/proc/self/ns/pid').st_ino}-"
    except OSError:
        return f"cuda-build-ext-{zlib.crc32(os.fsencode(platform.node()))}-"
