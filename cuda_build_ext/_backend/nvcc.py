"""Fetch NVIDIA's compiler wheels for an isolated build that finds no toolkit, and cache them.

A build environment has a new path each time, and is deleted afterwards. So its nvcc is copied into
the cache, where later builds and compile_commands.json find it.

A build finds the copy through the `fetched_sites` of its context.
"""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from .._build.context import BuildContext
from .._cache import permissions
from .._cache.store import Store, digest_of
from .._errors import BuildError
from .._files import make_directory
from .._isolation import FETCHED_DIRECTORY, is_isolated
from .._settings import Settings
from .._toolchain.mixed_toolkit import mixed_releases
from .._toolchain.toolkit_choice import compiler_wheels, install_command
from .._toolchain.toolkits import Toolkit
from .._version import Version
from .installer import Installer
from .target_environment import installer_environment

_FIRST_CUDA_WITH_NVCC_WHEELS = 13
_COMPILER_PACKAGES = (
    "nvidia-cuda-nvcc",
    "nvidia-cuda-cccl",
    "nvidia-cuda-crt",
    "nvidia-cuda-runtime",
    "nvidia-nvvm",
)


def missing_version(context: BuildContext) -> Version | None:
    """Return the version of the compiler wheels, if no toolkit fits and those wheels would."""
    settings = context.settings
    wanted = context.framework.cuda if context.framework else None
    if wanted is None or wanted.major < _FIRST_CUDA_WITH_NVCC_WHEELS:
        return None
    if settings.skip or settings.cpu_only:
        return None
    try:
        found = context.toolkit_chooser.choose()
    except BuildError:  # the build itself will report a wrong CUDA_HOME
        return None
    minimum = settings.min_cuda or Version(0)
    if isinstance(found, Toolkit) and found.release.major == wanted.major:
        is_whole = mixed_releases(found, context.framework) is None
        is_close_enough = found.release == wanted or not settings.strict
        if found.release >= minimum and is_whole and is_close_enough:
            return None
    needed = max(wanted, minimum)
    if context.users_toolkit is not None or needed.major != wanted.major:
        return None
    return needed


def version_of_wheels(context: BuildContext) -> Version | None:
    """Return the version of the compiler wheels, if the build will use them and torch allows it."""
    missing = missing_version(context)
    if missing or context.framework is None:
        return missing
    found = context.toolkit_chooser.choose()
    if isinstance(found, Toolkit) and found.release == context.framework.cuda:
        if Path(os.path.realpath(found.executables[0])).match("nvidia/cu*/bin/*"):
            return found.release
    return None


def use_cached(context: BuildContext) -> BuildContext:
    """Return a context that finds a cached nvcc, in place of a missing or a temporary one."""
    cache = _cache_directory(context.settings)
    if cache is None or context.framework is None or context.settings.skip:
        return context
    version = missing_version(context)
    if version:
        return _searching_first(sorted(cache.glob(f"cuda-{version}-*")), context)
    copies = []
    for toolkit in context.installed_toolkits:
        if isinstance(toolkit, Toolkit) and is_isolated(Path(toolkit.root).parts):
            copy = _copy_into_cache(toolkit, cache)
            if copy:
                copies.append(copy)
    return _searching_first(copies, context)


def _searching_first(sites: Sequence[Path], context: BuildContext) -> BuildContext:
    """Return a context that prefers the toolkits in these directories to equally good ones."""
    return replace(context, fetched_sites=(*map(str, sites), *context.fetched_sites))


def fetch(context: BuildContext, installer: Installer, build_site: Path) -> BuildContext:
    """Have the installer fetch the compiler wheels now if they are missing. Return a new context.

    An installer asks for requirements only once. If torch was one of them, it wasn't known then
    which version of nvcc would fit.
    """
    version = missing_version(context)
    if version is None:
        return context
    # If they can't be cached, the installer's next hook still finds the wheels here.
    site = build_site / "compiler-wheels"
    if not site.is_dir():
        why = f"no installed toolkit fits {context.framework}"
        installer.print_to_installer(f"fetching {compiler_wheels(version)}, as {why}")
        _install(version, site, installer)
    return use_cached(_searching_first([site], context))


def _install(version: Version, site: Path, installer: Installer) -> None:
    """Install the compiler wheels into a directory, from where the installer gets its packages."""
    arguments = ["install", "--no-user"]
    if installer.name == "uv":
        arguments = ["pip", "install", f"--python={sys.executable}"]
    elif not installer.name:
        target = installer_environment(installer)
        python = target.python if target else sys.executable
        installer = replace(installer, program=(python, "-m", "pip"))
    arguments += installer.build_requirement_arguments()
    arguments += [f"--target={site}", compiler_wheels(version)]
    installer.run(*arguments, failure="nvcc can't be fetched", fix=install_command(version))


def _cache_directory(settings: Settings) -> Path | None:
    """Return the directory for the copies. None if the cache is off, or can't run a compiler."""
    if not settings.cache or settings.cache_dir is None:
        return None
    directory = Path(settings.cache_dir, FETCHED_DIRECTORY)
    is_usable = (
        re.fullmatch(r"[\w/.+@-]+", str(directory), re.ASCII)  # nvcc passes it through a shell
        and permissions.unsafe_reason(str(directory)) is None
        and Store(settings.cache_dir).prepare_directory(directory)
        and permissions.allows_running(directory)
    )
    return directory if is_usable else None


def _copy_into_cache(toolkit: Toolkit, cache: Path) -> Path | None:
    """Copy a toolkit's wheels, unless that is done. Return the copy, or None if that fails."""
    site = Path(toolkit.root).parent.parent
    packages = _nvidia_packages(site)
    files = []
    for package in packages:
        files += [str(file) for file in package.files or () if str(file).startswith("nvidia/")]
    if not files:
        return None
    digest = digest_of(sorted(f"{package.name} {package.version}" for package in packages))
    copy = cache / f"cuda-{toolkit.release}-{digest[:16]}"
    if not copy.is_dir():
        _copy_all_or_none(site, files, copy)
    return copy if copy.is_dir() else None


def _copy_all_or_none(source: Path, files: Sequence[str], destination: Path) -> None:
    staged = ""
    try:
        staged = make_directory(str(destination.parent))
        for name in files:
            Path(staged, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, Path(staged, name))
        shutil.copymode(destination.parent, staged)
        os.rename(staged, destination)
    except OSError:  # the disk is full, or another build was quicker
        shutil.rmtree(staged, ignore_errors=True)


def _nvidia_packages(site: Path) -> list[importlib.metadata.Distribution]:
    """List NVIDIA's packages in a directory, less the gigabytes of libraries that torch brings."""
    found = importlib.metadata.distributions(path=[str(site)])
    packages = {str(canonicalize_name(package.name)): package for package in found}
    prefixes = _COMPILER_PACKAGES if "torch" in packages else ("nvidia-",)
    return [package for name, package in packages.items() if name.startswith(prefixes)]
