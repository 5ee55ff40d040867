"""Decide how to compile a source again after a failure. Nothing here has a side effect.

A step that is killed for lack of memory is no new attempt: the scheduler runs it again, alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .._plan.commands import CompileCommand
from .repairs.commands import changes_compile
from .repairs.matching import repairs_for
from .repairs.table import Repair, repairs_named
from .scheduler.step import StepResult

_OWN_STANDARD = "own-standard"  # stored in the cache, among the names of the repairs


@dataclass(frozen=True)
class Attempt:
    """The choices for one try at a source."""

    planned: CompileCommand  # the command before any of the changes below
    repairs: tuple[Repair, ...] = ()
    is_plain: bool = False  # use the plain strategy, whichever the build prefers
    at_own_standard: bool = False  # use the project's `-std`, which the plan had raised
    uses_launcher: bool = True

    def with_repairs(self, repairs: Sequence[Repair]) -> Attempt:
        """Return an attempt with more repairs.

        What failed without them may work now, so the strategy and the standard start over.
        """
        return Attempt(self.planned, (*self.repairs, *repairs), uses_launcher=self.uses_launcher)

    def new_repairs(self, repairs: Sequence[Repair]) -> list[Repair]:
        """Return the repairs that this attempt lacks, and that would change its command."""
        missing = (repair for repair in repairs if repair not in self.repairs)
        return [repair for repair in missing if changes_compile(self.planned, repair)]


def next_attempt(attempt: Attempt, failure: StepResult, *, may_repair: bool) -> Attempt | None:
    """Return what to try after this failure, or None if the failure is final.

    The retries come in this order: without the launcher, with repairs, with the plain strategy,
    and at the project's own C++ standard. They end, because each repair is added only once, and
    each other retry is made only once for each set of repairs.
    """
    if failure.launcher_failed and attempt.uses_launcher:
        return replace(attempt, uses_launcher=False)
    if failure.was_killed:
        return None
    # Later errors may only follow from the first, so they alone start no repair.
    for_first_error, for_any_error = repairs_for(failure.output, at_link=False)
    if attempt.new_repairs(_allowed(for_first_error, may_repair)):
        return attempt.with_repairs(attempt.new_repairs(_allowed(for_any_error, may_repair)))
    if failure.may_be_strategys_fault and not attempt.is_plain:
        return replace(attempt, is_plain=True)
    # torch's headers need the raised standard, so a typo beside them isn't worth a second compile.
    if attempt.planned.at_own_standard and not attempt.at_own_standard:
        if not failure.has_torch_headers:
            return replace(attempt, is_plain=True, at_own_standard=True)
    return None


def _allowed(repairs: Sequence[Repair], may_repair: bool) -> list[Repair]:
    return [repair for repair in repairs if may_repair or repair.is_for_toolkit]


def to_names(attempt: Attempt) -> list[str]:
    """Return the names under which the cache remembers what an attempt changed in the command."""
    names = [repair.name for repair in attempt.repairs if not repair.at_link]
    if attempt.at_own_standard:
        names.append(_OWN_STANDARD)
    return names


def from_names(first: Attempt, names: Sequence[str], *, may_repair: bool) -> Attempt:
    """Return the attempt that `to_names` described, or `first` if it may not be made."""
    repairs = repairs_named(names)
    if repairs != _allowed(repairs, may_repair):
        return first
    attempt = first.with_repairs(first.new_repairs(repairs))
    if _OWN_STANDARD in names and first.planned.at_own_standard:
        return replace(attempt, is_plain=True, at_own_standard=True)
    return attempt
