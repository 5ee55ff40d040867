"""Keep the directories that `generate` has made out of package discovery."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

from setuptools.discovery import FlatLayoutPackageFinder

from .. import _patches


def hiding_generated_directories() -> AbstractContextManager[object]:
    """Stop package discovery from taking a newly generated top directory for a package."""
    known = FlatLayoutPackageFinder.DEFAULT_EXCLUDE
    tops = (path for path in Path().iterdir() if path.is_dir() and path.name.isidentifier())
    new = [top.name for top in tops if top.name not in known and not any(top.rglob("*.py"))]
    return _patches.hidden_from_discovery(new)
