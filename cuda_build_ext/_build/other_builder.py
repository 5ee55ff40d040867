"""What the entry points share when torch's builder or setuptools compiles in our place."""

from __future__ import annotations

import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .._environment import exported
from .._errors import NothingToVerifyError
from .._log import Reporter
from .._settings import FLAG_SETTINGS, Settings

# A `reason` for `check_settings`.
FOR_PLATFORM = "as it does for Windows, macOS, ROCm and SYCL"
_FOR_A_WHOLE_BUILD = ("ptx", "sass", "timeline", "compile_commands")


def check_settings(
    settings: Settings,
    builder: str,
    reason: str,
    reporter: Reporter,
    *,
    is_intercepted: bool = False,
) -> None:
    """Warn of each setting that another builder can't carry out, and refuse `verify` if it is one.

    `is_intercepted` says that the builder's compiler calls come back to our pipeline.
    """
    if settings.verify and not is_intercepted:
        raise NothingToVerifyError(
            f"verify has nothing to compare: {builder} compiles here, {reason}",
            "verify checks our fast path against a plain compile, and this build uses no fast path",
            fix="turn verify off: export CUDA_BUILD_EXT_VERIFY=0",
        )
    ignored = list(_FOR_A_WHOLE_BUILD)
    if not is_intercepted:
        ignored += [*FLAG_SETTINGS, "resources", "lazy"]
    for name in ignored:
        if getattr(settings, name):
            reporter.warn(f"{builder} ignores the setting {name.replace('_', '-')}")


def ninja_on_path() -> AbstractContextManager[None]:
    """Let torch find ninja during a block, even if the environment has not been activated."""
    if shutil.which("ninja"):
        return nullcontext()
    import ninja

    directories = filter(None, (os.environ.get("PATH"), ninja.BIN_DIR))
    return exported({"PATH": os.pathsep.join(directories)})


# The attributes of `torch.utils.cpp_extension` that `cuda-build-ext run` has replaced, by name.
replaced: dict[str, Any] = {}


def torch_original(name: str) -> Any:
    """Return an attribute of torch's builder as it was before `run` replaced it."""
    from torch.utils import cpp_extension

    return replaced.get(name) or getattr(cpp_extension, name)
