"""Record what an in-place build read, so that an import can tell when it is outdated."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from setuptools import Extension

from .._cache.manifest import Manifest
from .._config.read import declared_extensions
from .._resources import source_check
from .._setuptools.sdist_files import project_files
from .._steps.scratch import write_atomically
from .native_inputs import is_installed
from .project import Project

# With these, a rebuild at import gives what the user last asked for, in whatever shell it runs.
_REMEMBERED = """
    TORCH_CUDA_ARCH_LIST CUDA_HOME CUDACXX CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS FORCE_CUDA
    NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS
""".split()
_FOR_ONE_BUILD = ("resources", "ptx", "sass", "timeline")


class Inputs:
    """The project's files as they were before a build, so that an edit during it is noticed."""

    def __init__(self, extensions: Iterable[Extension]) -> None:
        extensions = list(extensions)
        names = ["pyproject.toml", "setup.py", "setup.cfg"]
        names += (path for extension in extensions for path in project_files(extension))
        names += (str(path) for ext in extensions for path in (*ext.sources, *ext.extra_objects))
        self._files = {os.path.normpath(name): _state(name) for name in names}
        patterns = dict.fromkeys(_source_patterns(extensions))
        self._globs = {pattern: source_check.matches(os.curdir, pattern) for pattern in patterns}

    def write(self, manifests: Iterable[Manifest], project: Project) -> None:
        """Store them, with what the compilers turned out to read, and the code that checks them."""
        context, options = project.context, project.options
        for manifest in manifests:
            for path, digest in manifest.contents.items():
                name = os.path.normpath(path)
                if name not in self._files and not _is_others(path, project):
                    state = _state(name)
                    self._files[name] = state if state[1] == digest else ([], digest)
        ours = "CUDA_BUILD_EXT_"
        passing = {ours + name.upper().replace("-", "_") for name in (*_FOR_ONE_BUILD, "run")}
        started = context.environment.variables
        stored = {
            "format": source_check.FORMAT,
            "files": self._files,
            "globs": self._globs,
            "rebuilds": context.settings.rebuild_on_import,
            "flags": [f"-C{k}={v}" for k, v in options.items() if k not in _FOR_ONE_BUILD],
            "variables": {
                name: value
                for name, value in started.items()
                if name in _REMEMBERED or (name.startswith(ours) and name not in passing)
            },
        }
        folder = Path(source_check.FOLDER)
        write_atomically(folder / "source_check.py", Path(source_check.__file__).read_bytes())
        write_atomically(folder / source_check.INPUTS, json.dumps(stored).encode())


def _state(path: str) -> tuple[list[int], str | None]:
    return source_check.identity(path), source_check.digest(path)


def _is_others(path: str, project: Project) -> bool:
    """Whether a file is a shared library, or installed, or in the cache. Those aren't watched."""
    context = project.context
    has_toolkit = project.record is not None and project.record.toolkit is not None
    homes = [context.settings.cache_dir, *([context.toolkit.root] if has_toolkit else [])]
    is_inside = path.startswith(tuple(f"{home}/" for home in homes))
    is_library = re.search(r"\.so[\d.]*$", path) is not None
    return is_library or (os.path.isabs(path) and (is_inside or is_installed(path)))


def _source_patterns(extensions: Iterable[Extension]) -> Iterator[str]:
    """Yield globs that a new source would match. A setup.py's own can only be guessed."""
    declared = {table.name: table for table in declared_extensions(os.getcwd())}
    for extension in extensions:
        if table := declared.get(extension.name):
            yield from (*table.sources, *table.depends)
            continue
        for source in map(Path, extension.sources):
            yield os.path.join(glob.escape(str(source.parent)), f"*{source.suffix}")
