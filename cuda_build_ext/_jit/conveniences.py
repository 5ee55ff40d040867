"""The loaders that notebooks and StyleGAN-style projects each carry a copy of."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable
from typing import Any

from .._model.errors import BuildError, SettingError
from .api import EXTENSION_HEADER, Functions, Paths, bindings, load, load_inline
from .torch import Options, absolute, build_and_load, imported_torch, visible_gpus

_OPTIMISE = "-O3"
_VERBOSITIES = ("none", "brief", "full")
_announced: set[tuple[str, ...]] = set()


def compile_inline(
    name: str,
    cuda_source: str,
    cpp_source: str = "",
    functions: Functions = None,
    build_directory: str | os.PathLike[str] | None = None,
    verbose: bool = False,
) -> Any:
    """An optimised module from strings. With no `cpp_source`, `functions` need no declarations."""
    started = time.monotonic()
    if "PYBIND11_MODULE" in cuda_source + cpp_source:
        functions = None
    if cpp_source.strip():
        module = load_inline(
            name,
            cpp_source,
            cuda_source,
            functions=functions,
            extra_cflags=_OPTIMISE,
            extra_cuda_cflags=_OPTIMISE,
            build_directory=build_directory,
            verbose=verbose,
        )
    else:
        if functions is None and "PYBIND11_MODULE" not in cuda_source:
            raise SettingError(f"{name} would export nothing", fix="pass functions=[…]")
        text = "\n".join([EXTENSION_HEADER, cuda_source, *bindings(functions), ""])
        options = Options(
            (), (_OPTIMISE,), (), (), True, is_python_module=True, is_standalone=False
        )
        module = build_and_load(name, (), {"cuda.cu": text}, options, build_directory, verbose)
    if verbose:
        print(f"{name} is ready after {time.monotonic() - started:.2f} s")
    return module


def get_cuda_info() -> dict[str, Any]:
    """What this machine can run, and flags with which to compile for it."""
    from dataclasses import replace

    from .._context import current_context
    from .._model.toolchain import Gpu

    torch, gpus = imported_torch(), visible_gpus()
    context = replace(current_context(quiet=True), known_gpus=[Gpu(*gpu) for gpu in gpus])
    try:
        targets = context.targets().flags
    except BuildError as error:
        context.reporter.warn(str(error))
        targets = ()
    info = {
        "cuda_available": bool(gpus),
        "cuda_version": torch.version.cuda,
        "pytorch_version": str(torch.__version__),
        "extra_cuda_cflags": [_OPTIMISE, *targets],
    }
    if gpus:
        name, arch = gpus[torch.cuda.current_device()]
        info.update(compute_capability=arch.capability, device_name=name)
    return info


def get_plugin(
    module_name: str,
    sources: Paths,
    headers: Iterable[str] | None = None,
    source_dir: str | os.PathLike[str] | None = None,
    *,
    verbosity: str | None = None,
    **build_kwargs: Any,
) -> Any:
    """`load`, with status lines, and importable by name afterwards.

    `verbosity` defaults to `cuda_build_ext.verbosity`. Headers are tracked without being listed.
    """
    verbosity = verbosity or sys.modules["cuda_build_ext"].verbosity
    if verbosity not in _VERBOSITIES:
        raise SettingError(f"verbosity is {verbosity!r}", fix=f"use one of {_VERBOSITIES}")
    paths, header_paths = (_under(source_dir, each) for each in (sources, headers))
    if missing := [each for each in header_paths if not os.path.isfile(each)]:
        raise BuildError(f"{module_name}: the header {missing[0]} does not exist")
    # StyleGAN3 copies all files into one folder, so a source may name a header without its path.
    folders = dict.fromkeys(map(os.path.dirname, header_paths))
    build_kwargs["extra_include_paths"] = [
        *absolute(build_kwargs.get("extra_include_paths")),
        *folders,
    ]
    build_kwargs.setdefault("verbose", verbosity == "full")

    def say(text: str, end: str = "\n") -> None:
        if verbosity != "none" and (module_name, *paths) not in _announced:
            print(text, end=end, flush=True)

    say(f'Setting up PyTorch plugin "{module_name}"...', end=" " if verbosity == "brief" else "\n")
    try:
        module = load(module_name, paths, **build_kwargs)
    except BaseException:
        say("Failed!")
        raise
    say("Done." if verbosity == "brief" else f'Done setting up PyTorch plugin "{module_name}".')
    _announced.add((module_name, *paths))
    if not isinstance(module, str):
        sys.modules[module_name] = module
    return module


def _under(folder: str | os.PathLike[str] | None, paths: Paths) -> tuple[str, ...]:
    listed = [paths] if isinstance(paths, (str, os.PathLike)) else paths or ()
    return absolute([os.path.join(folder or "", each) for each in listed])
