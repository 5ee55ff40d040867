"""The backend's hooks. Each calls setuptools' own, and steps in before that runs its commands."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from setuptools import Distribution, build_meta, discovery

from .._context import current_context, installer_options
from .._model.errors import BuildError
from .._model.release import Release
from .._model.toolchain import Toolkit
from .._select.toolkit import compiler_wheels
from .._steps.scratch import temporary_folder
from . import commands, prebuilt, wheel_inputs
from .find_torch import destination_torch
from .manylinux import REPAIR_TOOLS, repair
from .metadata import uses_cuda
from .project import Project, Purpose

Config = Mapping[str, Any] | None
_SETUPTOOLS_KEYS = ("editable-mode", "editable_mode", "quiet")


def get_requires_for_build_sdist(config_settings: Config = None) -> list[str]:
    """Return the further requirements for building an sdist, which needs no toolkit."""
    with _session(config_settings, Purpose.SDIST):
        return build_meta.get_requires_for_build_sdist(_passed_on(config_settings))


def build_sdist(sdist_directory: str, config_settings: Config = None) -> str:
    """Write an sdist that includes the extensions' headers, and return its file name."""
    with _session(config_settings, Purpose.SDIST):
        return build_meta.build_sdist(sdist_directory, _passed_on(config_settings))


def get_requires_for_build_wheel(config_settings: Config = None) -> list[str]:
    """Return the further requirements for building a wheel.

    They include NVIDIA's compiler wheels if torch has CUDA 13 or newer and no installed toolkit
    fits, and the repair tools if `manylinux` is set.
    """
    return _requirements(config_settings, is_editable=False)


def get_requires_for_build_editable(config_settings: Config = None) -> list[str]:
    """Return the further requirements for an editable install, such as NVIDIA's compiler wheels."""
    return _requirements(config_settings, is_editable=True)


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Config = None
) -> str:
    """Write the `.dist-info` folder without compiling anything, and return its name."""
    with _session(config_settings, Purpose.METADATA):
        return build_meta.prepare_metadata_for_build_wheel(
            metadata_directory, _passed_on(config_settings)
        )


def prepare_metadata_for_build_editable(
    metadata_directory: str, config_settings: Config = None
) -> str:
    """Write an editable install's `.dist-info` folder, which is a wheel's, and return its name."""
    return prepare_metadata_for_build_wheel(metadata_directory, config_settings)


def build_wheel(
    wheel_directory: str, config_settings: Config = None, metadata_directory: str | None = None
) -> str:
    """Build a wheel, or take a matching prebuilt one, and return its file name."""
    with _session(config_settings, Purpose.WHEEL) as project:
        folder = os.path.join(project.scratch, "wheel")
        name = build_meta.build_wheel(folder, _passed_on(config_settings), metadata_directory)
        wheel = Path(folder, name)
        if project.context.settings.manylinux and project.has_compiled:
            wheel = repair(wheel, project.context)
        os.makedirs(wheel_directory, exist_ok=True)
        shutil.copyfile(wheel, os.path.join(wheel_directory, wheel.name))
        return wheel.name


def build_editable(
    wheel_directory: str, config_settings: Config = None, metadata_directory: str | None = None
) -> str:
    """Build the extensions in the source tree, and return the file name of an editable wheel."""
    with _session(config_settings, Purpose.EDITABLE):
        return build_meta.build_editable(
            wheel_directory, _passed_on(config_settings), metadata_directory
        )


def _requirements(config_settings: Config, *, is_editable: bool) -> list[str]:
    """Add the compiler wheels and repair tools, where needed, to setuptools' requirements."""
    with _session(config_settings, Purpose.METADATA) as project:
        context = project.context
        missing = _missing_toolkit(project)
        try:
            requirements = build_meta.get_requires_for_build_wheel(_passed_on(config_settings))
        except BuildError:
            if not missing:  # otherwise setup.py asked for the nvcc that is about to be installed
                raise
            requirements = []
        # A setup.py may list its CUDA extensions only once it sees a toolkit, so only a project
        # without one is known to need no nvcc.
        if (
            missing
            and not any(map(uses_cuda, project.extensions))
            and not os.path.exists("setup.py")
        ):
            missing = []
        # This hook isn't shown the build options, which may rule a prebuilt wheel out.
        may_take = not is_editable and "--build-option" not in (config_settings or {})
        if missing and project.distribution and may_take and prebuilt.find(project):
            missing = []
        tools = REPAIR_TOOLS if context.settings.manylinux and not is_editable else ()
        return [*requirements, *missing, *tools]


