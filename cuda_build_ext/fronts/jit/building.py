"""A cold load: one process compiles, and the others wait for its library or its error."""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ... import pipeline
from ...choose.targets import TARGET_OPTIONS
from ...execute.cache.store import digest_of
from ...execute.scratch import publish
from ...values.arch import format_list
from ...values.environment import Environment
from ...values.errors import BuildError, CompileError
from ...values.facts import Gpu
from ...values.nvcc_options import read_options
from ...values.report import Reporter
from ...values.request import Request
from ...values.settings import Settings
from . import evidence, places
from .order import Order
from .shelf import Shelf, tool_choices
from .symbols import unshare_statics


def build_once(
    order: Order,
    shelf: Shelf,
    find: Callable[[], Path | None],
    environment: Environment,
    settings: Settings,
    reporter: Reporter,
) -> Path:
    """The lock only saves work. Without it each process builds apart, and publishes atomically."""
    store = shelf.store
    turn = digest_of([shelf.key, environment.users_list(settings.archs), tool_choices(environment)])
    earlier = store.get("failures", turn)
    with _locked(store.prepare("locks", turn), order.name, reporter) as has_waited:
        if library := find():
            return library
        failure = store.get("failures", turn)
        if has_waited and failure and (earlier is None or failure.about != earlier.about):
            raise CompileError(f"{failure.about['message']}\n(it failed in another process)")
        machine = pipeline.Machine(
            environment, settings, reporter, order.framework(environment, settings)
        )
        machine.gpus = [Gpu(name, arch) for name, arch in order.gpus()]
        try:
            return _build(order, shelf, machine)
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


def _build(order: Order, shelf: Shelf, machine: pipeline.Machine) -> Path:
    with tempfile.TemporaryDirectory(prefix="cuda-build-ext-") as staging:
        if order.inline:
            root = os.path.join(staging, "sources")
            os.mkdir(root)
            for name, text in order.inline.items():
                Path(root, name).write_text(text, encoding="utf-8")
        else:
            root = os.path.commonpath([os.path.dirname(each) for each in order.sources])
            if not os.path.isdir(root):
                raise BuildError(f"{order.name}: the source {order.sources[0]} does not exist")
        built = os.path.join(staging, order.filename)
        binary = order.describe(machine, (*order.sources, *order.inline))
        outcome = pipeline.build(Request(root, (replace(binary, output=built),)), machine)
        unshare_statics(built)
        digest = digest_of(Path(built).read_bytes())
        shelf.store.prune(machine.settings.cache_size)
        library = _shelve(built, shelf.library_path(digest, order.filename), shelf, digest)
        if order.folder:  # where torch's loader would have left them
            for path in (built, *(os.path.join(root, name) for name in order.inline)):
                with contextlib.suppress(OSError):
                    publish(path, os.path.join(order.folder, os.path.basename(path)))
    recipe, witnesses = outcome.built[binary.name], outcome.witnesses[binary.name]
    if witnesses is not None:
        users_list = machine.users_list
        compiled_with = {flag for each in recipe.compiles for flag in each.flags}
        has_own = any(
            each.name in TARGET_OPTIONS and each.words[-1] in compiled_with
            for each in read_options(binary.nvcc_flags)
        )
        about = {
            "digest": digest,
            "file": order.filename,
            "archs": "" if has_own else format_list(recipe.archs),
            "list": users_list[0] if users_list else None,
            "is_portable": users_list is None and not machine.gpus,
            "tools": tool_choices(machine.environment),
            "toolchain": evidence.toolchain(recipe, machine.framework),
        }
        shelf.put(about, evidence.merge(witnesses, root, root_lasts=not order.inline))
    return library


def _shelve(built: str, library: Path, shelf: Shelf, digest: str) -> Path:
    with contextlib.suppress(OSError):
        if shelf.store.prepare_folder(library.parent):
            publish(built, str(library))
            return library
    private = Path(places.private_folder(), digest[:24], library.name)
    publish(built, str(private))
    return private
