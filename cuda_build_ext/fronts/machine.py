"""How each front starts: read the environment and the settings, and look for torch."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from ..pipeline import Machine, installed_torch
from ..probe.environment import read_environment, read_settings
from ..values.report import Reporter


def this_machine(options: Mapping[str, object] | None = None, *, quiet: bool = False) -> Machine:
    """With the settings of the project in the current folder."""
    environment = read_environment()
    settings = read_settings(environment, os.getcwd(), options)
    reporter = Reporter(write_message, verbose=settings.verbose, quiet=quiet)
    return Machine(environment, settings, reporter, installed_torch(environment, settings))


def write_message(text: str) -> None:
    encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
    sys.stderr.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stderr.flush()
