"""A snapshot of the environment variables, and what they mean to a build."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from .._model.errors import SettingError

# Compilers read these behind our back, so they join every cache key. Every other variable
# that matters becomes part of a command line, which is in the key too.
_READ_BY_COMPILERS = """
    CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH COMPILER_PATH GCC_EXEC_PREFIX
    SOURCE_DATE_EPOCH LD_RUN_PATH LDEMULATION GNUTARGET CCC_OVERRIDE_OPTIONS SDKROOT
    CUDAFE_FLAGS PTXAS_FLAGS OCG_FLAGS OPENCC_FLAGS NVVM_FLAGS NVLINK_FLAGS
    INCLUDES SYSTEM_INCLUDES LIBRARIES CICC_PATH NVVMIR_LIBRARY_DIR
""".split()
# The first three are put on nvcc's command line instead. The others would redirect depfiles.
_WITHHELD = """
    NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS NVCC_CCBIN DEPENDENCIES_OUTPUT SUNPRO_DEPENDENCIES
""".split()
RUN_VARIABLE = "CUDA_BUILD_EXT_RUN"  # from `cuda-build-ext run` to the processes under it


@dataclass(frozen=True, eq=False, repr=False)  # a traceback must not show secrets
class Environment:
    variables: Mapping[str, str]

    def get(self, name: str) -> str | None:
        """A variable that is empty counts as not set."""
        return self.variables.get(name, "").strip() or None

    @property
    def is_under_run(self) -> bool:
        return self.get(RUN_VARIABLE) is not None

    def words(self, name: str) -> tuple[str, ...]:
        try:
            return tuple(shlex.split(self.get(name) or ""))
        except ValueError as error:
            raise SettingError(f"{name}={self.get(name)!r} can't be split: {error}") from None

    def count(self, name: str) -> int | None:
        """A number of jobs or threads. Zero, like no value, leaves the choice to us."""
        text = self.get(name)
        if text is None:
            return None
        if not (text.isascii() and text.isdigit() and len(text) < 6):
            raise SettingError(
                f"{name}={text!r} is not a whole number below 100000",
                fix=f"unset {name}, or export {name}=4",
            )
        return int(text) or None

    def users_list(self, setting: str | None) -> tuple[str, str] | None:
        """The list of targets from the environment or else the settings, and its origin."""
        for variable in ("CUDA_BUILD_EXT_ARCHS", "TORCH_CUDA_ARCH_LIST"):
            if text := self.get(variable):
                return text, variable
        return (setting, "the setting archs") if setting else None

    def read_by_compilers(self) -> dict[str, str]:
        return {name: self.variables[name] for name in _READ_BY_COMPILERS if name in self.variables}

    def for_compilers(self) -> dict[str, str]:
        passed = {name: value for name, value in self.variables.items() if name not in _WITHHELD}
        # ccache misses edits that only one of nvcc's passes sees, so it must not answer for one.
        return {**passed, "CCACHE_DISABLE": "1"}
