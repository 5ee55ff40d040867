"""The helpers that setup.py files copy from one another, for projects that keep their own logic."""

from __future__ import annotations

import os
from collections.abc import Iterable

from packaging.version import Version

from .._config.read import read_environment
from .._context import current_context
from .._model.errors import BuildError
from .._model.nvcc_args import last_value, parse_nvcc_args
from .._model.toolchain import Unusable
from .._probe import nvcc
from .._probe.locations import NVCC
from .._probe.process import run_capture
from .._select.toolkit import check_match, install_command, no_toolkit, require_cuda
from .._steps.compile import THREADS_SINCE
from .helpers import cuda_home, parse_nvcc_version

_USUAL_THREADS = 4


def get_cuda_bare_metal_version(cuda_dir: str | os.PathLike[str] | None) -> tuple[str, Version]:
    """The output of `nvcc -V`, and the release in it."""
    path = _nvcc_in(cuda_dir)
    answer = run_capture([path, "-V"], read_environment())
    if not answer.ok:
        raise BuildError(f"{path} -V failed: {answer.last_line}", fix="pass a toolkit's top folder")
    return answer.text, parse_nvcc_version(answer.text)


def check_cuda_torch_binary_vs_bare_metal(cuda_dir: str | os.PathLike[str] | None) -> None:
    """Raise if this toolkit and torch differ in major. A minor gap warns, unless `strict`."""
    context = current_context(quiet=True)
    fix = install_command(require_cuda(context.torch))
    toolkit = nvcc.describe(_nvcc_in(cuda_dir), "cuda_dir", context.environment)
    if isinstance(toolkit, Unusable):
        raise BuildError(f"{toolkit.path}: {toolkit.why}", fix=fix)
    check_match(toolkit, context.torch, fix, context.reporter, strict=context.settings.strict)


def raise_if_cuda_home_none(name: str) -> None:
    """Raise if there is no toolkit with which to build `name`."""
    if cuda_home() is None:
        context = current_context(quiet=True)
        wanted = require_cuda(context.framework) if context.framework else None
        raise no_toolkit(context.installed_toolkits, wanted, name)


def append_nvcc_threads(args: Iterable[str]) -> list[str]:
    """A new list that ends in `--threads N`, where nvcc has that option and `args` doesn't."""
    flags = list(args)
    home = cuda_home()
    if home is None or last_value(parse_nvcc_args(flags), "-t") is not None:
        return flags
    if get_cuda_bare_metal_version(home)[1].release < THREADS_SINCE:
        return flags
    threads = current_context(quiet=True).budget().nvcc_threads(files=1, targets=_USUAL_THREADS)
    return [*flags, "--threads", str(threads)]


def get_last_arch_torch() -> str:
    """The newest target that torch was built for, such as `"sm_120"`."""
    torch = current_context(quiet=True).torch
    require_cuda(torch)
    if not torch.archs:
        raise BuildError(f"{torch} doesn't say which targets it was built for")
    return f"sm_{torch.archs[-1].number}"


def _nvcc_in(cuda_dir: str | os.PathLike[str] | None) -> str:
    if cuda_dir is None:  # what passing CUDA_HOME gives on a machine with no toolkit
        raise_if_cuda_home_none("this project")
    return os.path.join(cuda_dir or cuda_home() or "", "bin", NVCC)
