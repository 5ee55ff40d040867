"""How each front starts: read the environment and the settings, and look for torch."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from ._config.environment import RUN_VARIABLE, Environment
from ._config.read import read_environment, read_settings
from ._config.settings import Settings
from ._console.output import reporter_for
from ._console.stderr_forwarding import stream_of_run
from ._pipeline import BuildContext, installed_torch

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


def current_context(
    options: Mapping[str, object] | None = None, *, quiet: bool = False, for_a_build: bool = False
) -> BuildContext:
    environment = read_environment()
    settings = current_settings(environment, options)
    stream = stream_of_run(environment.get(RUN_VARIABLE)) if for_a_build else None
    reporter = reporter_for(verbose=settings.verbose, quiet=quiet and stream is None, stream=stream)
    return BuildContext(environment, settings, reporter, installed_torch(environment, settings))
