"""The backend's additions to setuptools' commands, mixed into the project's own if it has any."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from setuptools import Extension
from setuptools.discovery import FlatLayoutPackageFinder

from .. import _patches
from .._binary import import_check
from .._binary.artifact import open_binary
from .._binary.build_record import RECORD_FILE, BuildRecord, has_deferred_kernels, unstable_symbols
from .._binary.cxx_names import demangled
from .._binary.fatbin import device_code
from .._errors import BuildError
from .._request import ExtensionSpec
from .._setuptools import torch_fallback
from .._setuptools.build_ext import BuildExtension
from .._setuptools.outputs import Outputs, package_directories
from .._toolchain.architectures import Arch, canonical, format_list
from .._toolchain.flags import Option, parse_gcc_args, to_arguments
from .._toolchain.toolkits import Toolkit
from .._toolchain.torch_install import Framework
from . import metadata
from .project import Project, Purpose
from .source_hash import SOURCES_FILE, with_files_read
from .wheel_files import replace_header_lines


def install(project: Project) -> None:
    """Give the project's distribution our command classes and default options."""
    distribution = project.distribution

    def set_default(command: str, option: str, value: str) -> None:
        distribution.get_option_dict(command).setdefault(option, ("cuda-build-ext", value))

    if project.purpose is not Purpose.SDIST:
        # Building in a scratch directory keeps the source tree clean, and keeps the files of an
        # earlier build out of the wheel.
        set_default("build", "build_base", project.scratch)
        set_default("egg_info", "egg_base", project.scratch)
        _copy_file_list_of_sdist(project.scratch)
    tag = metadata.abi3_tag(project.extensions, project.context.framework)
    if tag:
        set_default("bdist_wheel", "py_limited_api", tag)
    with _hiding_generated_directories():
        distribution.set_defaults()  # which discovers the packages
    _exclude_in_place_files(project)
    if project.extensions:
        build_ext = (_BuildExt, *_build_ext_bases(distribution.get_command_class("build_ext")))
        bdist_wheel = (_BdistWheel, distribution.get_command_class("bdist_wheel"))
        for name, bases in (("build_ext", build_ext), ("bdist_wheel", bdist_wheel)):
            distribution.cmdclass[name] = type(name, bases, {"project": project})


def finish(project: Project) -> None:
    """Remove the old libraries of an editable project that has no extension, and so no build."""
    is_skipped = project.context.settings.skip
    if project.purpose is Purpose.EDITABLE and not project.extensions and not is_skipped:
        outputs = Outputs.in_source_tree(project.distribution, project.context.reporter)
        outputs.remove_outdated({})
        outputs.save()


def _hiding_generated_directories() -> contextlib.AbstractContextManager[object]:
    """Stop package discovery from taking a newly generated top directory for a package."""
    known = FlatLayoutPackageFinder.DEFAULT_EXCLUDE
    tops = (path for path in Path().iterdir() if path.is_dir() and path.name.isidentifier())
    new = [top.name for top in tops if top.name not in known and not any(top.rglob("*.py"))]
    return _patches.hidden_from_discovery(new)


def _copy_file_list_of_sdist(egg_base: str) -> None:
    """Show setuptools the SOURCES.txt of an unpacked sdist, which it looks for in `egg_base`.

    Only that list names the files that a plugin such as setuptools-scm took from version control.
    """
    if not os.path.isfile("PKG-INFO"):
        return
    for pattern in ("*.egg-info/SOURCES.txt", "*/*.egg-info/SOURCES.txt"):
        for path in Path().glob(pattern):
            directory = Path(egg_base, path.parent.name)
            directory.mkdir(exist_ok=True)
            shutil.copyfile(path, directory / path.name)


def _exclude_in_place_files(project: Project) -> None:
    """Keep the libraries and import checks of editable installs out of packages and their data."""
    distribution = project.distribution
    directories = package_directories(distribution)
    libraries = list(Outputs.in_source_tree(distribution, project.context.reporter).intact())
    checks = filter(import_check.is_import_check, map(import_check.path_for, libraries))
    ours = [path.absolute() for path in (*map(Path, libraries), *checks)]
    excluded = dict(distribution.exclude_package_data or {})
    for package, directory in directories.items():
        top = Path(directory).absolute()
        inside = [str(path.relative_to(top)) for path in ours if path.is_relative_to(top)]
        excluded[package] = [*excluded.get(package, ()), *map(glob.escape, inside)]
    distribution.exclude_package_data = excluded
    if directories:
        distribution.packages = [
            package
            for package, directory in directories.items()
            if not import_check.is_import_check(Path(directory, "__init__.py"))
        ]


