"""The visible GPUs, as the driver reports them.

The driver is asked in a child process, which runs this file as a script: initialising CUDA in the
caller would break its later forks, and a wedged driver would hang it.
"""

from __future__ import annotations

import ctypes
import json
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._config.environment import Environment
    from .._model.toolchain import Gpu

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def visible_gpus(environment: Environment) -> list[Gpu]:
    """List the GPUs. Empty if there is no driver that works."""
    from .._model.arch import Arch
    from .._model.release import Release
    from .._model.toolchain import Gpu
    from .process import run_capture

    result = run_capture([sys.executable, "-I", "-S", __file__], environment)
    rows = json.loads(result.last_line) if result.ok else []
    return [
        Gpu(name, Arch(major, minor), Release(cuda // 1000, cuda % 1000 // 10))
        for name, major, minor, cuda in rows
    ]


def _ask_driver() -> list[tuple[str, int, int, int]]:
    """Return each GPU's name, major and minor capability, and the driver's CUDA version."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return []
    count, cuda = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    driver.cuDriverGetVersion(ctypes.byref(cuda))
    rows = []
    for ordinal in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        name = ctypes.create_string_buffer(256)
        failed = (
            driver.cuDeviceGet(ctypes.byref(device), ordinal)
            or driver.cuDeviceGetName(name, len(name), device)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
            or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        )
        if not failed:
            rows.append((name.value.decode(errors="replace"), major.value, minor.value, cuda.value))
    return rows


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
