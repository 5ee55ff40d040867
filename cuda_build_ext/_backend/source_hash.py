"""Hash what a wheel is built from: the files of the project's sdist, and the build's options.

The hash is the same on any machine, and for a checkout and its sdist. It leaves out what the build
record says for itself: torch, the toolkit and the architectures that the user asked for.

A build may also read files that the sdist lacks, such as headers above the project's directory.
The manifests of the build name those, and the wheel lists them beside the hashed files.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import FunctionType
from typing import Any

from setuptools import Extension, errors

from .._build.context import BuildContext
from .._cache.manifest import Manifest
from .._cache.store import digest_of
from .._errors import BuildError
from .._files import file_digest, relative_path
from .._settings import FLAG_SETTINGS
from .._setuptools import torch_changes
from .._setuptools.compiler_changes import is_from
from .._setuptools.extension import declaration_of
from .._setuptools.source_files import all_flags, is_installed, options_in
from .._setuptools.translate import package_include_dirs
from .._toolchain.compilers import split_command

SOURCES_FILE = "cuda-build-ext-sources.json"  # in `.dist-info`, beside the build record
_FORMAT = 1
_DIGEST_LENGTH = 32  # hexadecimal digits; a wheel stores one digest for each file of the sdist

_FLAG_VARIABLES = """
    CFLAGS CXXFLAGS CPPFLAGS LDFLAGS LDSHARED LDCXXSHARED NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS
    PYTORCH_NVCC SETUPTOOLS_EXT_SUFFIX
""".split()
_PATH_VARIABLES = "CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH CUDA_INC_PATH".split()
_COMMANDS = """
    build build_py build_clib build_ext build_scripts egg_info bdist_wheel
    install install_lib install_headers install_scripts install_data install_egg_info
""".split()
# The arguments of `setup()` that say which files go where in the wheel.
_LAYOUT = "package_dir py_modules ext_package entry_points data_files scripts headers".split()
# Commands from these packages read nothing that isn't hashed here.
_KNOWN_PACKAGES = {
    *"cuda_build_ext setuptools distutils wheel Cython setuptools_scm vcs_versioning".split(),
    "scikit_build_core",  # it wraps every project's commands; see `_check_commands` for its CMake
    *sys.stdlib_module_names,
}
_TEMPORARY_OPTIONS = ("build_base", "egg_base", "dist_dir", "dist_info_dir")


class UntrackedError(BuildError):
    """The build may depend on more than the sdist's files and the options."""