def _build_ext_bases(own: type) -> tuple[type, ...]:
    """Return the base classes that join the project's `build_ext` class with ours."""
    if issubclass(own, BuildExtension):
        return (own,)
    if any(base.__module__ == "torch.utils.cpp_extension" for base in own.__mro__):
        raise SystemExit(
            "error: this backend builds with its own BuildExtension, and setup.py uses torch's\n"
            "  fix:  from cuda_build_ext import BuildExtension, CppExtension, CUDAExtension"
        )
    # A project's own subclass of setuptools' command comes first, and reaches ours by super().
    return (BuildExtension,) if issubclass(BuildExtension, own) else (own, BuildExtension)


class _Built(NamedTuple):
    """What one extension was built with, and for."""

    toolkit: Toolkit | None
    archs: tuple[Arch, ...]
    repairs: tuple[str, ...] = ()
    unstable_symbols: tuple[str, ...] = ()  # of torch, outside its stable ABI
    is_lazy: bool = False


class _BuildExt(BuildExtension if TYPE_CHECKING else object):  # type: ignore[misc]
    """Keeps this machine's directories out of the RPATH, and records what it has built."""

    project: Project

    @property
    def _is_editable(self) -> bool:
        return self.project.purpose is Purpose.EDITABLE

    def _make_spec(self, extension: Extension) -> ExtensionSpec:
        spec: ExtensionSpec = super()._make_spec(extension)
        if self._is_editable:
            return spec
        for path in _split_run_paths(spec.link_flags)[0]:
            self.context.reporter.warn(f"{spec.name} has this machine's {path} in its RPATH")
        # Python's and conda's own link flags name directories of this machine too.
        return replace(spec, base_link_flags=_split_run_paths(spec.base_link_flags)[1])

    def delegate_to_torch(
        self, extension: Extension, changes: torch_fallback.BuilderChanges
    ) -> None:
        """Have torch's builder compile an extension, with no RPATH from Python's link flags."""
        with contextlib.ExitStack() as stack:
            for name in ("linker_so", "linker_so_cxx"):
                command = getattr(self.compiler, name, None)  # older setuptools has only the first
                if command and not self._is_editable:
                    without = list(_split_run_paths(tuple(command))[1])
                    stack.enter_context(_patches.linker_command(self.compiler, name, without))
            super().delegate_to_torch(extension, changes)

    def run(self) -> None:
        """Build, and put an import check beside each copy of an extension that uses torch."""
        started_ns = time.time_ns()
        super().run()
        if torch_fallback.PLATFORM not in ("linux", "win32"):  # we can't read other binaries
            return
        # auditwheel is told only of the libraries that a torch for CUDA loads itself.
        is_other_platform = torch_fallback.is_needed(self.extensions, self.context)
        self.project.has_compiled = bool(self.built) and not is_other_platform
        self._finish_source_hash(started_ns)
        record = self.project.record = self._make_record()
        # An editable install gets checks of another kind, from our base class.
        if record and self.context.settings.import_check and not self._is_editable:
            for extension in filter(metadata.uses_torch, self.extensions):
                self._write_import_checks(extension, record)
            # With a check before it, a merged wheel can have each build's copy of such a module.
            for module in self.python_modules():
                path = self.python_locations(module).built
                import_check.write(path, module, self.distribution.get_name(), record)

    def _write_import_checks(self, extension: Extension, record: BuildRecord) -> None:
        name, copies = self.get_ext_fullname(extension.name), self.copies_of(extension)
        if copies and import_check.is_imported(copies[0], name, self.python_files()):
            for library in copies:
                import_check.write(library, name, self.distribution.get_name(), record)

    def _finish_source_hash(self, started_ns: int) -> None:
        """Add the files that the build read to the hash. Drop the hash if one has been edited."""
        project, context = self.project, self.context
        if project.sources is None:
            return
        if project.sources.change_on_disk():
            project.sources = None
            return
        manifests = []
        for name in self.built:
            made = self.manifests.get(name)
            if made is None:
                if context.settings.prebuilt not in (None, "off"):
                    context.reporter.warn(
                        f"this wheel can't serve as a prebuilt one: {name} was not cached, "
                        "so it isn't known which files its build read"
                    )
                return
            manifests += made
        sources = with_files_read(
            project.sources, manifests, self.distribution, context, project.scratch
        )
        existing = filter(os.path.isfile, sources.other_files or ())
        is_edited = any(os.stat(path).st_ctime_ns > started_ns for path in existing)
        project.sources = None if is_edited else sources

    def _make_record(self) -> BuildRecord | None:
        """Make the build record. Return None if nothing that was built uses torch."""
        torch, sources = self.project.context.framework, self.project.sources
        extensions = [extension for extension in self.extensions if extension.name in self.built]
        if torch is None or not any(map(metadata.uses_torch, extensions)):
            return None
        built = {extension.name: self._describe_binary(extension) for extension in extensions}
        oldest_torch = metadata.oldest_stable_torch(extensions, torch)
        toolkit, repairs = None, set[str]()
        for name, binary in built.items():
            toolkit = toolkit or binary.toolkit
            repairs.update(binary.repairs)
            if oldest_torch and binary.unstable_symbols:
                self._report_unstable_symbol(torch, name, binary.unstable_symbols[0])
                oldest_torch = None
        return BuildRecord(
            torch=torch.version,
            torch_cuda=str(torch.cuda) if toolkit else None,
            toolkit=str(toolkit.release) if toolkit else None,
            cxx11_abi=torch.has_cxx11_abi,
            stable_abi=str(oldest_torch) if oldest_torch else None,
            targets={name: format_list(binary.archs) for name, binary in built.items()},
            sources=sources.digest if sources else "",
            repairs=tuple(sorted(repairs)),
            lazy=any(binary.is_lazy for binary in built.values()),
            torch_hip=torch.hip if any(map(metadata.uses_gpu, extensions)) else None,
        )

    def _describe_binary(self, extension: Extension) -> _Built:
        """Say what an extension was built with and for."""
        with open_binary(self._locations(extension)[0]) as binary:
            unstable = tuple(unstable_symbols(binary)) if metadata.uses_torch(extension) else ()
            plan = self.built[extension.name]
            if plan:
                is_lazy = has_deferred_kernels(binary)
                return _Built(plan.toolkit, plan.archs, plan.repairs, unstable, is_lazy)
            if not metadata.uses_cuda(extension) or self.context.torch.is_rocm:
                return _Built(None, (), unstable_symbols=unstable)
            # torch's builder has compiled it, so only the binary knows the architectures.
            archs = [image.arch for images in device_code(binary) for image in images]
        return _Built(self.context.toolkit, canonical(archs), unstable_symbols=unstable)

    def _report_unstable_symbol(self, torch: Framework, extension: str, symbol: str) -> None:
        """Warn or raise, as an extension's flags ask for the stable ABI and its symbols don't."""
        context = self.project.context
        name = demangled([symbol], context.environment)[symbol]
        problem = f"{extension} uses {name}, which is not in torch's stable ABI"
        fix = "use only torch/csrc/stable and torch/headeronly, or don't ask for the stable ABI"
        promised = metadata.oldest_stable_torch(self.extensions, torch)
        if context.settings.local_version and promised != torch.short_version:
            # The installer already has the version, and refuses a wheel with another.
            summary = f"{problem}, and the version's label promises torch {promised}"
            raise BuildError(summary, fix=fix)
        context.reporter.warn_or_raise(
            BuildError(f"{problem}, so it needs torch {torch.short_version}", fix=fix),
            strict=context.settings.strict,
        )


