"""A cold load: one process compiles, and the others wait for its library or its error."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .. import _pipeline as pipeline
from .._binary import elf
from .._binary.cxx_names import TORCH_NAMESPACES, mangled_prefix
from .._build import device_reports
from .._build.context import BuildContext
from .._build.failures import explaining_write_errors, with_submodule_cause
from .._build.planning import plan_extension
from .._build.summary import BuildSummary
from .._cache import permissions
from .._cache.manifest import Files, Manifest
from .._cache.store import FileHashes, Store, digest_of
from .._errors import BuildError, CompileError, SettingError
from .._files import file_digest, publish, temporary_directory
from .._log import Reporter
from .._plan.commands import ExtensionPlan
from .._request import BuildRequest, ExtensionSpec, uses_cuda
from .._toolchain import toolkits
from .._toolchain.architecture_flags import ARCH_OPTIONS
from .._toolchain.architectures import format_list
from .._toolchain.flags import parse_nvcc_args
from .._toolchain.torch_install import Framework
from .cache import JitCache, requested_reports
from .machine import PACKAGE_DIRECTORY, header_directories, toolchain_query
from .pytorch_nvcc import with_pytorch_nvcc
from .request import JitRequest

# The statics of these namespaces must stay shared with the framework and the standard library.
_SHARED_NAMESPACES = (
    *TORCH_NAMESPACES,
    *("__gnu_cxx", "tensorflow", "tsl", "absl", "Eigen", "google"),
)
_IN_STD = r"_Z(?:GV|T[HWIS])?Z*N?K?S[atsiod]"
_SHARED_SYMBOL = re.compile(f"{_IN_STD}|{mangled_prefix(_SHARED_NAMESPACES)}")

_reported: set[str] = set()  # the libraries whose reports this process has made
# A POSIX lock doesn't keep a process's own threads apart. These do, by process ID and build.
_thread_locks: dict[tuple[int, str], threading.Lock] = {}


def build_once(jit_cache: JitCache, reporter: Reporter) -> Path:
    """Build the library, unless another process does so first, and return its path.

    The lock only saves work. Without it, each process builds apart and publishes atomically.
    """
    store, build_id = jit_cache.store, jit_cache.build_id
    earlier_failure = store.get("failures", build_id)
    with _locked(jit_cache, reporter) as has_waited:
        library = jit_cache.find()
        if library is not None:
            return library
        failure = store.get("failures", build_id)
        if has_waited and failure is not None:
            if earlier_failure is None or failure.about != earlier_failure.about:
                raise CompileError(f"{failure.about['message']}\n(it failed in another process)")
        try:
            with explaining_write_errors(), temporary_directory() as staging:
                return _build(jit_cache, staging, reporter)
        except CompileError as error:
            # The token tells this failure from an earlier one with the same message.
            store.put("failures", build_id, {"message": str(error), "token": os.urandom(8).hex()})
            store.prune(jit_cache.settings.cache_size)
            raise


def report_once(jit_cache: JitCache, library: Path, reporter: Reporter) -> None:
    """Make the reports that settings such as `ptx` ask for, unless this process has made them.

    The library that this builds is dropped. It may differ in its bytes from the cached one, and a
    process that loaded both would register their operators twice.
    """
    report_id = _report_id(jit_cache, library)
    if report_id in _reported:
        return
    with explaining_write_errors(), temporary_directory() as staging:
        root = _source_directory(jit_cache.request, staging)
        _prepare(jit_cache, root, staging, reporter).run()
    _reported.add(report_id)


def _report_id(jit_cache: JitCache, library: Path) -> str:
    return digest_of([library.parent.name, requested_reports(jit_cache.settings)])


@contextlib.contextmanager
def _locked(jit_cache: JitCache, reporter: Reporter) -> Iterator[bool]:
    """Hold this build's lock, and yield whether that took a wait.

    It is a POSIX lock, because a forked child doesn't inherit one. With `flock`, such a child would
    keep the lock after the builder died.
    """
    path = jit_cache.store.prepare("locks", jit_cache.build_id)
    thread_lock = _thread_locks.setdefault((os.getpid(), jit_cache.build_id), threading.Lock())
    has_waited = thread_lock.locked()
    with thread_lock, contextlib.ExitStack() as cleanup:
        if path is not None:
            with contextlib.suppress(OSError):  # a read-only or full disk, or one without locks
                file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                cleanup.callback(os.close, file)
                if not _try_lock(file):
                    holder = os.read(file, 200).decode(errors="replace").strip()
                    reporter.notice(
                        f"waiting for {holder or 'another process'}, "
                        f"which is compiling {jit_cache.request.name}"
                    )
                    has_waited = True
                    fcntl.lockf(file, fcntl.LOCK_EX)
                os.ftruncate(file, 0)
                os.pwrite(file, f"process {os.getpid()} on {os.uname().nodename}\n".encode(), 0)
        yield has_waited


def _try_lock(file: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


@dataclass(frozen=True)
class _Job:
    """A request that is ready for the pipeline."""

    request: JitRequest
    root: str  # the directory in which compilers run
    spec: ExtensionSpec
    context: BuildContext

    def run(self) -> BuildSummary:
        """Build the library. The listings of inline sources are copied to the current directory."""
        summary = pipeline.build(BuildRequest(self.root, (self.spec,)), self.context)
        listings = os.path.join(self.root, device_reports.DIRECTORY)
        if self.request.inline and os.path.isdir(listings):
            shutil.copytree(listings, device_reports.DIRECTORY, dirs_exist_ok=True)
        return summary

    def has_tools(self) -> bool:
        """Return whether this machine has the compilers and the toolkit that the build needs."""
        try:
            plan_extension(self.spec, self.root, self.context)
        except BuildError:
            return False
        return True


def _build(jit_cache: JitCache, staging: str, reporter: Reporter) -> Path:
    """Run the pipeline in the staging directory, and put its library into the JIT cache."""
    request = jit_cache.request
    root = _source_directory(request, staging)
    job = None
    try:
        job = _prepare(jit_cache, root, staging, reporter)
        summary = job.run()
    except (CompileError, SettingError):
        raise
    except BuildError as error:
        # Only a lack of tools excuses a cached library that other tools built. A failure of
        # `verify` or `strict`, say, must not be hidden.
        cached = jit_cache.find(can_compile=False)
        if cached is None or (job is not None and job.has_tools()):
            raise
        reporter.warn(
            f"loading the cached build of {request.name}, as it can't be rebuilt: {error.summary}"
        )
        return cached

    built = Path(job.spec.output)
    _unshare_statics(built)
    digest = file_digest(built)
    jit_cache.store.prune(jit_cache.settings.cache_size)
    library = _publish_library(built, jit_cache, digest)
    if request.build_directory:  # torch's loader leaves these files there
        for path in (built, *(Path(root, name) for name in request.inline)):
            _leave_copy(path, Path(request.build_directory, path.name))
    _record(jit_cache, job, summary, digest)
    _reported.add(_report_id(jit_cache, library))
    return library


def _source_directory(request: JitRequest, staging: str) -> str:
    """Return the directory to compile in. Inline sources are written into a new one."""
    for source in request.sources:
        if not os.path.isfile(source):
            error = BuildError(f"{request.name}: the source {source} does not exist")
            raise with_submodule_cause(error, [source])
    if not request.inline:
        return os.path.commonpath([os.path.dirname(source) for source in request.sources])
    root = os.path.join(staging, "sources")
    os.mkdir(root)
    for name, code in request.inline.items():
        Path(root, name).write_text(code, encoding="utf-8")
    return root


def _prepare(jit_cache: JitCache, root: str, staging: str, reporter: Reporter) -> _Job:
    """Make the build's context, and describe the library with the flags that every load gets."""
    request, environment = jit_cache.request, jit_cache.environment
    sources = (*request.sources, *request.inline)
    toolkits.clear_query_cache()  # a notebook can outlive the toolkit that it first saw
    settings = replace(
        jit_cache.settings,
        ptx=_own_sources(jit_cache.settings.ptx, request, root, reporter),
        sass=_own_sources(jit_cache.settings.sass, request, root, reporter),
    )
    framework = request.describe_framework(environment, settings)
    context = BuildContext(environment, settings, reporter, framework, request.known_gpus)
    wrappers: tuple[str, ...] = ()
    if framework is not None and framework.name == "torch" and uses_cuda(sources):
        context, wrappers = with_pytorch_nvcc(context)

    spec = request.make_spec(sources, context)
    cflags, ldflags = environment.arguments("CFLAGS"), environment.arguments("LDFLAGS")
    spec = replace(
        spec,
        output=os.path.join(staging, request.filename),
        depends=(*spec.depends, *wrappers),
        base_flags=("-fPIC", *spec.base_flags, *cflags),
        base_link_flags=(*spec.base_link_flags, *cflags, *ldflags),  # -fopenmp is needed in both
    )
    return _Job(request, root, spec, context)


