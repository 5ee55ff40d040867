"""Make the reports that settings such as `ptx` ask for, once in a process for each library."""

from __future__ import annotations

from .._cache.store import digest_of
from .._log import Reporter
from .._settings import REPORT_SETTINGS
from .cache import Found, JitCache

_reported: set[str] = set()


def need_a_compiler(jit_cache: JitCache, found: Found) -> bool:
    """Return whether a report is due that only running the pipeline again can make."""
    return bool(_due(jit_cache, found).keys() - {"report"})


def report_cached(jit_cache: JitCache, found: Found, reporter: Reporter) -> None:
    """If the setting `report` is due, append a line that says that all came from the cache."""
    path = _due(jit_cache, found).get("report")
    if path:
        from .._build.summary import BinaryResult, BuildSummary, SourceResult

        name, summary = jit_cache.request.name, BuildSummary()
        for source, repairs, at_own_standard in found.facts["sources"]:
            summary.sources.append(
                SourceResult(name, source, "cache", "", repairs, at_own_standard, (), 0.0)
            )
        summary.binaries.append(BinaryResult(name, True, tuple(found.facts["repairs"]), ()))
        summary.append_to(str(path), reporter)
    mark_as_made(jit_cache, found)


def mark_as_made(jit_cache: JitCache, found: Found) -> None:
    """Note that this process has made the requested reports about a library."""
    requested = _due(jit_cache, found)
    if requested:
        _reported.add(digest_of([found.library.parent.name, requested]))


def _due(jit_cache: JitCache, found: Found) -> dict[str, object]:
    """Return the settings that ask for a report, with their values, unless those are made."""
    values = {name: getattr(jit_cache.settings, name) for name in REPORT_SETTINGS}
    requested = {name: value for name, value in values.items() if value}
    return {} if digest_of([found.library.parent.name, requested]) in _reported else requested
