"""The one way through: probe, choose, plan, execute."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from ._cache.store import FORMAT
from ._config.environment import Environment
from ._config.settings import Settings
from ._console.reporter import Reporter
from ._engine.build import BuildSummary, execute
from ._model.arch import Arch, ArchList
from ._model.errors import BuildError
from ._model.nvcc_args import last_value, parse_nvcc_args
from ._model.plan import BuildPlan, ExtensionPlan
from ._model.spec import CUDA_SUFFIXES, BuildRequest, ExtensionSpec
from ._model.toolchain import Compiler, Framework, Gpu, Toolkit, Unusable
from ._plan.commands import Choices, Planner, user_nvcc_options
from ._plan.compile_commands import compile_commands
from ._probe import compilers, gpus, resources, toolkits, torch_install
from ._select.compiler import choose_compiler
from ._select.jobs import Budget
from ._select.targets import TARGET_OPTIONS, TargetChooser, Targets, named_in_flags
from ._select.toolkit import choose_toolkit

_UNCHECKED_HOST = ("-allow-unsupported-compiler", "--allow-unsupported-compiler")


def _named_in_list(text: str | None) -> list[Arch]:
    typed = ArchList.parse(text) if text else ArchList()
    return [*typed.archs, *(arch for family in typed.families for arch in family)]


def installed_torch(environment: Environment, settings: Settings) -> Framework | None:
    folder = torch_install.torch_folder()
    if folder is None:
        return None
    memory = settings.cache_dir and os.path.join(settings.cache_dir, FORMAT, "torch")
    return torch_install.read(folder, environment, memory if settings.cache else None)


@dataclass
class BuildContext:
    """This machine as one build sees it. Each fact is probed when first needed, and once."""

    environment: Environment
    settings: Settings
    reporter: Reporter
    framework: Framework | None

    def __post_init__(self) -> None:
        self._compilers: dict[object, Compiler] = {}

    @cached_property
    def installed_toolkits(self) -> list[Toolkit | Unusable]:
        return toolkits.installed(self.environment, self.framework, self.settings.system_toolkits)

    @cached_property
    def users_toolkit(self) -> Toolkit | Unusable | None:
        return toolkits.chosen_by_user(self.environment, self.reporter)

    @cached_property
    def toolkit(self) -> Toolkit:
        toolkit = choose_toolkit(
            self.users_toolkit,
            lambda: self.installed_toolkits,
            self.framework,
            self.settings,
            self.reporter,
        )
        against = f" for {self.framework}" if self.framework else ""
        self.reporter.info(f"CUDA {toolkit.release} in {toolkit.root} ({toolkit.origin}){against}")
        return toolkit

    @cached_property
    def gpus(self) -> list[Gpu]:
        return gpus.visible_gpus(self.environment)

    @property
    def target_chooser(self) -> TargetChooser:
        return TargetChooser(
            self.toolkit, self.framework, lambda: self.gpus, self.reporter, self.settings.strict
        )

    @property
    def users_list(self) -> tuple[str, str] | None:
        return self.environment.users_list(self.settings.archs)

    def targets(self, nvcc_flags: tuple[str, ...] = ()) -> Targets:
        options = parse_nvcc_args(nvcc_flags)
        if forced := self.settings.force_archs:
            # `run` sets the variable to the forced list, so another value is the setup.py's.
            listed = (
                self.environment.get("TORCH_CUDA_ARCH_LIST")
                if self.environment.is_under_run
                else None
            )
            asked = named_in_flags(options) or _named_in_list(None if listed == forced else listed)
            return self.target_chooser.overridden(asked, forced)
        return self.target_chooser.choose(options, *self.users_list or (None,))

    def _targets_by_source(self, spec: ExtensionSpec) -> dict[str, Targets]:
        own = dict(spec.source_archs)
        has_own = any(each.name in TARGET_OPTIONS for each in parse_nvcc_args(spec.nvcc_flags))
        flags = spec.nvcc_flags if has_own else spec.device_link_flags or ()

        @cache
        def choose(listed: str | None, owner: str) -> Targets:
            if listed is None:
                targets = self.targets(flags)
            elif forced := self.settings.force_archs:
                targets = self.target_chooser.overridden(_named_in_list(listed), forced)
            else:
                targets = self.target_chooser.from_list(listed, f"the archs of {owner}")
            self.reporter.info(f"targets {targets}")
            return targets

        return {
            source: choose(own.get(source) or spec.archs, source if source in own else spec.name)
            for source in spec.sources
            if source.endswith(CUDA_SUFFIXES)
        }

    def budget(self, jobs: int | None = None) -> Budget:
        count = self.environment.count
        return Budget(resources.available(), jobs or count("MAX_JOBS"), count("NVCC_THREADS"))

    def choices(self, spec: ExtensionSpec) -> Choices:
        toolkit = self.toolkit if spec.needs_toolkit else None
        host = self.host_compiler(spec) if spec.has_cuda_sources else None
        # One compiler for everything, unless the user named another or nvcc got a C driver.
        shares_host = (
            host and not self.environment.get("CXX") and "++" in os.path.basename(host.path)
        )
        has_c = not spec.uses_framework and any(each.endswith(".c") for each in spec.sources)
        folders = (*toolkit.library_dirs, *self._cuda_wheel_libraries()) if toolkit else ()
        return Choices(
            cxx=host if host and shares_host else self._cxx_compiler(spec),
            cc=self._c_compiler if has_c else None,
            toolkit=toolkit,
            host=host,
            targets=self._targets_by_source(spec),
            versioned_libraries=toolkits.versioned_libraries(folders),
        )

    def _cuda_wheel_libraries(self) -> tuple[str, ...]:
        return self.framework.cuda_library_dirs if self.framework else ()

    def _standard(self, spec: ExtensionSpec) -> int:
        return self.framework.cxx_standard if self.framework and spec.uses_framework else 11

    def _cxx_compiler(self, spec: ExtensionSpec) -> Compiler:
        standard = self._standard(spec)
        if standard not in self._compilers:
            demanded = compilers.from_variable("CXX", self.environment)
            installed = compilers.installed(self.environment, None)
            self._compilers[standard] = choose_compiler(
                demanded, (), installed, None, standard, self.reporter
            )
        return self._compilers[standard]

    @cached_property
    def _c_compiler(self) -> Compiler:
        demanded = compilers.from_variable("CC", self.environment, "c")
        usual = (
            compilers.describe([name], "PATH", self.environment, "c")
            for name in ("cc", "gcc", "clang")
        )
        return choose_compiler(demanded, (), usual, None, 0, self.reporter)

    def host_compiler(self, spec: ExtensionSpec) -> Compiler:
        environment = self.environment
        before, after = user_nvcc_options(environment)
        project = parse_nvcc_args(spec.nvcc_flags)
        named = (
            ("-ccbin in NVCC_APPEND_FLAGS", last_value(after, "-ccbin")),
            ("-ccbin in the project's flags", last_value(project, "-ccbin")),
            ("-ccbin in NVCC_PREPEND_FLAGS", last_value(before, "-ccbin")),
            ("NVCC_CCBIN", environment.get("NVCC_CCBIN")),
        )
        origin, path = next((each for each in named if each[1]), ("", None))
        unchecked = any(each.name in _UNCHECKED_HOST for each in (*before, *project, *after))
        key = (path, unchecked, self._standard(spec))
        if key not in self._compilers:
            preferred = (compilers.from_variable(name, environment) for name in ("CC", "CXX"))
            self._compilers[key] = choose_compiler(
                compilers.describe([path], origin, environment) if path else None,
                filter(None, preferred),
                compilers.installed(environment, self.toolkit),
                replace(self.toolkit, newest_host={}) if unchecked else self.toolkit,
                self._standard(spec),
                self.reporter,
            )
            self.reporter.detail(f"host compiler {self._compilers[key]}")
        return self._compilers[key]


def plan_extension(spec: ExtensionSpec, root: str, context: BuildContext) -> ExtensionPlan:
    if spec.uses_framework and context.framework is None:
        raise torch_install.missing_torch()
    for source in spec.sources:
        if not os.path.isfile(os.path.join(root, source)):
            raise BuildError(
                f"{spec.name}: the source {source} does not exist", f"looked in: {root}"
            )
    framework = context.framework if spec.uses_framework else None
    choices = context.choices(spec)
    return Planner(
        root, spec, choices, framework, context.environment, context.reporter
    ).extension()


def build(request: BuildRequest, context: BuildContext) -> BuildSummary:
    """Build every binary. An optional one that fails is listed in the outcome, and not raised."""
    extensions = []
    skipped = {}
    for spec in request.specs:
        try:
            extensions.append(plan_extension(spec, request.root, context))
        except BuildError as error:
            if not spec.optional:
                raise
            skipped[spec.name] = error
    plan = BuildPlan(request.root, tuple(extensions), context.framework)
    if context.settings.compile_commands:  # first, so that it is there when a compile fails
        database = Path(request.root, "compile_commands.json")
        database.write_text(json.dumps(compile_commands(plan), indent=1) + "\n")
    budget = context.budget(request.jobs)
    outcome = execute(plan, budget, context.environment, context.settings, context.reporter)
    outcome.failed.update(skipped)
    return outcome
