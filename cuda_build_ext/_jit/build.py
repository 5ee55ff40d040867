"""A cold load: one process compiles, and the others wait for its library or its error."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from .. import _pipeline as pipeline
from .._cache import permissions
from .._cache.manifest import Manifest
from .._cache.store import digest_of
from .._console.reporter import Reporter
from .._context import BuildContext
from .._model.arch import format_list
from .._model.errors import BuildError, CompileError
from .._model.nvcc_args import parse_nvcc_args
from .._model.plan import ExtensionPlan
from .._model.spec import BuildRequest, ExtensionSpec
from .._model.toolchain import Framework, Gpu
from .._select.targets import TARGET_OPTIONS
from .._steps.scratch import publish, temporary_folder
from .cache import JitCache
from .elf_patch import unshare_statics
from .request import JitRequest

_SHARED_LIBRARY = re.compile(r"\.so(?:\.\d+)*$")


def build_once(jit_cache: JitCache, reporter: Reporter) -> Path:
    """Build the library, unless another process does so first. Returns its path.

    The lock only saves work. Without it, each process builds apart and publishes atomically.
    """
    store, request = jit_cache.store, jit_cache.request
    environment, settings = jit_cache.environment, jit_cache.settings
    build_id = digest_of([jit_cache.key.digest, jit_cache.users_list, jit_cache.tools])
    earlier = store.get("failures", build_id)
    with _locked(store.prepare("locks", build_id), request.name, reporter) as has_waited:
        if library := jit_cache.find():
            return library
        failure = store.get("failures", build_id)
        if has_waited and failure and (earlier is None or failure.about != earlier.about):
            raise CompileError(f"{failure.about['message']}\n(it failed in another process)")
        framework = request.framework(environment, settings)
        gpus = [Gpu(*gpu) for gpu in request.gpus()]
        try:
            return _build(jit_cache, BuildContext(environment, settings, reporter, framework, gpus))
        except CompileError as error:
            # The token tells this failure from an earlier one with the same message.
            store.put("failures", build_id, {"message": str(error), "token": os.urandom(8).hex()})
            raise


@contextlib.contextmanager
def _locked(path: Path | None, name: str, reporter: Reporter) -> Iterator[bool]:
    """Hold a lock file, and yield whether it had to wait. A killed process loses its lock."""
    has_waited = False
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a read-only folder, or one without locks
            if path is not None:
                file = stack.enter_context(path.open("a+"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    file.seek(0)
                    holder = file.read().strip() or "another process"
                    reporter.notice(f"waiting for {holder}, which is compiling {name}")
                    has_waited = True
                    fcntl.flock(file, fcntl.LOCK_EX)
                # A child forked meanwhile shares the lock, so closing the file may not free it.
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
                file.truncate(0)
                print(f"process {os.getpid()} on {os.uname().nodename}", file=file, flush=True)
        yield has_waited


def _build(jit_cache: JitCache, context: BuildContext) -> Path:
    """Run the pipeline in a temporary folder, and put its library into the JIT cache."""
    request, words = jit_cache.request, context.environment.words
    with temporary_folder() as staging:
        root = _source_folder(request, staging)
        spec = request.spec((*request.sources, *request.inline), context)
        spec = replace(
            spec,
            output=os.path.join(staging, request.filename),
            base_flags=("-fPIC", *spec.base_flags, *words("CFLAGS")),
            base_link_flags=(*spec.base_link_flags, *words("LDFLAGS")),
        )
        summary = pipeline.build(BuildRequest(root, (spec,)), context)
        unshare_statics(spec.output)
        digest = digest_of(Path(spec.output).read_bytes())
        jit_cache.store.prune(context.settings.cache_size)
        library = _publish_library(spec.output, jit_cache, digest)
        if folder := request.build_directory:  # where torch's loader would have left them
            for path in (spec.output, *(os.path.join(root, name) for name in request.inline)):
                with contextlib.suppress(OSError):
                    publish(path, os.path.join(folder, os.path.basename(path)))
    extension, manifests = summary.built[spec.name], summary.manifests[spec.name]
    if manifests is not None:
        about = {
            "digest": digest,
            "archs": "" if _flags_name_targets(spec, extension) else format_list(extension.archs),
            "is_portable": context.users_list is None and not context.gpus,
            "toolchain": _toolchain_paths(extension, context.framework),
        }
        jit_cache.put(about, _merged(manifests, root, is_temporary=bool(request.inline)))
    return library


def _source_folder(request: JitRequest, staging: str) -> str:
    """Return the folder to compile in. Inline sources are written into a new one."""
    if not request.inline:
        root = os.path.commonpath([os.path.dirname(source) for source in request.sources])
        if not os.path.isdir(root):
            raise BuildError(f"{request.name}: the source {request.sources[0]} does not exist")
        return root
    os.mkdir(root := os.path.join(staging, "sources"))
    for name, code in request.inline.items():
        Path(root, name).write_text(code, encoding="utf-8")
    return root


def _publish_library(built: str, jit_cache: JitCache, digest: str) -> Path:
    """Copy a library into the JIT cache, or if that fails, into this process's own folder."""
    library = jit_cache.library_path(digest)
    with contextlib.suppress(OSError):
        if jit_cache.store.prepare_folder(library.parent):
            publish(built, str(library))
            return library
    private = Path(permissions.private_folder(), *library.parts[-2:])
    publish(built, str(private))
    return private


def _flags_name_targets(spec: ExtensionSpec, extension: ExtensionPlan) -> bool:
    """Whether the targets came from the caller's flags, so that the GPUs don't matter."""
    used = {option for command in extension.compiles for option in command.options}
    return any(o.name in TARGET_OPTIONS and o in used for o in parse_nvcc_args(spec.nvcc_flags))


def _merged(manifests: Iterable[Manifest], root: str, *, is_temporary: bool) -> Manifest:
    """Merge the steps' manifests into one with absolute paths.

    It leaves out files in a temporary `root`, and shared libraries, which each load finds anew.
    """

    def lasting(path: str) -> str | None:
        is_left_out = _SHARED_LIBRARY.search(path) or (is_temporary and not os.path.isabs(path))
        return None if is_left_out else os.path.join(root, path)

    merged = Manifest()
    for manifest in manifests:
        merged.update(manifest.map_paths(lasting))
    return merged


def _toolchain_paths(extension: ExtensionPlan, framework: Framework | None) -> list[str]:
    """The files and folders that a runtime image may lack."""
    paths = [sysconfig.get_path("include"), *(framework.include_dirs if framework else ())]
    for compiler in (extension.link.linker, *(command.compiler for command in extension.compiles)):
        paths += [*compiler.programs, *compiler.include_dirs, *compiler.library_dirs]
    if toolkit := extension.toolkit:
        paths += [*toolkit.programs, *toolkit.include_dirs, *toolkit.library_dirs, toolkit.root]
    return sorted({*paths, *map(os.path.realpath, paths)})
