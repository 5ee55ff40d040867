"""Plan the build of a JIT request, run it, and put what the compilers say in the caller's terms."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import _pipeline as pipeline
from .._build import device_reports, messages
from .._build.context import BuildContext
from .._build.failures import with_submodule_cause
from .._build.pool import Building, Slot
from .._build.summary import BuildSummary
from .._errors import BuildError, CompileError, Diagnostic
from .._log import Reporter
from .._plan.commands import BuildPlan
from .._request import BuildRequest, ExtensionSpec, uses_cuda
from .._toolchain import toolkits
from .._toolchain.flags import Trait, first_with
from .cache import JitCache
from .inline import with_own_lines
from .pytorch_nvcc import with_pytorch_nvcc
from .request import JitRequest

# It makes ptxas report each kernel's resources, and changes no code.
_REPORT_RESOURCES = "-Xptxas=-v"
_ASKS_FOR_RESOURCES = re.compile(r"-v\b|--verbose|-res(?:ource)?-usage")


class Probes:
    """Remembers what the last build found out about this machine, for the next one of a batch."""

    def __init__(self) -> None:
        self._inputs: object = None
        self._last: tuple[BuildContext, tuple[str, ...]] | None = None

    def context_for(
        self, jit_cache: JitCache, reporter: Reporter
    ) -> tuple[BuildContext, tuple[str, ...]]:
        """Return a build's context, and the executables that `PYTORCH_NVCC` names."""
        request, environment = jit_cache.request, jit_cache.environment
        has_cuda = uses_cuda((*request.sources, *request.inline))
        # Harnesses give each program a directory of its own, which changes no tool.
        variables = {**environment.variables, "TORCH_EXTENSIONS_DIR": ""}
        framework = request.describe_framework(environment, jit_cache.settings)
        inputs = (variables, vars(jit_cache.settings), framework, request.known_gpus, has_cuda)
        if self._last is not None and inputs == self._inputs:
            context, wrappers = self._last
            context = context.with_reporter(reporter)
        else:
            toolkits.clear_query_cache()  # a notebook can outlive the toolkit that it first saw
            settings, wrappers = jit_cache.settings, ()
            context = BuildContext(environment, settings, reporter, framework, request.known_gpus)
            if framework is not None and framework.name == "torch" and has_cuda:
                context, wrappers = with_pytorch_nvcc(context)
        self._inputs, self._last = inputs, (context, wrappers)
        return context, wrappers


@dataclass(frozen=True)
class Job:
    """A request that is ready for the pipeline."""

    request: JitRequest
    spec: ExtensionSpec
    plan: BuildPlan
    context: BuildContext
    names_sources: bool  # its output names the directory of its inline sources, so they are kept

    def run(self, slot: Slot[Any]) -> Building[BuildSummary]:
        """Build the library. The listings of inline sources are moved to the current directory."""
        context = self.context
        context.reporter.edit = self._for_caller
        try:
            summary = yield from pipeline.carry_out(self.plan, context, slot)
        except CompileError as error:
            raise self._error_for_caller(error) from None
        finally:
            context.reporter.edit = str
        if context.settings.report:
            summary.append_to(context.settings.report, context.reporter)
        listings = os.path.join(self.plan.root, device_reports.DIRECTORY)
        if self.request.inline and os.path.isdir(listings):
            shutil.copytree(listings, device_reports.DIRECTORY, dirs_exist_ok=True)
            shutil.rmtree(os.path.dirname(listings), ignore_errors=True)
        return summary

    def diagnostics(self, output: str) -> tuple[Diagnostic, ...]:
        """Read the compilers' output. A file gets its full path, and a string its own lines."""
        inline, root = self.request.inline, self.plan.root
        read_file = messages.lines_in(root)

        def read_line(file: str, number: int) -> str:
            if file in inline:
                return "".join(inline[file].code.split("\n")[number - 1 : number])
            return read_file(file, number)

        found = []
        for diagnostic in messages.parse(self._for_caller(output), read_line):
            if diagnostic.file and not inline:
                diagnostic = diagnostic._replace(file=os.path.join(root, diagnostic.file))
            found.append(diagnostic)
        return tuple(found)

    def _for_caller(self, output: str) -> str:
        """Return output with the lines of the caller's strings, and without what we asked for."""
        flags = list(self.spec.nvcc_flags)
        flags.remove(_REPORT_RESOURCES)
        for variable in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"):
            flags.append(self.context.environment.get(variable) or "")
        if not _ASKS_FOR_RESOURCES.search(" ".join(flags)):
            output = device_reports.without_resources(output)
        if self.request.inline:  # a wrapper source includes them by their full paths
            output = output.replace(f"{self.plan.root}/", "")
        return with_own_lines(output, self.request.inline)

    def _error_for_caller(self, error: CompileError) -> CompileError:
        if error.log and self.request.inline:
            with contextlib.suppress(OSError):
                log = Path(error.log)
                log.write_text(self._for_caller(log.read_text("utf-8")), "utf-8")
        return CompileError(
            error.summary,
            *self._for_caller("\n".join(error.details)).splitlines(),
            fix=error.fix,
            output=self._for_caller(error.output),
            log=error.log,
            diagnostics=self.diagnostics(error.output),
        )


