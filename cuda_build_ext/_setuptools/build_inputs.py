"""Collect the files, directories and environment variables that an editable build read.

They go into the build's record, in the form that `_resources/source_check.py` checks on import.
"""

from __future__ import annotations

import ast
import glob
import os
import re
import sysconfig
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from setuptools import Extension

from .._build.context import BuildContext
from .._cache.manifest import Files, Manifest
from .._cache.source_scan import scan_code
from .._cache.store import FileHashes, Store, is_settled
from .._environment import READ_BY_COMPILERS
from .._isolation import isolated_root
from .._plan.commands import ExtensionPlan
from .._resources.source_check import (
    DIRECTORY,
    SESSION_VARIABLES,
    checksum,
    digest,
    has_stem,
    listing,
    matches,
    signature,
)
from .._settings import Settings, variable_of
from .._settings.tables import key_names
from .._toolchain.view_paths import without_view
from . import source_files
from .reads import Reads
from .source_files import is_installed

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".pyx")
_SHARED_LIBRARY = re.compile(r"\.so[\d.]*$")
_COMPILER_DIRECTORY = re.compile(r"/include/(?:[^/]+/)?c\+\+/|/lib(?:64|exec)?/(?:gcc|clang)/")
_EDITED = "edited during the build"  # it takes the place of a digest, so that no file matches it

# We, setuptools and torch's builder choose tools, flags and architectures by these variables.
_READ_BY_BUILDERS = """
    PATH CC CXX CPP AR CFLAGS CXXFLAGS CPPFLAGS LDFLAGS LDSHARED LDCXXSHARED
    CUDA_HOME CUDA_PATH CUDACXX CUDA_INC_PATH CUDNN_HOME CUDNN_PATH PYTORCH_NVCC
    NVCC_CCBIN NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS ROCM_HOME ROCM_PATH PYTORCH_ROCM_ARCH
    TORCH_CUDA_ARCH_LIST FORCE_CUDA CUDA_VISIBLE_DEVICES
""".split()
# These settings are for one build or one installer, so a rebuild must not repeat them.
ONE_OFF_SETTINGS = tuple("resources ptx sass timeline report prebuilt torch-python skip".split())
# These settings change no binary. If the last build didn't set one, the importing shell may.
_MACHINE_SETTINGS = ("cache", "cache-dir", "cache-size", "launcher", "launcher-timeout")
_SWITCH = re.compile(r"(?i)\d{0,5}|on|off|true|false|yes|no")
_SECRET_NAME = re.compile(r"(?i)TOKEN|SECRET|PASSW|CREDENTIAL|(API|_)KEY|(^|_)(AUTH|PASS|PAT)(_|$)")
_PASSWORD_IN_URL = re.compile(r"://[^/\s]+@")
# A stem is the start of a variable's name, such as the DEMO of the string "DEMO_".
_STEM = re.compile(r"\^?([A-Z][A-Z0-9_]*[A-Z0-9])(?![a-z ])")


