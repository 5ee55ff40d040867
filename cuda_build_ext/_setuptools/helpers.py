"""The public functions with which a setup.py asks about the toolkit, torch and architectures."""

from __future__ import annotations

import os
from collections.abc import Iterable

from packaging.version import Version

from .._build.compile import THREADS_SINCE
from .._build.context import current_context
from .._environment import read_environment
from .._errors import BuildError
from .._intercept.proxies import view_of_run
from .._toolchain import toolkits
from .._toolchain.architectures import Arch, ArchList, canonical, to_gencode
from .._toolchain.compilers import Unusable
from .._toolchain.flags import last_value, parse_nvcc_args
from .._toolchain.locations import NVCC
from .._toolchain.toolkit_choice import check_match, install_command, no_toolkit, require_cuda
from .._toolchain.toolkits import Toolkit, parse_version_output

_USUAL_ARCHITECTURES = 4  # `append_nvcc_threads` can't know how many the project will name


def find_toolkit() -> Toolkit:
    """Return the toolkit that a build would use. Raises `BuildError` if none fits."""
    return current_context(quiet=True).toolkit


def parse_nvcc_version(text: str) -> Version:
    """Return the release, such as 12.8, in the output of `nvcc -V`.

    Raises `BuildError` if the text names none.
    """
    return Version(str(parse_version_output(text)))


def parse_arch_list(text: str) -> list[Arch]:
    """Return the sorted architectures in a list such as `"8.0;9.0a;12.0+PTX"` or `"Ampere Hopper"`.

    Raises `SettingError` for text that isn't such a list. Only the keywords `native`, `all` and
    `all-major` need a toolkit, and raise `BuildError` without one.
    """
    parsed = ArchList.parse(text)
    if not parsed.keywords:
        return list(canonical(parsed.named))
    chooser = current_context(quiet=True).architecture_chooser
    return list(chooser.from_list(text, "the list").archs)


def default_arch_list() -> list[Arch]:
    """Return the architectures of a build whose project names none.

    They come from the user's list, or else the visible GPUs, or else torch's own list. Raises
    `BuildError` if no toolkit fits, or if the list can't be built.
    """
    return list(current_context(quiet=True).architectures().archs)


def gencode_flags(archs: str | Iterable[Arch | str] | None = None) -> list[str]:
    """Return nvcc's `-gencode` flags for these architectures, or for the default ones.

    Raises what `parse_arch_list` and `default_arch_list` do.
    """
    if archs is None:
        return to_gencode(default_arch_list())
    text = archs if isinstance(archs, str) else ";".join(map(str, archs))
    return to_gencode(parse_arch_list(text))


def cuda_home() -> str | None:
    """Return the chosen toolkit's directory, even if the toolkit doesn't fit torch.

    Return None if there is no toolkit, or if torch was built without CUDA.
    """
    context = current_context(quiet=True)
    if context.framework and context.framework.cuda is None:
        return None
    try:
        toolkit = context.toolkit_chooser.choose()
    except BuildError as error:
        context.reporter.warn(str(error))
        return None
    if not isinstance(toolkit, Toolkit):
        return None
    return view_of_run(toolkit, context) or toolkit.root


def include_paths(
    device_type: str | bool = "cpu", torch_include_dirs: bool = True, *, cuda: bool = False
) -> list[str]:
    """Return the include directories for a C++ (`"cpu"`) or CUDA (`"cuda"`) extension.

    `cuda=True` means `"cuda"`, and `torch_include_dirs=False` leaves torch's own directories out.
    Raises `BuildError` if torch is missing, or if CUDA is asked for and no toolkit fits.
    """
    return _paths("include", "cuda" if cuda else device_type, torch_include_dirs)


def library_paths(
    device_type: str | bool = "cpu", torch_include_dirs: bool = True, *, cuda: bool = False
) -> list[str]:
    """Return the library directories for a C++ (`"cpu"`) or CUDA (`"cuda"`) extension.

    The arguments and errors are those of `include_paths`.
    """
    return _paths("library", "cuda" if cuda else device_type, torch_include_dirs)


