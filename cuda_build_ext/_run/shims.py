"""Replace names of `torch.utils.cpp_extension` by ours, under `run` or after `activate`."""

from __future__ import annotations

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from .._build import other_builder
from .._build.context import current_context
from .._cache.permissions import private_directory
from .._environment import RUN_VARIABLE, exported
from .._errors import BuildError
from .._isolation import is_isolated
from .._jit.api import is_for_torch, load, load_inline, needs_torchs_loader
from .._jit.loading import make_importable
from .._jit.request import absolute, split_flags
from .._jit.torch_fallback import require_leave_to_compile
from .._log import write_message
from .._request import uses_cuda
from .._setuptools import build_ext, interception, torch_changes
from .._setuptools.extension import CppExtension, CUDAExtension
from .._setuptools.helpers import cuda_home
from .._setuptools.torch_fallback import BuilderChanges, announce
from .._setuptools.torch_setup import environment_for_torch
from . import older_torch

_is_left_to_torch: ContextVar[bool] = ContextVar("is_left_to_torch", default=False)


class BuildExtension(build_ext.BuildExtension):
    """Our `build_ext` command, with warnings for a project written for torch's builder."""

    def build_extensions(self) -> None:
        self._unknown_options = []  # torch ignores these, and the user can't fix the project
        self._warn_of_another_torch()
        self._warn_of_unused_kernels()
        super().build_extensions()

    def _warn_of_another_torch(self) -> None:
        """Warn if an isolated build has fetched another torch than the user's."""
        torch = self.context.framework
        users_version = json.loads(self.context.environment.get(RUN_VARIABLE) or "{}").get("torch")
        if torch is None or not users_version:
            return
        if is_isolated(Path(torch.root).parts) and torch.version != users_version:
            self.context.reporter.warn(
                f"{torch} was fetched for this build, and the result won't load under your "
                f"torch {users_version}; add --no-build-isolation"
            )

    def _warn_of_unused_kernels(self) -> None:
        """Warn if the project has `.cu` files and its setup.py has left all of them out."""
        sources = [Path(source) for extension in self.extensions for source in extension.sources]
        # A project that has compiled its kernels itself links them as objects.
        if uses_cuda(sources) or any(extension.extra_objects for extension in self.extensions):
            return
        kernels: list[Path] = []
        for directory in {source.parent for source in sources}:
            kernels += [*directory.glob("*.cu"), *directory.glob("*/*.cu")]
        if kernels:
            self.context.reporter.warn(
                f"this build has no CUDA code, although the project has {min(kernels)}; its "
                "setup.py may need to see a GPU, or a variable of its own"
            )


