"""Let a project call `torch.utils.cpp_extension` as it did in an older release of torch.

Each replacement translates its arguments, and then calls the installed torch's function.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Function = Callable[..., Any]

# torch 2.7 put required parameters for SYCL among the others of these private functions.
_GAINED_SYCL_PARAMETERS = (
    "_prepare_ldflags",
    "_write_ninja_file_and_build_library",
    "_write_ninja_file_to_build_library",
)


def replacements(module: Any) -> dict[str, Function]:
    """Return the functions that `torch.utils.cpp_extension` needs for older callers, by name."""
    found = {}
    for name in ("include_paths", "library_paths"):
        if hasattr(module, name):
            found[name] = _accept_cuda_parameter(getattr(module, name))
    for name in _GAINED_SYCL_PARAMETERS:
        if hasattr(module, name):
            found[name] = _accept_call_without_sycl(getattr(module, name))

    def check_compiler_abi_compatibility(compiler: str) -> bool:
        return bool(module.get_compiler_abi_compatibility_and_version(compiler)[0])

    def _get_glibcxx_abi_build_flags() -> list[str]:
        return [f"-D_GLIBCXX_USE_CXX11_ABI={int(module.torch.compiled_with_cxx11_abi())}"]

    for removed in (check_compiler_abi_compatibility, _get_glibcxx_abi_build_flags):
        if not hasattr(module, removed.__name__):
            found[removed.__name__] = removed
    return found


def named_arguments(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Name the arguments of a call to a private function, made with or without its SYCL ones.

    Those are required, so a call can't fit both forms.
    """
    signature = inspect.signature(function)
    try:
        return dict(signature.bind(*args, **kwargs).arguments)
    except TypeError:
        others = [each for each in signature.parameters.values() if "sycl" not in each.name]
        arguments = dict(signature.replace(parameters=others).bind(*args, **kwargs).arguments)
    for name in signature.parameters:
        if "sycl" in name:
            arguments[name] = False if name == "with_sycl" else []
    return arguments


def _accept_call_without_sycl(original: Function) -> Function:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return original(**named_arguments(original, args, kwargs))

    return call


def _accept_cuda_parameter(original: Function) -> Function:
    """Accept `cuda=True` and a plain `True`, which torch 2.6 replaced by `device_type="cuda"`."""
    if "cuda" in inspect.signature(original).parameters:
        return original

    @functools.wraps(original)
    def paths(device_type: object = "cpu", *args: Any, cuda: bool = False, **kwargs: Any) -> Any:
        return original("cuda" if cuda or device_type is True else device_type, *args, **kwargs)

    return paths
