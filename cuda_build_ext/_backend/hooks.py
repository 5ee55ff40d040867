"""The backend's hooks. Each calls setuptools' own, and steps in before that runs its commands."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from setuptools import Distribution, build_meta

from .. import _patches
from .._build.context import (
    BuildContext,
    current_context,
    current_settings,
    installer_options,
    sharing_fetched_sites,
)
from .._environment import read_environment
from .._errors import BuildError
from .._files import temporary_directory
from .._isolation import is_isolated
from .._settings.declared import declared_extensions
from .._setuptools import setup_run
from .._toolchain.toolkit_choice import compiler_wheels
from . import nvcc, prebuilt, pyproject, rebuilds, setuptools_commands, vendored
from .find_torch import FoundTorch, MissingTorch, TorchChooser, importable
from .installer import Installer, requirements_on_torch, running_installer
from .metadata import uses_cuda, uses_torch
from .project import Project, Purpose
from .source_hash import UntrackedError
from .wheel_files import REPAIR_TOOLS, repair_for_manylinux

Config = Mapping[str, Any] | None
_SETUPTOOLS_KEYS = ("editable-mode", "editable_mode", "quiet")
# These are no packages even if they hold Python files, as vendored libraries bring scripts along.
_NATIVE_DIRECTORIES = ("csrc", "third_party", "extern", "external", "wheelhouse")


def get_requires_for_build_sdist(config_settings: Config = None) -> list[str]:
    """Return the further requirements for building an sdist, which needs no toolkit."""
    with _session(config_settings, Purpose.SDIST) as project:
        try:
            return build_meta.get_requires_for_build_sdist(_setuptools_options(config_settings))
        except ModuleNotFoundError as error:
            if not _may_want_torch(error, project):
                raise
            return _torch_requirements(project)


def build_sdist(sdist_directory: str, config_settings: Config = None) -> str:
    """Write an sdist that includes the extensions' headers, and return its file name."""
    with _session(config_settings, Purpose.SDIST) as project:
        for requirement in pyproject.build_requirements():
            if re.search(r"@\s*(?:\w+\+)?file:", requirement):
                fix = "use a public URL"
                if pyproject.is_ours(requirement):
                    fix = f"cuda-build-ext init --vendor, or {fix}"
                project.context.reporter.warn(
                    f"this sdist will build only on this machine, as it requires {requirement}\n"
                    f"  fix:  {fix}"
                )
        return build_meta.build_sdist(sdist_directory, _setuptools_options(config_settings))


def get_requires_for_build_wheel(config_settings: Config = None) -> list[str]:
    """Return the further requirements for building a wheel.

    They include torch if the environment has none that fits, NVIDIA's compiler wheels if torch has
    CUDA 13 or newer and no toolkit fits, and the repair tools if `manylinux` is set.
    """
    return _requirements(config_settings, is_editable=False)


def get_requires_for_build_editable(config_settings: Config = None) -> list[str]:
    """Return the further requirements for an editable install, such as NVIDIA's compiler wheels."""
    return _requirements(config_settings, is_editable=True)


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Config = None
) -> str:
    """Write the `.dist-info` directory without compiling anything, and return its name."""
    with _session(config_settings, Purpose.METADATA):
        return build_meta.prepare_metadata_for_build_wheel(
            metadata_directory, _setuptools_options(config_settings)
        )


def prepare_metadata_for_build_editable(
    metadata_directory: str, config_settings: Config = None
) -> str:
    """Write the `.dist-info` directory, which is the same as a wheel's, and return its name."""
    return prepare_metadata_for_build_wheel(metadata_directory, config_settings)


def build_wheel(
    wheel_directory: str, config_settings: Config = None, metadata_directory: str | None = None
) -> str:
    """Build a wheel, or take a matching prebuilt one, and return its file name."""
    with _session(config_settings, Purpose.WHEEL) as project:
        directory = os.path.join(project.scratch, "wheel")
        name = build_meta.build_wheel(
            directory, _setuptools_options(config_settings), metadata_directory
        )
        wheel = Path(directory, name)
        if project.context.settings.manylinux and project.has_compiled:
            wheel = repair_for_manylinux(wheel, project.context)
        os.makedirs(wheel_directory, exist_ok=True)
        shutil.copyfile(wheel, os.path.join(wheel_directory, wheel.name))
        return wheel.name