def _wrap_loader(original: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap our loader so that it takes positional arguments in the installed torch's order.

    That order changed in torch 2.7, which put the SYCL parameters among the others. The wrapper
    also makes the loaded module importable by name, as StyleGAN's code expects.
    """

    @functools.wraps(original)
    def load_and_register(*args: Any, **kwargs: Any) -> Any:
        if not other_builder.replaced:  # a module imported this name before `deactivate`
            return original(*args, **kwargs)
        positional = inspect.signature(original).bind_partial(*args).arguments
        loaded = _load(original, ours, dict(**positional, **kwargs))
        if isinstance(loaded, ModuleType):
            make_importable(loaded)
        return loaded

    return load_and_register


def _wrap_jit_compile(original: Callable[..., Any]) -> Callable[..., Any]:
    """Send a call of `_jit_compile`, which does the work of torch's `load`, to our loader.

    It comes from a project itself, or from a `load` that was imported before `activate`.
    """

    @functools.wraps(original)
    def jit_compile(*args: Any, **kwargs: Any) -> Any:
        arguments = older_torch.named_arguments(original, args, kwargs)
        arguments["sources"] = list(absolute(arguments["sources"]))
        if _is_left_to_torch.get() or not other_builder.replaced or is_for_torch(arguments):
            return original(**arguments)
        loaded = _load(original, load, arguments)
        if isinstance(loaded, ModuleType):
            make_importable(loaded)
        return loaded

    return jit_compile


def _wrap_build_directory(original: Callable[..., str]) -> Callable[..., str]:
    """Give out a temporary directory where torch can't make its own, as in a read-only home."""

    @functools.wraps(original)
    def get_build_directory(name: str, verbose: bool) -> str:
        try:
            return original(name, verbose)
        except OSError as error:
            current_context(quiet=True).reporter.warn(
                f"{name} gets a temporary build directory ({error}); "
                "to keep it, set TORCH_EXTENSIONS_DIR to a directory that you can write to"
            )
        directory = os.path.join(private_directory(), "torch_extensions", name)
        os.makedirs(directory, exist_ok=True)
        return directory

    return get_build_directory


def _load(original: Callable[..., Any], ours: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call our loader. Call torch's if the project has patched torch or named another nvcc."""
    changes = torch_changes.find_changes()
    is_changed = changes != torch_changes.TorchChanges() or "PYTORCH_NVCC" in os.environ
    if not is_changed or needs_torchs_loader():
        return ours(**arguments)
    with exported(changes.variables):
        context = current_context(quiet=True, for_a_build=True)
        has_cuda = arguments.get("with_cuda") or arguments.get("cuda_sources")
        has_cuda = has_cuda or uses_cuda(absolute(arguments.get("sources")))
        in_nvcc = bool(has_cuda) and torch_changes.names_another_nvcc(context)
        changed = str(BuilderChanges(in_torch=changes.patches, in_nvcc=in_nvcc))
        if not changed:
            torch_changes.report_unused_variables(context)
            return ours(**arguments)
        require_leave_to_compile(context.settings)
        build_dir = arguments.get("build_directory") or _torchs_build_root()
        toolkit = context.toolkit if has_cuda else None
        intercepted = interception.prepare(context, toolkit, build_dirs=(build_dir,))
        announce("torch's loader", changed, intercepted, context)
        flags = split_flags(arguments.get("extra_cuda_cflags")) if has_cuda else None
        with environment_for_torch(context, sys.platform, flags, intercepted):
            token = _is_left_to_torch.set(True)
            try:
                return original(**arguments)
            finally:
                _is_left_to_torch.reset(token)


def _torchs_build_root() -> str:
    default_root = other_builder.torch_original("get_default_build_root")
    return os.environ.get("TORCH_EXTENSIONS_DIR") or str(default_root())


def install(module: Any) -> dict[str, Any]:
    """Replace names in `torch.utils.cpp_extension`, and return its names as they were before."""
    before = dict(vars(module))
    ours = {
        "BuildExtension": BuildExtension,
        "CppExtension": CppExtension,
        "CUDAExtension": CUDAExtension,
        "load": _wrap_loader(module.load, load),
        "load_inline": _wrap_loader(module.load_inline, load_inline),
    }
    other_builder.replaced.update({name: getattr(module, name) for name in ours})
    for name, helper in vars(other_builder.replaced["BuildExtension"]).items():
        if not hasattr(BuildExtension, name):  # subclasses call torch's private methods
            setattr(BuildExtension, name, helper)
    vars(module).update(ours)

    adapters = older_torch.replacements(module)
    if hasattr(module, "_jit_compile"):
        adapters["_jit_compile"] = _wrap_jit_compile(module._jit_compile)
    if hasattr(module, "_get_build_directory"):
        adapters["_get_build_directory"] = _wrap_build_directory(module._get_build_directory)
    vars(module).update(adapters)
    torch_changes.set_by_run.update(adapters)
    try:
        module.CUDA_HOME = torch_changes.set_by_run["CUDA_HOME"] = cuda_home()
    except BuildError as error:  # the import must succeed, and a build raises this error later
        write_message(f"cuda-build-ext: warning: {error}\n")
    return before


def uninstall(module: Any, before: dict[str, Any]) -> None:
    """Undo `install`, given what it returned."""
    for name in (*other_builder.replaced, *torch_changes.set_by_run):
        if name in before:
            setattr(module, name, before[name])
        else:
            vars(module).pop(name, None)
    other_builder.replaced.clear()
    torch_changes.set_by_run.clear()
