"""Find the extensions that an `install` concerns, and check that they load and fit the GPUs."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import re
import site
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from importlib.metadata import Distribution
from pathlib import Path

from packaging.utils import canonicalize_name

from .._backend.installer import Installer
from .._binary import verdict
from .._binary.artifact import Artifact, Library, is_library
from .._binary.build_record import RECORD_FILE
from .._binary.loader import Loader
from .._build.context import BuildContext
from .._errors import BuildError
from .._process import read_text
from .._toolchain.architectures import Arch, canonical
from .direct_url import read_direct_url
from .install_archs import Coverage, Wanted

# The installed packages. A key is the path and the ctime of a package's RECORD file, so a package
# that is reinstalled gets a new key.
Snapshot = dict[tuple[str, int], Distribution]
_JIT_CALL = re.compile(r"(?:cpp_extension\.|(?<![\w.]))(?:load|load_inline|_jit_compile)\(")


@dataclass(frozen=True)
class PackageReport:
    """An installed package, its extensions, and the reasons why they can't load or run here."""

    distribution: Distribution
    libraries: dict[str, Library]  # those that use torch or have device code, by path
    errors: list[BuildError]  # these fail the command
    warnings: list[BuildError]
    was_built: bool  # by this command
    compiles_at_import: bool = False  # with torch's JIT loader

    @property
    def archs(self) -> dict[str, tuple[Arch, ...]]:
        """The architectures of each library's kernels, sorted."""
        archs = {}
        for path, library in self.libraries.items():
            sources = verdict.sources_with_kernels(library) or library.images
            archs[path] = canonical(image.arch for images in sources for image in images)
        return archs

    @property
    def needs_rebuild(self) -> bool:
        """Whether a build from source, on this machine, could fix the errors."""
        return bool(self.errors) and not self.was_built


def take_snapshot(installer: Installer) -> Snapshot:
    """List the packages in the directories that this command installs into."""
    importlib.invalidate_caches()
    snapshot: Snapshot = {}
    for directory in _install_directories(installer):
        for record in directory.absolute().glob("*.dist-info/RECORD"):
            key = (str(record), record.stat().st_ctime_ns)
            snapshot[key] = importlib.metadata.PathDistribution(record.parent)
    return snapshot


def _install_directories(installer: Installer) -> list[Path]:
    if not installer.has("--target", "--root", "--prefix"):
        directories = [Path(entry) for entry in sys.path]
        if installer.has("--user"):
            directories.append(Path(site.getusersitepackages()))
        return directories
    directories = [Path(installer.directory, target) for target in installer.values("--target")]
    # Given both, pip puts the prefix inside the root.
    for top in installer.values("--root") or installer.values("--prefix"):
        directories += Path(installer.directory, top).rglob("*-packages")
    return directories


def check_packages(
    installer: Installer,
    before: Snapshot,
    named: Collection[str],
    built: Collection[str],
    wanted: Wanted,
    context: BuildContext,
) -> list[PackageReport]:
    """Check each package that is new, or that the command names."""
    reports = []
    for key, distribution in take_snapshot(installer).items():
        if key in before and _name_in_path(key[0]) not in named:
            continue
        name = canonicalize_name(distribution.name or "")
        if name == "torch":
            continue
        report = check_package(distribution, name in built, wanted, context)
        if name not in named and name not in built:  # the user isn't answerable for a dependency
            report = replace(report, errors=[], warnings=report.errors + report.warnings)
        if name in named and not report.libraries:
            report = replace(report, compiles_at_import=compiles_at_import(distribution))
        if report.libraries or name in named:
            reports.append(report)
    return reports


def _name_in_path(record: str) -> str:
    """Return a package's name from its RECORD's path, which is quicker than from its metadata."""
    return canonicalize_name(Path(record).parent.stem.rpartition("-")[0])


def check_package(
    distribution: Distribution, was_built: bool, wanted: Wanted, context: BuildContext
) -> PackageReport:
    """Check that a package's extensions load, and have code for the wanted GPUs."""
    torch = context.framework
    artifact = _read_artifact(distribution.name, distribution)
    artifact.select(torch)
    extensions = {path: one for path, one in artifact.libraries.items() if _is_extension(one)}
    report = PackageReport(distribution, extensions, [], [], was_built)
    if not extensions:
        return report
    for problem in verdict.load_problems(artifact, torch, Loader(context.environment, torch)):
        # A machine that builds for others, as in `docker build`, rightly has no driver.
        (report.warnings if "libcuda.so" in problem.summary else report.errors).append(problem)
    for gap in Coverage(extensions, was_built, wanted, context).gaps():
        (report.errors if gap.is_error else report.warnings).append(gap.problem)
    return report


def compiles_at_import(distribution: Distribution) -> bool:
    """Return whether a package's own modules call torch's JIT loader."""
    for path in _files(distribution, lambda name: name.endswith(".py") and name != "setup.py"):
        text = read_text(path)
        if "cpp_extension" in text and _JIT_CALL.search(text):
            return True
    return False


def _read_artifact(name: str, distribution: Distribution) -> Artifact:
    artifact = Artifact(name)
    artifact.add_record(distribution.read_text(RECORD_FILE))
    for path in _files(distribution, is_library):
        with contextlib.suppress(BuildError, OSError):  # a .so file may be a linker script
            artifact.add(str(path))
    return artifact


def _is_extension(library: Library) -> bool:
    """Return whether a library uses torch or has device code."""
    return library.uses_torch or any(library.images)


def _files(distribution: Distribution, is_wanted: Callable[[str], bool]) -> Iterator[Path]:
    """Yield a package's files by their names, with those of an editable install's sources."""
    for file in distribution.files or ():
        if is_wanted(file.name):
            yield Path(str(file.locate()))
    origin = read_direct_url(distribution)
    if origin is None or origin.editable_directory is None:
        return
    for directory, subdirectories, names in os.walk(origin.editable_directory):
        subdirectories[:] = filter(_may_be_a_package, subdirectories)
        for name in filter(is_wanted, names):
            is_for_this_python = f".{sys.implementation.cache_tag}" in name
            if is_for_this_python or ".cpython-" not in name:
                yield Path(directory, name)


def _may_be_a_package(directory_name: str) -> bool:
    return directory_name.isidentifier() and directory_name not in ("build", "lib", "venv")


def source_requirement(distribution: Distribution) -> list[str]:
    """Return the installer's arguments that name the source of this release of a package."""
    origin = read_direct_url(distribution)
    if origin and origin.editable_directory:
        return ["--editable", origin.editable_directory]
    if origin and not origin.url.endswith(".whl"):
        return [f"{distribution.name} @ {origin.url}"]
    public_version = distribution.version.partition("+")[0]  # an sdist has no local label
    return [f"{distribution.name}=={public_version}"]
