"""Wrap the hooks of a project's build backend, in a process that pip or uv starts under `install`.

Whichever backend it is, `install` thus provides what it asks for, logs its output, and learns which
wheels it built.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._backend import pyproject
from .._cache.store import digest_of
from .._environment import read_environment
from .._files import write_atomically
from .._process import read_text, run_capture
from . import build_log, setup_script, torch_server, torch_stand_in, torch_uses
from .build_requirements import Provider

_DEFAULT_BACKEND = "setuptools.build_meta:__legacy__"
# These backends would run setup.py once more to answer, and get what they need in other ways.
_NOT_ASKED = ("setuptools.build_meta", "cuda_build_ext.")
_ASK_SCRIPT = """
import json, pkgutil, sys
name, hook, settings, path = json.loads(sys.argv[1])
sys.path[:] = [*path, *filter(None, sys.path)]
print("\\nrequires", json.dumps(list(getattr(pkgutil.resolve_name(name), hook)(settings))))
"""
_ASK_TIMEOUT = 3600  # seconds


def prepare(hook_settings: str) -> None:
    """Prepare this process for the hook, given the settings from `install`."""
    settings = json.loads(hook_settings)
    provider = Provider(**settings["requirements"])
    provider.start()
    script = Path("setup.py").absolute()
    # Our own backend imports no torch, and looks for the installer in its parent process.
    if script.is_file() and "cuda_build_ext" not in read_text(Path("pyproject.toml")):
        _prepare_torch(script, settings["torch_server"])
    if script.is_file():
        provider.watch_setup(importlib.import_module("setuptools"))
    name = pyproject.table("build-system").get("build-backend") or _DEFAULT_BACKEND
    path = list(map(os.path.abspath, pyproject.backend_path()))
    Backend(str(name), path, provider, settings["built"], settings["logs"]).wrap_hooks()


def _prepare_torch(script: Path, server: str) -> None:
    """Spare a setup.py the import of torch. This process may end here, with its work done."""
    if "torch" in sys.modules:  # this is the server's fork
        setup_script.fake_gpus(sys.modules["torch"], str(script))
    elif torch_uses.needs_real_torch(script):
        torch_server.hand_over(server)
    else:
        torch_stand_in.offer_to(script)


@dataclass(frozen=True)
class Backend:
    """The build backend of the project in the current directory."""

    name: str  # as pyproject.toml spells it
    path: list[str]  # the directories of a backend that the project itself holds
    provider: Provider
    built_list: str  # a file, to which the name of each wheel is appended
    log_directory: str | None  # None if the user wants to see the output

    def wrap_hooks(self) -> None:
        """Import the backend before the installer's script does, and replace its hooks."""
        module, _, attributes = self.name.partition(":")
        sys.path[:0] = self.path
        try:
            backend = importlib.import_module(module)
            for attribute in filter(None, attributes.split(".")):
                backend = getattr(backend, attribute)
        except (Exception, SystemExit):  # the script gets the same error, and reports it
            return
        for kind in ("wheel", "editable"):
            ask = f"get_requires_for_build_{kind}"
            owner = str(getattr(getattr(backend, ask, None), "__module__", ""))
            is_asked = hasattr(backend, ask) and not owner.startswith(_NOT_ASKED)
            for name in (f"prepare_metadata_for_build_{kind}", f"build_{kind}"):
                if hasattr(backend, name):
                    hook = self._wrapped(name, getattr(backend, name), ask if is_asked else None)
                    setattr(backend, name, hook)

    def _wrapped(self, name: str, hook: Callable[..., str], ask: str | None) -> Callable[..., str]:
        @functools.wraps(hook)
        def wrapper(*args: Any, **kwargs: Any) -> str:
            if ask:
                settings = args[1] if len(args) > 1 else kwargs.get("config_settings")
                self.provider.provide(self._requirements(ask, settings))
            with contextlib.ExitStack() as stack:
                if self.log_directory:
                    stack.enter_context(build_log.capturing(self.log_directory))
                result = hook(*args, **kwargs)
            if name.startswith("build_"):
                with open(self.built_list, "a", encoding="utf-8") as file:
                    print(os.path.basename(result), file=file)
            return result

        return wrapper

    def _requirements(self, hook: str, settings: object) -> list[str]:
        """Ask the backend what else it needs, such as CMake. Without isolation, no installer does.

        As from an installer, the question gets a process of its own, once for each project.
        """
        question = json.dumps([self.name, hook, settings, self.path])
        stored = Path(self.provider.directory, f"{digest_of([os.getcwd(), question])[:16]}.json")
        if not stored.exists():
            argv = [sys.executable, "-c", _ASK_SCRIPT, question]
            output = run_capture(argv, read_environment(), _ASK_TIMEOUT).text
            _, has_answered, rest = output.rpartition("\nrequires [")
            # If the backend fails to answer, the build either does without or says what is wrong.
            answer = f"[{rest.splitlines()[0]}" if has_answered else "[]"
            write_atomically(stored, answer.encode())
        return list(json.loads(read_text(stored)))


def built_packages(built_list: Path) -> list[str]:
    """Return the names of the packages whose wheels the hooks have built."""
    return [wheel.partition("-")[0] for wheel in read_text(built_list).splitlines()]
