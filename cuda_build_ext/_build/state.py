"""The state of each source and extension during a build."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from .._cache.keys import Key
from .._plan.commands import CompileCommand, ExtensionPlan
from .added_architectures import Trial
from .attempts import Attempt
from .compile import OBJECT
from .repairs.table import Repair
from .scheduler.step import CompileSteps, Step, StepResult


@dataclass(eq=False)
class SourceState:
    """One source of one extension, on its way to an object."""

    command: CompileCommand  # that of the current attempt
    extension: ExtensionPlan
    directory: str  # for the object and the intermediate files
    attempt: Attempt = field(init=False)
    key: Key | None = None  # the object's cache key, or None if it can't be cached
    planned_key: Key | None = None  # the key of the first attempt's object
    has_object: bool = False
    output: str = ""  # what the compilers printed for that object
    steps: list[Step] = field(default_factory=list)  # all those of the current attempt
    latest_steps: CompileSteps = field(default_factory=lambda: CompileSteps(()))
    last_failure: StepResult | None = None  # the failure that led to the current attempt
    trial: Trial | None = None  # set while its steps look for the architecture that it fails for
    why_plain: str = ""  # why the build's preferred strategy isn't used

    def __post_init__(self) -> None:
        self.attempt = Attempt(self.command)

    @property
    def object(self) -> str:
        """The path of the object file."""
        return os.path.join(self.directory, OBJECT)

    @property
    def results(self) -> list[StepResult]:
        """The results of the current attempt's finished steps."""
        return [step.result for step in self.steps if step.result]

    def remove_intermediates(self) -> None:
        """Remove every file but the object. The others take tens of megabytes for each source."""
        for path in Path(self.directory).iterdir():
            if path.name != OBJECT and path.is_file():
                path.unlink()

    def start_attempt(self, attempt: Attempt, command: CompileCommand) -> None:
        """Forget the current attempt, and get ready for another."""
        self.attempt = attempt
        self.command = command
        self.has_object = False
        self.trial = None
        self.steps = []
        self.latest_steps = CompileSteps(())
        # A launcher's server may still be writing into the old directory.
        self.directory += "+"
        os.mkdir(self.directory)


@dataclass(eq=False)
class ExtensionState:
    """One extension, on its way to a binary."""

    extension: ExtensionPlan
    staged: str  # where it is linked; it is copied into place only at the end
    sources: list[SourceState] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)  # those that its link called for
    link_step: Step | None = None  # None if the binary comes from the cache
    output: str = ""  # what the linker printed

    @property
    def has_all_objects(self) -> bool:
        return all(source.has_object for source in self.sources)

    @property
    def objects(self) -> list[str]:
        """The paths of the object files."""
        return [source.object for source in self.sources]