def require_sources(request: JitRequest) -> None:
    """Raise `BuildError` if one of a request's files is missing."""
    for source in request.sources:
        if not os.path.isfile(source):
            error = BuildError(f"{request.name}: the source {source} does not exist")
            raise with_submodule_cause(error, [source])


def plan_job(jit_cache: JitCache, staging: str, reporter: Reporter, probes: Probes) -> Job:
    """Choose the tools and plan the commands. The library is to be made in `staging`."""
    request, settings = jit_cache.request, jit_cache.settings
    context, wrappers = probes.context_for(jit_cache, reporter)
    spec = _make_spec(request, staging, context, wrappers)

    def job_in(root: str, *, names_sources: bool = False) -> Job:
        own = _with_own_listings(context, request, root)
        plan, _ = pipeline.plan(BuildRequest(root, (spec,)), own)
        return Job(request, spec, plan, own, names_sources)

    if not request.inline:
        return job_in(os.path.commonpath([os.path.dirname(source) for source in request.sources]))
    root = Path(staging, "sources")
    root.mkdir()
    for name, source in request.inline.items():
        (root / name).write_text(source.text, encoding="utf-8")
    job = job_in(str(root))
    # Other builds stay out of the cache, where a prune could take their sources from under them.
    commands = job.plan.extensions[0].compiles
    has_debug_info = any(first_with(Trait.DEBUG_INFO, command.options) for command in commands)
    if has_debug_info or settings.ptx or settings.sass:
        return job_in(jit_cache.keep_sources(), names_sources=True)
    return job


def _make_spec(
    request: JitRequest, staging: str, context: BuildContext, wrappers: tuple[str, ...]
) -> ExtensionSpec:
    """Describe the library, with the flags that every JIT build gets."""
    spec = request.make_spec((*request.sources, *request.inline), context)
    environment = context.environment
    cflags, ldflags = environment.arguments("CFLAGS"), environment.arguments("LDFLAGS")
    return replace(
        spec,
        output=os.path.join(staging, request.filename),
        depends=(*spec.depends, *wrappers),
        base_flags=("-fPIC", *spec.base_flags, *cflags),
        nvcc_flags=(*spec.nvcc_flags, _REPORT_RESOURCES),
        base_link_flags=(*spec.base_link_flags, *cflags, *ldflags),  # -fopenmp is needed in both
    )


def _with_own_listings(context: BuildContext, request: JitRequest, root: str) -> BuildContext:
    """Return a context in which `ptx` and `sass`, which all loads share, name only this one's."""
    settings = context.settings
    if not (settings.ptx or settings.sass):
        return context
    ptx = _own_sources(settings.ptx, request, root, context.reporter)
    sass = _own_sources(settings.sass, request, root, context.reporter)
    return replace(context, settings=replace(settings, ptx=ptx, sass=sass))


def _own_sources(listed: str | None, request: JitRequest, root: str, reporter: Reporter) -> str:
    """Return the paths in a list that are sources of this request.

    A relative path in the list starts at the current directory, or at the sources' own.
    """
    sources = (*request.sources, *request.inline)
    own = {os.path.realpath(os.path.join(root, source)) for source in sources}
    selected = []
    for name in filter(None, (listed or "").split(os.pathsep)):
        matches = own & {os.path.realpath(name), os.path.realpath(os.path.join(root, name))}
        selected += [os.path.relpath(path, os.path.realpath(root)) for path in matches]
        if not matches:
            reporter.notice(f"no listing of {name}: it is not a source of {request.name}")
    return os.pathsep.join(selected)