class _BdistWheel:
    """Completes the wheel's `.dist-info` directory with what only the build could tell."""

    project: Project

    def write_wheelfile(self, wheelfile_base: str, *arguments: Any, **keywords: Any) -> None:
        """Write our files too. setuptools calls this last, before it packs the wheel."""
        super().write_wheelfile(wheelfile_base, *arguments, **keywords)  # type: ignore[misc]
        project, directory = self.project, Path(wheelfile_base)
        if project.record is None:
            return
        (directory / RECORD_FILE).write_text(project.record.to_json(), encoding="utf-8")
        if project.sources:
            (directory / SOURCES_FILE).write_text(project.sources.to_json(), encoding="utf-8")
        if project.record.lazy:
            path = directory / "METADATA"
            first_line, _, rest = path.read_bytes().partition(b"\n")
            needed = f"Requires-External: nvcc (=={project.record.toolkit}.*)"
            path.write_bytes(b"\n".join([first_line, needed.encode(), rest]))
        if not project.record.stable_abi:
            # The flags may have promised the stable ABI, and the symbols have broken that promise.
            torch, path = project.context.torch, directory / "METADATA"
            promised = f"Requires-Dist: {metadata.torch_requirement(project.extensions, torch)}"
            needed = f"Requires-Dist: {metadata.exact_requirement(torch)}"
            path.write_bytes(replace_header_lines(path.read_bytes(), {promised: needed}))


def _split_run_paths(flags: tuple[str, ...]) -> tuple[list[str], tuple[str, ...]]:
    """Return the absolute directories that these flags put in the RPATH, and the other flags."""
    directories: list[str] = []
    others: list[Option] = []
    for option in parse_gcc_args(flags):
        follows_rpath = bool(others) and others[-1].value in ("-rpath", "--rpath", "-R")
        found = re.fullmatch(r"(--?rpath=|-R)?(/.*)", option.value)
        if option.name == "-Xlinker" and found and (found[1] or follows_rpath):
            directories.append(found[2])
            if not found[1]:
                others.pop()
        else:
            others.append(option)
    return directories, to_arguments(others) if directories else flags