@dataclass(frozen=True)
class SourceHash:
    """The digests of a project's files and options. Its fields are stored under these names."""

    files: Mapping[str, str | None]  # by path; None for one that doesn't exist
    options: Mapping[str, str]  # by a name that a message can show
    # What the compiler and the linker read or looked for, beyond `files`. None if that is unknown.
    other_files: Mapping[str, str | None] | None = None
    absent: Mapping[str, Sequence[str]] = field(default_factory=dict)  # as in a `Manifest`

    @property
    def digest(self) -> str:
        """The `sources` of a build record."""
        return digest_of([sorted(self.files.items()), sorted(self.options.items())])

    def difference(self, other: SourceHash) -> str | None:
        """Name the first file or option in which `other` differs, if there is one."""
        for path in sorted({*self.files, *other.files}):
            change = _change(path, self.files.get(path), other.files.get(path))
            if change:
                return change
        for name in sorted({*self.options, *other.options}):
            if self.options.get(name) != other.options.get(name):
                return f"{name} differs"
        # Builds for two versions of torch may read different files, so only shared ones count.
        ours, theirs = self.other_files or {}, other.other_files or {}
        for path in sorted(ours.keys() & theirs.keys()):
            if ours[path] != theirs[path]:
                return _change(path, ours[path], theirs[path])
        return None

    def change_on_disk(self) -> str | None:
        """Name the first file that is no longer as it was recorded, if there is one."""
        for path, digest in {**self.files, **(self.other_files or {})}.items():
            change = _change(path, digest, _digest_of_file(path))
            if change:
                return change
        for directory, names in self.absent.items():
            if os.path.isdir(directory):
                for name in sorted(os.listdir(directory)):
                    if name.lower() in names:
                        return f"{os.path.normpath(os.path.join(directory, name))} is new"
        return None

    def joined_with(self, other: SourceHash) -> SourceHash:
        """Return the hash for a wheel that holds both builds, which must have no `difference`."""
        if self.other_files is None or other.other_files is None:
            return SourceHash(self.files, self.options)
        absent = {**self.absent}
        for directory, names in other.absent.items():
            absent[directory] = sorted({*names, *absent.get(directory, ())})
        return replace(self, other_files={**self.other_files, **other.other_files}, absent=absent)

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, **asdict(self)}, sort_keys=True) + "\n"

    @classmethod
    def from_json(cls, text: bytes) -> SourceHash:
        """Parse a wheel's file. Raises `BuildError` if it is damaged or in an unknown format."""
        try:
            stored = json.loads(text)
            if stored["format"] != _FORMAT:
                raise BuildError(f"its {SOURCES_FILE} has the unknown format {stored['format']!r}")
            others = stored["other_files"]
            return cls(
                {**stored["files"]},
                {**stored["options"]},
                None if others is None else {**others},
                {directory: sorted(names) for directory, names in stored["absent"].items()},
            )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise BuildError(f"its {SOURCES_FILE} can't be read: {error!r}") from None


def _change(path: str, before: str | None, after: str | None) -> str | None:
    if before == after:
        return None
    if before is None:
        return f"{path} is new"
    return f"{path} is missing" if after is None else f"{path} differs"


def _digest_of_file(path: str) -> str | None:
    try:
        digest = file_digest(path)[:_DIGEST_LENGTH]
    except (OSError, ValueError):
        return None
    # A wheel keeps a file's mode.
    return f"{digest}+x" if os.access(path, os.X_OK) else digest


def hash_project(
    distribution: Any, metadata: Mapping[str, object], context: BuildContext
) -> SourceHash:
    """Hash a project, before its commands run and change it. Raises `UntrackedError`.

    `metadata` is the project's own, without our pin on torch, so that builds for several versions
    of torch agree.
    """
    _check_commands(distribution)
    try:
        options = _options(distribution, metadata, context)
        paths = {*_sdist_files(distribution), *_imported_by_setup_py()}
    except (OSError, errors.BaseError, BuildError) as error:  # the build reports it, if it matters
        raise UntrackedError(str(error).partition("\n")[0]) from None
    digests = {}
    for name, value in options.items():
        portable = _portable(value)
        if value and portable:
            digests[name] = digest_of([portable])[:_DIGEST_LENGTH]
    return SourceHash({path: _digest_of_file(path) for path in sorted(paths)}, digests)


def _check_commands(distribution: Any) -> None:
    """Raise `UntrackedError` if the build runs code of the project's, which may read anything."""
    build_class = distribution.get_command_class("build")
    steps = dict(build_class.sub_commands)  # each has a condition, or None if it always runs
    for name in dict.fromkeys([*_COMMANDS, *steps]):
        for base in distribution.get_command_class(name).__mro__:
            methods = [value for value in vars(base).values() if isinstance(value, FunctionType)]
            if not all(is_from(method, _KNOWN_PACKAGES) for method in methods):
                raise UntrackedError(f"the project has its own {name} command")
    if "build_cmake" in steps:
        condition = steps["build_cmake"]
        if condition is None or condition(build_class(distribution)):
            raise UntrackedError("the project runs CMake through scikit-build-core")
    if distribution.libraries:
        raise UntrackedError("the project builds libraries with build_clib")
    patched = torch_changes.find_changes().patches
    if patched:
        raise UntrackedError(f"the project changes {torch_changes.MODULE}.{min(patched)}")


