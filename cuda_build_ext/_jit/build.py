"""A cold build: one process compiles, and the others wait for its library or its error."""

from __future__ import annotations

import contextlib
import os
import re
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _pipeline as pipeline
from .._binary import elf
from .._binary.cxx_names import TORCH_NAMESPACES, mangled_prefix
from .._build.device_reports import kernel_resources
from .._build.failures import explaining_write_errors
from .._build.pool import Building, Slot
from .._build.summary import BuildSummary
from .._cache import permissions
from .._cache.manifest import Files, Manifest
from .._cache.store import FileHashes, Store
from .._errors import BuildError, CompileError, Diagnostic, MachineError, SettingError
from .._files import file_digest, publish, temporary_directory
from .._log import Reporter
from .._plan.commands import ExtensionPlan
from .._request import ExtensionSpec
from .._toolchain.architecture_flags import ARCH_OPTIONS
from .._toolchain.architectures import format_list
from .._toolchain.flags import parse_nvcc_args
from .._toolchain.resources import cpu_identity
from .._toolchain.torch_install import Framework
from . import reports
from .cache import Facts, Found, JitCache
from .job import Job, Probes, plan_job, require_sources
from .lock import BuildLock
from .machine import PACKAGE_DIRECTORY, header_directories, toolchain_query

# The statics of these namespaces must stay shared with the framework and the standard library.
_SHARED_NAMESPACES = (
    *TORCH_NAMESPACES,
    *("__gnu_cxx", "tensorflow", "tsl", "absl", "Eigen", "google"),
)
_IN_STD = r"_Z(?:GV|T[HWIS])?Z*N?K?S[atsiod]"
_SHARED_SYMBOL = re.compile(f"{_IN_STD}|{mangled_prefix(_SHARED_NAMESPACES)}")


@dataclass(frozen=True)
class JitBuild:
    """The build of one request, in its slot of a pool."""

    jit_cache: JitCache
    reporter: Reporter
    probes: Probes
    slot: Slot[Any]

    def run(self) -> Building[Found]:
        """Build the library, unless another process does so first, and make its reports."""
        found = yield from self._build_once()
        if reports.need_a_compiler(self.jit_cache, found):
            # The library that this builds is dropped. It may differ in its bytes from the cached
            # one, and a process that loaded both would register their operators twice.
            with explaining_write_errors(), temporary_directory() as staging:
                job = plan_job(self.jit_cache, staging, self.reporter, self.probes)
                yield from job.run(self.slot)
            reports.mark_as_made(self.jit_cache, found)
        reports.report_cached(self.jit_cache, found, self.reporter)
        return found

    def _build_once(self) -> Building[Found]:
        """Wait for the lock, and then take the outcome of whoever had it, or else build."""
        jit_cache = self.jit_cache
        store, build_id = jit_cache.store, jit_cache.build_id
        earlier_failure = store.get("failures", build_id)
        with contextlib.closing(BuildLock(build_id, store.prepare("locks", build_id))) as lock:
            while not lock.acquire():
                if lock.holder:
                    name = jit_cache.request.name
                    self.reporter.notice(f"waiting for {lock.holder}, which is compiling {name}")
                yield
            found = jit_cache.find()
            if found is not None:
                return found
            failure = store.get("failures", build_id)
            if failure and (earlier_failure is None or failure.about != earlier_failure.about):
                raise _error_from(failure.about)
            try:
                with explaining_write_errors(), temporary_directory() as staging:
                    return (yield from self._build_in(staging))
            except CompileError as error:
                store.put("failures", build_id, _stored_form(error))
                self.slot.pool.cache.prune(store, jit_cache.settings.cache_size)
                raise

    def _build_in(self, staging: str) -> Building[Found]:
        """Run the pipeline in the staging directory, and put its library into the JIT cache."""
        jit_cache, request = self.jit_cache, self.jit_cache.request
        require_sources(request)
        if any(source.headers for source in request.inline.values()):
            pipeline.prepare_for_torchs_headers(
                self.slot, jit_cache.environment, jit_cache.settings
            )
        try:
            job = plan_job(jit_cache, staging, self.reporter, self.probes)
        except SettingError:
            raise
        except BuildError as error:
            return self._without_tools(error)
        summary = yield from job.run(self.slot)

        built = Path(job.spec.output)
        _unshare_statics(built)
        digest = file_digest(built)
        self.slot.pool.cache.prune(jit_cache.store, jit_cache.settings.cache_size)
        library = _publish_library(built, jit_cache, digest)
        if request.build_directory:  # torch's loader leaves these files there
            for path in (built, *(Path(job.plan.root, name) for name in request.inline)):
                _leave_copy(path, Path(request.build_directory, path.name))
        is_cached = all(source.strategy == "cache" for source in summary.sources)
        found = Found(library, _facts(job, summary), is_cached)
        _record(jit_cache, job, summary, digest, found.facts)
        reports.mark_as_made(jit_cache, found)
        return found

    def _without_tools(self, error: BuildError) -> Found:
        """Return a library that other tools built, as these can't, or else say what differs."""
        name = self.jit_cache.request.name
        found = self.jit_cache.find(can_compile=False)
        if found is None:
            raise MachineError(
                f"{name} must be compiled, and can't be here: {error.summary}",
                *error.details,
                *self.jit_cache.explain_miss(can_compile=False),
                fix=error.fix,
            ) from None
        self.reporter.warn(
            f"loading the cached build of {name}, as it can't be rebuilt: {error.summary}"
        )
        return found


def _stored_form(error: CompileError) -> dict[str, object]:
    """Return an error as JSON data. A token tells it from an earlier one with the same text."""
    return {**vars(error), "message": str(error), "token": os.urandom(8).hex()}


