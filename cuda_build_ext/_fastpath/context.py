"""The facts that all fast steps of one source share, and the files by which they talk."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from .._build.compile import OBJECT, PREFIX_SUFFIX
from .._build.scheduler.step import CommandRunner
from .._toolchain.launchers import Launcher
from .dry_run import NvccSteps
from .header_owners import HeaderDirectories
from .line_markers import rename_directory

HOST_PASS = "host"  # a device pass is named after its virtual architecture, such as `compute_80`
# A stub uses none of its parameters and never returns, so these flags would warn of it.
_WARNS_OF_STUBS = re.compile(r"-W(?:extra|unused-parameter|\S*noreturn)?(?![\w-])")


class Variant(Protocol):
    """Another strategy's changes to the steps of a CUDA source. `lazy` is made in this way.

    If it gives a reason against a source, the unchanged steps compile that source.
    """

    def reason_to_refuse(self, nvcc: NvccSteps) -> str:
        """Return why it can't take a source for which nvcc has these commands, or ""."""

    def rewrite(self, context: FastContext, pass_name: str, whole: str, shaken: str) -> str:
        """Return the text for a pass to compile, given that text before and after tree shaking."""

    def assembly(self, context: FastContext, nvcc: NvccSteps) -> str:
        """Return assembly to add to the host's, once all device code is there."""

    def reason_to_discard(
        self, context: FastContext, runner: CommandRunner, nvcc: NvccSteps
    ) -> str:
        """Return why the finished object must not be used, or ""."""

    def note_reason(self, context: FastContext, runner: CommandRunner, reason: str) -> None:
        """Tell the user one of those reasons."""


@dataclass(frozen=True)
class FastContext:
    """What a step knows about its source. It is pickled for each worker."""

    source: str
    argv: tuple[str, ...]  # the plain command, which ends in `-c SOURCE`
    directory: str  # for this source's intermediate files
    headers: HeaderDirectories
    torch_libraries: tuple[str, ...]  # the directories of torch's shared libraries
    installed_includes: tuple[str, ...]  # torch's include directory, and then the libraries'
    # The cache's directory, and the digest of the tools and environment. None under `verify`.
    step_cache: tuple[str, str] | None
    index_cache: str | None = None  # the cache's directory, also under `verify`
    records_prefix: bool = False  # whether to leave the preprocessed includes for the cache
    launcher: Launcher | None = None
    has_debug_info: bool = False
    # Its device code is linked later. The link drops what the host code isn't seen to use, and
    # other files can use what this one instantiates, so no body may be stripped.
    is_relocatable: bool = False
    needs_same_bytes: bool = False  # as plain nvcc gives, and whatever the number of cores
    is_verified: bool = False  # whether `verify` will compare its code with a plain compile's
    keep_whole_because: str = ""  # why nothing may be tree-shaken, if that is so
    variant: Variant | None = None

    @property
    def compiler(self) -> tuple[str, ...]:
        """The plain command without its `-c SOURCE`."""
        return self.argv[:-2]

    @property
    def uses_sccache(self) -> bool:
        """Whether nvcc's own tools go through the launcher too. Only sccache can run them."""
        return self.launcher is not None and self.launcher.kind == "sccache"

    @property
    def may_strip_bodies(self) -> bool:
        """Whether the host pass may strip bodies."""
        # After a wrong guess the compile is repeated, which the steps for a launcher can't do.
        if self.launcher is not None or self.is_relocatable:
            return False
        return not any(map(_WARNS_OF_STUBS.search, self.argv))

    # The files in `directory`.

    def path(self, name: str) -> str:
        """Return the path of an intermediate file."""
        return os.path.join(self.directory, name)

    @property
    def object(self) -> str:
        """The object that the last step writes."""
        return self.path(OBJECT)

    @property
    def unit(self) -> str:
        """The tree-shaken translation unit of a C++ source, or the one that a launcher gets."""
        return self.path("unit.ii")

    @property
    def binding_assembly(self) -> str:
        """The assembly of a shared binding, with its names filled in."""
        return self.path("binding.s")

    def depfile(self, pass_name: str) -> str:
        """Return the path of the list of headers that a pass has read."""
        return self.path(f"{pass_name}.d")

    def prefix_file(self, pass_name: str) -> str:
        """Return the path at which a pass and the cache hand each other a prefix."""
        return self.path(pass_name + PREFIX_SUFFIX)

    # A launcher's key is the preprocessed text. For two users to share a result, that text must not
    # say where torch is installed, so each such directory gets an alias like `/installed/0/`.

    def macro_prefix_maps(self) -> list[str]:
        """Return the flags that make `__FILE__` use the aliases."""
        return [f"-fmacro-prefix-map={real}={alias}" for real, alias in self._aliases().items()]

    def hide_directories(self, path: str) -> None:
        """Take this build's and this user's directories out of a preprocessed file's markers."""
        if self.launcher is None:
            return
        unit = Path(path).read_bytes()
        renames = {**self._aliases(), f"{self.directory}/": ""}
        for real, alias in reversed(renames.items()):  # a directory before those that hold it
            unit = rename_directory(unit, os.fsencode(real), alias.encode())
        Path(path).write_bytes(unit)

    def with_real_paths(self, text: str) -> str:
        """Return a compiler's output with the real directories in place of their aliases."""
        for real, alias in self._aliases().items():
            text = text.replace(alias, real)
        return text

    def _aliases(self) -> dict[str, str]:
        """Return the alias of each directory that may differ between users, shortest first."""
        if self.launcher is None or self.has_debug_info:  # a debugger needs the real paths
            return {}
        numbers = {directory: number for number, directory in enumerate(self.installed_includes)}
        aliases = {}
        for directory in sorted(numbers, key=len):
            if directory.startswith("/") and not directory.startswith("/usr/"):
                aliases[f"{directory}/"] = f"/installed/{numbers[directory]}/"
        return aliases


def read_unit(path: str | Path) -> str:
    """Return a file's text as Latin-1, with its line endings as they are."""
    return Path(path).read_bytes().decode("latin-1")


def write_unit(path: str | Path, text: str) -> None:
    """Write text of the kind that `read_unit` returns."""
    Path(path).write_bytes(text.encode("latin-1"))
