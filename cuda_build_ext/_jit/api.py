"""`load` and `load_inline`, with the arguments and results that torch's have."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from .._model.errors import SettingError
from .torch import Flags, Options, absolute, build_and_load, imported_torch, split_flags

Paths = Iterable[str | os.PathLike[str]] | str | os.PathLike[str] | None
Texts = Iterable[str] | str | None
Functions = Mapping[str, str] | Iterable[str] | str | None
EXTENSION_HEADER = "#include <torch/extension.h>"
_CUDA_HEADERS = ("#include <torch/types.h>", "#include <cuda.h>", "#include <cuda_runtime.h>")


def load(
    name: str,
    sources: Paths,
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    extra_sycl_cflags: Flags = None,
    extra_ldflags: Flags = None,
    extra_include_paths: Paths = None,
    build_directory: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
) -> Any:
    """Compile and load source files.

    Returns the module; or, with `is_python_module=False`, the path of the library that was loaded
    into torch; or, with `is_standalone=True` as well, the path of a program.
    """
    given = dict(locals())
    paths = absolute(sources)
    if with_sycl or any(each.endswith(".sycl") for each in paths) or _is_for_torchs_loader():
        return _torchs("load", {**given, "sources": list(paths)})
    options = _options(given, absolute(extra_include_paths))
    return build_and_load(name, paths, {}, options, build_directory, verbose)


def load_inline(
    name: str,
    cpp_sources: Texts,
    cuda_sources: Texts = None,
    sycl_sources: Texts = None,
    functions: Functions = None,
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    extra_sycl_cflags: Flags = None,
    extra_ldflags: Flags = None,
    extra_include_paths: Paths = None,
    build_directory: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
) -> Any:
    """As `load`, from strings. `functions` are bound for you: names, or names with docstrings."""
    given = dict(locals())
    if with_sycl or sycl_sources or _is_for_torchs_loader():
        return _torchs("load_inline", given)
    headers = [] if no_implicit_headers else [EXTENSION_HEADER]
    module = bindings(functions, handle_errors=with_pytorch_error_handling)
    inline = {"main.cpp": "\n".join([*headers, *_listed(cpp_sources), *module, ""])}
    if cuda := _listed(cuda_sources):
        inline["cuda.cu"] = "\n".join([*(() if no_implicit_headers else _CUDA_HEADERS), *cuda, ""])
    # torch's loader compiles in that folder, so a header there is found.
    folders = absolute(extra_include_paths) + absolute(build_directory)
    options = _options(given, folders)
    return build_and_load(name, (), inline, options, build_directory, verbose)


def _options(given: Mapping[str, Any], include_paths: tuple[str, ...]) -> Options:
    return Options(
        cflags=split_flags(given["extra_cflags"]),
        cuda_cflags=split_flags(given["extra_cuda_cflags"]),
        ldflags=split_flags(given["extra_ldflags"]),
        include_paths=include_paths,
        with_cuda=given["with_cuda"],
        is_python_module=given["is_python_module"],
        is_standalone=given.get("is_standalone", False),
    )


def bindings(functions: Functions, *, handle_errors: bool = True) -> list[str]:
    if functions is None:
        return []
    if not isinstance(functions, Iterable):
        raise SettingError(f"functions must be a name, a list or a dict, not {functions!r}")
    documented = functions if isinstance(functions, Mapping) else {n: n for n in _listed(functions)}
    lines = []
    for name, docstring in documented.items():
        if not (isinstance(name, str) and all(part.isidentifier() for part in name.split("::"))):
            raise SettingError(f"functions: {name!r} is not the name of a function")
        bound = f"torch::wrap_pybind_function({name})" if handle_errors else name
        lines.append(f"  m.def({_literal(name)}, {bound}, {_literal(docstring)});")
    return ["PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"]


def _literal(text: str) -> str:
    def spelled(byte: int) -> str:
        return chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"

    return f'"{"".join(map(spelled, str(text).encode()))}"'


def _listed(texts: Texts) -> list[str]:
    return [texts] * bool(texts) if isinstance(texts, str) else list(texts or ())


def _is_for_torchs_loader() -> bool:
    return sys.platform != "linux" or imported_torch().version.hip is not None


def _torchs(function: str, arguments: Mapping[str, Any]) -> Any:
    import inspect

    from .._compat.originals import torchs_own
    from .._config.read import exported, read_environment
    from .._probe.msvc import variables_for_cl

    theirs = torchs_own(function)
    accepted = inspect.signature(theirs).parameters  # older releases have fewer
    with exported(variables_for_cl(read_environment()) if sys.platform == "win32" else {}):
        return theirs(
            **{name: value for name, value in arguments.items() if name in accepted or value}
        )