def _sdist_files(distribution: Any) -> Iterator[str]:
    """Yield the files that the project's sdist would hold, less those that setuptools writes."""
    distribution.run_command("egg_info")
    listed = distribution.get_command_obj("egg_info").filelist.files
    for path in map(relative_path, [*listed, *(distribution.headers or ())]):
        # An sdist gets a setup.cfg of its own. What that file says is among the options.
        is_rewritten = path in ("PKG-INFO", "setup.cfg")
        in_generated = any(part.endswith((".egg-info", "__pycache__")) for part in Path(path).parts)
        if not is_rewritten and not in_generated:
            yield path


def _imported_by_setup_py() -> Iterator[str]:
    """Yield the project's modules that setup.py has imported, which may patch anything."""
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if name.partition(".")[0] in ("cuda_build_ext", "__main__") or not isinstance(path, str):
            continue
        if path.endswith(".py") and Path(os.path.abspath(path)).is_relative_to(os.getcwd()):
            if os.path.isfile(path) and not is_installed(path):
                yield relative_path(path)


def _options(
    distribution: Any, metadata: Mapping[str, object], context: BuildContext
) -> dict[str, object]:
    """Return everything but files that decides what the wheel holds, by name."""
    options: dict[str, object] = {}
    for name, value in metadata.items():
        # The version is in a wheel's name, and is compared there.
        if name not in ("version", "metadata_version"):
            options[f"the project's {name}"] = value
    for name in _LAYOUT:
        options[f"the project's {name}"] = getattr(distribution, name, None)
    options["the project's packages"] = set(distribution.packages or ())
    for command, name, value in _command_options(distribution):
        options[f"the option {name} of {command}"] = value
    for extension in distribution.ext_modules or ():
        for name, value in _extension_options(extension, context).items():
            options[f"the option {name} of {extension.name}"] = value
    for name, value in _variables(context).items():
        options[f"the variable {name}"] = value
    for name in ("import_check", "force_archs", *FLAG_SETTINGS):
        options[f"the setting {name.replace('_', '-')}"] = getattr(context.settings, name)
    options["torch's list of nvcc flags"] = context.framework and context.framework.nvcc_flags
    return options


def _command_options(distribution: Any) -> Iterator[tuple[str, str, object]]:
    """Yield the command, name and value of each option from setup.cfg and the command line."""
    for command, options in distribution.command_options.items():
        if command in _COMMANDS and command != "egg_info":  # its tags are in the version
            for name, (_, value) in options.items():
                if name not in _TEMPORARY_OPTIONS:
                    yield command, name, value


def _extension_options(extension: Extension, context: BuildContext) -> dict[str, object]:
    options = {name: value for name, value in vars(extension).items() if not name.startswith("_")}
    # Its other keys have been turned into setuptools' own attributes.
    declared = declaration_of(extension)
    options.pop("declared", None)
    for name in ("archs", "source_archs", "supported_archs", "source_flags", "generate"):
        options[name] = getattr(declared, name)
    options["include_dirs"] = _own_directories(extension.include_dirs)
    options["library_dirs"] = _own_directories(extension.library_dirs)
    headers = package_include_dirs(extension, context)
    options["include_packages"] = [_digest_of_tree(directory) for directory in headers]
    return options


def _variables(context: BuildContext) -> dict[str, object]:
    """Return the values of the variables that change a binary."""
    environment = context.environment
    values: dict[str, object] = dict(environment.read_by_compilers())
    values.pop("SOURCE_DATE_EPOCH", None)  # only whoever publishes the wheel sets it
    for name in _FLAG_VARIABLES:
        values[name] = environment.arguments(name)
    for name in ("CC", "CXX"):
        # Which compiler a machine has is no change to the project, but flags after its name are.
        command = environment.arguments(name)
        values[name] = split_command(command).flags if command else ()
    for name in _PATH_VARIABLES:
        values[name] = _own_directories((environment.get(name) or "").split(os.pathsep))
    return values


