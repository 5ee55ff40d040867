"""The function bodies that a device pass has no use for."""

from __future__ import annotations

import bisect
import re

from .declaration import Declaration
from .syntax import NAME

# nvcc refuses `throw` in device code, so emptying a body that the device needs can't go unnoticed.
EMPTY_BODY = "{ throw 0; }"

# Such a body may run on the device or at compile time, or decides its function's type.
_NEEDED = re.compile(r"\b(?:constexpr|consteval|auto|template|try|device|global)\b")
_DEVICE_HEAD = re.compile(r"\(\(device\)\)[^;{]*")
_CALLED = re.compile(rf"\boperator\b|{NAME}(?=\s*\()")
# Only headers written for nvcc launch kernels, directly or through Thrust and CUB.
_FOR_NVCC = re.compile(r'\.cuh"|/ATen/(?:native|cuda)/')
_LINE_MARKER = re.compile(r'\n# \d+ ("[^\n]*)')


class HostBodies:
    """Says which functions of torch's a device pass needs only the declarations of."""

    def __init__(self, unit: str, code: str) -> None:
        self._code = code
        # A definition inherits `__device__` from an earlier prototype.
        heads = " ".join(_DEVICE_HEAD.findall(code))
        self._device_names = set(_CALLED.findall(heads))
        self._switches: list[int] = []  # offsets at which the code enters or leaves such a header
        for marker in _LINE_MARKER.finditer(unit):
            if bool(_FOR_NVCC.search(marker[1])) != len(self._switches) % 2:
                self._switches.append(marker.start())

    def can_empty(self, function: Declaration) -> bool:
        """Whether it is an ordinary host function, which can instantiate no kernel."""
        if not function.body_start or function.template_header or not function.names:
            return False
        if not function.parent and function.names[0].lstrip("~") in self._device_names:
            return False
        is_for_nvcc = bisect.bisect(self._switches, function.body_start) % 2
        return not is_for_nvcc and not _NEEDED.search(
            self._code, function.start, function.body_start
        )
