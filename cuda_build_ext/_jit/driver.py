"""A cold load: one process compiles, and the others wait for its library or its error."""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from .. import _pipeline as pipeline
from .._cache import permissions
from .._cache.store import digest_of
from .._config.environment import Environment
from .._config.settings import Settings
from .._console.reporter import Reporter
from .._context import BuildContext
from .._model.arch import format_list
from .._model.errors import BuildError, CompileError
from .._model.nvcc_args import parse_nvcc_args
from .._model.spec import BuildRequest
from .._model.toolchain import Gpu
from .._select.targets import TARGET_OPTIONS
from .._steps.scratch import publish
from . import manifest as evidence
from .cache import JitCache, tool_choices
from .elf_patch import unshare_statics
from .request import JitRequest


def build_once(
    request: JitRequest,
    jit_cache: JitCache,
    find: Callable[[], Path | None],
    environment: Environment,
    settings: Settings,
    reporter: Reporter,
) -> Path:
    """The lock only saves work. Without it each process builds apart, and publishes atomically."""
    store = jit_cache.store
    turn = digest_of(
        [jit_cache.key, environment.users_list(settings.archs), tool_choices(environment)]
    )
    earlier = store.get("failures", turn)
    with _locked(store.prepare("locks", turn), request.name, reporter) as has_waited:
        if library := find():
            return library
        failure = store.get("failures", turn)
        if has_waited and failure and (earlier is None or failure.about != earlier.about):
            raise CompileError(f"{failure.about['message']}\n(it failed in another process)")
        framework = request.framework(environment, settings)
        gpus = [Gpu(name, arch) for name, arch in request.gpus()]
        context = BuildContext(environment, settings, reporter, framework, gpus)
        try:
            return _build(request, jit_cache, context)
        except CompileError as error:
            store.put("failures", turn, {"message": str(error), "token": os.urandom(8).hex()})
            raise


@contextlib.contextmanager
def _locked(path: Path | None, name: str, reporter: Reporter) -> Iterator[bool]:
    """Yields whether it waited. The kernel frees the lock of a process that is killed."""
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


def _build(request: JitRequest, jit_cache: JitCache, context: BuildContext) -> Path:
    with tempfile.TemporaryDirectory(prefix="cuda-build-ext-") as staging:
        if request.inline:
            root = os.path.join(staging, "sources")
            os.mkdir(root)
            for name, text in request.inline.items():
                Path(root, name).write_text(text, encoding="utf-8")
        else:
            root = os.path.commonpath([os.path.dirname(each) for each in request.sources])
            if not os.path.isdir(root):
                raise BuildError(f"{request.name}: the source {request.sources[0]} does not exist")
        built = os.path.join(staging, request.filename)
        spec = request.describe(context, (*request.sources, *request.inline))
        outcome = pipeline.build(BuildRequest(root, (replace(spec, output=built),)), context)
        unshare_statics(built)
        digest = digest_of(Path(built).read_bytes())
        jit_cache.store.prune(context.settings.cache_size)
        library = _shelve(
            built, jit_cache.library_path(digest, request.filename), jit_cache, digest
        )
        if request.folder:  # where torch's loader would have left them
            for path in (built, *(os.path.join(root, name) for name in request.inline)):
                with contextlib.suppress(OSError):
                    publish(path, os.path.join(request.folder, os.path.basename(path)))
    extension, manifests = outcome.built[spec.name], outcome.manifests[spec.name]
    if manifests is not None:
        users_list = context.users_list
        compiled_with = {flag for each in extension.compiles for flag in each.flags}
        has_own = any(
            each.name in TARGET_OPTIONS and each.words[-1] in compiled_with
            for each in parse_nvcc_args(spec.nvcc_flags)
        )
        about = {
            "digest": digest,
            "file": request.filename,
            "archs": "" if has_own else format_list(extension.archs),
            "list": users_list[0] if users_list else None,
            "is_portable": users_list is None and not context.gpus,
            "tools": tool_choices(context.environment),
            "toolchain": evidence.toolchain(extension, context.framework),
        }
        jit_cache.put(about, evidence.merge(manifests, root, root_lasts=not request.inline))
    return library


def _shelve(built: str, library: Path, jit_cache: JitCache, digest: str) -> Path:
    with contextlib.suppress(OSError):
        if jit_cache.store.prepare_folder(library.parent):
            publish(built, str(library))
            return library
    private = Path(permissions.private_folder(), digest[:24], library.name)
    publish(built, str(private))
    return private