def _digest_of_tree(top: str) -> str:
    """Hash the names and contents of the files in a directory, wherever that lies."""
    digests = []
    for path in sorted(Path(top).rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digests.append([os.path.relpath(path, top), file_digest(path)])
    return digest_of(digests)


def _own_directories(directories: Sequence[str]) -> list[str]:
    """Drop the directories that belong to the machine, and make the others relative."""
    paths = [str(directory) for directory in directories if directory]
    return [relative_path(path) for path in paths if not is_installed(path)]


def _portable(value: object) -> object:
    """Turn an option into JSON that holds neither the project's directory nor what is unset.

    Each version of setuptools has other unset attributes.
    """
    if isinstance(value, Mapping):
        items = {str(key): _portable(item) for key, item in value.items() if item}
        return {key: item for key, item in sorted(items.items()) if item}
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    if isinstance(value, (list, tuple)):
        return [_portable(item) for item in value]
    return str(value).replace(os.getcwd(), "")


def with_files_read(
    hashed: SourceHash,
    manifests: Sequence[Manifest],
    distribution: Any,
    context: BuildContext,
    scratch: str,
) -> SourceHash:
    """Add the project's files that a build read or looked for, and that the sdist doesn't hold."""
    roots = tuple(os.path.join(path, "") for path in _named_paths(distribution, context))
    temporary = [os.path.abspath(path) for path in (scratch, context.settings.cache_dir) if path]
    # The project itself may lie in a temporary directory.
    temporary = [path for path in temporary if not Path.cwd().is_relative_to(path)]

    def own_path(path: str) -> str | None:
        # `..` stays for this test, so that a file which is reached from a root counts too.
        full = os.path.join(os.getcwd(), path, "")
        if not full.startswith(roots) or any(map(Path(full).is_relative_to, temporary)):
            return None
        if is_installed(path):
            return None
        # After a link, `..` can't simply be dropped.
        return relative_path(os.path.realpath(path) if os.pardir in Path(path).parts else path)

    read = Manifest()
    for manifest in manifests:
        read.update(manifest)
    other_files: dict[str, str | None] = {}
    for path in filter(None, map(own_path, [*read.contents, *read.is_file])):
        if path not in hashed.files:
            other_files[path] = _digest_of_file(path)
    absent: dict[str, list[str]] = {}
    for searched, names in read.absent.items():
        directory = own_path(searched or os.curdir)
        if directory:
            absent[directory] = sorted({*names, *absent.get(directory, ())})
    return replace(hashed, other_files=other_files, absent=absent)


def _named_paths(distribution: Any, context: BuildContext) -> set[str]:
    """Return the project's directory, and the absolute paths that the build's options name.

    A file that the compiler found by none of these is the machine's, such as a system header.
    """
    environment = context.environment
    paths = [os.getcwd()]
    flags: list[str] = []
    for name in ("CC", "CXX", *_FLAG_VARIABLES):
        flags += environment.arguments(name)
    for name in _PATH_VARIABLES:
        paths += (environment.get(name) or "").split(os.pathsep)
    for _, _, value in _command_options(distribution):
        paths += map(str, value) if isinstance(value, list) else str(value).split(os.pathsep)
    for extension in distribution.ext_modules or ():
        paths += map(str, [*extension.include_dirs, *extension.library_dirs])
        paths += map(str, [*extension.extra_objects, *extension.depends])
        paths += map(os.path.dirname, extension.sources)
        flags += [*all_flags(extension), *map(str, extension.extra_link_args)]
    for option in options_in(flags):
        _, slash, rest = option.value.partition(os.sep)  # as in `--version-script=/a/b`
        if rest:
            paths.append(slash + rest)
    return {path for path in paths if os.path.isabs(path)}
