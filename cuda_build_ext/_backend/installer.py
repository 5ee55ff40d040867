"""The installer that runs a hook.

PEP 517 tells a backend nothing about the environment that its wheel is for, or about what else is
being installed. The installer is the hook's parent process, so both are read from its command line.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from .._config.environment import Environment
from .._console.reporter import write_message
from .._model.errors import BuildError
from .._probe.process import read_text, run_capture

Option = tuple[str, str | None]

# Where packages come from, and how to get there. The first group takes a value.
_SOURCE_VALUES = """
    -i --index-url --extra-index-url -f --find-links --index --default-index --index-strategy
    --trusted-host --allow-insecure-host --proxy --cert --client-cert --keyring-provider
    --cache-dir --config-file --exclude-newer
""".split()
_SOURCE_SWITCHES = """
    --no-index --offline --no-config --native-tls --system-certs --no-cache-dir
""".split()
_FILE_OPTIONS = """
    -r --requirement --requirements -c --constraint --constraints --with-requirements
""".split()
# `uv run --help` lists most of uv's options that take a value. These are the others, and pip's.
_MORE_VALUES = """
    -e --editable -o --out-dir -b --build-constraints -t --target --prefix --optional --python
    --config-settings --python-preference --preview-features --torch-backend --log
    --no-install-package --only-install-package
