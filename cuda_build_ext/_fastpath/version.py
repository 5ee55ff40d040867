"""The fast path's own version, which is in the key of all that it caches."""

from __future__ import annotations

import functools
from pathlib import Path

from .._cache.store import digest_of


@functools.cache
def fast_path_version() -> str:
    """A digest of this folder's code, so that a mended fault leaves nothing in the cache."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return digest_of(b"".join(path.read_bytes() for path in sources))[:16]
