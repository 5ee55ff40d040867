"""What the intercepted calls of one command share, and how each of them prints its messages."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .._cache import permissions
from .._environment import RUN_VARIABLE, Environment, read_environment
from .._log import Reporter, write_message
from .._settings import Settings, read_settings

SESSION_VARIABLE = "CUDA_BUILD_EXT_SESSION"
_LIST_VARIABLE = "TORCH_CUDA_ARCH_LIST"
VERIFIED_FILE = "verified"  # a call leaves it in the session's directory once it has verified code

Message = tuple[str, str]  # the name of a `Reporter`'s method, and the text


class Session(NamedTuple):
    """The facts that a command hands to its calls. A call outside any command has the defaults."""

    directory: str | None = None  # it lasts as long as the command
    choices: str = ""  # a digest of what we choose in the project's place; see `outputs.py`
    # The user's own TORCH_CUDA_ARCH_LIST, where we have set that variable for torch's builder.
    arch_list: str | None = None
    force: bool = False  # compile even what the cache has
    has_lazy_link: bool = False  # the link will add what deferred kernels need

    def to_variables(self) -> dict[str, str]:
        """Return the variables that hand this session to the calls."""
        return {SESSION_VARIABLE: json.dumps(self._asdict())}


class CallReporter(Reporter):
    """Prints each message once in a whole session. A compiler's output goes to its caller."""

    def __init__(self, environment: Environment, session: Session, *, verbose: bool) -> None:
        super().__init__(self._print, verbose=verbose, quiet=session.directory is None)
        self._run_variable = environment.get(RUN_VARIABLE)
        self._directory = session.directory
        self.messages: list[Message] = []
        self.output = ""

    def info(self, message: str) -> None:
        self.messages.append(("info", message))
        super().info(message)

    def notice(self, message: str) -> None:
        self.messages.append(("notice", message))
        super().notice(message)

    def warn(self, message: str) -> None:
        self.messages.append(("warn", message))
        super().warn(message)

    def repeat(self, messages: Iterable[Message]) -> None:
        """Report what an earlier call had in its `messages`."""
        for method, text in messages:
            getattr(self, method)(text)

    def _print(self, text: str) -> None:
        if not self._is_first_to_print(text):
            return
        stream = None
        if self._run_variable:
            from .._stderr_forwarding import stream_of_run  # slow to import

            stream = stream_of_run(self._run_variable)
        write_message(text, stream)

    def tool_output(self, text: str) -> None:
        if text.strip():
            text = text.rstrip("\n") + "\n"
            self.output += text
            write_message(text)

    def _is_first_to_print(self, text: str) -> bool:
        if self._directory is None:
            return True
        name = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]
        try:
            os.close(os.open(os.path.join(self._directory, name), os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


class Surroundings(NamedTuple):
    """The variables, settings and session of one call."""

    environment: Environment
    settings: Settings
    session: Session
    reporter: CallReporter


def read_surroundings() -> Surroundings:
    """Read them from this process's variables. A build directory has no pyproject.toml to read."""
    environment = read_environment()
    session = Session(**json.loads(environment.get(SESSION_VARIABLE) or "{}"))
    variables = dict(environment.variables)
    variables.pop("LIBRARY_PATH", None)  # only a link reads it, so no key should hold it
    if session.arch_list is not None:
        variables[_LIST_VARIABLE] = session.arch_list
    environment = Environment(variables)
    settings = read_settings(environment)
    reporter = CallReporter(environment, session, verbose=settings.verbose)
    settings, cache_warning = permissions.without_unsafe_cache(settings)
    if cache_warning:
        reporter.warn(cache_warning)
    if settings.lazy and not session.has_lazy_link:
        reporter.detail("lazy is off, since it needs a link of our own")
        settings = replace(settings, lazy=False)
    # These are about a whole build, of which a call sees one source.
    settings = replace(settings, timeline=None, compile_commands=False, ptx=None, sass=None)
    return Surroundings(environment, settings, session, reporter)