def _paths(kind: str, device_type: str | bool, with_torch: bool) -> list[str]:
    """List the directories of one `kind`, "include" or "library"."""
    context = current_context(quiet=True)
    torch = context.torch
    is_cuda = device_type in ("cuda", True)  # older releases of torch took a bool here
    if device_type == "xpu" or (is_cuda and torch.is_rocm):
        from torch.utils import cpp_extension

        return list(getattr(cpp_extension, f"{kind}_paths")(device_type))
    directories = list(getattr(torch, f"{kind}_dirs")) if with_torch else []
    if is_cuda and kind == "include":
        toolkit = context.toolkit
        directories += [
            *toolkit.include_dirs,
            *toolkit.system_include_dirs,
            *torch.cuda_include_dirs,
        ]
    elif is_cuda:
        directories += [*context.toolkit.library_dirs, *torch.cuda_library_dirs]
    return [directory for directory in dict.fromkeys(directories) if directory != "/usr/include"]


def get_cuda_bare_metal_version(cuda_dir: str | os.PathLike[str] | None) -> tuple[str, Version]:
    """Return the output of `nvcc -V` for the toolkit in `cuda_dir`, and the release in it.

    None stands for `CUDA_HOME`. Raises `BuildError` if there is no nvcc that works.
    """
    path = _nvcc_in(cuda_dir)
    result = toolkits.query_nvcc(os.path.realpath(path), ["-V"], read_environment())
    if not result.ok:
        raise BuildError(
            f"{path} -V failed: {result.last_line}", fix="pass a toolkit's top directory"
        )
    return result.text, parse_nvcc_version(result.text)


def check_cuda_torch_binary_vs_bare_metal(cuda_dir: str | os.PathLike[str] | None) -> None:
    """Check the toolkit in `cuda_dir` against the CUDA that torch was built with.

    Raises `BuildError` if their major releases differ, if that nvcc doesn't work, or if there is no
    torch with CUDA. Another minor release gives a warning, or an error under `strict`.
    """
    context = current_context(quiet=True)
    fix = install_command(require_cuda(context.torch))
    toolkit = toolkits.describe(_nvcc_in(cuda_dir), "cuda_dir", context.environment)
    if isinstance(toolkit, Unusable):
        raise BuildError(f"{toolkit.path}: {toolkit.why}", fix=fix)
    check_match(toolkit, context.torch, fix, context.reporter, strict=context.settings.strict)


def raise_if_cuda_home_none(name: str) -> None:
    """Raise `BuildError` if `CUDA_HOME` is None. The message says that `name` needs nvcc."""
    if cuda_home() is None:
        context = current_context(quiet=True)
        wanted = require_cuda(context.framework) if context.framework else None
        raise no_toolkit(context.installed_toolkits, wanted, name)


def append_nvcc_threads(args: Iterable[str]) -> list[str]:
    """Return a new list of nvcc flags that ends in `--threads N`, with N chosen for this machine.

    Nothing is added if `args` sets the threads already, or if there is no nvcc with that option.
    """
    flags = list(args)
    home = cuda_home()
    if home is None or last_value(parse_nvcc_args(flags), "-t") is not None:
        return flags
    if get_cuda_bare_metal_version(home)[1].release < THREADS_SINCE:
        return flags
    budget = current_context(quiet=True).budget()
    threads = budget.nvcc_threads(files=1, architectures=_USUAL_ARCHITECTURES)
    return [*flags, "--threads", str(threads)]


def get_last_arch_torch() -> str:
    """Return the newest architecture that torch was built for, such as `"sm_120"`.

    Raises `BuildError` if there is no torch with CUDA, or if it doesn't list its architectures.
    """
    torch = current_context(quiet=True).torch
    require_cuda(torch)
    if not torch.archs:
        raise BuildError(f"{torch} doesn't say which architectures it was built for")
    return f"sm_{torch.archs[-1].number}"


def _nvcc_in(cuda_dir: str | os.PathLike[str] | None) -> str:
    if cuda_dir is None:  # the caller passed CUDA_HOME on a machine that has no toolkit
        raise_if_cuda_home_none("this project")
    return os.path.join(cuda_dir or cuda_home() or "", "bin", NVCC)
