"""Check that a cache directory is fit to load code from, and make one when none is."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from dataclasses import replace
from pathlib import Path

from .._files import make_directory, publish
from .._settings import Settings
from .store import FORMAT


def without_unsafe_cache(settings: Settings) -> tuple[Settings, str | None]:
    """Turn the cache off if its directory is unsafe. Return the settings, and any warning."""
    if settings.cache and settings.cache_dir:
        warning = unsafe_cache_warning(settings.cache_dir, settings)
        if warning is not None:
            return replace(settings, cache=False), warning
    return settings, None


def unsafe_cache_warning(directory: str, settings: Settings) -> str | None:
    """Return a warning if a cache directory must not be used, because another user can write to it.

    No kind of entry is harmless. Pickles run code in the build, compiler flags can name a plugin,
    and objects run in every process that loads the library.
    """
    reason = None if settings.trust_cache else unsafe_reason(directory)
    if reason is None:
        return None
    return (
        f"not using {directory}, as {reason}; "
        "if you trust its writers, export CUDA_BUILD_EXT_TRUST_CACHE=1"
    )


def unsafe_reason(directory: str) -> str | None:
    """Say how another user could put code into this cache, if one could.

    If the path is missing from a directory such as /tmp, it is made, so that nobody else can make
    it after this check.
    """
    if os.name != "posix":  # modes and owners mean nothing there, and torch's builder compiles
        return None
    top = Path(os.path.realpath(directory))
    is_in_shared_directory = False
    for path in (*reversed(top.parents), top, top / FORMAT, *_subdirectories(top / FORMAT)):
        if is_in_shared_directory:
            with contextlib.suppress(OSError):
                path.mkdir(mode=0o755)
        try:
            status = path.stat()
        except OSError:
            continue
        if status.st_uid not in (0, os.geteuid()):
            return f"{path} belongs to another user"
        is_in_shared_directory = _others_can_write(status)
        # In a sticky directory such as /tmp, nobody can replace what we have made there.
        is_protected = status.st_mode & stat.S_ISVTX and path in top.parents
        if is_in_shared_directory and not is_protected:
            return f"other users can write to {path}"
    return None


def _subdirectories(directory: Path) -> list[Path]:
    """List the directory of each kind of entry. One stays open after a `chmod` without `-R`."""
    try:
        return sorted(directory.iterdir())
    except OSError:
        return []


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_private_group(status.st_gid)


def _is_private_group(group_id: int) -> bool:
    """Return whether the group has no other member.

    Many systems give each user a group of their own, and make their files writable by it.
    """
    import grp
    import pwd

    with contextlib.suppress(KeyError):
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid()).pw_name
        return group.gr_name in (user, "root") and set(group.gr_mem) <= {user}
    return False


def allows_running(path: str | Path) -> bool:
    """Return whether code can be run from here, which a `noexec` mount forbids."""
    try:
        return os.name == "nt" or not os.statvfs(path).f_flag & os.ST_NOEXEC
    except OSError:
        return True  # whatever uses the path will name what is wrong with it


def private_directory() -> str:
    """Return a directory that lasts as long as this process, for when no cache can be used."""
    return _private_directory(os.getpid())


def private_copy(source: Path, library: Path) -> Path:
    """Copy `source` into this process's own directory, under the digest and name of `library`."""
    private = Path(private_directory(), library.parent.name, library.name)
    if not private.exists():
        publish(str(source), str(private))
    return private


@functools.cache
def _private_directory(owner: int) -> str:
    """Make the private directory of one process. A forked child has another `owner`."""
    # Not at the top: a warm JIT load imports this module.
    import atexit
    import shutil
    import subprocess
    import tempfile

    usual = tempfile.gettempdir()
    usable = (path for path in (usual, "/tmp", "/var/tmp", "/dev/shm") if os.access(path, os.W_OK))
    directory = make_directory(next(filter(allows_running, usable), usual))

    # No handler runs after SIGKILL or os._exit. So a shell waits in the background for the end of a
    # pipe that this process and its forks keep open.
    read_end, _never_closed = os.pipe()
    script = 'exec 3<&0; (read _ <&3; command -p rm -rf -- "$0") &'
    with contextlib.suppress(OSError), open(read_end, "rb") as stdin:
        subprocess.call(
            ["/bin/sh", "-c", script, directory],
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a forked child inherits this handler
            shutil.rmtree(directory, ignore_errors=True)

    return directory
