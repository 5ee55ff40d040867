"""The `build_ext` command.

It turns extensions into specs for the pipeline, or hands them to torch's builder. Its base classes
in `outputs.py` and `editable.py` deal with the files that a build leaves.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools import errors as setuptools_errors
from setuptools.command.build_ext import build_ext
from setuptools.extension import Library

from .. import _patches
from .. import _pipeline as pipeline
from .._build.context import BuildContext, current_context
from .._build.coverage import LeftOutError, check_build, why_useless
from .._build.summary import nothing_to_verify
from .._cache.manifest import Manifest
from .._environment import exported
from .._errors import BuildError, NothingToVerifyError
from .._plan.commands import ExtensionPlan
from .._request import BuildRequest, ExtensionSpec, uses_cuda
from .._settings import Settings
from .._settings.tables import key_names, unknown_key
from .._signals import propagating_handler_errors
from .._toolchain.architectures import Architectures, canonical
from . import declarations, interception, torch_architectures, torch_changes, torch_fallback
from .compiler_changes import CompilerWatch
from .editable import EditableInstall
from .generate import generate_all
from .python_modules import LeftOut
from .source_files import project_files
from .torch_fallback import BuilderChanges, ExtensionQueue
from .translate import CallRecorder, to_spec, with_dependencies

_SETTING_KEYS = {name.replace("-", "_") for name in key_names(Settings)}


class ExtensionError(setuptools_errors.CompileError, BuildError):
    """A `BuildError` that is also setuptools' own error, which it prints without a traceback."""


@contextlib.contextmanager
def _without_traceback() -> Iterator[None]:
    """Turn a `BuildError` from this block into an `ExtensionError`."""
    try:
        yield
    except BuildError as error:
        plain = ExtensionError(error.summary, *error.details, fix=error.fix)
        plain.log = error.log
        raise plain from error


