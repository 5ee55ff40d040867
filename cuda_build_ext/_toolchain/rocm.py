"""Find the ROCm that torch's builder would compile with, and check it against torch."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from .._environment import Environment
from .._errors import BuildError
from .._process import run_capture
from .locations import find_executables
from .torch_install import Framework


class Rocm(NamedTuple):
    """An installed ROCm whose hipcc works."""

    version: str  # of its HIP
    root: str
    origin: str  # how it was found


def find_rocm(environment: Environment, torch: Framework) -> Rocm:
    """Describe the ROCm that torch's builder takes. Raises `BuildError` if that can't work."""
    install = f"install ROCm {torch.hip}, and export ROCM_HOME=/path/to/it"
    root, origin = next(_roots(environment), (None, ""))
    if root is None:
        raise BuildError(
            f"{torch} needs hipcc, the ROCm compiler, and none was found",
            "looked in: ROCM_HOME, ROCM_PATH, AMD's wheels, PATH, /opt/rocm",
            fix=install,
        )
    hipcc = os.path.join(root, "bin", "hipcc.exe" if sys.platform == "win32" else "hipcc")
    result = run_capture([hipcc, "--version"], environment)
    version = re.search(r"HIP version: (\d+)\.(\d+)", result.text)
    provenance = f"hipcc: {hipcc}, found through {origin}"
    if not result.ok:
        raise BuildError(f"hipcc doesn't work: {result.last_line}", provenance, fix=install)
    if version and version[1] != str(torch.hip).partition(".")[0]:
        summary = f"ROCm {version[1]}.{version[2]} cannot build for {torch}, built with {torch.hip}"
        raise BuildError(summary, provenance, fix=install)
    return Rocm(f"{version[1]}.{version[2]}" if version else "unknown", root, origin)


def _roots(environment: Environment) -> Iterator[tuple[str, str]]:
    """Yield the places where ROCm is, with their origins, in the order of torch's builder."""
    for variable in ("ROCM_HOME", "ROCM_PATH"):
        named = environment.get(variable)
        if named:
            yield named, variable
    wheels = importlib.util.find_spec("_rocm_sdk_core")
    if wheels and wheels.origin:
        yield os.path.dirname(wheels.origin), "AMD's wheels"
    for hipcc in find_executables("hipcc", environment):
        yield os.path.dirname(os.path.dirname(os.path.realpath(hipcc))), "PATH"
    if os.path.isdir("/opt/rocm"):
        yield "/opt/rocm", "/opt"
