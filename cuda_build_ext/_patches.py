"""Every attribute of another tool that a build replaces, because the tool has no hook for it.

Each function returns a context manager that puts the original back. Look here first when a new
release of Python, setuptools or torch breaks a build. The patches that last as long as a process
under `run` or `install` are in `_run`: see `site/import_hook.py`, `pip_resolver.py`,
`backend_hooks.py` and `torch_stand_in.py`.
"""

from __future__ import annotations

import logging
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

Patch = AbstractContextManager[None]
Wrapper = Callable[[Any], Any]  # takes the original function, and returns its replacement


@contextmanager
def _replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a module, class or object for the length of this block."""
    is_inherited = name not in vars(owner)
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


# Python


@contextmanager
def temporary_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Give `os.environ` exactly these variables."""
    original = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)


@contextmanager
def traced_reads(lookup: Wrapper, iteration: Wrapper, probe: Wrapper) -> Iterator[None]:
    """Wrap reads of variables and tests of a file's existence, which have no audit events."""
    wrapped: list[tuple[Any, str, Wrapper]] = [
        (type(os.environ), "__getitem__", lookup),
        (type(os.environ), "__iter__", iteration),
    ]
    wrapped += [(os.path, name, probe) for name in ("exists", "lexists", "isfile", "isdir")]
    wrapped += [(pathlib.Path, name, probe) for name in ("exists", "is_file", "is_dir")]
    with ExitStack() as stack:
        for owner, name, wrap in wrapped:
            stack.enter_context(_replaced(owner, name, wrap(getattr(owner, name))))
        yield


def silenced_logger(name: str) -> Patch:
    """Drop the messages of one logger."""
    return _replaced(logging.getLogger(name), "disabled", True)


# setuptools


def command_runner(run_commands: Callable[[Any], Any]) -> Patch:
    """Have `setup()` call this function once it has read the project's configuration."""
    import distutils.core

    return _replaced(distutils.core, "run_commands", run_commands)


def hidden_from_discovery(directories: Iterable[str]) -> Patch:
    """Stop automatic package discovery from taking these top-level directories for packages."""
    from setuptools.discovery import FlatLayoutPackageFinder as Finder

    excluded = list(Finder.DEFAULT_EXCLUDE)
    for name in directories:
        excluded += [name, f"{name}.*"]
    return _replaced(Finder, "DEFAULT_EXCLUDE", tuple(excluded))


def without_cython() -> Patch:
    """Keep setuptools from passing an extension to Cython, which takes a second to do nothing."""
    from distutils.command.build_ext import build_ext as plain

    from setuptools.command import build_ext

    return _replaced(build_ext, "_build_ext", plain)


def linker_command(compiler: object, name: str, command: list[str]) -> Patch:
    """Replace one of a compiler object's link commands, such as `linker_so`."""
    return _replaced(compiler, name, command)


def shared_object_linker(compiler: object, link: Callable[..., None]) -> Patch:
    """Replace the method with which `build_ext` links an extension."""
    return _replaced(compiler, "link_shared_object", link)


# torch


def torch_cuda_home(root: str) -> Patch:
    """Make torch's builder use this toolkit. torch guesses one when it is first imported."""
    from torch.utils import cpp_extension

    return _replaced(cpp_extension, "CUDA_HOME", root)