class BuildInputs:
    """The files that are inputs of any extension that one run of setup.py builds."""

    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.manifest = Manifest()
        self._matched_before: dict[str, list[str]] = {}
        self._toolchain_paths: set[str] = set()

    def before_compiling(self) -> None:
        """Remember what the globs match, to notice a source that appears during the compile."""
        for pattern in map(_relative_pattern, list(self.reads.globs)):
            self._matched_before.setdefault(pattern, matches(os.getcwd(), pattern))

    def add(
        self,
        extension: Extension,
        plan: ExtensionPlan | None,
        manifests: Sequence[Manifest] | None,
        context: BuildContext,
        started_ns: int,
    ) -> None:
        """Add the inputs of one extension, whose compile began at the time `started_ns`.

        If the cache made no manifests, the extension's sources are scanned instead.
        """
        if plan:
            self._toolchain_paths.update(plan.link.linker.executables)
            for command in plan.compiles:
                self._toolchain_paths.update(command.compiler.executables)
        if plan and plan.toolkit:
            toolkit = plan.toolkit
            self._toolchain_paths.update(
                toolkit.executables, toolkit.include_dirs, toolkit.system_include_dirs
            )
        if self.reads.has_run_programs:  # a child process may have listed the sources
            for source in map(Path, extension.sources):
                self.reads.globs.add(f"{glob.escape(str(source.parent))}/*{source.suffix}")
        for manifest in manifests or [self._scan(extension, plan, context, started_ns)]:
            self.manifest.update(manifest)
        # Cython's sources, and those that a subclass turns into C++, are in no manifest.
        for path in map(str, (*extension.sources, *extension.depends)):
            if path not in self.manifest.contents and os.path.isfile(path):
                self.manifest.contents[path] = self._digest_as_compiled(path, started_ns)

    def _scan(
        self,
        extension: Extension,
        plan: ExtensionPlan | None,
        context: BuildContext,
        started_ns: int,
    ) -> Manifest:
        """Make a manifest without running a compiler. It errs towards too many files."""
        flags = _flags_from_everywhere(extension, plan, context)
        manifest = Manifest()
        files = Files(os.getcwd(), FileHashes(Store(os.devnull)))
        every_name = set()
        for path in source_files.possible_inputs(extension, flags):
            manifest.contents[path] = self._digest_as_compiled(path, started_ns)
            if not (path.endswith((".a", ".o")) or _SHARED_LIBRARY.search(path)):
                scan = scan_code(Path(path).read_bytes())
                names = {name[1:-1] for name in scan.includes | scan.probes}
                files.record_search(manifest, os.path.dirname(path), names)
                every_name |= names
        for directory in source_files.include_directories(extension, flags):
            if not is_installed(directory):
                files.record_search(manifest, directory, every_name)
        return manifest

    def _digest_as_compiled(self, path: str, started_ns: int) -> str:
        """Return a file's digest, or `_EDITED` if the compiler may have seen other contents."""
        contents = digest(path)
        if contents is None:
            return _EDITED
        is_generated = os.path.abspath(path) in map(os.path.abspath, list(self.reads.written))
        is_edited = os.stat(path).st_ctime_ns > started_ns and not is_generated
        return _EDITED if is_edited else contents

    def for_record(
        self, context: BuildContext, outputs: Iterable[str], temporary: Iterable[str]
    ) -> dict[str, Any]:
        """Return the part of the record that is about files.

        The build wrote the paths in `outputs`, and the paths in `temporary` won't outlast it.
        """
        outputs = {os.path.abspath(path) for path in outputs}
        ignored = _IgnoredPaths(context, [*self._toolchain_paths, *outputs, *temporary])
        files: dict[str, list[Any]] = {}
        installed: dict[str, list[Any]] = {}
        for path, as_read in {**self._read_by_project(), **self.manifest.contents}.items():
            # A shared library's code is not copied into the extension, so it can't be outdated.
            if path not in ignored and not _SHARED_LIBRARY.search(path):
                group = installed if is_installed(path) else files
                group[_relative(path)] = _state(path, as_read)
        globs = {
            pattern: self._matched(pattern, files)
            for pattern in map(_relative_pattern, self.reads.globs)
            if pattern not in ignored and not is_installed(pattern)
        }
        return {
            "files": files,
            "installed": installed,
            "exists": self._existence(ignored),
            "absent": self._absent(ignored, outputs),
            "globs": globs,
        }

    def _read_by_project(self) -> dict[str, str | None]:
        """Return the digests of the files that setup.py read.

        A file that setup.py also wrote gets the digest that it has now.
        """
        written = set(map(os.path.abspath, self.reads.written))
        contents = {}
        for path, as_read in self.reads.files.items():
            # setup.py may have tried the compiler in a temporary directory, and deleted that.
            is_outside = os.path.isabs(_relative(path))
            is_deleted = as_read is not None and not os.path.exists(path)
            if not is_installed(path) and not (is_outside and is_deleted):
                contents[path] = digest(path) if os.path.abspath(path) in written else as_read
        return contents

    def _existence(self, ignored: _IgnoredPaths) -> dict[str, bool]:
        """Map each path that setup.py or a compiler looked for to whether it existed."""
        exists = {path: os.path.exists(path) for path in self.reads.probed}
        for path, was_file in self.manifest.is_file.items():
            if not os.path.isdir(path):
                exists[path] = was_file
        return {
            _relative(path): existed
            for path, existed in exists.items()
            if path not in ignored and not is_installed(path)
        }

    def _absent(self, ignored: _IgnoredPaths, outputs: Iterable[str]) -> dict[str, list[Any]]:
        """Map each searched directory to its stat signature and the names that it must not get."""
        missing: dict[str, set[str]] = {}
        for directory, names in self.manifest.absent.items():
            if directory not in ignored:
                missing.setdefault(_relative(directory), set()).update(names)
        for directory, name in map(os.path.split, outputs):
            missing.get(_relative(directory), set()).discard(name.lower())
        absent = {}
        for directory, forbidden in missing.items():
            known = _settled_signature(directory)
            if not listing(directory).isdisjoint(forbidden):
                known = []  # a name has appeared already, so an import must list the directory
            absent[directory] = [known, sorted(forbidden)]
        return absent

    def _matched(self, pattern: str, inputs: Container[str]) -> list[str]:
        """List a glob's matches, except for sources that appeared too late to be compiled."""
        now = matches(os.getcwd(), pattern)
        new = set(now).difference(self._matched_before.get(pattern, now))
        too_late = {
            path
            for path in new
            if path.endswith(_SOURCE_SUFFIXES) and _relative(path) not in inputs
        }
        return [path for path in now if path not in too_late]


def _flags_from_everywhere(
    extension: Extension, plan: ExtensionPlan | None, context: BuildContext
) -> list[str]:
    """List the flags that the extension, the variables, the plan and any response files give."""
    flags = [*source_files.all_flags(extension), *map(str, extension.extra_link_args)]
    for name in ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "NVCC_APPEND_FLAGS"):
        flags += context.environment.arguments(name)
    for name in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
        directories = (context.environment.get(name) or "").split(os.pathsep)
        flags += [f"-I{directory}" for directory in directories if directory]
    if plan:
        for command in plan.compiles:
            flags += (*command.flags, *command.verbatim_flags)
    return source_files.with_response_files(flags)


