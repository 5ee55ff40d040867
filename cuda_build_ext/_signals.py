"""Let an exception that the caller's signal handler raises pass through a build unchanged.

A handler runs wherever the main thread happens to be. A `TimeoutError` from one is an `OSError`,
which the code there would take for a missing file or a full disk, and then ignore or rename.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]


class _HandlerRaised(BaseException):
    """Carries a signal handler's exception past every `except Exception` and `except OSError`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextlib.contextmanager
def propagating_handler_errors() -> Iterator[None]:
    """Wrap Python's signal handlers for this block, so that whatever one raises ends the block."""
    wrapped: list[tuple[int, _Handler, _Handler]] = []
    error = None
    try:
        try:
            for number, handler in _callers_handlers():
                wrapper = _wrap(handler)
                wrapped.append((number, handler, wrapper))
                signal.signal(number, wrapper)
            yield
        finally:
            for number, handler, wrapper in wrapped:
                if signal.getsignal(number) is wrapper:  # a handler may have installed another
                    signal.signal(number, handler)
    except _HandlerRaised as raised:
        error = raised.error
    if error is not None:  # raised out here, so that the traceback doesn't show _HandlerRaised
        raise error


def _callers_handlers() -> Iterator[tuple[int, _Handler]]:
    """Yield each signal and its handler, if that could raise an `Exception` in this thread."""
    if threading.current_thread() is not threading.main_thread():
        return
    # On Windows, `signal.Signals` also has events, which can't have a handler.
    for number in signal.valid_signals().intersection(signal.Signals):
        handler = signal.getsignal(number)
        if not callable(handler) or handler is signal.default_int_handler:
            continue
        # asyncio's handler does nothing, and setting it again would lose its SA_RESTART flag.
        if getattr(handler, "__module__", None) != "asyncio.unix_events":
            yield number, handler


def _wrap(handler: _Handler) -> _Handler:
    def wrapper(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except Exception as error:
            raise _HandlerRaised(error) from None

    return wrapper
