"""Check that a cache folder is fit to load code from, and make one when none is."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from pathlib import Path

from .store import FORMAT


def unsafe_reason(folder: str) -> str | None:
    """Say how another user could put code into this cache, if one could."""
    top = Path(os.path.realpath(folder))
    for path in (top / FORMAT, top, *top.parents):
        try:
            status = path.stat()
        except OSError:
            continue
        if status.st_uid not in (0, os.geteuid()):
            return f"{path} belongs to another user"
        # In a sticky folder such as /tmp, nobody can replace what we have made there.
        is_protected = status.st_mode & stat.S_ISVTX and path in top.parents
        is_shared = status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid)
        if (status.st_mode & stat.S_IWOTH or is_shared) and not is_protected:
            return f"other users can write to {path}"
    return None


def _is_private_group(group_id: int) -> bool:
    """Whether the group has no other member.

    Many systems give each user a group of their own, and make their files writable by it.
    """
    import grp
    import pwd

    with contextlib.suppress(KeyError):
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid()).pw_name
        return group.gr_name in (user, "root") and set(group.gr_mem) <= {user}
    return False


def allows_running(path: str | Path) -> bool:
    """Whether code can be run from here, which a `noexec` mount forbids."""
    try:
        return not os.statvfs(path).f_flag & os.ST_NOEXEC
    except OSError:
        return True  # whatever uses the path will name what is wrong with it


def private_folder() -> str:
    """A folder that lasts as long as this process, for when no cache can be used."""
    return _private_folder(os.getpid())


@functools.cache
def _private_folder(owner: int) -> str:
    import atexit
    import shutil
    import subprocess
    import tempfile

    from .temporary import make_folder

    usual = tempfile.gettempdir()
    usable = (path for path in (usual, "/tmp", "/var/tmp", "/dev/shm") if os.access(path, os.W_OK))
    parent = next(filter(allows_running, usable), usual)
    folder = make_folder(parent)
    # No handler runs after SIGKILL or os._exit. So a shell waits in the background for the end of a
    # pipe that this process and its forks keep open.
    waits, _stays_open = os.pipe()
    with contextlib.suppress(OSError), open(waits, "rb") as stdin:
        script = 'exec 3<&0; (read _ <&3; command -p rm -rf -- "$0") &'
        quiet = subprocess.DEVNULL
        shell = ["/bin/sh", "-c", script, folder]
        subprocess.call(shell, stdin=stdin, stdout=quiet, stderr=quiet, start_new_session=True)

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a forked child inherits this handler
            shutil.rmtree(folder, ignore_errors=True)

    return folder
