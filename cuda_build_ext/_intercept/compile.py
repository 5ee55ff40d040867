"""Carry out a compile that we understand: from the cache of calls, or else by the pipeline."""

from __future__ import annotations

from pathlib import Path

from .._cache.store import Store
from .._jit.machine import Capability, visible_capabilities
from .._toolchain.view_paths import flags_for_added_headers, with_real_include_dirs
from . import outputs
from .call import CompileCall
from .call_cache import CallCache, Compiled, records_directory
from .session import Surroundings, read_surroundings
from .temporary_dirs import TemporaryDirs, find_temporary_dirs


def compile_call(call: CompileCall, view: str | None) -> int | None:
    """Write the call's outputs and return 0, or return None to leave it to the real compiler.

    `view` is the toolkit view whose proxy was called, if any. Raises `BuildError`.
    """
    surroundings = read_surroundings()
    settings, reporter = surroundings.settings, surroundings.reporter
    call = _without_view(call, view)
    temporary = TemporaryDirs()
    if not records_directory(call, surroundings):
        temporary = find_temporary_dirs(call)

    cache = compiled = capabilities = None
    if settings.cache and settings.cache_dir and not (settings.verify or settings.resources):
        store = Store(settings.cache_dir)
        if call.is_cuda:
            capabilities = _capabilities(surroundings, store)
        # Whether a GPU can run PTX depends on its driver.
        driver = _driver_version() if capabilities else ""
        facts = [view is None, capabilities, driver]
        cache = CallCache(store, call, surroundings, temporary, facts)
        compiled = None if surroundings.session.force else cache.fetch()
    if compiled:
        reporter.repeat(compiled.messages)
        reporter.tool_output(compiled.output)
        _report_hit(call, compiled, surroundings)
    else:
        from .planning import compile_by_pipeline  # slow to import

        compiled = compile_by_pipeline(
            call,
            surroundings,
            temporary,
            has_no_gpu=capabilities == [],
            is_proxied=view is not None,
        )
        if compiled is None:
            return None
        if cache:
            cache.put(compiled)
    outputs.write_outputs(call, compiled.data, compiled.inputs)
    outputs.remember(call.output, surroundings)
    return 0


def _without_view(call: CompileCall, view: str | None) -> CompileCall:
    """Name the real directories of the headers that the call would reach through a view."""
    flags = with_real_include_dirs(call.flags)
    if view:
        flags += tuple(flags_for_added_headers(view, flags, is_cuda=call.is_cuda))
    return call._replace(flags=flags)


def _capabilities(surroundings: Surroundings, store: Store) -> list[Capability] | None:
    """Return the GPUs' compute capabilities, or None if a forced list makes them irrelevant."""
    forced = surroundings.settings.force_archs
    if forced and "native" not in forced.lower():
        return None
    return sorted(visible_capabilities(surroundings.environment, store))


def _driver_version() -> str:
    try:
        return Path("/proc/driver/nvidia/version").read_text()
    except OSError:  # as under WSL
        return ""


def _report_hit(call: CompileCall, compiled: Compiled, surroundings: Surroundings) -> None:
    surroundings.reporter.detail(f"{call.source} for {call.output} is in the cache")
    if surroundings.settings.report:
        from .._build.summary import BuildSummary, SourceResult  # slow to import

        result = SourceResult(
            call.output,
            call.source,
            strategy="cache",
            reason="",
            repairs=tuple(compiled.repairs),
            at_own_standard=False,
            events=(),
            seconds=0,
        )
        summary = BuildSummary(sources=[result])
        summary.append_to(surroundings.settings.report, surroundings.reporter)
