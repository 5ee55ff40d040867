"""Remember the libraries that builds wrote, so that a later build can remove the outdated ones.

A file counts as ours only while it has the contents that we gave it. Nothing else is ever removed.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Collection, Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any, NamedTuple

from setuptools import Extension
from setuptools.discovery import find_package_path

from .._binary import import_check
from .._environment import RUN_VARIABLE, read_environment
from .._files import file_digest, publish, relative_path, write_atomically
from .._log import Reporter, reporter_for
from .._resources.source_check import DIRECTORY
from .._stderr_forwarding import stream_of_run
from .python_modules import PythonModules

_LIST_FILE = "cuda-build-ext-outputs.json"
# A script may call setup() once for each extension, and no call may undo the ones before it.
_written_by_this_process: set[str] = set()


class Output(NamedTuple):
    """A library that a build wrote."""

    module: str
    sha256: str
    script: str  # one directory may have several setup scripts, each with extensions of its own


class Outputs:
    """The list of libraries that is stored in one directory. Paths are relative to the project."""

    def __init__(self, directory: str, distribution: Any, reporter: Reporter) -> None:
        self._file = Path(directory, _LIST_FILE)
        # Under a build backend, setuptools takes the installer's own script for the setup script.
        is_direct = distribution.script_name and "setuptools.build_meta" not in sys.modules
        self._script = relative_path(distribution.script_name) if is_direct else "setup.py"
        self._reporter = reporter
        self._stored = self._read()
        self._listed = dict(self._stored)

    @classmethod
    def in_source_tree(cls, distribution: Any, reporter: Reporter) -> Outputs:
        """Return the list of the libraries that in-place and editable builds wrote."""
        return cls(DIRECTORY, distribution, reporter)

    def intact(self) -> dict[str, Output]:
        """Return the libraries that are still as this setup script's builds wrote them."""
        return {
            path: output
            for path, output in self._listed.items()
            if output.script == self._script and _has_digest(path, output.sha256)
        }

    def add(self, path: str, module: str) -> None:
        """Add a library that has just been written."""
        if os.path.isfile(path):
            self._listed[relative_path(path)] = Output(module, file_digest(path), self._script)
        _written_by_this_process.add(os.path.abspath(path))

    def remove_outdated(self, current: Mapping[str, str], under: str | None = None) -> None:
        """Remove the libraries that the project no longer builds, and their import checks.

        `current` gives the path of each module that the project has now. With `under`, only the
        libraries in that directory are removed.
        """
        wanted = {module: relative_path(path) for module, path in current.items()}
        for path, output in list(self._listed.items()):
            full = os.path.abspath(path)
            if under is not None and not Path(full).is_relative_to(os.path.abspath(under)):
                continue
            if output.script != self._script or full in _written_by_this_process:
                continue
            successor = wanted.get(output.module)
            if path in wanted.values() or (successor and _is_for_another_python(path, successor)):
                continue
            self._remove(path, output, wanted.values())
        for path in wanted.values():
            for other in _imported_in_place_of(path):
                self._reporter.warn(f"Python imports {other} in place of {path}; delete it")

    def save(self) -> None:
        """Write the list, if it has changed."""
        if self._listed == self._stored:
            return
        directory = self._file.parent
        listed = {path: output._asdict() for path, output in self._listed.items()}
        try:
            directory.mkdir(parents=True, exist_ok=True)
            if directory.name == DIRECTORY:
                (directory / ".gitignore").write_text("*\n", encoding="utf-8")
            write_atomically(self._file, f"{json.dumps(listed, indent=1)}\n".encode())
        except OSError as error:
            self._reporter.warn(f"outdated libraries won't be removed later: {error}")

    def _read(self) -> dict[str, Output]:
        try:
            stored = json.loads(self._file.read_text(encoding="utf-8"))
            return {path: Output(**fields) for path, fields in stored.items()}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            self._reporter.warn(f"{self._file} can't be read, so old libraries stay: {error}")
            return {}

    def _remove(self, path: str, output: Output, wanted: Collection[str]) -> None:
        """Remove a library, and also its import check unless a wanted library shares that."""
        del self._listed[path]
        if _has_digest(path, output.sha256) and not os.path.islink(path):
            os.unlink(path)
            self._reporter.notice(f"removed {path}, which an earlier build left")
        elif os.path.lexists(path):
            self._reporter.warn(f"{path} is no longer built, and stays because it was changed")
        if import_check.path_for(path) not in map(import_check.path_for, wanted):
            import_check.remove(path)


def _has_digest(path: str, sha256: str) -> bool:
    return os.path.isfile(path) and file_digest(path) == sha256


