"""List the visible GPUs, by running `gpu_query.py` in a child process."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from .._environment import Environment
from .._version import Version
from .architectures import Arch
from .probes import run_probe

_QUERY = Path(__file__).with_name("gpu_query.py")


@dataclass(frozen=True)
class Gpu:
    """A GPU that the driver shows."""

    name: str
    arch: Arch
    driver_cuda: Version | None = None  # the newest version of CUDA that its driver can run


def visible_gpus(environment: Environment) -> list[Gpu]:
    """List the GPUs. The list is empty if there is no driver that works."""
    result = run_probe([sys.executable, "-I", "-S", str(_QUERY)], environment)
    rows = json.loads(result.last_line) if result.ok else []
    return [
        Gpu(name, Arch(major, minor), Version(cuda // 1000, cuda % 1000 // 10))
        for name, major, minor, cuda in rows
    ]
