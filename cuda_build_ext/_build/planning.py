"""Choose the tools for an extension, find the libraries that it names, and plan its commands."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._errors import BuildError
from .._isolation import isolated_root
from .._plan.commands import ExtensionPlan
from .._plan.planner import Choices, Libraries, Planner
from .._plan.project_flags import with_settings
from .._request import ExtensionSpec
from .._toolchain import nvidia_libraries, toolkits
from .._toolchain.architectures import Architectures
from .._toolchain.compilers import Compiler
from .._toolchain.flags import parse_gcc_args
from .._toolchain.nvidia_libraries import LibraryWheel
from .._toolchain.view_paths import real_include_dirs, with_real_include_dirs, with_real_run_paths
from .context import BuildContext
from .coverage import select_sources
from .failures import with_submodule_cause


def plan_extension(spec: ExtensionSpec, root: str, context: BuildContext) -> ExtensionPlan:
    """Work out the compile and link commands of one extension. Its paths start at `root`.

    Raises `LeftOutError` if it supports none of the wanted architectures.
    """
    framework = context.torch if spec.uses_framework else None
    if sys.getfilesystemencoding() == "ascii":
        fields = {name: _as_utf8_bytes(value) for name, value in vars(spec).items()}
        spec = replace(ExtensionSpec(**fields), name=spec.name)
    for source in spec.sources:
        path = os.path.join(root, source)
        if not os.path.isfile(path):
            summary = f"{spec.name}: the source {source} does not exist"
            raise with_submodule_cause(BuildError(summary, f"looked in: {root}"), [path])
    spec = _without_views(spec)
    selection = select_sources(spec, context)
    spec = selection.spec
    choices = _choose_tools(spec, selection.architectures, root, context)
    cuda_version = choices.toolkit.release if choices.toolkit else None
    spec = with_settings(spec, context.settings, cuda_version)
    environment, reporter = context.environment, context.reporter
    return Planner(root, spec, choices, framework, environment, reporter, isolated_root()).plan()


def _as_utf8_bytes(value: Any) -> Any:
    """Return a string, or a tuple of strings, that an ASCII locale passes on as UTF-8.

    Python would otherwise refuse to use a project's Unicode text in a path or a command.
    """
    if isinstance(value, tuple):
        return tuple(map(_as_utf8_bytes, value))
    if isinstance(value, str):
        return os.fsdecode(value.encode("utf-8", "surrogateescape"))
    return value


def _without_views(spec: ExtensionSpec) -> ExtensionSpec:
    """Name the real directories where a setup.py has built paths from the `CUDA_HOME` of `run`."""
    return replace(
        spec,
        include_dirs=tuple(real for each in spec.include_dirs for real in real_include_dirs(each)),
        cxx_flags=with_real_include_dirs(spec.cxx_flags),
        nvcc_flags=with_real_include_dirs(spec.nvcc_flags),
        source_flags=tuple((name, with_real_include_dirs(own)) for name, own in spec.source_flags),
        link_flags=with_real_run_paths(spec.link_flags),
    )


def _choose_tools(
    spec: ExtensionSpec,
    architectures: Mapping[str, Architectures],
    root: str,
    context: BuildContext,
) -> Choices:
    """Pick the toolkit, the compilers and the libraries of one extension."""
    framework, compilers = context.framework, context.compiler_chooser
    standard = framework.cxx_standard if framework and spec.uses_framework else 11
    toolkit = context.toolkit if spec.needs_toolkit else None
    host = None
    if spec.has_cuda_sources:
        host = compilers.host(spec.nvcc_flags, context.toolkit, standard)
    has_c = not spec.uses_framework and any(source.endswith(".c") for source in spec.sources)
    cxx = compilers.cxx(host, standard)
    return Choices(
        cxx=cxx,
        cc=compilers.c() if has_c else None,
        toolkit=toolkit,
        host=host,
        architectures=architectures,
        libraries=_find_libraries(spec, root, cxx, context),
    )


def _find_libraries(
    spec: ExtensionSpec, root: str, linker: Compiler, context: BuildContext
) -> Libraries:
    """Work out what an extension's libraries add to its commands.

    A library comes from the project's directories, the toolkit, or one of NVIDIA's wheels, in that
    order. If the driver's library is nowhere, a stub takes its place.
    """
    by_path = _named_with_directory(spec, root)
    if not spec.needs_toolkit:
        return Libraries(by_path=by_path)
    toolkit, framework = context.toolkit, context.framework
    options = parse_gcc_args([*spec.base_link_flags, *spec.link_flags])
    names = {*spec.libraries, *(option.value for option in options if option.name == "-l")}
    toolkit_dirs = list(toolkit.library_dirs)
    if framework:
        toolkit_dirs += framework.cuda_library_dirs
    listed = [*spec.library_dirs, *(option.value for option in options if option.name == "-L")]
    project_dirs = [
        os.path.join(root, directory)
        for directory in (*listed, *_directories_from_variables(context))
        if directory not in toolkit_dirs
    ]
    all_dirs = [*project_dirs, *toolkit_dirs]
    framework_site = os.path.dirname(framework.root) if framework else None
    installed_sites = nvidia_libraries.site_directories(framework.root if framework else None)
    sites = [*context.fetched_sites, *installed_sites]

    def wheels_for(wanted: set[str], searched_first: Sequence[str]) -> list[LibraryWheel]:
        major = toolkit.release.major
        return nvidia_libraries.wheels_for(wanted, sites, major, framework_site, searched_first)

    versioned = toolkits.versioned_libraries(toolkit_dirs)
    linked = wheels_for(names - versioned.keys(), all_dirs)
    for wheel in linked:
        for name, file in wheel.versioned_libraries.items():
            if not nvidia_libraries.has_library(all_dirs, name):
                versioned.setdefault(name, file)
    directories = [wheel.library_dir for wheel in linked]
    if "cuda" in names and not nvidia_libraries.has_library(all_dirs, "cuda"):
        places = context.script_directories()
        stub = nvidia_libraries.stub_directory(toolkit, linker, context.environment, places)
        directories.append(stub)
    # The framework always loads the CUDA runtime, and only some of the other libraries.
    needed = names - {"cudart"}
    run_paths = [
        _run_path(wheel, spec, framework_site)
        for wheel in wheels_for(needed, project_dirs)
        if needed & wheel.shared_libraries
    ]
    return Libraries(
        include_dirs=tuple(
            wheel.include_dir for wheel in linked if os.path.isdir(wheel.include_dir)
        ),
        library_dirs=tuple(directories),
        run_paths=tuple(dict.fromkeys(run_paths)),
        versioned=versioned,
        by_path=by_path,
    )


def _run_path(wheel: LibraryWheel, spec: ExtensionSpec, framework_site: str | None) -> str:
    """Return where a wheel's libraries will be when the extension is loaded."""
    if spec.site_packages:
        return f"{spec.site_packages}/{wheel.directory}/lib"
    temporary = isolated_root()
    if framework_site and temporary and wheel.library_dir.startswith(f"{temporary}/"):
        return os.path.join(framework_site, wheel.directory, "lib")  # once it is installed there
    return wheel.library_dir


def _directories_from_variables(context: BuildContext) -> Iterator[str]:
    """Yield the directories in which the user's variables say that libraries are."""
    environment = context.environment
    cudnn = environment.get("CUDNN_HOME") or environment.get("CUDNN_PATH")
    if cudnn:
        yield from (f"{cudnn}/lib64", f"{cudnn}/lib")
    yield from filter(None, (environment.get("LIBRARY_PATH") or "").split(os.pathsep))


def _named_with_directory(spec: ExtensionSpec, root: str) -> dict[str, str]:
    """Find the libraries that are named with a directory: `sub/x` is sub/libx.so, or else .a."""
    files = {}
    for library in filter(os.path.dirname, spec.libraries):
        directory, name = os.path.split(library)
        for suffix in (".a", ".so"):
            if os.path.exists(os.path.join(root, directory, f"lib{name}{suffix}")):
                files[library] = os.path.join(directory, f"lib{name}{suffix}")
    return files