def package_directories(distribution: Any) -> dict[str, str]:
    """Map each package of a distribution to its directory."""
    package_dir = distribution.package_dir or {}
    packages = distribution.packages or ()
    return {name: find_package_path(name, package_dir, os.curdir) for name in packages}


def _split_suffix(path: str) -> tuple[str, str]:
    """Split `demo/_C.abi3.so` into `demo/_C` and `.abi3.so`."""
    directory, name = os.path.split(path)
    stem, dot, rest = name.partition(".")
    return os.path.join(directory, stem), dot + rest


def _is_for_another_python(path: str, successor: str) -> bool:
    """Return whether `path` is another Python's build of the same module, in the same place."""
    stem, suffix = _split_suffix(path)
    return stem == _split_suffix(successor)[0] and suffix not in (*EXTENSION_SUFFIXES, ".py")


def _imported_in_place_of(path: str) -> list[str]:
    """List the libraries beside this one that Python would find first."""
    stem, suffix = _split_suffix(path)
    if suffix not in EXTENSION_SUFFIXES or import_check.path_for(path).exists():
        return []
    earlier = EXTENSION_SUFFIXES[: EXTENSION_SUFFIXES.index(suffix)]
    return [stem + other for other in earlier if os.path.exists(stem + other)]


class LibraryFiles(PythonModules):
    """The part of `BuildExtension` that puts libraries in place, and removes the outdated ones."""

    def run(self) -> None:
        """Build, and then remove the libraries of earlier builds that are no longer wanted."""
        stream = stream_of_run(read_environment().get(RUN_VARIABLE))
        reporter = reporter_for(verbose=False, quiet=True, stream=stream)
        build: Any = self.get_finalized_command("build")
        in_build = Outputs(build.build_base, self.distribution, reporter)
        in_tree = Outputs.in_source_tree(self.distribution, reporter)
        try:
            super().run()
            self.drop_left_out()
            self.write_python_modules(in_place=False)
            for module in self.python_modules():
                if not self.editable_mode:
                    in_build.add(self.python_locations(module).built, module)
            self._remove_outdated(in_build, in_tree)
        finally:
            # A later build may ship what this one wrote, even if this one fails.
            if not self.editable_mode:  # an editable install's build directory is temporary
                for extension in self.extensions:
                    if extension.name in self.built:
                        module = self.get_ext_fullname(extension.name)
                        in_build.add(self._locations(extension)[0], module)
                in_build.save()

    def copy_file(self, infile: Any, outfile: Any, *args: Any, **kwargs: Any) -> Any:
        """Copy a library atomically, since a running process may have the old one loaded."""
        if not str(infile).endswith(".so") or os.path.isdir(outfile):
            return super().copy_file(infile, outfile, *args, **kwargs)
        publish(os.fspath(infile), os.fspath(outfile))
        return outfile, True

    def copy_extensions_to_source(self) -> None:
        """Copy the libraries in place, after removing earlier builds' import checks."""
        self.drop_left_out()
        self.write_python_modules(in_place=True)
        for extension in self.extensions:
            built, in_place = self._locations(extension)
            self._remove_import_check(in_place)
            if extension.optional and not os.path.exists(built):
                Path(in_place).unlink(missing_ok=True)
        super().copy_extensions_to_source()

    def copies_of(self, extension: Extension) -> list[str]:
        """List the paths at which a finished build has put this extension."""
        built, in_place = self._locations(extension)
        paths = [built, in_place] if self.inplace else [built]
        return [path for path in paths if os.path.exists(path)]

    def _remove_outdated(self, in_build: Outputs, in_tree: Outputs) -> None:
        built: dict[str, str] = {}
        in_place: dict[str, str] = {}
        # A subclass may build only some of the project's extensions, or add its own.
        for extension in (*(self.distribution.ext_modules or ()), *self.extensions):
            module = self.get_ext_fullname(extension.name)
            built[module], in_place[module] = self._locations(extension)
        for module in self.python_modules():
            built[module], in_place[module] = self.python_locations(module)
        # A pattern such as `*.so` in the package data copies in-place libraries too.
        for path, output in in_tree.intact().items():
            copy = os.path.join(self.build_lib, *output.module.split(".")[:-1], Path(path).name)
            if copy not in built.values() and _has_digest(copy, output.sha256):
                if not os.path.samefile(copy, path):
                    os.unlink(copy)
        in_build.remove_outdated(built, under=self.build_lib)
        if self.inplace:
            names = [self.get_ext_fullname(extension.name) for extension in self.extensions]
            for module in (*names, *self.python_modules()):
                in_tree.add(in_place[module], module)
            in_tree.remove_outdated(in_place)
            in_tree.save()