def build_editable(
    wheel_directory: str, config_settings: Config = None, metadata_directory: str | None = None
) -> str:
    """Build the extensions in the source tree, and return the file name of an editable wheel."""
    with _session(config_settings, Purpose.EDITABLE) as project:
        passed_on = _setuptools_options(config_settings)
        name = build_meta.build_editable(wheel_directory, passed_on, metadata_directory)
        if project.installer.uses_lock:
            warning = rebuilds.cache_keys_warning(project)
            if warning:
                project.installer.print_to_installer(warning)
        return name


def build_in_place(settings: Mapping[str, str]) -> None:
    """Do what an editable install does to the source tree, with no installer and no wheel."""
    with _session(settings, Purpose.EDITABLE, has_installer=False):
        setup_run.run_setup(setup_run.setup_arguments(settings))


def _requirements(config_settings: Config, *, is_editable: bool) -> list[str]:
    """Add torch, the compiler wheels and repair tools, if needed, to setuptools' requirements."""
    with _session(config_settings, Purpose.REQUIREMENTS) as project:
        missing_nvcc = nvcc.missing_version(project.context)
        try:
            requirements = build_meta.get_requires_for_build_wheel(
                _setuptools_options(config_settings)
            )
        except (BuildError, ModuleNotFoundError) as error:
            # setup.py may have asked for the torch or nvcc that is about to be installed.
            may_want_nvcc = missing_nvcc and isinstance(error, BuildError)
            if not (may_want_nvcc or _may_want_torch(error, project)):
                raise
            requirements = []
        if missing_nvcc and _may_use_cuda(project):
            # This hook isn't shown the build options, which may rule a prebuilt wheel out.
            may_be_prebuilt = not is_editable and "--build-option" not in (config_settings or {})
            if not (project.distribution and may_be_prebuilt and prebuilt.find(project)):
                requirements.append(compiler_wheels(missing_nvcc))
        requirements += _torch_requirements(project)
        if project.context.settings.manylinux and not is_editable and sys.platform == "linux":
            requirements += REPAIR_TOOLS
        return requirements


def _may_want_torch(error: Exception, project: Project) -> bool:
    """Return whether reading the project may have failed for want of a torch to ask for."""
    if isinstance(error, ModuleNotFoundError) and error.name != "torch":
        return False
    return bool(project.missing_torch and project.missing_torch.requirements)


def _torch_requirements(project: Project) -> list[str]:
    """Return what to ask the installer for, and say so, if the build needs a torch and has none."""
    missing, distribution = project.missing_torch, project.distribution
    if missing is None or not missing.requirements:
        return []
    from_project = []
    if distribution is not None:  # otherwise setup.py has failed without torch
        from_project = requirements_on_torch(distribution.install_requires or ())
        # A setup.py may list its extensions only once it can import torch.
        may_list_more = from_project and os.path.exists("setup.py")
        is_needed = may_list_more or any(map(uses_torch, project.extensions))
        if not is_needed or missing.is_deferred or project.context.settings.skip:
            return []
    requirements = list(missing.requirements)
    if not project.installer.overrides_torch:
        requirements += map(str, from_project)
    asked = [text for text in dict.fromkeys(requirements) if text != "torch"] or ["torch"]
    message = f"{missing.error.summary}, so it asks for {', '.join(asked)}"
    project.installer.print_to_installer(message)
    return asked


def _may_use_cuda(project: Project) -> bool:
    # A setup.py may list its CUDA extensions only once it sees a toolkit, so only a project
    # without a setup.py is known to need no nvcc.
    return any(map(uses_cuda, project.extensions)) or os.path.exists("setup.py")


def _is_for_setuptools(name: str) -> bool:
    return name.startswith("--") or name in _SETUPTOOLS_KEYS


def _setuptools_options(config_settings: Config) -> dict[str, Any]:
    """Return the entries of `-C` that are passed on to setuptools."""
    given = config_settings or {}
    return {name: value for name, value in given.items() if _is_for_setuptools(name)}


def _our_options(config_settings: Config) -> dict[str, object]:
    """Return the entries of `-C` that are our settings."""
    options = {}
    for name, value in (config_settings or {}).items():
        if not _is_for_setuptools(name):
            # A key that is given twice arrives as a list, and the last value counts.
            last = value[-1] if isinstance(value, list) else value
            options[name.removeprefix("cuda-build-ext.")] = last
    return options


