"""Let torch's builder compile an extension, after we have made our own checks and choices.

torch's builder compiles for Windows, macOS, ROCm and SYCL, and for a project that has changed how
the builder works. For such a project, its compiler calls come back to our pipeline. In this file,
`command` is our `BuildExtension`.
"""

from __future__ import annotations

import contextlib
import copy
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from setuptools import Extension

from .._build.context import BuildContext
from .._build.other_builder import FOR_PLATFORM, check_settings, torch_original
from .._environment import exported
from .._errors import BuildError
from .._request import uses_cuda
from . import compiler_changes, interception, torch_changes
from .compiler_changes import CompilerWatch
from .interception import Interception
from .operator_libraries import adding_empty_modules
from .torch_setup import environment_for_torch, extension_for_torch
from .translate import flag_groups, uses_torch, with_dependencies, without_pythons_flags

PLATFORM = sys.platform
# These private methods of torch's command change an extension's flags.
_FLAG_METHODS = ("_add_compile_flag", "_define_torch_extension_name", "_add_gnu_cpp_abi_flag")
# Preparing an extension fills the context's caches, and for ROCm it rewrites shared headers.
_preparing = threading.Lock()

Build = Callable[[Extension], None]


def is_needed(extensions: Sequence[Extension], context: BuildContext) -> bool:
    """Return whether this platform, a torch for ROCm or a SYCL source needs torch's builder."""
    if PLATFORM != "linux" or (context.framework and context.framework.is_rocm):
        return True
    sources = (source for extension in extensions for source in extension.sources)
    return any(str(source).endswith(".sycl") for source in sources)


@dataclass(frozen=True)
class BuilderChanges:
    """A project's changes that our own builds can't carry out. It is false if there are none."""

    in_torch: Sequence[str] = ()  # names in `torch.utils.cpp_extension`
    in_command: Sequence[str] = ()  # private methods of torch's command that a subclass defines
    in_compiler: Sequence[str] = ()  # attributes of setuptools' compiler object
    in_nvcc: bool = False  # `PYTORCH_NVCC` names another compiler

    @classmethod
    def find(
        cls, command: Any, extension: Extension, watch: CompilerWatch, in_torch: Sequence[str]
    ) -> BuilderChanges:
        """Collect the changes that affect one extension."""
        in_command = [
            name
            for name in _FLAG_METHODS
            if hasattr(command, name)
            and not compiler_changes.is_from(getattr(command, name), ["torch"])
        ]
        in_nvcc = uses_cuda(extension.sources) and torch_changes.names_another_nvcc(command.context)
        return cls(in_torch, in_command, watch.find_changes(command.compiler), in_nvcc)

    def __bool__(self) -> bool:
        return bool(self.in_torch or self.in_command or self.in_compiler or self.in_nvcc)

    def __str__(self) -> str:
        """List the full names of the changes."""
        names = [f"{torch_changes.MODULE}.{name}" for name in self.in_torch]
        names += self.in_command
        names += [f"compiler.{name}" for name in self.in_compiler]
        if self.in_nvcc:
            names.append("PYTORCH_NVCC")
        return ", ".join(names)


def build(
    command: Any, extension: Extension, changes: BuilderChanges, watch: CompilerWatch
) -> None:
    """Build one extension with torch's builder, or with setuptools alone if that is enough."""
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(compiler_changes.honouring(changes.in_compiler, command.compiler))
        if _is_for_setuptools(command, extension, changes):
            intercepted = _intercept(command, "setuptools", changes, needs_toolkit=False)
            cleanup.enter_context(exported(intercepted.variables if intercepted else {}))
            _build_with_setuptools(command, extension, changes, watch)
        else:
            if _is_lazy(changes, command.context):
                from .lazy_link import adding_lazy_runtime  # slow to import

                cleanup.enter_context(adding_lazy_runtime(command.compiler, command.context))
            cleanup.enter_context(adding_empty_modules(command.compiler))
            _build_with_torch(command, extension, changes, watch, cleanup)


