"""The repairs of one build: applying them to commands, and reporting them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._binary.hints import Diagnosis
from .._cache.permissions import private_directory
from .._cache.store import digest_of
from .._files import write_atomically
from .._plan.commands import CompileCommand
from .attempts import Attempt
from .context import BuildContext
from .repairs.commands import repaired_compile, repaired_link
from .repairs.matching import repairs_for
from .repairs.table import REPAIRS, Repair
from .scheduler.step import StepResult
from .state import ExtensionState, SourceState


class RepairSession:
    """Changes the commands of sources and extensions. With repairs off, it only gives advice."""

    def __init__(self, context: BuildContext) -> None:
        self.is_on = context.settings.repair and not context.settings.strict
        self._context = context
        self._reported: set[Repair] = set()

    def command_for(self, attempt: Attempt) -> CompileCommand:
        """Return an attempt's compile command. This may write a header that a repair generates."""
        command = attempt.planned
        if attempt.repairs:
            command = repaired_compile(command, attempt.repairs, self._store_header)
        if attempt.at_own_standard and command.at_own_standard:
            return command.at_own_standard
        return command

    def for_failed_link(self, state: ExtensionState, failure: StepResult) -> list[Repair]:
        """Return the repairs to apply after this failure of a link."""
        if failure.was_killed or not self.is_on:
            return []
        fitting, _ = repairs_for(failure.output, at_link=True)
        return self.new_for_link(state, fitting)

    def new_for_link(self, state: ExtensionState, repairs: Sequence[Repair]) -> list[Repair]:
        """Return the repairs that an extension lacks, and that would change any of its commands."""
        link = state.extension.link
        found = []
        for repair in repairs:
            changes_link = repaired_link(link, [repair]) != link
            changes_a_source = any(source.attempt.new_repairs([repair]) for source in state.sources)
            if repair not in state.repairs and (changes_link or changes_a_source):
                found.append(repair)
        return found

    def list_in_plan(self, state: ExtensionState) -> None:
        """Name an extension's repairs in its plan, from which they go into its build record."""
        names = {*state.extension.repairs, *(repair.name for repair in _places(state))}
        state.extension = replace(state.extension, repairs=tuple(sorted(names)))

    def report(self, state: ExtensionState) -> None:
        """Print a line for each repair of a built extension, once in a build."""
        places = _places(state)
        for repair in REPAIRS.values():
            if repair in places and repair not in self._reported:
                self._reported.add(repair)
                self._context.reporter.notice(
                    f"repaired {places[repair]}: {repair.cause}; the lasting fix: {repair.edit}"
                )

    def advice_for_compile(self, source: SourceState, output: str) -> Diagnosis | None:
        """Return the cause and the fix of a compile error that a repair would have avoided."""
        fitting, _ = repairs_for(output, at_link=False)
        return self._advice(source.attempt.new_repairs(fitting))

    def advice_for_link(self, state: ExtensionState, output: str) -> Diagnosis | None:
        """Return the cause and the fix of a link error that a repair would have avoided."""
        fitting, _ = repairs_for(output, at_link=True)
        return self._advice(self.new_for_link(state, fitting))

    def _advice(self, fitting: Sequence[Repair]) -> Diagnosis | None:
        if not fitting:
            return None
        other = "set repair = true in [tool.cuda-build-ext], or CUDA_BUILD_EXT_REPAIR=1"
        if self._context.settings.strict:
            other = f"turn strict off, and {other}"
        return Diagnosis(fitting[0].cause, f"{fitting[0].edit}; or {other}")

    def _store_header(self, text: str) -> Path:
        """Write a generated header, and return its path.

        The cache is the best place: the path then stays the same, and so does the object's key.
        """
        data = os.fsencode(text)
        digest = digest_of(data)[:24]
        name = Path(digest, f"repair_{digest}.h")
        store = self._context.store
        if store:
            path = store.directory / "wrappers" / name
            with contextlib.suppress(OSError):
                if store.prepare_directory(path.parent):
                    write_atomically(path, data)
                    store.mark_used(path)
                    return path
        path = private_directory() / name
        write_atomically(path, data)
        return path


def _places(state: ExtensionState) -> dict[Repair, str]:
    """Map each of an extension's repairs to the extension, or the first source, that needed it."""
    places = dict.fromkeys(state.repairs, state.extension.name)
    for source in state.sources:
        for repair in source.attempt.repairs:
            places.setdefault(repair, source.command.source)
    return places
