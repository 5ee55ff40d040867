"""Recognise a toolkit whose parts come from several releases of CUDA.

`pip install nvidia-cuda-nvcc` makes one: the newest compiler, with the headers that torch pins.
Plain kernels still compile with it, while Thrust, CUB and most of torch's CUDA headers refuse.
"""

from __future__ import annotations

import re
from pathlib import Path

from .._errors import BuildError
from .._process import read_text
from .._version import Version
from .locations import TOOLKIT_VARIABLES
from .toolkit_choice import install_command
from .toolkits import Toolkit
from .torch_install import Framework


def mixed_releases(toolkit: Toolkit, framework: Framework | None) -> BuildError | None:
    """Return the problem, if nvcc and the runtime's headers are of different releases."""
    for directory in toolkit.include_dirs:
        header = read_text(Path(directory, "cuda_runtime_api.h"))
        found = re.search(r"#\s*define\s+CUDART_VERSION\s+(\d{4,5})\b", header)
        if found:
            headers = Version(int(found[1]) // 1000, int(found[1]) % 1000 // 10)
            if headers != toolkit.release:
                return BuildError(
                    f"nvcc is of CUDA {toolkit.release}, and its headers are of {headers}: the "
                    f"packages in {toolkit.root} come from different releases",
                    fix=command_for_one_release(toolkit, framework),
                )
    return None


def command_for_one_release(toolkit: Toolkit, framework: Framework | None) -> str:
    """Return the commands after which a build finds a whole toolkit of the framework's CUDA."""
    command = install_command(framework.cuda if framework and framework.cuda else toolkit.release)
    if toolkit.origin in TOOLKIT_VARIABLES:
        return f"unset {toolkit.origin}; {command}"
    return command