class BuildExtension(EditableInstall, build_ext):
    """The `build_ext` command for C++ and CUDA extensions, in place of torch's of this name.

    Use it as `setup(cmdclass={"build_ext": BuildExtension})`. It compiles all extensions together,
    unless a subclass overrides `build_extension`. A failure raises an error that is both a
    `BuildError` and setuptools' `CompileError`. An optional extension that fails only warns.

    If the project patches `torch.utils.cpp_extension` or the methods or executables of
    `self.compiler`, torch's builder runs the build, and a notice says so. Its compiler calls still
    get our architectures, cache and fast path.
    """

    @classmethod
    def with_options(cls, **options: Any) -> type[BuildExtension]:
        """Return a subclass with these options: `no_python_abi_suffix`, `use_ninja` or any setting.

        Write a setting with underscores, as in `min_cuda="12.4"`. An unknown option gives a
        warning.
        """

        def initialize(self: BuildExtension, *args: Any, **kwargs: Any) -> None:
            cls.__init__(self, *args, **{**kwargs, **options})

        return type(cls.__name__, (cls,), {"__init__": initialize})

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.no_python_abi_suffix = kwargs.pop("no_python_abi_suffix", False)
        # This option matters only where torch's builder does the compiling.
        self.use_ninja = kwargs.pop("use_ninja", True)
        self._settings = {key: kwargs.pop(key) for key in list(kwargs) if key in _SETTING_KEYS}
        self._context: BuildContext | None = None
        self._queue: ExtensionQueue | None = None  # set while extensions are built one by one
        # The results of the build, by the name of the extension.
        self.built: dict[str, ExtensionPlan | None] = {}  # None if another builder compiled it
        self.manifests: dict[str, list[Manifest] | None] = {}  # None if the cache made none
        self.failures: dict[str, str] = {}  # the errors of optional extensions
        self._useless: set[str] = set()  # the extensions that have no code for any wanted GPU
        super().__init__(*args, **kwargs)
        if self._settings.get("debug"):  # other builders obey only setuptools' option of this name
            self.debug = True
        known = {option[0].rstrip("=").replace("-", "_") for option in self.user_options}
        self._unknown_options = [key for key in kwargs if key not in known]

    @property
    def context(self) -> BuildContext:
        """The context of this build, made when first needed."""
        if self._context is None:
            settings = dict(self._settings)
            if self.debug:  # a debugger needs all of torch's API, and the fast path drops some
                settings["fast"] = False
            with exported(torch_changes.find_changes().variables):
                context = current_context(settings, quiet=not self.verbose, for_a_build=True)
            self._context = torch_changes.with_nvcc_launcher(context)
            for key in self._unknown_options:
                problem = unknown_key(f"the option {key}", key, key_names(Settings))
                self._context.reporter.warn(str(problem))
        return self._context

    @property
    def _jobs(self) -> int | None:
        """The limit on parallel jobs that the user gave with `-j`, or None."""
        if not self.parallel or self.parallel is True or self._has_own_parallel:
            return None
        return int(self.parallel)

    @property
    def _overrides_build_extension(self) -> bool:
        return type(self).build_extension is not BuildExtension.build_extension

    @property
    def _has_own_parallel(self) -> bool:
        """Whether a subclass that overrides `build_extension` has set `parallel` itself.

        `parallel` is then a number of extensions, as for torch's builder, and not a limit on jobs.
        """
        if not (self.parallel and self._overrides_build_extension):
            return False
        options = [self.distribution.get_option_dict(name) for name in ("build", "build_ext")]
        given = [str(each["parallel"][1]) for each in options if "parallel" in each]
        return str(self.parallel) not in given

    @property
    def _extensions_at_once(self) -> int:
        """How many extensions torch's builder may compile at the same time."""
        if not self._has_own_parallel or self.shlibs:  # for a library, setuptools swaps compilers
            return 1
        if self.parallel is True:
            return os.cpu_count() or 1
        return max(int(self.parallel or 1), 1)

    @cached_property
    def _watch(self) -> CompilerWatch:
        return CompilerWatch()

    def initialize_options(self) -> None:
        super().initialize_options()
        self._ignores_cache: bool | None = None
        self._is_in_place = False
        self._has_verified = False

    def finalize_options(self) -> None:
        super().finalize_options()
        # Our backend has done this already. An sdist needs it too, so it can't wait for `run`.
        unfinished = declarations.unfinished(self.extensions or ())
        if unfinished:
            with _without_traceback():
                if any(extension.declared.generate for extension in unfinished):
                    generate_all(list(map(declarations.with_own_paths, unfinished)), self.context)
                for extension in unfinished:
                    declarations.finish(extension, self.context)
            self._context = None  # a subclass may yet set variables
        if self._ignores_cache is None:  # a second call would see the value set below
            self._ignores_cache = bool(self.force)
        # setuptools would skip an extension by its files' times. Our cache decides by content.
        self.force = True

    def get_ext_filename(self, fullname: str) -> str:
        filename: str = super().get_ext_filename(fullname)
        if not self.no_python_abi_suffix:
            return filename
        directory, name = os.path.split(filename)
        return os.path.join(directory, name.partition(".")[0] + os.path.splitext(name)[1])

    def get_export_symbols(self, ext: Any) -> Any:
        # A library of torch operators need not have the PyInit_ function that setuptools expects.
        return ext.export_symbols if os.name == "nt" else super().get_export_symbols(ext)

    def run(self) -> None:
        if self.extensions:
            # The watch is made now, because a subclass may set CC after setuptools has read it.
            self._watch = CompilerWatch()
        self._is_in_place = bool(self.inplace)  # setuptools clears `inplace` while it builds
        super().run()

    def build_extensions(self) -> None:
        """Build all extensions together, or one by one if `build_extension` is overridden."""
        self.check_extensions_list(self.extensions)
        self._context = None  # a subclass may have set variables since the context was made
        with propagating_handler_errors(), _without_traceback():
            if not self._overrides_build_extension and not self.shlibs:
                with self._recording_inputs(self.extensions):
                    self._build(self.extensions)
                self.drop_left_out()
                self._require_verified()
                return
            # The override may use each file as soon as its call to super() returns.
            self._queue = ExtensionQueue(self.extensions, self._build_one, self._extensions_at_once)
            try:
                with self._watch.installing_proxies(self.compiler):
                    self._queue.run()
            finally:
                self._queue = None
            self.drop_left_out()
            self._require_verified()

    def _require_verified(self) -> None:
        """Raise if `verify` is on and has compared nothing, whichever builder has called it."""
        if self.extensions and self.context.settings.verify:
            if not (self._has_verified or interception.has_verified()):
                raise nothing_to_verify(self.context.settings)

    def _build_one(self, extension: Extension) -> None:
        with self._unless_optional(extension):
            self.build_extension(extension)

    def build_extension(self, ext: Extension) -> None:
        """Build one extension. A subclass may override this and call it."""
        if not (self._queue and self._queue.build_on_thread):  # threads share one context
            self._context = None  # the override may have set variables, or patched torch
        with _without_traceback():
            if isinstance(ext, Library):
                super().build_extension(ext)
            else:
                with self._recording_inputs([ext]):
                    self._build([ext])

    def get_source_files(self) -> list[str]:
        """List the sources and their headers, so that an sdist is complete."""
        self.check_extensions_list(self.extensions)
        files = [path for path in super().get_source_files() if not os.path.isabs(path)]
        for extension in self.all_extensions:
            files += project_files(extension)
        return list(dict.fromkeys(files))

    @contextlib.contextmanager
    def _unless_optional(self, extension: Extension) -> Iterator[None]:
        """Turn a failure in this block into a warning, if the extension is optional."""
        try:
            yield
        except (setuptools_errors.CCompilerError, setuptools_errors.BaseError, BuildError) as error:
            if not extension.optional or isinstance(error.__cause__ or error, NothingToVerifyError):
                raise
            self._record_failure(extension.name, error)

    def _record_failure(self, name: str, error: Exception) -> None:
        self.failures[name] = str(error)
        self.context.reporter.warn(f"the optional extension {name} was not built: {error}")

    def _build(self, extensions: Sequence[Extension]) -> None:
        """Delegate the extensions that need another builder, and build the rest together."""
        for given in extensions:
            if given.optional:  # if it fails, an earlier build of it must not be shipped
                Path(self.get_ext_fullpath(given.name)).unlink(missing_ok=True)
        if self._queue and self._queue.build_on_thread:
            for given in extensions:
                with self._unless_optional(given):
                    selected = self._select_for_torch(given, is_patched=True)
                    if selected:
                        self._queue.build_on_thread(selected)
                        self.built[given.name] = None
            return
        in_torch = torch_changes.find_changes()
        is_other_platform = torch_fallback.is_needed(self.extensions, self.context)
        ours = []
        for given in extensions:
            with self._unless_optional(given):
                extension = with_dependencies(given, self.context)
                changes = BuilderChanges()
                if not is_other_platform:
                    changes = BuilderChanges.find(self, extension, self._watch, in_torch.patches)
                if is_other_platform or changes:
                    selected = self._select_for_torch(extension, is_patched=bool(changes))
                    if selected:
                        self.delegate_to_torch(selected, changes)
                else:
                    ours.append(extension)
        if ours:
            torch_changes.report_unused_variables(self.context)
            self._build_together(ours)

    def _select_for_torch(self, extension: Extension, *, is_patched: bool) -> Extension | None:
        """Return what torch's builder is to compile of an extension, or None if it is left out."""
        name, context = extension.name, self.context
        spec = ExtensionSpec(
            name, "", tuple(map(str, extension.sources)), optional=bool(extension.optional)
        )
        try:
            selected, chosen = torch_architectures.select(extension, context, is_patched=is_patched)
        except LeftOutError as error:
            check_build(self._request([spec]), {}, {name: error.summary}, context)
            self._leave_out(extension, error.summary)
            return None
        if chosen:
            check_build(self._request([spec]), {name: {"": chosen}}, {}, context)
            self._note_architectures(name, [chosen])
        return selected

    def _leave_out(self, extension: Extension, why: str) -> None:
        self.left_out[extension.name] = LeftOut(extension, why)
        self._useless.add(extension.name)

    def _note_architectures(self, name: str, chosen: Collection[Architectures]) -> None:
        if chosen:
            self.built_archs[name] = canonical(arch for each in chosen for arch in each.archs)
        if why_useless(chosen):
            self._useless.add(name)

    def _request(self, specs: Sequence[ExtensionSpec]) -> BuildRequest:
        """Make the request for these extensions, which may be only some of the project's."""
        settled = {*self._useless, *self.failures, *(spec.name for spec in specs)}
        others = [each for each in self.extensions if each.name not in settled]
        return BuildRequest(
            os.getcwd(),
            tuple(specs),
            self._jobs,
            bool(self._ignores_cache),
            is_partial=self._queue is not None,
            has_other_kernels=any(uses_cuda(each.sources) for each in others),
        )

    def delegate_to_torch(self, extension: Extension, changes: BuilderChanges) -> None:
        """Let torch's builder compile one extension, because of these changes or the platform."""
        torch_fallback.build(self, extension, changes, self._watch)
        self.built[extension.name] = None

    def _build_with_setuptools(self, extension: Extension) -> None:
        """Call setuptools' own `build_extension`, past our override and any subclass's."""
        super().build_extension(extension)

    def _build_together(self, extensions: Sequence[Extension]) -> None:
        """Send these extensions through the pipeline as one request."""
        specs = []
        for extension in extensions:
            with self._unless_optional(extension):
                specs.append(self._make_spec(extension))
        summary = pipeline.build(self._request(specs), self.context)
        if any("verified" in result.events for result in summary.sources):
            self._has_verified = True
        self.built.update(summary.built)
        self.manifests.update(summary.manifests)
        for name, plan in summary.built.items():
            self._note_architectures(name, plan.architectures.values())
        for extension in extensions:
            if extension.name in summary.left_out:
                self._leave_out(extension, summary.left_out[extension.name])
        for name, error in summary.failed.items():
            self._record_failure(name, error)

    def _make_spec(self, extension: Extension) -> ExtensionSpec:
        """Make an extension's spec from what setuptools would pass to its compiler."""
        recorder = CallRecorder(self.compiler)
        compiler = self.compiler
        self.compiler = recorder.compiler
        is_cython = any(str(source).endswith((".pyx", ".py")) for source in extension.sources)
        try:
            with contextlib.nullcontext() if is_cython else _patches.without_cython():
                super().build_extension(extension)
        finally:
            self.compiler = compiler
        spec = to_spec(extension, recorder, self.context)
        if self._is_in_place:
            return spec
        # An installed library finds torch's libraries by a path relative to its own.
        depth = self.get_ext_fullname(extension.name).count(".")
        return replace(spec, site_packages="$ORIGIN" + "/.." * depth)
