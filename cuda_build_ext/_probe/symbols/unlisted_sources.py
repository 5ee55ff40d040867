"""Find a source of the project that seems to define a function, and that a build leaves out."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..._model.spec import is_cuda_source
from ..process import read_text

_HOST_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
_NOT_THE_PROJECTS = ("build", "site-packages", "node_modules")
# The folder of a JIT source may be a whole home folder.
_MAX_FOLDERS, _MAX_FILES, _MAX_SIZE = 500, 1000, 1024**2


@dataclass(frozen=True)
class UnlistedSources:
    """The sources under `root`, less those in `listed`."""

    root: str
    listed: Sequence[str]

    def defining(self, name: str) -> str | None:
        """The first source in which this name has a type before it, and a body after it."""
        body = r"\s*(?:<[^;{}()]{0,200}>\s*)?\([^;{}]{0,4000}\)[\w\s]{0,40}\{"
        definition = re.compile(rf"[\w>*&:]\s{{0,80}}\b{re.escape(name)}{body}")
        texts = self._texts.items()
        return next((at for at, text in texts if name in text and definition.search(text)), None)

    @cached_property
    def _texts(self) -> dict[str, str]:
        paths = itertools.islice(self._paths(), _MAX_FILES)
        return {os.path.relpath(path, self.root): read_text(Path(path)) for path in paths}

    def _paths(self) -> Iterator[str]:
        """Yield the paths, starting with those nearest to the listed sources."""
        seen = {os.path.realpath(os.path.join(self.root, source)) for source in self.listed}
        tops = dict.fromkeys([*sorted(map(os.path.dirname, seen)), self.root])
        walk = itertools.chain.from_iterable(map(os.walk, tops))
        for folder, inner, names in itertools.islice(walk, _MAX_FOLDERS):
            inner[:] = sorted(n for n in inner if n[0] != "." and n not in _NOT_THE_PROJECTS)
            for name in sorted(filter(_is_source, names)):
                path = os.path.realpath(os.path.join(folder, name))
                if path not in seen and os.path.isfile(path) and os.path.getsize(path) < _MAX_SIZE:
                    seen.add(path)
                    yield path


def _is_source(name: str) -> bool:
    return name.endswith(_HOST_SUFFIXES) or (is_cuda_source(name) and not name.endswith(".cuh"))
