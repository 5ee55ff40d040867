"""The context of one build: its settings, and the facts about this machine that it needs."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

from .._binary.loader import Loader
from .._cache import permissions
from .._cache.store import FORMAT, Store
from .._environment import RUN_VARIABLE, Environment, initial_environment, read_environment
from .._errors import BuildError
from .._log import Reporter, reporter_for
from .._settings import Settings, read_settings
from .._stderr_forwarding import stream_of_run
from .._toolchain import compilers, gpus, toolkits, torch_install
from .._toolchain.architecture_choice import ArchitectureChooser, Lists, SourceNeeds
from .._toolchain.architecture_resolver import ArchitectureResolver
from .._toolchain.architectures import Architectures
from .._toolchain.compiler_choice import CompilerChooser
from .._toolchain.compilers import Unusable
from .._toolchain.gpus import Gpu
from .._toolchain.toolkit_choice import ToolkitChooser
from .._toolchain.toolkits import Toolkit
from .._toolchain.torch_install import Framework
from .scheduler.queue import Budget

# A backend hook runs setup.py, which calls our helpers itself and can't be handed a context.
_from_installer: ContextVar[Mapping[str, object] | None] = ContextVar("options", default=None)
_fetched_sites: ContextVar[tuple[str, ...]] = ContextVar("fetched_sites", default=())


@dataclass(frozen=True)
class BuildContext:
    """The inputs of one build, and this machine as that build sees it.

    An entry point makes one context, and passes it down. Each fact about the machine is probed
    once, when it is first needed. The rules that choose among the facts are in `_toolchain`. For
    other inputs, make another context with `dataclasses.replace`.
    """

    environment: Environment
    settings: Settings
    reporter: Reporter
    framework: Framework | None
    known_gpus: Sequence[Gpu] | None = None  # from a running framework; None asks the driver
    cache_warning: str | None = None  # why the cache is off, for a build to print
    # Directories with the compiler wheels that we have fetched. They come before `sys.path`.
    fetched_sites: tuple[str, ...] = field(default_factory=_fetched_sites.get)
    has_projects_archs: bool = False  # the project, and not its user, gave the setting `archs`
    is_for_publishing: bool = False  # the wheel is for other machines, whatever GPUs this one has

    @property
    def torch(self) -> Framework:
        """The framework, for a caller that needs one. Raises `BuildError` if it is missing."""
        if self.framework is None:
            raise BuildError(
                f"torch is not installed for {sys.executable}",
                "pip hides it from a build, unless build isolation is off",
                fix="pip install torch; then use --no-build-isolation, or cuda_build_ext.backend",
            )
        return self.framework

    @property
    def store(self) -> Store | None:
        """The cache on disk, or None if it is turned off."""
        settings = self.settings
        return Store(settings.cache_dir) if settings.cache and settings.cache_dir else None

    @cached_property
    def installed_toolkits(self) -> list[Toolkit | Unusable]:
        in_system = self.settings.system_toolkits
        return toolkits.installed(self.environment, self.framework, in_system, self.fetched_sites)

    @cached_property
    def users_toolkit(self) -> Toolkit | Unusable | None:
        """The toolkit that a variable such as `CUDA_HOME` names."""
        return toolkits.chosen_by_user(self.environment, self.reporter)

    @property
    def toolkit_chooser(self) -> ToolkitChooser:
        return ToolkitChooser(
            self.users_toolkit,
            lambda: self.installed_toolkits,
            self.framework,
            self.settings,
            self.reporter,
        )

    @cached_property
    def toolkit(self) -> Toolkit:
        """The chosen toolkit. Raises `BuildError` if there is none, or if it doesn't fit."""
        return self.toolkit_chooser.checked()

    @cached_property
    def gpus(self) -> Sequence[Gpu]:
        """The GPUs that this process can see."""
        if self.known_gpus is not None:
            return self.known_gpus
        return gpus.visible_gpus(self.environment)

    @cached_property
    def loader(self) -> Loader:
        """The dynamic loader's search for libraries."""
        return Loader(self.environment, self.framework)

    @cached_property
    def compiler_chooser(self) -> CompilerChooser:
        describe = cache(partial(compilers.describe, self.environment, self.script_directories))
        installed = partial(compilers.installed, self.environment)
        return CompilerChooser(self.environment, describe, installed, self.reporter)

    def script_directories(self) -> Iterator[str]:
        """Yield directories for scripts and stubs: the cache's if safe, then a temporary one."""
        top = self.settings.cache_dir
        if self.settings.cache and top and permissions.unsafe_reason(top) is None:
            store = Store(top)
            if store.prepare_directory(store.directory / "wrappers"):
                yield str(store.directory / "wrappers")
        yield permissions.private_directory()

    @property
    def architecture_resolver(self) -> ArchitectureResolver:
        return ArchitectureResolver(
            self.toolkit, self.framework, lambda: self.gpus, self.reporter, self.settings.strict
        )

    @property
    def architecture_lists(self) -> Lists:
        """The user's and the project's lists of architectures."""
        lists = Lists.read(
            self.environment, self.settings, is_projects_setting=self.has_projects_archs
        )
        return replace(lists, is_portable=self.is_for_publishing)

    @property
    def architecture_chooser(self) -> ArchitectureChooser:
        return ArchitectureChooser(self.architecture_resolver, self.architecture_lists)

    @property
    def requested_architectures(self) -> tuple[str, str] | None:
        """The list of architectures that the user gave, and the name of its setting or variable."""
        return self.environment.arch_list(self.settings.archs)

    def architectures(self, nvcc_flags: Sequence[str] = ()) -> Architectures:
        """Return the architectures to build for, for a source with these flags."""
        return self.architecture_chooser.choose(SourceNeeds(tuple(nvcc_flags)))

    def budget(self, jobs: int | None = None) -> Budget:
        """Return the CPUs and memory that are free now, with the user's limits."""
        budget = Budget.measure(self.environment, jobs)
        initial = self.environment.initial
        # A setup.py sets MAX_JOBS for the memory that its kernels take, and we compile none.
        if self.settings.lazy and initial is not None:
            return replace(budget, jobs=jobs or initial.count("MAX_JOBS"))
        return budget

    def with_reporter(self, reporter: Reporter) -> BuildContext:
        """Return a context for a further build, with the facts that this one has probed so far."""
        context = copy.copy(self)
        vars(context)["reporter"] = reporter
        return context