@contextlib.contextmanager
def _session(
    config_settings: Config, purpose: Purpose, *, has_installer: bool = True
) -> Iterator[Project]:
    """Patch setuptools and the import system for one hook, and undo that afterwards."""
    options = _our_options(config_settings)
    try:
        with contextlib.ExitStack() as stack:
            # An editable install is no wheel to publish, and is built for this machine's GPUs.
            for_this_machine = {"manylinux": False} if purpose is Purpose.EDITABLE else {}
            # setup.py may call our helpers, each of which reads the settings for itself.
            stack.enter_context(installer_options({**options, **for_this_machine}))
            scratch = stack.enter_context(temporary_directory())
            installer = running_installer() if has_installer else Installer()

            # The context describes torch, so it can be made only once torch can be found.
            torch = _choose_torch(purpose, installer, scratch)
            if isinstance(torch, FoundTorch):
                stack.enter_context(importable(torch))
            context = current_context()
            if has_installer:
                context = _with_nvcc(context, purpose, installer)
            else:
                context = nvcc.use_cached(context)
            stack.enter_context(sharing_fetched_sites(context))

            missing_torch = torch if isinstance(torch, MissingTorch) else None
            project = Project(purpose, context, scratch, installer, missing_torch, options)
            stack.enter_context(_before_commands(project))
            stack.enter_context(_patches.hidden_from_discovery(_native_directories()))
            stack.enter_context(rebuilds.traced(project, config_settings))
            yield project
    except BuildError as error:
        raise SystemExit(f"error: {error}") from None


def _choose_torch(
    purpose: Purpose, installer: Installer, scratch: str
) -> FoundTorch | MissingTorch:
    environment = read_environment()
    settings = current_settings(environment)
    will_compile = False
    if purpose.compiles and not settings.skip:
        will_compile = os.path.exists("setup.py") or bool(declared_extensions(os.getcwd()))
    return TorchChooser(installer, environment, scratch, will_compile).choose(settings.torch_python)


def _with_nvcc(context: BuildContext, purpose: Purpose, installer: Installer) -> BuildContext:
    """Return a context that finds a cached or newly fetched nvcc, if the build is isolated."""
    site = _build_site()
    if site is None or purpose is Purpose.SDIST:
        return context
    context = nvcc.use_cached(context)
    # A setup.py may look for nvcc. Other projects wait until they need it.
    if os.path.exists("setup.py") and not context.settings.prebuilt:
        if purpose is not Purpose.REQUIREMENTS:
            context = nvcc.fetch(context, installer, site)
    return context


def _build_site() -> Path | None:
    """Return a directory on `sys.path` that belongs to an isolated build's environment, if any."""
    for directory in map(Path, reversed(sys.path)):
        if is_isolated(directory.parts) and directory.is_dir():
            return directory
    return None


def _before_commands(project: Project) -> contextlib.AbstractContextManager[object]:
    """Step in when setuptools has read the project, and is about to run its commands."""
    import distutils.core  # setuptools' own copy, now that setuptools is imported

    original = vars(distutils.core)["run_commands"]

    def run_commands(distribution: Distribution) -> Distribution:
        project.attach(distribution)
        setuptools_commands.install(project)
        if project.purpose is Purpose.SDIST:
            vendored.add_to_sdist(distribution)
        if project.purpose is Purpose.WHEEL and project.extensions:
            wheel = prebuilt.find(project)
            if wheel:
                directory = distribution.get_option_dict("bdist_wheel")["dist_dir"][1]
                prebuilt.deliver(wheel, Path(directory), project)
                return distribution
            with contextlib.suppress(UntrackedError):  # the wheel then gets no hash
                project.hash_sources()
        site = _build_site()
        if site and project.purpose.compiles and any(map(uses_cuda, project.extensions)):
            project.context = nvcc.fetch(project.context, project.installer, site)
        with sharing_fetched_sites(project.context):
            original(distribution)
        setuptools_commands.finish(project)
        return distribution

    return _patches.command_runner(run_commands)


def _native_directories() -> list[str]:
    """List top directories such as `csrc`, which package discovery would take for packages."""
    names = []
    for path in Path().iterdir():
        if path.is_dir() and path.name.isidentifier() and not (path / "__init__.py").exists():
            if path.name in _NATIVE_DIRECTORIES or not any(path.rglob("*.py")):
                names.append(path.name)
    return names
