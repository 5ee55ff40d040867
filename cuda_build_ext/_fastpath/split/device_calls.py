"""Have GCC refuse host code that calls a device function, or one whose body was emptied.

Only cudafe++ reports the first, and it no longer reads the host code. It gives such a function a
stub for the host, which ends the process.
"""

from __future__ import annotations

import re

from ..tree_shake.regions import UnreadableError

_DEVICE_ONLY = "__cuda_build_ext_device_only"
_REFUSED = 'error("the host calls a __device__ function")'
_STUB = re.compile(
    r"(__attribute__\(\(unused\)\)(?:(?!inline)[^;{}])*)?\{(?=int volatile ___ = 1;)"
)

# An earlier prototype can make a `__device__` definition the host's too. This body then fails.
EMPTY_BODY = f"{{ for (;;) ::{_DEVICE_ONLY}(); }}"


def declare_device_only(unit: str, attribute: str = "") -> str:
    """Declare the function that `EMPTY_BODY` calls, after the unit's first line marker."""
    first, _, rest = unit.partition("\n")
    return f'{first}\nextern "C" {attribute} void {_DEVICE_ONLY}();\n{rest}'


def forbid_device_calls(from_cudafe: str) -> str:
    """Mark each stub with GCC's `error` attribute.

    An inline stub is emitted only if it is called, so it calls a function with that attribute. Any
    other is always emitted, so it gets the attribute itself.
    """

    def marked(stub: re.Match[str]) -> str:
        if stub[1]:
            return f"__attribute__((noinline, noclone, {_REFUSED})) {stub[0]}"
        return f"{{::{_DEVICE_ONLY}(); "

    text, count = _STUB.subn(marked, from_cudafe)
    if not count:  # CUDA's own headers have hundreds
        raise UnreadableError("this cudafe++ writes its stubs in an unknown form")
    return declare_device_only(text, f"__attribute__(({_REFUSED}))")