""".split()
_UV_PROJECT_COMMANDS = ("sync", "run", "add", "remove", "lock", "export", "tree", "version")
_FETCH_LIMIT = 3600  # seconds


@dataclass(frozen=True)
class Installer:
    """A running pip or uv. With no `name`, it is another frontend, such as `python -m build`."""

    name: str = ""
    program: tuple[str, ...] = ()
    command: str = ""  # such as "install", "sync" or "pip install"
    options: tuple[Option, ...] = ()
    operands: tuple[str, ...] = ()
    folder: str = os.curdir
    environment: Environment = field(default_factory=lambda: Environment({}))
    is_parent: bool = False  # of this process

    def __str__(self) -> str:
        return f"{self.name} {self.command}"

    @property
    def uses_lock(self) -> bool:
        """Whether this is one of the commands of uv that work from uv.lock."""
        return self.name == "uv" and self.command in _UV_PROJECT_COMMANDS

    @property
    def installs_dependencies(self) -> bool:
        return self.command in ("install", "pip install") and not self.has("--no-deps")

    def has(self, *flags: str) -> bool:
        return any(flag in flags for flag, _ in self.options)

    def values(self, *flags: str) -> list[str]:
        return [value for flag, value in self.options if flag in flags and value]

    def arguments(self, *flags: str) -> list[str]:
        """Spell those of its options that are among `flags`, to pass them on."""
        return _spelled([option for option in self.options if option[0] in flags])

    def source_arguments(self) -> list[str]:
        """Spell the options that say where it gets packages, on the command line or in a file."""
        options = [*self.options, *(o for line in self._file_lines() for o in _options_in(line))]
        return _spelled([o for o in options if o[0] in (*_SOURCE_VALUES, *_SOURCE_SWITCHES)])

    def requirements(self) -> list[str]:
        """List what an install command names, on its command line and in requirement files."""
        files = [o for o in self.options if o[0] in ("-r", "--requirement", "--requirements")]
        lines = list(replace(self, options=tuple(files))._file_lines())
        options = [*self.options, *(o for line in lines for o in _options_in(line))]
        editable = (value for flag, value in options if flag in ("-e", "--editable") and value)
        return [*self.operands, *editable, *(line for line in lines if line[:1] not in "-")]

    def torch_requirements(self) -> list[Requirement]:
        """List what the command line, and its requirement and constraint files, ask of torch."""
        named = self.values("-w", "--with") if self.command == "run" else self.operands
        texts = (self._as_requirement(text) for text in (*named, *self._file_lines()))
        return torch_among(list(texts))

    def run(self, *arguments: str, why: str, fix: str, **variables: str) -> str:
        """Run it again with other arguments, and return its output. Raises `BuildError`."""
        environment = Environment({**self.environment.variables, "NO_COLOR": "1", **variables})
        argv = [*self.program, *arguments]
        result = run_capture(argv, environment, _FETCH_LIMIT, self.folder)
        if not result.ok:
            raise BuildError(why, *result.text.strip().splitlines()[-5:], fix=fix)
        return result.text

    def tell(self, message: str) -> None:
        """Print on the installer's own stream, as it hides the output of a hook that succeeds."""
        text, stream = f"cuda-build-ext: {message}\n", f"/proc/{os.getppid()}/fd/2"
        with contextlib.suppress(OSError):
            # In a regular file, the installer would write over this text.
            if self.is_parent and not os.path.isfile(stream):
                descriptor = os.open(stream, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
                with open(descriptor, "w", encoding="utf-8", errors="replace") as file:
                    file.write(text)
                return
        write_message(text)

    def _file_lines(self) -> Iterator[str]:
        """Yield the lines of its requirement files, and of the files that those name."""
        names = [*self.values(*_FILE_OPTIONS), *(self.operands * (self.command == "pip sync"))]
        names += (self.environment.get(f"{self.name.upper()}_CONSTRAINT") or "").split()
        pending, seen = [Path(self.folder, name) for name in names], set()
        while pending:
            path = Path(os.path.realpath(pending.pop()))
            # Reading a pipe would take its text away from the installer, or wait for ever.
            if path not in seen and os.path.isfile(path):
                seen.add(path)
                for line in read_text(path).lstrip("\ufeff").replace("\\\n", " ").splitlines():
                    yield (line := re.sub(r"(^|\s)#.*|\s--hash[= ].*", "", line).strip())
                    nested = (v for flag, v in _options_in(line) if flag in _FILE_OPTIONS and v)
                    pending += (path.parent / name for name in nested)

    def _as_requirement(self, text: str) -> str:
        """Give the path or URL of a wheel the name of its package."""
        with contextlib.suppress(InvalidWheelFilename):
            if text.endswith(".whl") and " " not in os.path.basename(text) and "@" not in text:
                name = parse_wheel_filename(os.path.basename(text).replace("%2B", "+"))[0]
                url = text if "://" in text else Path(self.folder, text).as_uri()
                return f"{name} @ {url}"
        return text


def torch_among(requirements: Sequence[object]) -> list[Requirement]:
    """Pick the requirements on torch that apply to this Python."""
    found = []
    for text in requirements:
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(str(text))
            applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
            if requirement.name.lower() == "torch" and applies:
                requirement.marker = None
                found.append(requirement)
    return found


def running_installer() -> Installer:
    """Describe the parent process."""
    try:
        parent = psutil.Process(os.getppid())
        argv, folder, environment = parent.cmdline(), parent.cwd(), Environment(parent.environ())
        program: tuple[str, ...] = (parent.exe(),) if parent.name() in ("uv", "uv.exe") else ()
    except (psutil.Error, OSError):
        return Installer()
    if program:
        installer = parse_installer("uv", program, argv[1:], environment, ["run"])
        return replace(installer, folder=folder, is_parent=True)
    scripts = (i for i, argument in enumerate(argv[:4]) if _is_pip(argument))
    if (last := next(scripts, None)) is None:
        python = [os.path.join(folder, a) if os.sep in a else a for a in argv[:1]]
        return Installer("", tuple(python), folder=folder, environment=environment)
    installer = parse_installer("pip", tuple(argv[: last + 1]), argv[last + 1 :], environment)
    return replace(installer, folder=folder, is_parent=True)


def parse_installer(
    name: str,
    program: tuple[str, ...],
    arguments: Sequence[str],
    environment: Environment,
    documented_by: Sequence[str] = (),
) -> Installer:
    """Read a command line. The help of the subcommand `documented_by` tells more of its options."""
    takes_value = {*_SOURCE_VALUES, *_FILE_OPTIONS, *_MORE_VALUES}
    if documented_by:
        usage = run_capture([*program, *documented_by, "--help"], environment).text
        for flags in re.findall(r"(?m)^ +(?:(-\w), )?(--[\w-]+) <", usage):
            takes_value.update(flags)
    options, words = _parse(arguments, takes_value)
    length = 2 if words[:1] == ["pip"] else 1
    command, operands = " ".join(words[:length]), tuple(words[length:])
    return Installer(name, program, command, tuple(options), operands, os.curdir, environment)


def _is_pip(argument: str) -> bool:
    return bool(re.fullmatch(r"pip[\d.]*|pip\.pyz|__pip-runner__\.py", os.path.basename(argument)))


def _parse(argv: Sequence[str], takes_value: Collection[str]) -> tuple[list[Option], list[str]]:
    """Split a command line into its options and its other words."""
    options: list[Option] = []
    words: list[str] = []
    remaining = iter(argv)
    for argument in remaining:
        if argument == "--":
            words += remaining
        elif argument.startswith("--"):
            flag, sign, value = argument.partition("=")
            has_next = flag in takes_value
            options.append((flag, value if sign else next(remaining, "") if has_next else None))
        elif argument.startswith("-"):
            for end, letter in enumerate(argument[1:], 2):  # a group such as -qr
                if (flag := f"-{letter}") in takes_value:
                    options.append((flag, argument[end:].lstrip("=") or next(remaining, "")))
                    break
                options.append((flag, None))
        else:
            words.append(argument)
            if words[0] == "run" and len(words) == 2:  # the rest belongs to that program
                break
    return options, words


def _options_in(line: str) -> list[Option]:
    """Parse a line of a requirement file, if it holds options."""
    with contextlib.suppress(ValueError):
        if line.startswith("-"):
            return _parse(shlex.split(line), (*_SOURCE_VALUES, *_FILE_OPTIONS, *_MORE_VALUES))[0]
    return []


def _spelled(options: Sequence[Option]) -> list[str]:
    return [word for flag, value in options for word in (flag, value) if word is not None]