def _missing_toolkit(project: Project) -> list[str]:
    """Return the compiler wheels to install, if no toolkit fits and those wheels would."""
    context, settings = project.context, project.context.settings
    wanted = context.framework.cuda if context.framework else None
    if wanted is None or wanted.major < 13 or settings.skip or settings.cpu_only:
        return []
    try:
        found = context.toolkit_chooser.choose()
    except BuildError:  # the build itself will report a wrong CUDA_HOME
        return []
    minimum = settings.min_cuda or Release(0)
    if isinstance(found, Toolkit) and found.release.major == wanted.major:
        if found.release >= minimum and (found.release == wanted or not settings.strict):
            return []
    needed = max(wanted, minimum)
    can_help = context.users_toolkit is None and needed.major == wanted.major
    return [compiler_wheels(needed)] if can_help else []


def _is_for_setuptools(name: str) -> bool:
    return name.startswith("--") or name in _SETUPTOOLS_KEYS


def _passed_on(config_settings: Config) -> dict[str, Any]:
    return {
        name: value for name, value in (config_settings or {}).items() if _is_for_setuptools(name)
    }


def _our_options(config_settings: Config) -> dict[str, object]:
    """Pick our settings out. A key that is given twice arrives as a list, and the last counts."""
    return {
        name.removeprefix("cuda-build-ext."): value[-1] if isinstance(value, list) else value
        for name, value in (config_settings or {}).items()
        if not _is_for_setuptools(name)
    }


@contextlib.contextmanager
def _session(config_settings: Config, purpose: Purpose) -> Iterator[Project]:
    """Patch setuptools and the import system for one hook, and undo that afterwards."""
    try:
        with (
            installer_options(_our_options(config_settings)),
            destination_torch() as no_torch,
            temporary_folder() as scratch,
        ):
            project = Project(purpose, current_context(), scratch, no_torch)
            with _before_commands(project), _discovery_ignoring_native_code():
                yield project
    except BuildError as error:
        raise SystemExit(f"error: {error}") from None


def _before_commands(project: Project) -> contextlib.AbstractContextManager[object]:
    """Step in when setuptools has read the project, and is about to run its commands."""
    import distutils.core  # setuptools' own copy, now that setuptools is imported

    original = vars(distutils.core)["run_commands"]

    def run_commands(distribution: Distribution) -> Distribution:
        project.attach(distribution)
        commands.install(project)
        if project.purpose is Purpose.WHEEL and project.extensions:
            project.inputs = wheel_inputs.read(distribution, project.context)
        if project.purpose is Purpose.WHEEL and (wheel := prebuilt.find(project)):
            folder = distribution.get_option_dict("bdist_wheel")["dist_dir"][1]
            shutil.copyfile(wheel, os.path.join(folder, wheel.name))
        else:
            original(distribution)
            commands.finish(project)
        return distribution

    return mock.patch.object(distutils.core, "run_commands", run_commands)


def _discovery_ignoring_native_code() -> contextlib.AbstractContextManager[object]:
    """Hide folders such as `csrc/` from discovery, which would take them for a second package."""
    folders = [path for path in Path().iterdir() if path.is_dir() and path.name.isidentifier()]
    native = [folder.name for folder in folders if _holds_no_python(folder)]
    finder = discovery.FlatLayoutPackageFinder
    excluded = (*finder.DEFAULT_EXCLUDE, *native, *(f"{name}.*" for name in native))
    return mock.patch.object(finder, "DEFAULT_EXCLUDE", excluded)


def _holds_no_python(folder: Path) -> bool:
    # Vendored libraries bring scripts of their own.
    is_native = folder.name in ("csrc", "third_party", "extern", "external", "wheelhouse")
    return not (folder / "__init__.py").exists() and (is_native or not any(folder.rglob("*.py")))
