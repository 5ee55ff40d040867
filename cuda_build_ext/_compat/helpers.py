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
    """The toolkit that a build would use. Raises `BuildError` if none fits."""
    return current_context(quiet=True).toolkit


def parse_nvcc_version(text: str) -> Version:
    """The release, such as 12.8, in the output of `nvcc -V`."""
    return Version(str(parse_release(text)))


def parse_arch_list(text: str) -> list[Arch]:
    """Sorted targets from a list as people type it. Only a keyword makes it ask nvcc."""
    typed = ArchList.parse(text)
    if typed.keywords:
        return list(current_context(quiet=True).target_chooser.from_list(text, "the list").archs)
    return list(canonical(typed.named))


def default_arch_list() -> list[Arch]:
    """The targets of a build whose project names none."""
    return list(current_context(quiet=True).targets().archs)


def gencode_flags(archs: str | Iterable[Arch | str] | None = None) -> list[str]:
    """nvcc's flags for these targets, or for the default ones."""
    if archs is None:
        return to_gencode(default_arch_list())
    text = archs if isinstance(archs, str) else ";".join(map(str, archs))
    return to_gencode(parse_arch_list(text))


def cuda_home() -> str | None:
    """The closest toolkit's folder, fitting or not. As in torch, None for a CPU-only torch."""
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
    """The include folders for a C++ (`"cpu"`) or CUDA (`"cuda"`) extension."""
    return _paths("include", "cuda" if cuda else device_type, torch_include_dirs)


def library_paths(
    device_type: str | bool = "cpu", torch_include_dirs: bool = True, *, cuda: bool = False
) -> list[str]:
    """The library folders for a C++ (`"cpu"`) or CUDA (`"cuda"`) extension."""
    return _paths("library", "cuda" if cuda else device_type, torch_include_dirs)


def _paths(kind: str, device_type: str | bool, with_torch: bool) -> list[str]:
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
    return [each for each in dict.fromkeys(folders) if each != "/usr/include"]