def _intercept(
    command: Any, builder: str, changes: BuilderChanges, *, needs_toolkit: bool
) -> Interception | None:
    """Prepare to take a builder's compiler calls where we can, and tell the user who builds."""
    context: BuildContext = command.context
    intercepted = None
    if changes:
        toolkit = context.toolkit if needs_toolkit else None
        force, is_lazy = bool(command._ignores_cache), needs_toolkit and _is_lazy(changes, context)
        intercepted = interception.prepare(context, toolkit, force=force, has_lazy_link=is_lazy)
    announce(builder, str(changes), intercepted, context)
    if intercepted:
        for name in ("compiler_so", "compiler_so_cxx"):
            if hasattr(command.compiler, name):
                flags = without_pythons_flags(getattr(command.compiler, name), context)
                setattr(command.compiler, name, flags)
    return intercepted


def _is_lazy(changes: BuilderChanges, context: BuildContext) -> bool:
    """Return whether `lazy` is on, and the project has left the link as it is."""
    may_change_link = any("link" in name for name in changes.in_compiler) or any(
        name.startswith("BuildExtension.") or name == "*" for name in changes.in_torch
    )
    return context.settings.lazy and bool(changes) and not may_change_link


def announce(
    builder: str, changed: str, intercepted: Interception | None, context: BuildContext
) -> None:
    """Say why another builder is used, and check the settings. `changed` lists the changes."""
    reason = f"to honour the change to {changed}" if changed else FOR_PLATFORM
    is_intercepted = intercepted is not None
    check_settings(
        context.settings, builder, reason, context.reporter, is_intercepted=is_intercepted
    )
    message = f"{builder} compiles here"
    if not (intercepted and intercepted.reaches_nvcc):
        message += ", without our cache and fast path"
    if changed:
        context.reporter.notice(f"{message}, {reason}")
    else:
        context.reporter.info(message)


def _is_for_setuptools(command: Any, extension: Extension, changes: BuilderChanges) -> bool:
    """Return whether only the compiler was changed, and the extension needs nothing of torch."""
    context: BuildContext = command.context
    if not changes and context.framework is None:  # on another platform, with no torch
        needs_torch = uses_torch(extension, (), extension.include_dirs, context)
        return not (needs_torch or uses_cuda(extension.sources))
    if not changes.in_compiler or changes.in_torch or changes.in_command:
        return False
    if uses_torch(extension, (), extension.include_dirs, context):
        return False
    project_runs_nvcc = ".cu" in command.compiler.src_extensions
    if context.framework is None or project_runs_nvcc:
        return True
    return not uses_cuda(extension.sources) and not isinstance(extension.extra_compile_args, dict)


def _build_with_setuptools(
    command: Any, extension: Extension, changes: BuilderChanges, watch: CompilerWatch
) -> None:
    """Build with setuptools alone, and in parallel if the project's changes allow that."""
    # A wrapper around our proxy for `compile` stays on this thread. Any other change would run on
    # several threads, and may not be safe there.
    if watch.bypassed_by_ninja(changes.in_compiler) or list(changes.in_compiler) != ["compile"]:
        command._build_with_setuptools(extension)
        return
    budget = command.context.budget(command._jobs)
    jobs = budget.jobs or budget.slots()
    with compiler_changes.compiling_in_parallel(watch.proxies["compile"], jobs):
        command._build_with_setuptools(extension)


