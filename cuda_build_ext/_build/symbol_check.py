"""Check that each linked binary can be imported: something must define all of its symbols."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import replace

from .._binary.build_record import checked_record
from .._binary.elf import read_elf
from .._binary.loader import (
    Binary,
    Scope,
    Undefined,
    explain_undefined,
    undefined_symbols_error,
)
from .._errors import BuildError
from .._plan.commands import BuildPlan, CompileCommand, ExtensionPlan
from .context import BuildContext
from .state import ExtensionState

_OLD_ABI = re.compile(r"(?<=_GLIBCXX_USE_CXX11_ABI=)0\b")


class SymbolCheck:
    """Checks the binaries of one build, before they are published."""

    def __init__(
        self, plan: BuildPlan, states: Iterable[ExtensionState], context: BuildContext
    ) -> None:
        self._plan = plan
        self._reporter = context.reporter
        self._is_strict = context.settings.strict
        self._loader = context.loader
        self._binaries: dict[str, Binary] = {}
        self.undefined: dict[str, list[str]] = {}  # readable names, by extension
        for state in states:
            # A cross compiler's binary can't be judged here, and may not even be an ELF file.
            with contextlib.suppress(BuildError):
                file = read_elf(state.staged)
                if file.machine == platform.machine():
                    path = os.path.join(plan.root, state.extension.output)
                    self._binaries[state.extension.name] = Binary(path, file)

    def check(self, extension: ExtensionPlan) -> ExtensionPlan | None:
        """Warn of undefined symbols, or raise under `strict`.

        If the cause is a flag that pins the old C++ ABI, return a plan with the new ABI to build
        instead. Such a flag stays while it does no harm, as a library of the project may need it.
        """
        undefined, total = self._undefined(extension)
        if not undefined:
            return None
        self.undefined[extension.name] = [symbol.name for symbol in undefined]
        error = undefined_symbols_error(extension.name, undefined, total)
        self._reporter.warn_or_raise(error, strict=self._is_strict)
        framework = self._plan.framework
        unpinned = replace(extension, compiles=tuple(map(_with_cxx11_abi, extension.compiles)))
        if unpinned == extension or (framework and not framework.has_cxx11_abi):
            return None
        if not any(symbol.needs_cxx11_abi for symbol in undefined):
            return None
        self._reporter.notice(
            f"building {extension.name} again, overriding its -D_GLIBCXX_USE_CXX11_ABI=0"
        )
        return replace(unpinned, repairs=("cxx11-abi",))

    def with_checked_record(self, extension: ExtensionPlan) -> ExtensionPlan:
        """Return the plan, without a claim to the stable ABI that its binary contradicts."""
        binary = self._binaries.get(extension.name)
        if binary is None:
            return extension
        return replace(extension, record=checked_record(extension.record, binary.file))

    def _undefined(self, extension: ExtensionPlan) -> tuple[list[Undefined], int]:
        """Return the first undefined symbols with their causes, and how many there are."""
        binary = self._binaries.get(extension.name)
        if binary is None:
            return [], 0
        scope = Scope(binary, self._loader, link_dirs=self._link_dirs(extension))
        try:
            symbols = scope.undefined()
            if not symbols:
                return [], 0
            siblings = [other for other in self._binaries.values() if other is not binary]
            return explain_undefined(scope, symbols, siblings, is_just_built=True), len(symbols)
        except BuildError as error:
            self._reporter.notice(f"the symbols of {extension.name} can't be checked: {error}")
            return [], 0

    def _link_dirs(self, extension: ExtensionPlan) -> list[str]:
        """Return the directories that the link searched, and those of libraries named by path."""
        options = extension.link.options
        directories = [option.value for option in options if option.name == "-L"]
        for option in options:
            if ".so" in option.name and not option.name.startswith("-"):
                directories.append(os.path.dirname(option.name))
        # The linker records a library that has no soname by its path, which starts at the root.
        return [os.path.join(self._plan.root, directory) for directory in (*directories, "")]


def _with_cxx11_abi(command: CompileCommand) -> CompileCommand:
    """Return the command with `_GLIBCXX_USE_CXX11_ABI=0` changed to 1."""
    own = command.at_own_standard
    return replace(
        command,
        flags=tuple(_OLD_ABI.sub("1", flag) for flag in command.flags),
        at_own_standard=_with_cxx11_abi(own) if own else None,
    )
