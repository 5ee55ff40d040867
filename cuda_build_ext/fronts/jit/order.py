"""One JIT request, and the way from it to a loaded library."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeVar

from ... import __version__
from ...execute.cache.store import Store, digest_of
from ...probe.environment import read_environment, read_settings
from ...values.arch import Arch
from ...values.environment import Environment
from ...values.report import Reporter
from ...values.settings import Settings
from ..output import reporter_for
from . import places
from .shelf import Shelf, variables_in_key

if TYPE_CHECKING:
    from ...pipeline import Machine
    from ...values.facts import Framework
    from ...values.request import Binary

Loaded = TypeVar("Loaded")
_LOADING = threading.RLock()


class Order(NamedTuple):
    name: str
    filename: str
    # Everything that the caller said and that can change the result, and the framework's identity.
    identity: object
    sources: Sequence[str]  # absolute paths
    inline: Mapping[str, str]  # or texts, by file name
    framework: Callable[[Environment, Settings], Framework | None]
    describe: Callable[[Machine, tuple[str, ...]], Binary]
    gpus: Callable[[], Sequence[tuple[str, Arch]]]
    folder: str | None = None
    verbose: bool = False


def fulfil(order: Order, open_library: Callable[[Path], Loaded]) -> Loaded:
    environment = read_environment()
    settings = read_settings(environment)
    is_quiet = not (order.verbose or settings.verbose)
    reporter = reporter_for(
        settings, quiet=is_quiet and not environment.is_under_run, tools=not is_quiet
    )
    settings, folder = _safe_places(order, environment, settings, reporter)
    choices = (
        settings.fast,
        settings.verify,
        settings.strict,
        settings.min_cuda,
        settings.force_archs,
    )
    request = [order.filename, order.identity, order.sources, order.inline, choices]
    key = digest_of(
        [
            __version__,
            sys.implementation.cache_tag,
            sys.abiflags,
            request,
            variables_in_key(environment),
        ]
    )
    shelf = Shelf(Store(folder), key)
    order = order._replace(gpus=functools.cache(order.gpus))
    users_list = environment.users_list(settings.archs)

    def find() -> Path | None:
        listed = users_list[0] if users_list else None
        return shelf.find(environment, listed, lambda: [arch for _, arch in order.gpus()])

    def opened(library: Path) -> Loaded:
        if not is_quiet:
            reporter.info(f"loading {library}")
        with _LOADING:
            try:
                return open_library(library)
            except ImportError as error:
                from ...values.symptoms import explanation

                error.msg = f"{error.msg}{explanation(str(error))}"
                raise

    if (library := find()) is None:
        from .building import build_once

        library = build_once(order, shelf, find, environment, settings, reporter)
    if (held := _hold(library)) is not None:
        with held:
            try:
                return opened(library)
            except Exception:
                if _is_still_at(library, held):
                    raise
    # It was pruned just now. Make it again where nobody prunes.
    from .building import build_once

    private = Shelf(Store(places.private_folder()), key)
    return opened(build_once(order, private, lambda: None, environment, settings, reporter))


def _hold(library: Path) -> BinaryIO | None:
    try:
        return library.open("rb")
    except FileNotFoundError:
        return None


def _is_still_at(library: Path, held: BinaryIO) -> bool:
    """That the path exists isn't enough: another process may have put it back after a prune."""
    try:
        return os.path.samestat(library.stat(), os.fstat(held.fileno()))
    except OSError:
        return False


def _safe_places(
    order: Order, environment: Environment, settings: Settings, reporter: Reporter
) -> tuple[Settings, str]:
    """The settings to build with, and the folder for finished libraries."""

    def is_safe(folder: str) -> bool:
        why = None if settings.trust_cache else places.exposure(folder)
        if why is not None:
            reporter.warn(
                f"not using {folder}, as {why}; "
                "if you trust its writers, export CUDA_BUILD_EXT_TRUST_CACHE=1"
            )
        return why is None

    if not (settings.cache and settings.cache_dir and is_safe(settings.cache_dir)):
        settings = settings.updated({"cache": True, "cache_dir": places.private_folder()}, str)
    assert settings.cache_dir is not None
    chosen = order.folder or environment.get("TORCH_EXTENSIONS_DIR")
    folder = chosen and os.path.abspath(os.path.join(os.path.expanduser(chosen), "cuda-build-ext"))
    return settings, folder if folder and is_safe(folder) else settings.cache_dir
