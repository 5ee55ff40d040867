"""Measure the CPUs and memory that this process may use, within any container's limits."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .._process import read_text


@dataclass(frozen=True)
class Resources:
    """The CPUs and memory that are free for a build."""

    cpus: int
    memory: int  # bytes that a build may still take


_CONTROLLERS = frozenset({"cpu", "memory"})
# A line of mountinfo: the mount's root, its directory, the file system's type and its options.
_CGROUP_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .*- (cgroup2?) \S+ (\S+)$", re.MULTILINE)


def available(system_root: Path = Path("/")) -> Resources:
    """Measure the usable CPUs and the free memory, within the limits of our cgroups."""
    import psutil  # not at the top: workers import this module with only the standard library

    return _within_limits(int(psutil.virtual_memory().available), system_root)


def available_on_linux() -> Resources:
    """Measure the same with only the standard library, as a deferred kernel's first use must."""
    free = re.search(r"^MemAvailable: +(\d+) kB", read_text(Path("/proc/meminfo")), re.MULTILINE)
    return _within_limits(1024 * int(free[1]) if free else 0, Path("/"))


def _within_limits(memory: int, system_root: Path) -> Resources:
    cpus = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cpus = len(os.sched_getaffinity(0))
    for directory in _cgroup_directories(system_root):
        cpus = min(cpus, _cpu_limit(directory) or cpus)
        room = _memory_room(directory)
        if room is not None:
            memory = min(memory, room)
    return Resources(cpus, memory)


def cpu_identity() -> str:
    """Describe the CPU as far as `-march=native` depends on it."""
    first_cpu = read_text(Path("/proc/cpuinfo")).split("\n\n")[0]
    stable = r"^(?:vendor_id|cpu family|model|cache size|flags|Features|CPU \w+).*$"
    return "\n".join(re.findall(stable, first_cpu, re.MULTILINE)) or os.uname().nodename


class _Mount(NamedTuple):
    """A mounted cgroup hierarchy."""

    directory: Path
    controllers: frozenset[str]  # empty for cgroup v2
    top: PurePosixPath  # the cgroup that `directory` shows


def _cgroup_directories(system_root: Path) -> Iterator[Path]:
    """Yield our cgroups and their ancestors, since a limit on any of them applies to us."""
    for line in read_text(system_root / "proc/self/cgroup").splitlines():
        _, names, path = line.split(":", 2)
        controllers = _CONTROLLERS.intersection(names.split(","))
        if names and not controllers:
            continue
        for mount in _mounts(system_root):
            if mount.controllers == controllers:
                own = PurePosixPath(path)
                # In a container the path may be the host's, and only the mount's top exists.
                own = own.relative_to(mount.top if own.is_relative_to(mount.top) else "/")
                yield from (mount.directory / group for group in (own, *own.parents))


@functools.cache  # a build asks ten times a second, and a host may have thousands of mounts
def _mounts(system_root: Path) -> list[_Mount]:
    """List the hierarchies that can limit CPUs or memory.

    A directory's name doesn't follow from /proc/self/cgroup: RHEL 7 mounts `cpuacct,cpu` at
    `cpu,cpuacct`. If the kernel lists no mount, as in a chroot, the usual places are taken.
    """
    mounts = []
    listing = read_text(system_root / "proc/self/mountinfo")
    for top, directory, kind, options in _CGROUP_MOUNT.findall(listing):
        controllers = _CONTROLLERS.intersection(options.split(","))
        if controllers or kind == "cgroup2":
            mounts.append(
                _Mount(system_root / directory.lstrip("/"), controllers, PurePosixPath(top))
            )
    if mounts:
        return mounts
    usual = system_root / "sys/fs/cgroup"
    mounts.append(_Mount(usual, frozenset(), PurePosixPath("/")))
    for directory in usual.glob("*"):
        controllers = _CONTROLLERS.intersection(directory.name.split(","))
        if controllers:
            mounts.append(_Mount(directory, controllers, PurePosixPath("/")))
    return mounts


def _cpu_limit(directory: Path) -> int | None:
    """Return a cgroup's CPU quota, rounded up, under cgroup v2 or v1."""
    numbers = read_text(directory / "cpu.max").split()
    if not numbers:
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        numbers = [read_text(directory / name).strip() for name in names]
    if len(numbers) == 2 and all(number.isdigit() and int(number) for number in numbers):
        quota, period = map(int, numbers)
        return math.ceil(quota / period)
    return None


def _memory_room(directory: Path) -> int | None:
    """Return the bytes left under a cgroup's memory limit, or None if it has none."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    texts = [read_text(directory / name).strip() for name in names]
    limits = [int(text) for text in texts if text.isdigit()]
    if not limits:
        return None
    usage = read_text(directory / "memory.current") or read_text(
        directory / "memory.usage_in_bytes"
    )
    # The page cache is counted as used, but the kernel gives it up on demand.
    used = max(0, int(usage.strip() or 0) - _page_cache(directory))
    return max(0, min(limits) - used)


def _page_cache(directory: Path) -> int:
    """Return the bytes of a cgroup's page cache. Under cgroup v1, `total_` adds its children."""
    text = read_text(directory / "memory.stat")
    statistics = dict(re.findall(r"^(\w+) (\d+)$", text, re.MULTILINE))
    return sum(
        int(statistics.get(f"total_{name}", statistics.get(name, 0)))
        for name in ("active_file", "inactive_file")
    )