class _IgnoredPaths:
    """The paths that aren't watched: torch's, Python's, the cache's and those in `more`."""

    def __init__(self, context: BuildContext, more: Iterable[str]) -> None:
        this_package = str(Path(__file__).parents[1])
        directories = [this_package, DIRECTORY, ".git", "/proc", "/sys", "/dev", *more]
        directories += filter(None, (context.settings.cache_dir, isolated_root()))
        directories.append(sysconfig.get_path("include"))
        torch = context.framework
        if torch:
            directories += [torch.root, *torch.own_header_dirs, *torch.cuda_include_dirs]
        spellings = {*map(os.path.abspath, directories), *map(os.path.realpath, directories)}
        prefixes = [f"{path}/" for path in spellings]
        # The project itself may lie in one of those directories, such as the cache's.
        project = os.path.join(os.getcwd(), "")
        self._prefixes = tuple(prefix for prefix in prefixes if not project.startswith(prefix))

    def __contains__(self, path: str) -> bool:
        full = os.path.join(os.path.abspath(path), "")
        if full.startswith(self._prefixes):
            return True
        # Only the relative path counts, because the project's own may look like a compiler's.
        relative = os.path.relpath(full)
        return relative.startswith("../") and _COMPILER_DIRECTORY.search(f"{relative}/") is not None


def _state(path: str, contents: str | None) -> list[Any]:
    """Return a file's stat signature and digest. The signature is empty unless it is reliable."""
    known = _settled_signature(path)
    return [known if known and digest(path) == contents else [], contents]


def _settled_signature(path: str) -> list[int]:
    """Return a file's stat signature, unless the file changed a moment ago.

    Such a file could change again within the clock's resolution, and keep its signature.
    """
    known = signature(path)
    return known if known and is_settled(known[-1]) else []


def _relative(path: str) -> str:
    """Make a path inside the project relative, so that the project can be moved."""
    inside = os.path.join(path, "").removeprefix(os.path.join(os.getcwd(), ""))
    if os.pardir in inside.split("/"):  # after a link, `..` can't simply be dropped
        return inside.rstrip("/")
    return os.path.normpath(inside)


def _relative_pattern(pattern: str) -> str:
    return pattern.removeprefix(os.path.join(glob.escape(os.getcwd()), ""))


def choose_variables(
    initial: Mapping[str, str], reads: Reads, configuration: str
) -> dict[str, Any]:
    """Return the part of the record that says which variables a rebuild must have.

    `initial` has the variables from before setup.py ran. `configuration` is the text of the
    extensions' flags and file names. A value that may be a secret is withheld: the record gets
    only its checksum.
    """
    settings = [name for name in key_names(Settings) if name not in ONE_OFF_SETTINGS]
    read = {*_READ_BY_BUILDERS, *READ_BY_COMPILERS, *map(variable_of, settings), *reads.variables}
    unset = {*read, *map(variable_of, ONE_OFF_SETTINGS)}
    unset -= {*map(variable_of, _MACHINE_SETTINGS)}
    # A copy of `os.environ` is a plain dictionary, whose use can't be traced. The string literals
    # in the project's code show which names or stems the code may look for.
    strings = _strings_in(reads.files) if reads.has_listed_variables else set()
    stems = {found[1] for found in map(_STEM.match, strings) if found}
    stored, withheld = {}, {}
    for name, value in initial.items():
        may_be_read = name in strings or has_stem(name, stems)
        if SESSION_VARIABLES.fullmatch(name) or not (name in read or may_be_read):
            continue
        lasting = _without_build_environment(without_view(value))
        if value and not lasting:
            unset.discard(name)  # the installer set it, as uv does VIRTUAL_ENV
        elif _may_store(name, value, is_used=name in read or value in configuration):
            stored[name] = lasting
        else:
            withheld[name] = checksum(value)
    return {
        "variables": stored,
        "withheld": withheld,
        "unset": sorted(unset - stored.keys() - withheld.keys()),
        "stems": sorted(stems),
    }


def _may_store(name: str, value: str, *, is_used: bool) -> bool:
    """Return whether a value is a mere switch, or was surely used and looks like no credential."""
    if _SWITCH.fullmatch(value):
        return True
    return is_used and not (_SECRET_NAME.search(name) or _PASSWORD_IN_URL.search(value))


def _without_build_environment(value: str) -> str:
    """Remove an isolated build's directories, which won't last, from a list of paths."""
    root = isolated_root()
    if root is None:
        return value
    return os.pathsep.join(path for path in value.split(os.pathsep) if not path.startswith(root))


def _strings_in(paths: Iterable[str]) -> set[str]:
    """Return the string literals of those files that are Python code."""
    strings = set()
    for path in paths:
        if not path.endswith(".py"):
            continue
        try:
            tree = ast.parse(Path(path).read_bytes())
        except (OSError, SyntaxError, ValueError):  # the project read the file as data
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings.add(node.value)
    return strings