def _own_sources(listed: str | None, request: JitRequest, root: str, reporter: Reporter) -> str:
    """Return this load's part of a list such as `ptx`, which all loads of a process share.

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
    return copy_to_private_directory(built, library)


def copy_to_private_directory(source: Path, library: Path) -> Path:
    """Copy `source` into this process's own directory, under the digest and name of `library`."""
    private = Path(permissions.private_directory(), library.parent.name, library.name)
    if not private.exists():
        publish(str(source), str(private))
    return private


def _leave_copy(source: Path, destination: Path) -> None:
    """Copy a file for the user. If the disk is full, leave no older copy in its place."""
    try:
        publish(str(source), str(destination))
    except OSError:
        with contextlib.suppress(OSError):
            destination.unlink()


def _record(jit_cache: JitCache, job: _Job, summary: BuildSummary, digest: str) -> None:
    """Store all that a later load needs in order to accept this library."""
    manifests = summary.manifests[job.spec.name]
    if manifests is None:  # a source can't be cached, so every load must compile it
        return
    extension, context = summary.built[job.spec.name], job.context
    manifest = _merged(manifests, job.root, is_temporary=bool(job.request.inline))
    manifest.update(_own_code(jit_cache.store))
    is_portable = bool(extension.archs) and not (context.requested_architectures or context.gpus)
    jit_cache.put(
        digest,
        manifest,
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
        if is_temporary and not os.path.isabs(path):
            return None
        return os.path.join(root, path)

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
