"""Take a snapshot of the environment variables, and say what they mean to a build.

The rest of the package is handed an `Environment`, so that a build sees one set of values.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from ._errors import SettingError
from ._proxies import bypassing_proxies

# Compilers read these variables themselves, so they are part of every cache key. Every other
# variable that matters becomes part of a command line, which is in the key too.
READ_BY_COMPILERS = """
    CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH COMPILER_PATH GCC_EXEC_PREFIX
    SOURCE_DATE_EPOCH LD_RUN_PATH LDEMULATION GNUTARGET CCC_OVERRIDE_OPTIONS SDKROOT
    CUDAFE_FLAGS PTXAS_FLAGS OCG_FLAGS OPENCC_FLAGS NVVM_FLAGS NVLINK_FLAGS
    INCLUDES SYSTEM_INCLUDES LIBRARIES CICC_PATH NVVMIR_LIBRARY_DIR
""".split()
# Compilers don't get these variables. We put the first three on nvcc's command line ourselves, and
# the others would redirect the depfiles that the cache reads.
_WITHHELD_FROM_COMPILERS = """
    NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS NVCC_CCBIN DEPENDENCIES_OUTPUT SUNPRO_DEPENDENCIES
""".split()
RUN_VARIABLE = "CUDA_BUILD_EXT_RUN"  # `cuda-build-ext run` sets it for the processes under it
_initial_variables: dict[str, str] = {}


@dataclass(frozen=True, eq=False, repr=False)  # a traceback must not show secrets
class Environment:
    """The environment variables as they were when a build started."""

    variables: Mapping[str, str]
    # The variables that the process started with. A setup.py may have changed some since.
    initial: Environment | None = None

    def get(self, name: str) -> str | None:
        """Return a variable's value. A blank variable counts as not set."""
        return self.variables.get(name, "").strip() or None

    @property
    def is_under_run(self) -> bool:
        """Whether `cuda-build-ext run` started this process, directly or not."""
        return self.get(RUN_VARIABLE) is not None

    def arguments(self, name: str) -> tuple[str, ...]:
        """Split a variable such as `CFLAGS` into arguments, as a shell would."""
        try:
            return tuple(shlex.split(self.get(name) or ""))
        except ValueError as error:
            raise SettingError(f"{name}={self.get(name)!r} can't be split: {error}") from None

    def count(self, name: str) -> int | None:
        """Read a number of jobs or threads. Return None if the variable is zero or not set."""
        text = self.get(name)
        if text is None:
            return None
        if not (text.isascii() and text.isdigit() and len(text) < 6):
            raise SettingError(
                f"{name}={text!r} is not a whole number below 100000",
                fix=f"unset {name}, or export {name}=4",
            )
        return int(text) or None

    def arch_list(self, setting: str | None) -> tuple[str, str] | None:
        """Return the user's list of architectures and the name of its origin, if there is a list.

        A variable overrides `setting`, which is the value of the setting `archs`.
        """
        for variable in ("CUDA_BUILD_EXT_ARCHS", "TORCH_CUDA_ARCH_LIST"):
            text = self.get(variable)
            if text:
                return text, variable
        return (setting, "the setting archs") if setting else None

    def read_by_compilers(self) -> dict[str, str]:
        """Return the variables that are set and that change what a compiler does."""
        return {name: self.variables[name] for name in READ_BY_COMPILERS if name in self.variables}

    def for_compilers(self) -> dict[str, str]:
        """Return the variables with which to run a compiler."""
        variables = bypassing_proxies(self.variables)
        for name in _WITHHELD_FROM_COMPILERS:
            variables.pop(name, None)
        # ccache misses edits that only one of nvcc's passes sees, so it is turned off for them.
        variables["CCACHE_DISABLE"] = "1"
        return variables


def read_environment() -> Environment:
    """Return a snapshot of this process's variables."""
    return Environment(dict(os.environ))


def initial_environment() -> Environment | None:
    """Return the variables that this process started with, or None if the system hides them."""
    import psutil  # not at the top: workers import this module with only the standard library

    if _initial_variables:
        return Environment(_initial_variables)
    try:
        return Environment(psutil.Process().environ())
    except (psutil.Error, OSError):
        return None


def set_initial_environment(variables: Mapping[str, str]) -> None:
    """Take these for the variables that this process started with, as it does another's work."""
    _initial_variables.update(variables)


@contextmanager
def exported(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables during a block. torch's builder takes its choices in no other way."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
