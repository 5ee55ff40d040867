"""`activate` and `deactivate`: what `cuda-build-ext run` does, for a process that is running."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from types import ModuleType

from .._build.context import current_context
from .._environment import exported, read_environment
from .._setuptools.torch_changes import MODULE
from . import shims
from .command import hooked_environment
from .site.import_hook import AfterImport, is_not_a_cuda_home_guess

_undo = contextlib.ExitStack()


def activate() -> None:
    """Put our builder in the place of torch's in this process, as `cuda-build-ext run` does.

    Call it before importing a package that compiles at import. torch may be imported already, and
    so may its `load`. Child processes, such as a notebook's `!pip install`, get our builder too.
    Under `run`, or when called again, it does nothing.
    """
    if read_environment().is_under_run:
        return
    # A server for the children's messages would be a fork of this process, with all of its memory.
    variables = hooked_environment(current_context(quiet=True), None, forwards_stderr=False)
    changed = {name: value for name, value in variables.items() if os.environ.get(name) != value}
    _undo.enter_context(exported(changed))
    if MODULE in sys.modules:
        _replace_builder(sys.modules[MODULE])
        return
    finder = AfterImport({MODULE: _replace_builder})
    sys.meta_path.insert(0, finder)
    _undo.callback(_remove_finder, finder)
    logger = logging.getLogger(MODULE)
    logger.addFilter(is_not_a_cuda_home_guess)
    _undo.callback(logger.removeFilter, is_not_a_cuda_home_guess)


def deactivate() -> None:
    """Undo `activate`. The modules that have been loaded meanwhile keep working."""
    _undo.close()


def _replace_builder(module: ModuleType) -> None:
    _undo.callback(shims.uninstall, module, shims.install(module))


def _remove_finder(finder: AfterImport) -> None:
    with contextlib.suppress(ValueError):
        sys.meta_path.remove(finder)