def installed_torch(environment: Environment, settings: Settings) -> Framework | None:
    """Describe the torch that this Python would import, without importing it."""
    directory = torch_install.torch_directory()
    if directory is None:
        return None
    cache_directory = None
    if settings.cache and settings.cache_dir:
        cache_directory = os.path.join(settings.cache_dir, FORMAT, "torch")
    return torch_install.read(directory, environment, cache_directory)


@contextmanager
def installer_options(options: Mapping[str, object]) -> Iterator[None]:
    """Apply a backend hook's `-C` settings to whatever setup.py calls inside this block."""
    token = _from_installer.set(options)
    try:
        yield
    finally:
        _from_installer.reset(token)


@contextmanager
def sharing_fetched_sites(context: BuildContext) -> Iterator[None]:
    """Give a backend hook's fetched nvcc to whatever setup.py calls inside this block."""
    token = _fetched_sites.set(context.fetched_sites)
    try:
        yield
    finally:
        _fetched_sites.reset(token)


def current_settings(
    environment: Environment, options: Mapping[str, object] | None = None
) -> Settings:
    """Read the settings of the project in the current directory."""
    merged = {}
    for given in (options or {}, _from_installer.get() or {}):  # the installer's options win
        for name, value in given.items():
            merged[name.replace("_", "-")] = value
    return read_settings(environment, os.getcwd(), merged)


def current_context(
    options: Mapping[str, object] | None = None, *, quiet: bool = False, for_a_build: bool = False
) -> BuildContext:
    """Make the context for the project in the current directory and the installed torch.

    With `for_a_build`, messages go straight to the terminal of an enclosing `cuda-build-ext run`,
    because pip would hide them, and variables that setup.py has changed can be told apart.
    """
    environment = read_environment()
    if for_a_build:
        environment = replace(environment, initial=initial_environment())
    settings = current_settings(environment, options)
    stream = stream_of_run(environment.get(RUN_VARIABLE)) if for_a_build else None
    reporter = reporter_for(
        verbose=settings.verbose,
        quiet=quiet and stream is None,
        stream=stream,
        # Compilers' warnings stay in the installer's log, as they would bury the other messages.
        tools_to_stderr=not (settings.verbose or settings.resources),
    )
    settings, cache_warning = permissions.without_unsafe_cache(settings)
    torch = installed_torch(environment, settings)
    from_installer = _from_installer.get()
    return BuildContext(
        environment,
        settings,
        reporter,
        torch,
        cache_warning=cache_warning,
        has_projects_archs="archs" not in (from_installer or {}),
        is_for_publishing=settings.manylinux and from_installer is not None,
    )
