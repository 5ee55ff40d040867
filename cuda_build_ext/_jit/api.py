"""The public functions that compile at run time.

`load` and `load_inline` have the arguments and results of torch's. Each is a build and then the
result's `load`. The last three are helpers that notebooks and StyleGAN-style projects each carry a
copy of.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any

from .._errors import BuildError, SettingError
from .finding import find_or_build
from .inline import Functions, InlineSource, bindings
from .loading import imported_torch
from .machine import known_gpus
from .request import Directory, JitRequest, Paths, Strings, absolute, as_list
from .result import BuildResult
from .torch import as_torch_arguments, make_request, torch_version

_EXTENSION_HEADER = "#include <torch/extension.h>"
_CUDA_HEADERS = ("#include <torch/types.h>", "#include <cuda.h>", "#include <cuda_runtime.h>")
_OPTIMISE = "-O3"
_VERBOSITIES = ("none", "brief", "full")

_announced: set[tuple[str, ...]] = set()  # the plugins whose status lines have been printed


def load(
    name: str,
    sources: Paths,
    extra_cflags: Strings = None,
    extra_cuda_cflags: Strings = None,
    extra_sycl_cflags: Strings = None,
    extra_ldflags: Strings = None,
    extra_include_paths: Paths = None,
    build_directory: Directory = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
    *,
    include_packages: Strings = None,
    openmp: bool = False,
) -> Any:
    """Compile source files and load the result, as `torch.utils.cpp_extension.load` does.

    The result is cached. After a change to a source, header or flag, the next call gives a new
    module, in the same process too. On Windows, macOS, ROCm and SYCL, this calls torch's function.

    Args:
        name: The module's name, which the sources see as `TORCH_EXTENSION_NAME`.
        sources: The C++ and CUDA files.
        extra_cflags: Flags for C++ sources. Each item is split as a shell would split it.
        extra_cuda_cflags: Flags for nvcc. `-rdc=true` also gets a device link.
        extra_sycl_cflags: Flags for SYCL sources.
        extra_ldflags: Flags for the link.
        extra_include_paths: Directories to search for headers.
        build_directory: Where to store the library, in place of the cache.
        verbose: Print progress and the compilers' warnings.
        with_cuda: Use CUDA's headers and libraries even with no CUDA source.
        with_sycl: Build for SYCL.
        is_python_module: Import the library. Otherwise it is loaded into `torch.ops`.
        is_standalone: Build an executable. This needs `is_python_module=False`.
        keep_intermediates: Accepted for compatibility. It has no effect.
        include_packages: Installed Python packages whose headers it uses: `"nvidia-cutlass"`, say.
        openmp: Compile and link with OpenMP, without which `at::parallel_for` is serial.

    Returns:
        The module. With `is_python_module=False`, the path of the library or executable.

    Raises:
        CompileError: A compiler or the linker failed.
        SettingError: An argument or a variable has a value that can't be used.
        MachineError: A compiler is missing or was killed, or a disk is full.
        BuildError: torch or a source is missing.
    """
    arguments = {**locals(), "sources": list(absolute(sources))}
    imported_torch()  # first, so that nothing is compiled that can't be loaded
    if is_for_torch(arguments):
        return _delegate_to_torch("load", arguments)
    return build(**arguments).load()


def load_inline(
    name: str,
    cpp_sources: Strings,
    cuda_sources: Strings = None,
    sycl_sources: Strings = None,
    functions: Functions = None,
    extra_cflags: Strings = None,
    extra_cuda_cflags: Strings = None,
    extra_sycl_cflags: Strings = None,
    extra_ldflags: Strings = None,
    extra_include_paths: Paths = None,
    build_directory: Directory = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    *,
    include_packages: Strings = None,
    openmp: bool = False,
) -> Any:
    """Compile source strings and load the result, as torch's `load_inline` does.

    The other arguments, the result and the errors are those of `load`.

    Args:
        cpp_sources: C++ code, which is compiled as one file after `torch/extension.h`.
        cuda_sources: CUDA code, which is compiled as one file after torch's and CUDA's types.
        sycl_sources: SYCL code.
        functions: The functions to bind: a name, a list of names, or a dict from names to
            docstrings. `cpp_sources` must declare them. With None, write the bindings yourself.
        with_pytorch_error_handling: Turn torch's errors and warnings into Python's.
        use_pch: Accepted for compatibility. It has no effect.
        no_implicit_headers: Include no header before the sources.
    """
    arguments = dict(locals())
    imported_torch()
    if is_for_torch(arguments):
        return _delegate_to_torch("load_inline", arguments)
    return build_inline(**arguments).load()


def build(
    name: str,
    sources: Paths,
    extra_cflags: Strings = None,
    extra_cuda_cflags: Strings = None,
    extra_sycl_cflags: Strings = None,
    extra_ldflags: Strings = None,
    extra_include_paths: Paths = None,
    build_directory: Directory = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
    *,
    include_packages: Strings = None,
    openmp: bool = False,
    archs: Strings = None,
    timeout: float | None = None,
    memory_limit: int | str | None = None,
) -> BuildResult:
    """Compile source files as `load` does, and load nothing.

    It needs no GPU or driver, and doesn't import torch. It is not for Windows, macOS, ROCm or SYCL.
    The other arguments and errors are those of `load`.

    Args:
        archs: The GPU architectures, such as `"8.0;9.0"`, in place of `TORCH_CUDA_ARCH_LIST`.
        timeout: Stop after this many seconds.
        memory_limit: Stop if the compilers need more memory: bytes, or a size such as `"4G"`.

    Raises:
        BuildTimeoutError: The time ran out.
        MemoryLimitError: One compiler alone passed the limit.
    """
    return find_or_build(_request_for_files(locals()))


def build_inline(
    name: str,
    cpp_sources: Strings,
    cuda_sources: Strings = None,
    sycl_sources: Strings = None,
    functions: Functions = None,
    extra_cflags: Strings = None,
    extra_cuda_cflags: Strings = None,
    extra_sycl_cflags: Strings = None,
    extra_ldflags: Strings = None,
    extra_include_paths: Paths = None,
    build_directory: Directory = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    *,
    include_packages: Strings = None,
    openmp: bool = False,
    archs: Strings = None,
    timeout: float | None = None,
    memory_limit: int | str | None = None,
) -> BuildResult:
    """Compile source strings as `load_inline` does, and load nothing.

    The arguments and errors are those of `load_inline` and `build`.
    """
    return find_or_build(_request_for_strings(locals()))


def build_many(
    programs: Iterable[Mapping[str, Any]],
    *,
    timeout: float | None = 600,
    progress: bool = True,
    **shared: Any,
) -> Generator[tuple[int, BuildResult | BuildError], None, None]:
    """Compile any number of programs on all cores, and yield each outcome as it finishes.

    Builds go on while the caller works on a result. Closing the iterator stops them. Without a
    `memory_limit`, a program may take 80% of the memory that was free at the start, or 3 GiB.

    Args:
        programs: Each is a dict of arguments: for `build` if it has `sources`, and otherwise for
            `build_inline`. They are read only a few ahead, so this may be a generator.
        timeout: The seconds for each program, not counting its wait for the others.
        progress: Show a bar in a terminal or notebook, and elsewhere a line every 30 seconds.
        **shared: Arguments for each program that doesn't give them itself, such as `archs`.

    Returns:
        An iterator of pairs: a program's position, and its `BuildResult` or its `BuildError`.
    """
    import inspect

    if isinstance(programs, (Mapping, str)):
        raise SettingError("build_many takes several programs", fix="put this one into a list")
    _require_own_builder({})
    from .batch import build_all

    def to_request(program: Mapping[str, Any]) -> JitRequest:
        try:
            given = {"timeout": timeout, **shared, **program}
            bound = inspect.signature(build if "sources" in given else build_inline).bind(**given)
        except TypeError as error:
            raise SettingError(f"a program must be a dict of valid arguments: {error}") from None
        bound.apply_defaults()
        read = _request_for_files if "sources" in given else _request_for_strings
        return read(bound.arguments)

    return build_all(programs, to_request, show_progress=progress)


def compile_inline(
    name: str,
    cuda_source: str,
    cpp_source: str = "",
    functions: Functions = None,
    build_directory: Directory = None,
    verbose: bool = False,
) -> Any:
    """Compile CUDA code from a string with `-O3`, and import it.

    Args:
        name: The module's name.
        cuda_source: Kernels, and the functions that launch them.
        cpp_source: C++ code that declares `functions`. Without it, they need no declarations.
        functions: The functions to bind, as for `load_inline`. They are ignored if a source has a
            `PYBIND11_MODULE` of its own.
        build_directory: Where to store the library, in place of the cache.
        verbose: Print progress, and the time taken.

    Returns:
        The module.

    Raises:
        CompileError: A compiler or the linker failed.
        SettingError: The module would export nothing.
    """
    started = time.monotonic()
    if "PYBIND11_MODULE" in cuda_source + cpp_source:
        functions = None
    elif functions is None and not cpp_source.strip():
        raise SettingError(f"{name} would export nothing", fix="pass functions=[…]")
    shared: dict[str, Any] = {
        "extra_cflags": [_OPTIMISE],
        "extra_cuda_cflags": [_OPTIMISE],
        "build_directory": build_directory,
        "verbose": verbose,
    }
    if cpp_source.strip():
        module = load_inline(name, cpp_source, cuda_source, functions=functions, **shared)
    else:
        # The bindings follow the functions in one file, so the functions need no declarations.
        source = InlineSource.of([_EXTENSION_HEADER], [cuda_source], bindings(functions))
        if needs_torchs_loader():
            module = load_inline(name, "", source.text, **shared)
        else:
            request = make_request({"name": name, **shared}, (), {"cuda.cu": source})
            module = find_or_build(request).load()
    if verbose:
        print(f"{name} is ready after {time.monotonic() - started:.2f} s")
    return module


def get_cuda_info() -> dict[str, Any]:
    """Describe what this machine can run, and the flags with which to compile for it.

    Returns:
        A dict with `cuda_available`, `cuda_version`, `pytorch_version` and `extra_cuda_cflags`.
        With a GPU, it also has the current one's `compute_capability`, a pair, and `device_name`.
    """
    from .._build.context import current_context

    torch = imported_torch()
    context = replace(current_context(quiet=True), known_gpus=known_gpus())
    try:
        arch_flags = context.architectures().flags
    except BuildError as error:
        context.reporter.warn(str(error))
        arch_flags = ()
    info = {
        "cuda_available": bool(context.gpus),
        "cuda_version": torch.version.cuda,
        "pytorch_version": str(torch.__version__),
        "extra_cuda_cflags": [_OPTIMISE, *arch_flags],
    }
    if context.gpus:
        # Until CUDA is initialised, the current GPU is the first.
        gpu = context.gpus[torch.cuda.current_device() if context.known_gpus else 0]
        info.update(compute_capability=gpu.arch.capability, device_name=gpu.name)
    return info


def get_plugin(
    module_name: str,
    sources: Paths,
    headers: Iterable[str] | None = None,
    source_dir: Directory = None,
    *,
    verbosity: str | None = None,
    **build_kwargs: Any,
) -> Any:
    """Call `load` as StyleGAN2-ADA and StyleGAN3 do: with status lines, and importable afterwards.

    Args:
        module_name: The module's name.
        sources: The C++ and CUDA files.
        headers: Headers whose directories are searched. Others are tracked without being listed.
        source_dir: The directory at which relative `sources` and `headers` start.
        verbosity: `"none"`, `"brief"` or `"full"`. The default is `cuda_build_ext.verbosity`.
        **build_kwargs: Further arguments for `load`.

    Returns:
        What `load` returns.
    """
    verbosity = verbosity or sys.modules["cuda_build_ext"].verbosity
    if verbosity not in _VERBOSITIES:
        raise SettingError(f"verbosity is {verbosity!r}", fix=f"use one of {_VERBOSITIES}")
    paths = absolute(sources, source_dir)
    include_dirs = list(absolute(build_kwargs.get("extra_include_paths")))
    for header in absolute(headers, source_dir):
        if not os.path.isfile(header):
            raise BuildError(f"{module_name}: the header {header} does not exist")
        # StyleGAN3 copies all files into one directory, so a source may include it by its name.
        include_dirs.append(os.path.dirname(header))
    build_kwargs["extra_include_paths"] = include_dirs
    build_kwargs.setdefault("verbose", verbosity == "full")

    plugin = (module_name, *paths)
    is_brief = verbosity == "brief"

    def print_status(text: str, end: str = "\n") -> None:
        if verbosity != "none" and plugin not in _announced:
            print(text, end=end, flush=True)

    heading = f'Setting up PyTorch plugin "{module_name}"...'
    print_status(heading, end=" " if is_brief else "\n")
    # On a terminal, a compile's progress writes over an unfinished line.
    again = f"\r{heading} " if is_brief and sys.stdout and sys.stdout.isatty() else ""
    try:
        module = load(module_name, paths, **build_kwargs)
    except BaseException:
        print_status(f"{again}Failed!")
        raise
    print_status(
        f"{again}Done." if is_brief else f'Done setting up PyTorch plugin "{module_name}".'
    )
    _announced.add(plugin)
    if not isinstance(module, str):  # with is_python_module=False, it is a path
        sys.modules[module_name] = module
    return module


def _request_for_files(given: Mapping[str, Any]) -> JitRequest:
    arguments = {**given, "sources": absolute(given["sources"])}
    _require_own_builder(arguments)
    return make_request(arguments, arguments["sources"], {})


def _request_for_strings(arguments: Mapping[str, Any]) -> JitRequest:
    _require_own_builder(arguments)
    has_headers = not arguments["no_implicit_headers"]
    module = bindings(
        arguments["functions"], handle_errors=arguments["with_pytorch_error_handling"]
    )
    cpp_headers = [_EXTENSION_HEADER] if has_headers else []
    inline = {"main.cpp": InlineSource.of(cpp_headers, as_list(arguments["cpp_sources"]), module)}
    cuda_strings = as_list(arguments["cuda_sources"])
    if cuda_strings:
        inline["cuda.cu"] = InlineSource.of(_CUDA_HEADERS if has_headers else (), cuda_strings)
    return make_request(arguments, (), inline)


def needs_torchs_loader() -> bool:
    """Return whether this is a platform that only torch's own loader supports."""
    return sys.platform != "linux" or torch_version()[0].hip is not None


def is_for_torch(arguments: Mapping[str, Any]) -> bool:
    """Return whether only torch's loader can compile what these arguments ask for."""
    has_sycl = arguments.get("with_sycl") or arguments.get("sycl_sources")
    has_sycl = has_sycl or any(path.endswith(".sycl") for path in arguments.get("sources", ()))
    return bool(has_sycl) or needs_torchs_loader()


def _require_own_builder(arguments: Mapping[str, Any]) -> None:
    if is_for_torch(arguments):
        raise SettingError(
            "on Windows and macOS, and for ROCm and SYCL, torch's loader compiles, "
            "and it can't build without loading",
            fix="call load or load_inline",
        )


def _delegate_to_torch(function: str, arguments: Mapping[str, Any]) -> Any:
    from .torch_fallback import delegate_to_torch

    return delegate_to_torch(function, as_torch_arguments(arguments))
