"""Give a setup.py the `exec` and `locals` that Python had before 3.13.

Many read their version with `exec(text)` and then `locals()["__version__"]`, inside a function.
That worked while each call of a function had one dictionary of locals, and now it has a new one
each time.

`exec` inherits its caller's `from __future__` imports, so this file has none.
"""

import builtins
import inspect
import sys
from types import FrameType
from typing import Any

_locals_by_frame: dict[FrameType, dict[str, Any]] = {}


def names_for(script: str) -> dict[str, Any]:
    """Return the names to put among the globals of a script that has this text."""
    if "exec(" in script and "locals()" in script:
        return {"exec": _exec, "locals": _locals}
    return {}


def _locals() -> dict[str, Any]:
    return _locals_of(sys._getframe(1))


def _exec(source: Any, /, globals: Any = None, locals: Any = None, **options: Any) -> None:
    if globals is None:
        caller = sys._getframe(1)
        globals = caller.f_globals
        if locals is None:
            locals = _locals_of(caller)
    builtins.exec(source, globals, locals, **options)


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Return a frame's one dictionary, in which its real variables are brought up to date."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:  # a module or a class, for which nothing changed
        return frame.f_locals
    names = _locals_by_frame.setdefault(frame, {})
    for variable in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        names.pop(variable, None)
    names.update(frame.f_locals)
    return names