def _error_from(stored: dict[str, Any]) -> CompileError:
    return CompileError(
        stored["summary"],
        *stored["details"],
        "it failed in another process or thread",
        fix=stored["fix"],
        output=stored["output"],
        log=stored["log"],
        diagnostics=tuple(Diagnostic(*fields) for fields in stored["diagnostics"]),
    )


def _facts(job: Job, summary: BuildSummary) -> Facts:
    """Collect what a result says of its library."""
    name = job.spec.name
    extension, output = summary.built[name], "\n".join(summary.outputs[name])
    diagnostics = list(job.diagnostics(output))
    for symbol in summary.undefined[name]:
        diagnostics.append(Diagnostic(None, None, None, "warning", f"undefined symbol: {symbol}"))
    kernels = []
    for kernel in kernel_resources(output):
        numbers = (kernel[key] for key in ("registers", "shared", "stack", "stores", "loads"))
        kernels.append((kernel["name"], kernel["arch"], *map(int, numbers)))
    is_native = toolchain_query(extension, job.context.framework)["is_native"]
    return Facts(
        archs=format_list(extension.archs),
        python=sysconfig.get_config_var("SOABI"),
        cpu=cpu_identity() if is_native else "",
        diagnostics=diagnostics,
        kernels=list(dict.fromkeys(kernels)),
        sources=[(each.source, each.repairs, each.at_own_standard) for each in summary.sources],
        repairs=extension.repairs,
        names_sources=job.names_sources,
    )


def _unshare_statics(library: Path) -> None:
    """Make the user's own unique symbols weak, so that two versions can live in one process.

    GCC marks the static variables of inline functions and templates as unique in the process. An
    edited library would then keep the values of the version that was loaded first.
    """
    original = library.read_bytes()
    patched = bytearray(original)
    with contextlib.suppress(BuildError):  # such as a 32-bit executable, which we don't load
        for symbol in elf.Elf(original).symbols():
            if symbol.binding == elf.STB_GNU_UNIQUE and not _SHARED_SYMBOL.match(symbol.name):
                patched[symbol.offset + 4] = elf.STB_WEAK << 4 | symbol.type  # its `st_info`
    library.write_bytes(patched)


def _publish_library(built: Path, jit_cache: JitCache, digest: str) -> Path:
    """Copy a library into the JIT cache, or if that fails, into this process's own directory."""
    library = jit_cache.library_path(digest)
    with contextlib.suppress(OSError):
        if jit_cache.store.prepare_directory(library.parent):
            publish(str(built), str(library))
            return library
    return permissions.private_copy(built, library)


def _leave_copy(source: Path, destination: Path) -> None:
    """Copy a file for the user. If the disk is full, leave no older copy in its place."""
    try:
        publish(str(source), str(destination))
    except OSError:
        with contextlib.suppress(OSError):
            destination.unlink()


def _record(
    jit_cache: JitCache, job: Job, summary: BuildSummary, digest: str, facts: Facts
) -> None:
    """Store all that a later load needs in order to accept this library."""
    manifests = summary.manifests[job.spec.name]
    if manifests is None:  # a source can't be cached, so every load must compile it
        return
    extension, context = summary.built[job.spec.name], job.context
    manifest = _merged(manifests, job.plan.root, is_temporary=bool(job.request.inline))
    manifest.update(_own_code(jit_cache.store))
    is_portable = bool(extension.archs) and not (context.requested_architectures or context.gpus)
    jit_cache.put(
        digest,
        manifest,
        facts,
        archs=format_list(extension.archs),
        is_pinned=_flags_name_archs(job.spec, extension),
        is_portable=is_portable,
        query=toolchain_query(extension, context.framework),
        toolchain_paths=_toolchain_paths(extension, context.framework),
    )


def _flags_name_archs(spec: ExtensionSpec, extension: ExtensionPlan) -> bool:
    """Return whether the caller's flags chose architectures that nvcc has."""
    own = {option for option in parse_nvcc_args(spec.nvcc_flags) if option.name in ARCH_OPTIONS}
    return any(own.intersection(command.options) for command in extension.compiles)


def _merged(manifests: Iterable[Manifest], root: str, *, is_temporary: bool) -> Manifest:
    """Merge the steps' manifests, with absolute paths. Files in a temporary `root` are left out."""

    def lasting_path(path: str) -> str | None:
        if path.startswith(os.sep):
            return path
        return None if is_temporary else os.path.join(root, path)

    merged = Manifest()
    for manifest in manifests:
        merged.update(manifest.map_paths(lasting_path))
    return merged


def _own_code(store: Store) -> Manifest:
    """Return this package's files as inputs. A warm load makes no plan, so they stand for it."""
    hashes = FileHashes(store)
    paths = map(str, Path(PACKAGE_DIRECTORY).rglob("*.py"))
    manifest = Manifest(Files(os.sep, hashes).contents(paths))
    hashes.save()
    return manifest


def _toolchain_paths(extension: ExtensionPlan, framework: Framework | None) -> list[str]:
    """Return the files and directories that an image with no compiler may lack."""
    paths = header_directories(framework)
    for compiler in (extension.link.linker, *(command.compiler for command in extension.compiles)):
        paths += [*compiler.executables, *compiler.include_dirs, *compiler.library_dirs]
    toolkit = extension.toolkit
    if toolkit is not None:
        paths += [*toolkit.executables, *toolkit.include_dirs, *toolkit.library_dirs, toolkit.root]
    return sorted({*paths, *map(os.path.realpath, paths)})
