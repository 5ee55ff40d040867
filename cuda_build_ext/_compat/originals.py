"""torch's own functions, for the platforms where they still do the compiling."""

from __future__ import annotations

from typing import Any

replaced: dict[str, Any] = {}


def torchs_own(name: str) -> Any:
    """Return an attribute of torch's builder as it was before `run` replaced it."""
    from torch.utils import cpp_extension

    return replaced.get(name) or getattr(cpp_extension, name)