def _build_with_torch(
    command: Any,
    extension: Extension,
    changes: BuilderChanges,
    watch: CompilerWatch,
    cleanup: contextlib.ExitStack,
) -> None:
    """Set up this process and the compiler for torch's builder, and build one extension.

    If the project builds extensions in parallel, the other extensions start as soon as ninja does.
    """
    context: BuildContext = command.context
    compiler, queue, proxies = command.compiler, command._queue, watch.proxies
    is_parallel = queue is not None and queue.threads > 1
    together = [extension]
    if is_parallel:
        for other in command.extensions:
            if other.name != extension.name and _needs_torchs_builder(command, other, changes):
                together.append(other)
    # What a subclass's build_extension has wrapped around our proxies must stay outermost.
    outermost = {name: getattr(compiler, name) for name in proxies}

    def start_the_others(run_ninja: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if queue.build_on_thread is None:
            queue.cleanup.push(cleanup.pop_all())  # the other threads need this set-up for longer
            names = {each.name for each in together}
            queue.start_threads(partial(_build_on_thread, command, changes, intercepted), names)
        return run_ninja(*args, **kwargs)

    def build_inside_torchs_wrappers(prepared: Extension) -> None:
        for name, proxy in proxies.items():
            proxy.target = getattr(compiler, name)
            cleanup.callback(setattr, proxy, "target", proxy.method)
        # Without ninja, torch edits the compiler for each source, so threads can't share it.
        if is_parallel and builder.use_ninja:
            proxies["compile"].target = partial(start_the_others, compiler.compile)
        vars(compiler).update(outermost)
        command._build_with_setuptools(prepared)

    nvcc_flags = _nvcc_flags(together, context)
    has_cuda = nvcc_flags is not None
    intercepted = _intercept(command, "torch's builder", changes, needs_toolkit=has_cuda)
    # ninja runs every command that its log doesn't have. Our cache decides better than file times.
    if command._ignores_cache or (intercepted and intercepted.reaches_nvcc):
        for log in Path(command.build_temp).rglob(".ninja_log"):
            log.unlink()
    cleanup.enter_context(
        environment_for_torch(context, PLATFORM, nvcc_flags, intercepted, command._jobs)
    )
    prepared = _prepared(extension, changes, intercepted, context)
    bypassed = watch.bypassed_by_ninja(changes.in_compiler)
    use_ninja = _choose_ninja(prepared, changes, bypassed, context, is_wanted=command.use_ninja)
    builder = _builder_for(command)
    builder.build_extension = build_inside_torchs_wrappers
    vars(compiler).update({name: proxy.method for name, proxy in proxies.items()})
    if use_ninja and "compile" in changes.in_compiler:
        # The project's `compile` may call `_compile` itself. With no ninja and no extension, all
        # that torch's builder does is to teach `_compile` to run nvcc.
        _run_builder(builder, [], use_ninja=False)
    _run_builder(builder, [prepared], use_ninja=use_ninja)


def _needs_torchs_builder(command: Any, extension: Extension, changes: BuilderChanges) -> bool:
    """Return whether the changes that sent one extension to torch's builder also send this one."""
    if changes.in_nvcc and not (changes.in_torch or changes.in_command or changes.in_compiler):
        return uses_cuda(extension.sources)
    return not _is_for_setuptools(command, extension, changes)


def _prepared(
    extension: Extension,
    changes: BuilderChanges,
    intercepted: Interception | None,
    context: BuildContext,
) -> Extension:
    reaches_nvcc = intercepted is not None and intercepted.reaches_nvcc
    return extension_for_torch(
        extension, changes.in_torch, changes.in_compiler, context, intercepts_nvcc=reaches_nvcc
    )


def _build_on_thread(
    command: Any, changes: BuilderChanges, intercepted: Interception | None, extension: Extension
) -> None:
    """Build a further extension, on any thread, with the compiler as it is already set up."""
    with _preparing:
        context = command.context
        extension = with_dependencies(extension, context)
        prepared = _prepared(extension, changes, intercepted, context)
    builder = _builder_for(command)
    # Two runs of ninja in one directory would overwrite each other's files.
    builder.build_temp = os.path.join(command.build_temp, extension.name)
    # torch's builder must run to add its flags, but it also wraps the compiler. It gets a copy.
    builder.compiler = copy.copy(command.compiler)

    def build_with_the_shared_compiler(prepared: Extension) -> None:
        builder.compiler = command.compiler
        builder._build_with_setuptools(prepared)

    builder.build_extension = build_with_the_shared_compiler
    _run_builder(builder, [prepared], use_ninja=True)


def _nvcc_flags(extensions: Sequence[Extension], context: BuildContext) -> Sequence[str] | None:
    """Return the flags that decide torch's list of architectures, or None if nothing uses CUDA."""
    with_cuda = [each for each in extensions if uses_cuda(each.sources, each.libraries)]
    if context.torch.is_rocm or not with_cuda:
        return None
    if len(with_cuda) > 1:
        # They share the default list. One that names architectures has them in its own flags.
        return ()
    return flag_groups(with_cuda[0], context)["nvcc"]


def _run_builder(builder: Any, extensions: list[Extension], *, use_ninja: bool) -> None:
    """Call torch's `build_extensions`, which in turn calls the builder's `build_extension`."""
    builder.extensions = extensions
    builder.use_ninja = use_ninja
    builder.parallel = None  # there is one extension at most, and MAX_JOBS has the number of jobs
    try:
        torch_original("BuildExtension").build_extensions(builder)
    except BuildError:
        raise
    except RuntimeError as error:
        which = "".join(f" for {extension.name}" for extension in extensions)
        raise BuildError(f"torch's builder failed{which}: {error}") from error


def _builder_for(command: Any) -> Any:
    """Copy the command into a class that also derives from torch's, so that overrides work."""
    cls, torch_class = type(command), torch_original("BuildExtension")
    if not issubclass(cls, torch_class):
        cls = type(cls.__name__, (cls, torch_class), {})
    builder: Any = object.__new__(cls)
    vars(builder).update(vars(command))
    return builder


def _choose_ninja(
    extension: Extension,
    changes: BuilderChanges,
    bypassed: Sequence[str],
    context: BuildContext,
    *,
    is_wanted: bool,
) -> bool:
    """Return whether torch's builder should use ninja.

    Some changes work only with ninja, and those in `bypassed` work only without it. If the project
    has both kinds, ninja wins and the user gets a warning.
    """
    need_ninja = [name for name in changes.in_torch if "ninja" in name]
    if changes.in_nvcc:
        need_ninja.append("PYTORCH_NVCC")
    if "nvcc_dlink" in extension.extra_compile_args:
        need_ninja.append("the device link")
    if not need_ninja:
        return is_wanted and not bypassed
    if bypassed:
        context.reporter.warn(
            f"{need_ninja[0]} needs ninja, whose compiles may not go through the changed "
            f"compiler.{bypassed[0]}"
        )
    return True


class ExtensionQueue:
    """Calls a subclass's `build_extension` for each extension.

    Our own builds need the main thread, and torch's builder is faster with several threads. Which
    builder compiles is known only inside the first call, so further threads are started from there.
    """

    def __init__(self, extensions: Iterable[Extension], build: Build, threads: int) -> None:
        self.threads = threads
        self.cleanup = contextlib.ExitStack()  # it is closed when every thread has finished
        self.build_on_thread: Build | None = None  # it does the compiling once threads have started
        self._pending = iter(extensions)
        self._deferred: list[Extension] = []
        self._build = build
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(threads)
        self._workers: list[Future[None]] = []

    def run(self) -> None:
        """Build all extensions. After a failure, running builds finish and no new one begins."""
        with self.cleanup, self._pool:
            self._work()
        for worker in self._workers:
            worker.result()
        self.threads = 1
        self.build_on_thread = None
        for extension in self._deferred:
            self._build(extension)

    def start_threads(self, build_on_thread: Build, names: Collection[str]) -> None:
        """Build the remaining extensions with these names in parallel, and the rest afterwards."""
        remaining = list(self._pending)
        self._pending = iter([each for each in remaining if each.name in names])
        self._deferred = [each for each in remaining if each.name not in names]
        self.build_on_thread = build_on_thread
        self._workers = [self._pool.submit(self._work) for _ in range(self.threads - 1)]

    def _work(self) -> None:
        try:
            for extension in iter(self._take, None):
                self._build(extension)
        except BaseException:
            self._pending = iter(())
            raise

    def _take(self) -> Extension | None:
        with self._lock:
            return next(self._pending, None)
