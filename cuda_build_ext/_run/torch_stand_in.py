"""Spare a simple setup.py the seconds of `import torch`, under `install`.

Most take only the builder from torch, which we replace anyway, and its version. So the import
statements of such a setup.py get stand-ins that have `torch_uses.KNOWN_NAMES`. The stand-ins are
never in `sys.modules`: any other code gets the real torch, and so does any other name.
"""

from __future__ import annotations

import builtins
import importlib
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from .._build.context import BuildContext, current_context
from .setup_script import FakeGpus
from .torch_uses import KNOWN_MODULES, KNOWN_NAMES


def offer_to(script: Path) -> None:
    """Have the import statements of this setup.py get stand-ins, until torch is really imported."""
    original = builtins.__import__

    def import_for_setup_py(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if name in KNOWN_MODULES and level == 0 and "torch" not in sys.modules:
            if Path(str((globals or {}).get("__file__"))).absolute() == script:
                context = current_context(quiet=True, for_a_build=True)
                # On other platforms, torch's builder compiles.
                if sys.platform == "linux" and context.framework and context.framework.cuda:
                    return _stand_in(name if fromlist else "torch", context, script)
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = import_for_setup_py


def _stand_in(path: str, context: BuildContext, script: Path) -> ModuleType:
    """Return a module that looks up each attribute anew, and passes each change on to torch."""

    class StandIn(ModuleType):
        def __getattr__(self, name: str) -> object:
            inner = f"{path}.{name}"
            if "torch" not in sys.modules:
                if inner in KNOWN_MODULES:
                    return _stand_in(inner, context, script)
                if inner in KNOWN_NAMES:
                    return _value(name, context, script)
                if name == "__path__":  # the import system asks whether this is a package
                    raise AttributeError(name)
            if inner in KNOWN_MODULES:
                return importlib.import_module(inner)
            return getattr(importlib.import_module(path), name)

        def __setattr__(self, name: str, value: object) -> None:
            setattr(importlib.import_module(path), name, value)

    return StandIn(path)


def _value(name: str, context: BuildContext, script: Path) -> object:
    """Return what one of the known names would be, given its last part."""
    if name == "__version__":
        return _TorchVersion(context.torch.version)
    if name in ("cuda", "hip"):
        return runpy.run_path(str(Path(context.torch.root, "version.py"))).get(name)
    if name == "is_available":
        return FakeGpus(context, script.parent).wrap(_is_cuda_available, lambda: True)
    # These import setuptools' commands, which a setup.py without torch may not need.
    from .._setuptools.helpers import cuda_home
    from . import shims

    return cuda_home() if name == "CUDA_HOME" else getattr(shims, name)


def _is_cuda_available() -> bool:
    """Answer as torch would, and ask it if the driver is older than its CUDA."""
    context = current_context(quiet=True)  # setup.py may just have hidden the GPUs
    if not context.gpus:
        return False
    driver, needed = context.gpus[0].driver_cuda, context.torch.cuda
    if driver and needed and driver >= needed:
        return True
    return bool(importlib.import_module("torch").cuda.is_available())


def _left_to_torch(method: str) -> Callable[[str, object], Any]:
    def compare(_version: str, other: object) -> Any:
        return getattr(importlib.import_module("torch").__version__, method)(other)

    return compare


class _TorchVersion(str):
    """torch's version as a string. The real one compares as a version, so torch does that."""

    __eq__ = _left_to_torch("__eq__")
    __lt__ = _left_to_torch("__lt__")
    __le__ = _left_to_torch("__le__")
    __gt__ = _left_to_torch("__gt__")
    __ge__ = _left_to_torch("__ge__")
    __hash__ = str.__hash__
