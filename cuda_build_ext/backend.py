"""The PEP 517 and PEP 660 backend: `build-backend = "cuda_build_ext.backend"`.

In `config_settings`, a key that starts with `--` goes to setuptools, as do `editable-mode` and
`quiet`. Any other key is a setting. A hook that fails with a `BuildError` raises `SystemExit` with
that message.
"""

from ._backend.hooks import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]
