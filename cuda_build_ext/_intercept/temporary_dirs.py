"""Find the installer's temporary directories in a call, so that the next install can reuse it.

pip unpacks an sdist into a new directory each time, and scikit-build-core builds in one. Such a
directory gets an alias, which takes its place in the call's cache key and in `__FILE__`.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from .._toolchain.flags import Trait, nvcc_would_mangle
from .call import CompileCall

_TEMPORARY = re.compile(
    r"""/(?:[^/]+/)*?(?:
        pip-(?:install|wheel|download)-\w{8}/[^/]+ | pip-(?:req-build|build-env)-\w{8}
      | build-env-of-install | build-(?:env|via-sdist)-\w{8}
      | builds-v\d+/\.tmp\w{6} | sdists-v\d+/(?:[^/]+/)+?src  # uv's
      | tmp\w{8}/build  # scikit-build-core's
    )(?=/|$)""",
    re.VERBOSE,
)


class TemporaryDirs(NamedTuple):
    """The temporary directories of one call, in the order in which it names them."""

    paths: tuple[str, ...] = ()

    def hide(self, text: str) -> str:
        """Put a placeholder for each directory into a path or an argument."""
        for number, path in enumerate(self.paths):
            if path in text:
                text = re.sub(rf"{re.escape(path)}(?![^/])", f"\0{number}\0", text)
        return text

    def reveal(self, text: str) -> str:
        """Undo `hide`, with this call's directories."""
        if "\0" in text:
            for number, path in enumerate(self.paths):
                text = text.replace(f"\0{number}\0", path)
        return text

    def prefix_maps(self) -> list[str]:
        """Return the host compiler's flags that put the aliases into `__FILE__`."""
        return [
            f"-fmacro-prefix-map={path}/=/temporary/{number}/"
            for number, path in enumerate(self.paths)
        ]


def find_temporary_dirs(call: CompileCall) -> TemporaryDirs:
    """Return the directories that can reach the object only through `__FILE__`."""
    paths = [call.source]
    other_text: list[str] = []
    for option in call.options:
        if option.traits & (Trait.SEARCH_PATH | Trait.FORCED_INCLUDE):
            paths.append(option.value)
        elif option.name not in ("-I", "-isystem", "-include"):  # nvcc's, which it passes on
            other_text += option.arguments
    if any("-prefix-map=" in text for text in other_text):  # the project has its own names
        return TemporaryDirs()
    matches = filter(None, map(_TEMPORARY.match, paths))
    usable = []
    for directory in dict.fromkeys(found[0] for found in matches):
        # GCC may list a header under its real path, which would get no placeholder.
        is_plain = os.path.realpath(directory) == directory and not re.search(r"[\s=]", directory)
        is_mentioned = any(directory in text for text in other_text)
        if is_plain and not is_mentioned and not nvcc_would_mangle(directory):
            usable.append(directory)
    return TemporaryDirs(tuple(usable))
