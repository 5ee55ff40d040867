"""The `cuda-build-ext` command. `parser.py` declares each subcommand, and names its handler."""

from __future__ import annotations

import sys
from collections.abc import Sequence

_INTERRUPTED = 130  # the status that a shell reports after Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status. An expected error prints no traceback."""
    argv = sys.argv[1:] if argv is None else list(argv)
    # A build system runs this for each source, and the parser takes longer to import than a hit.
    if argv[:2] == ["compile", "--"] and argv[2:]:
        from .._intercept.main import intercept

        return intercept(argv[2:])

    from .._errors import BuildError
    from .._log import write_message
    from .parser import parse_arguments

    arguments = parse_arguments(argv)
    try:
        return int(arguments.handler(arguments))
    except BuildError as error:
        write_message(f"error: {error}\n")
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
