"""Decide what happens to one intercepted call, and start the real compiler for the others."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence

from .._proxies import BYPASS_VARIABLE, behind_proxy, bypassing_proxies, view_containing
from .._toolchain.view_paths import (
    REAL_BIN,
    flags_for_added_headers,
    real_run_paths,
    with_real_run_paths,
)
from .call import CompileCall, full_arguments, is_nvcc, is_probe, parse_compile

# These compilers take GCC's options. Any other program may be a wrapper with options of its own.
_HOST_COMPILER = re.compile(r"(?:.*-)?(?:g?cc|[gc]\+\+|clang(?:\+\+)?)(?:-[\d.]+)?")
# With one of these, nvcc only answers a question, or makes a file that is for one architecture.
_MAKES_NO_FATBIN = re.compile(
    r"--?(?:V|version|h|help|dryrun|list-gpu-\w+|(?:arch|code)-ls|E|preprocess|ptx|cubin|cuda"
    r"|optix-ir|ltoir|fdevice-syntax-only)"
)
_LISTS_HEADERS = re.compile(r"-MM?|--generate-(?:nonsystem-)?dependencies")
_CUDA_LIBRARY = re.compile(r"-l(?:cu(?:da|blas|fft|rand|solver|sparse)|nvrtc)")
# The statuses that a shell exits with.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127
_INTERRUPTED = 130


def intercept(command: Sequence[str]) -> int:
    """Carry out a compiler's command, and return its exit status. This process may be replaced."""
    called = _find(command[0])
    if called is None:
        print(f"cuda-build-ext: error: {command[0]}: command not found", file=sys.stderr)
        return _NOT_FOUND
    compiler, arguments = behind_proxy(called), command[1:]
    view = view_containing(called)
    is_compiler = is_nvcc(compiler) or _HOST_COMPILER.fullmatch(os.path.basename(compiler))
    if sys.platform != "linux" or BYPASS_VARIABLE in os.environ or not is_compiler:
        return _replace_process([called, *arguments], os.environ)

    full = full_arguments(compiler, arguments, os.environ)
    variables = bypassing_proxies(os.environ)
    if full is not None:
        try:
            status = _compile(compiler, full, view)
            if status is not None:
                return status
            if view and is_nvcc(compiler):
                arguments = _with_our_architectures(compiler, full, variables) or arguments
        except KeyboardInterrupt:
            return _INTERRUPTED
        except (RuntimeError, OSError) as error:
            return _report(error)
        arguments = _needing_no_view(arguments, full)
    if view is None:
        return _replace_process([compiler, *arguments], variables)
    if any(map(_CUDA_LIBRARY.match, arguments)):  # some builds expect these in /usr/lib
        searched = [variables.get("LIBRARY_PATH"), f"{view}/lib64", f"{view}/lib64/stubs"]
        variables["LIBRARY_PATH"] = os.pathsep.join(filter(None, searched))
    if is_nvcc(compiler) and os.path.exists(f"{view}/{REAL_BIN}/nvcc"):
        return _replace_process([f"{view}/{REAL_BIN}/nvcc", *arguments], variables)
    headers = flags_for_added_headers(view, arguments, is_cuda=is_nvcc(compiler))
    return _replace_process([compiler, *arguments, *headers], variables)


def _find(name: str) -> str | None:
    """Return the absolute path that a shell would run for this name."""
    if os.path.dirname(name):
        return os.path.abspath(name) if os.path.exists(name) else None
    import shutil  # not at the top: a proxy always gives a path

    found = shutil.which(name)
    return os.path.abspath(found) if found else None


def _compile(compiler: str, arguments: Sequence[str], view: str | None) -> int | None:
    """Make the object if the call is a compile that we understand. Otherwise return None."""
    if {"-c", "--compile", "-dc", "--device-c"}.isdisjoint(arguments):
        return None
    call = parse_compile(compiler, arguments)
    if call is None or is_probe(arguments, os.getcwd()) or not _has_ordinary_files(call):
        return None
    from .compile import compile_call

    return compile_call(call, view)


def _has_ordinary_files(call: CompileCall) -> bool:
    """Return whether the source is a file, and the outputs can be renamed into place."""
    outputs = [call.output, call.depfile.path] if call.depfile else [call.output]
    for path in outputs:
        if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
            return False
        if not os.access(os.path.dirname(path) or os.curdir, os.W_OK):
            return False
    if os.path.realpath(call.output) == os.path.realpath(call.source):
        return False
    return os.path.isfile(call.source)


def _with_our_architectures(
    nvcc: str, arguments: Sequence[str], variables: dict[str, str]
) -> list[str] | None:
    """Return other arguments for a call of nvcc that we leave to it, if it needs any.

    A device link must be for the architectures of its objects. The result includes the flags of
    nvcc's variables, so those are taken out of `variables`.
    """
    if any(map(_MAKES_NO_FATBIN.fullmatch, arguments)):
        return None
    is_question = is_probe(arguments, os.getcwd()) or any(map(_LISTS_HEADERS.fullmatch, arguments))
    # A probe gets true answers, except that it doesn't fail for what CUDA has removed.
    if is_question and not re.search(r"(?:sm|compute)_(?:[2-7]\d|101)\b", " ".join(arguments)):
        return None
    from .architectures import retargeted

    changed = retargeted(nvcc, arguments, only_removed=is_question)
    if changed is not None:
        variables.pop("NVCC_PREPEND_FLAGS", None)
        variables.pop("NVCC_APPEND_FLAGS", None)
    return changed


def _needing_no_view(arguments: Sequence[str], full: Sequence[str]) -> Sequence[str]:
    """Make a link record the real directories, where it would tell the loader to search a view."""
    directories = real_run_paths(full)
    if not directories:
        return arguments
    from .._request import rpath_flags  # slow to import

    replaced = with_real_run_paths(arguments)
    # When CMake installs a binary, it expects to find the path that it gave, and takes it out.
    if replaced != tuple(arguments) and not any("CMakeFiles/" in each for each in full):
        return replaced
    return [*arguments, *rpath_flags(directories)]


def _report(error: Exception) -> int:
    """Print an error that we expect, without a traceback."""
    from .._errors import BuildError
    from .._log import write_message

    if not isinstance(error, (BuildError, OSError)):
        raise error
    write_message(f"cuda-build-ext: error: {error}\n")
    return 1


def _replace_process(argv: Sequence[str], variables: Mapping[str, str]) -> int:
    """Become the compiler, which keeps our streams and make's jobserver."""
    if sys.platform == "win32":  # where exec starts a new process and returns at once
        import subprocess

        return subprocess.call(argv, env=variables)
    # Python ignores these two signals, and the compiler would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execve(argv[0], list(argv), variables)
    except OSError as error:
        print(f"cuda-build-ext: error: {argv[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_EXECUTABLE
