"""Typed helpers, and the path functions that torch's builder has."""

from __future__ import annotations

from collections.abc import Iterable

from packaging.version import Version

from .._context import current_context
from .._model.arch import Arch, ArchList, canonical, to_gencode
from .._model.errors import BuildError
from .._model.toolchain import Toolkit
from .._probe.nvcc import parse_release


def find_toolkit() -> Toolkit:
    """Return the toolkit that a build would use. Raises `BuildError` if none fits."""
    return current_context(quiet=True).toolkit


def parse_nvcc_version(text: str) -> Version:
    """Return the release, such as 12.8, in the output of `nvcc -V`.

    Raises `BuildError` if the text names none.
    """
    return Version(str(parse_release(text)))


def parse_arch_list(text: str) -> list[Arch]:
    """Return the sorted targets in a list such as `"8.0;9.0a;12.0+PTX"` or `"Ampere Hopper"`.

    Raises `SettingError` for text that isn't such a list. Only the keywords `native`, `all` and
    `all-major` need a toolkit, and raise `BuildError` without one.
    """
    typed = ArchList.parse(text)
    if typed.keywords:
        return list(current_context(quiet=True).target_chooser.from_list(text, "the list").archs)
    return list(canonical(typed.named))


def default_arch_list() -> list[Arch]:
    """Return the targets of a build whose project names none.

    They come from the user's list, or else the visible GPUs, or else torch's own targets. Raises
    `BuildError` if no toolkit fits, or if the list can't be built.
    """
    return list(current_context(quiet=True).targets().archs)


def gencode_flags(archs: str | Iterable[Arch | str] | None = None) -> list[str]:
    """Return nvcc's `-gencode` flags for these targets, or for the default ones.

    Raises what `parse_arch_list` and `default_arch_list` do.
    """
    if archs is None:
        return to_gencode(default_arch_list())
    text = archs if isinstance(archs, str) else ";".join(map(str, archs))
    return to_gencode(parse_arch_list(text))


def cuda_home() -> str | None:
    """Return the folder of the chosen toolkit, even one that doesn't fit. None for a CPU torch."""
    context = current_context(quiet=True)
    if context.framework and context.framework.cuda is None:
        return None
    try:
        toolkit = context.toolkit_chooser.choose()
    except BuildError as error:
        context.reporter.warn(str(error))
        return None
    return toolkit.root if isinstance(toolkit, Toolkit) else None


def include_paths(
    device_type: str | bool = "cpu", torch_include_dirs: bool = True, *, cuda: bool = False
) -> list[str]:
    """Return the include folders for a C++ (`"cpu"`) or CUDA (`"cuda"`) extension.

    `cuda=True` means `"cuda"`, and `torch_include_dirs=False` leaves torch's own folders out.
    Raises `BuildError` if torch is missing, or if CUDA is asked for and no toolkit fits.
    """
    return _paths("include", "cuda" if cuda else device_type, torch_include_dirs)


def library_paths(
    device_type: str | bool = "cpu", torch_include_dirs: bool = True, *, cuda: bool = False
) -> list[str]:
    """Return the library folders for a C++ (`"cpu"`) or CUDA (`"cuda"`) extension.

    The arguments and errors are those of `include_paths`.
    """
    return _paths("library", "cuda" if cuda else device_type, torch_include_dirs)


def _paths(kind: str, device_type: str | bool, with_torch: bool) -> list[str]:
    """List the folders of one `kind`, "include" or "library"."""
    context = current_context(quiet=True)
    torch = context.torch
    is_cuda = device_type in ("cuda", True)  # older releases of torch took a bool here
    if device_type == "xpu" or (is_cuda and torch.is_rocm):
        from torch.utils import cpp_extension

        return list(getattr(cpp_extension, f"{kind}_paths")(device_type))
    folders = list(getattr(torch, f"{kind}_dirs")) if with_torch else []
    if is_cuda and kind == "include":
        toolkit = context.toolkit
        folders += [*toolkit.include_dirs, *toolkit.system_include_dirs, *torch.cuda_include_dirs]
    elif is_cuda:
        folders += [*context.toolkit.library_dirs, *torch.cuda_library_dirs]
    return [folder for folder in dict.fromkeys(folders) if folder != "/usr/include"]
