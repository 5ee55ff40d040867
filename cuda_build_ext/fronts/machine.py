"""How each front starts: read the environment and the settings, and look for torch."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from ..pipeline import Machine, installed_torch
from ..probe.environment import read_environment, read_settings
from ..values.environment import Environment
from ..values.settings import Settings
from .output import reporter_for
from .takeover.relay import stream_of_run

_from_installer: ContextVar[Mapping[str, object] | None] = ContextVar("options", default=None)


@contextmanager
def installer_options(options: Mapping[str, object]) -> Iterator[None]:
    """The `-C` settings of a backend hook. They hold for whatever setup.py calls meanwhile."""
    token = _from_installer.set(options)
    try:
        yield
    finally:
        _from_installer.reset(token)


def current_settings(
    environment: Environment, options: Mapping[str, object] | None = None
) -> Settings:
    """Those of the project in the current folder."""
    given = (*(options or {}).items(), *(_from_installer.get() or {}).items())
    return read_settings(
        environment, os.getcwd(), {n.replace("_", "-"): value for n, value in given}
    )


def this_machine(
    options: Mapping[str, object] | None = None, *, quiet: bool = False, for_a_build: bool = False
) -> Machine:
    environment = read_environment()
    settings = current_settings(environment, options)
    stream = stream_of_run(environment) if for_a_build else None
    reporter = reporter_for(settings, quiet=quiet and stream is None, stream=stream)
    return Machine(environment, settings, reporter, installed_torch(environment, settings))
