"""One JIT asked, and the way from it to a loaded library."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeVar

from .._cache import permissions
from .._cache.store import Store, digest_of
from .._config.environment import Environment
from .._config.read import read_environment, read_settings
from .._config.settings import Settings
from .._console.output import reporter_for
from .._console.reporter import Reporter
from .._model.arch import Arch
from .._version import __version__
from .cache import JitCache, variables_in_key

if TYPE_CHECKING:
    from .._context import BuildContext
    from .._model.spec import ExtensionSpec
    from .._model.toolchain import Framework

Loaded = TypeVar("Loaded")
_LOADING = threading.RLock()


class JitRequest(NamedTuple):
    name: str
    filename: str
    # Everything that the caller said and that can change the result, and the framework's identity.
    identity: object
    sources: Sequence[str]  # absolute paths
    inline: Mapping[str, str]  # or texts, by file name
    framework: Callable[[Environment, Settings], Framework | None]
    describe: Callable[[BuildContext, tuple[str, ...]], ExtensionSpec]
    gpus: Callable[[], Sequence[tuple[str, Arch]]]
    folder: str | None = None
    verbose: bool = False


def build_or_load(request: JitRequest, open_library: Callable[[Path], Loaded]) -> Loaded:
    environment = read_environment()
    settings = read_settings(environment)
    is_quiet = not (request.verbose or settings.verbose)
    reporter = reporter_for(
        verbose=settings.verbose,
        quiet=is_quiet and not environment.is_under_run,
        tools=not is_quiet,
    )
    settings, folder = _safe_places(request, environment, settings, reporter)
    choices = (
        settings.fast,
        settings.verify,
        settings.strict,
        settings.min_cuda,
        settings.force_archs,
    )
    asked = [request.filename, request.identity, request.sources, request.inline, choices]
    key = digest_of(
        [
            __version__,
            sys.implementation.cache_tag,
            sys.abiflags,
            asked,
            variables_in_key(environment),
        ]
    )
    jit_cache = JitCache(Store(folder), key)
    request = request._replace(gpus=functools.cache(request.gpus))
    users_list = environment.users_list(settings.archs)

    def find() -> Path | None:
        listed = users_list[0] if users_list else None
        return jit_cache.find(environment, listed, lambda: [arch for _, arch in request.gpus()])

    def opened(library: Path) -> Loaded:
        if not is_quiet:
            reporter.info(f"loading {library}")
        with _LOADING:
            try:
                return open_library(library)
            except ImportError as error:
                from .._model.hints import explanation

                error.msg = f"{error.msg}{explanation(str(error))}"
                raise

    if (library := find()) is None:
        from .driver import build_once

        library = build_once(request, jit_cache, find, environment, settings, reporter)
    if (held := _hold(library)) is not None:
        with held:
            try:
                return opened(library)
            except Exception:
                if _is_still_at(library, held):
                    raise
    # It was pruned just now. Make it again where nobody prunes.
    from .driver import build_once

    private = JitCache(Store(permissions.private_folder()), key)
    return opened(build_once(request, private, lambda: None, environment, settings, reporter))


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
    request: JitRequest, environment: Environment, settings: Settings, reporter: Reporter
) -> tuple[Settings, str]:
    """The settings to build with, and the folder for finished libraries."""

    def is_safe(folder: str) -> bool:
        why = None if settings.trust_cache else permissions.exposure(folder)
        if why is not None:
            reporter.warn(
                f"not using {folder}, as {why}; "
                "if you trust its writers, export CUDA_BUILD_EXT_TRUST_CACHE=1"
            )
        return why is None

    if not (settings.cache and settings.cache_dir and is_safe(settings.cache_dir)):
        settings = settings.updated({"cache": True, "cache_dir": permissions.private_folder()}, str)
    assert settings.cache_dir is not None
    chosen = request.folder or environment.get("TORCH_EXTENSIONS_DIR")
    folder = chosen and os.path.abspath(os.path.join(os.path.expanduser(chosen), "cuda-build-ext"))
    return settings, folder if folder and is_safe(folder) else settings.cache_dir
