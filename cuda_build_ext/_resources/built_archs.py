# Written by cuda-build-ext. Do not edit.
"""The GPU architectures that this package's extensions were built for."""

from __future__ import annotations

# The architectures of each extension, such as ("8.6", "9.0a"). One that was left out has none.
ARCHS: dict[str, tuple[str, ...]] = {}
# The lowest and the highest compute capability of each run of GPUs that an extension works on.
_GPUS: dict[str, list[tuple[tuple[int, int], tuple[int, int]]]] = {}


def runs_on(extension: str, capability: tuple[int, int]) -> bool:
    """Return whether an extension, such as "_sm90", was built with code for this kind of GPU."""
    return any(low <= tuple(capability) <= high for low, high in _GPUS[extension])
