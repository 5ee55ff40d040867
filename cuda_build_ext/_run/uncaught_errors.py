"""The causes and fixes of the errors that end a Python under `run`."""

from __future__ import annotations

import os
import re
import sys
import traceback

from .._binary.hints import Diagnosis, explanation, format_diagnosis
from .._errors import BuildError
from .._isolation import is_isolated

# By the name of the module that is missing.
_REMOVED_MODULES = {
    "pkg_resources": Diagnosis(
        "setuptools 82 removed pkg_resources",
        "pip install 'setuptools<81'  (or, for a build: use cuda-build-ext install)",
    ),
    "numpy.distutils": Diagnosis(
        "numpy.distutils is gone from Python 3.12 on, and doesn't work with today's setuptools",
        "write [numpy.get_include()] for numpy.distutils.misc_util.get_numpy_include_dirs(), "
        "and import setup and Extension from setuptools",
    ),
    "imp": Diagnosis(
        "Python 3.12 removed imp",
        "write runpy.run_path(path)[NAME] for imp.load_source(name, path).NAME, and "
        "importlib.util.find_spec for imp.find_module",
    ),
    "torch._six": Diagnosis(
        "torch 2.0 removed torch._six",
        "write math.inf for its inf, str for string_classes, int for int_classes, and "
        "collections.abc for container_abcs",
    ),
    "torch.utils.ffi": Diagnosis(
        "the project is for torch 0.4: torch 1.0 removed torch.utils.ffi, and later the C API that "
        "its sources call",
        "use a newer version or a fork of the project; or port it to CUDAExtension, with "
        "at::Tensor for THCudaTensor; torchvision.ops has NMS, RoIAlign and deformable convolution",
    ),
}
_HIDDEN_TORCH = Diagnosis(
    "the installer hides torch from a build",
    "add --no-build-isolation, or use cuda-build-ext install",
)
_SNAPSHOT_OF_LOCALS = Diagnosis(
    "from Python 3.13, what exec() assigns in a function doesn't show in locals()",
    "write names = {}; exec(code, names); and read names[…] in place of locals()[…]",
)


def advice_for(error: BaseException) -> str:
    """Return the lines with an error's cause and fix, or "" if there is nothing to add."""
    if isinstance(error, BuildError):
        return ""
    found = _diagnose(error)
    if found is not None:
        return format_diagnosis(found)
    if not isinstance(error, (ImportError, OSError, RuntimeError)) or "\n  fix:" in str(error):
        return ""
    advice = explanation(str(error))
    library = _library_of(error)
    if advice and library:
        from .reinstall import spelled_out

        return spelled_out(advice, library)
    return advice


def _diagnose(error: BaseException) -> Diagnosis | None:
    """Recognise an error that Python code causes, as opposed to a binary."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, ModuleNotFoundError) and error.name == "torch":
        parts = (part for directory in sys.path for part in directory.split(os.sep))
        return _HIDDEN_TORCH if is_isolated(parts) else None
    if isinstance(error, ModuleNotFoundError) and error.name in _REMOVED_MODULES:
        return _REMOVED_MODULES[error.name]
    # Where NumPy still has the module, it imports what setuptools has dropped.
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    if any(module.startswith("numpy.distutils") for module in modules):
        return _REMOVED_MODULES["numpy.distutils"]
    if isinstance(error, AttributeError) and "'numpy' has no attribute 'distutils'" in str(error):
        return _REMOVED_MODULES["numpy.distutils"]
    if isinstance(error, KeyError) and frames and sys.version_info >= (3, 13):
        if {"exec", "locals"} <= set(frames[-1].f_code.co_names):
            return _SNAPSHOT_OF_LOCALS
    return None


def _library_of(error: BaseException) -> str | None:
    """Return the path of the library that couldn't be loaded."""
    if isinstance(error, ImportError) and error.path:
        return error.path
    named = re.search(r"(/.+?\.so): undefined symbol", str(error))  # as from ctypes
    return named[1] if named else None
