"""The names of the temporary folders in which installers run an isolated build."""

import re
from collections.abc import Iterable

PIP_BUILD_FOLDER = "pip-build-env-"
INSTALL_BUILD_FOLDER = "build-env-of-install"  # that of `cuda-build-ext install`
# In the cache's top folder, for copies that outlast those. Pruning would leave half of a toolkit,
# so it isn't among the entries.
FETCHED_FOLDER = "fetched-v1"


def is_isolated(path_parts: Iterable[str]) -> bool:
    """Whether a path leads through a build environment of pip, `python -m build` or uv."""
    pattern = rf"{PIP_BUILD_FOLDER}.*|build-env-.*|builds-v\d+"
    return any(re.fullmatch(pattern, part) for part in path_parts)
