"""What one JIT load asks for, and the reading of its caller's arguments."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .._errors import SettingError
from .inline import InlineSource

if TYPE_CHECKING:
    from .._build.context import BuildContext
    from .._environment import Environment
    from .._request import ExtensionSpec
    from .._settings import Settings
    from .._toolchain.gpus import Gpu
    from .._toolchain.torch_install import Framework

Directory = str | os.PathLike[str] | None
Paths = Iterable[str | os.PathLike[str]] | str | os.PathLike[str] | None
Strings = Iterable[str] | str | None
Kind = Literal["module", "operators", "executable", "tensorflow"]  # says how it is loaded


class JitRequest(NamedTuple):
    """One library to build or find. The two functions are called only if it must be built."""

    name: str
    kind: Kind
    framework_id: str  # the version, revision and directory of torch or TensorFlow
    options: Mapping[str, object]  # the other arguments that can change the result, as JSON data
    sources: Sequence[str]  # absolute paths
    inline: Mapping[str, InlineSource]  # by file name
    describe_framework: Callable[[Environment, Settings], Framework | None]
    make_spec: Callable[[tuple[str, ...], BuildContext], ExtensionSpec]  # takes all the sources
    known_gpus: Sequence[Gpu] | None = None  # None unless the framework has initialised CUDA
    build_directory: Directory = None
    verbose: bool = False
    archs: str | None = None  # takes the place of the user's list
    timeout: float | None = None  # seconds
    memory_limit: int | None = None  # bytes

    @property
    def filename(self) -> str:
        """The name of the library or executable."""
        return self.name if self.kind == "executable" else f"{self.name}.so"


def as_list(value: Any) -> list[Any]:
    """Read an argument that may be None, one string or path, or several."""
    if not value:
        return []
    if isinstance(value, (str, os.PathLike)):
        return [value]
    return list(value)


def absolute(paths: Paths, directory: Directory = None) -> tuple[str, ...]:
    """Make paths absolute. Relative ones start at `directory`, or else at the current one."""
    joined = (os.path.join(directory or "", os.fspath(path).strip()) for path in as_list(paths))
    return tuple(map(os.path.abspath, joined))


def split_flags(flags: Strings) -> tuple[str, ...]:
    """Split flags into arguments. torch hands each item to a shell, so one may hold several."""
    arguments = []
    try:
        for item in as_list(flags):
            arguments += shlex.split(str(item))
    except ValueError as error:
        raise SettingError(f"the flags {flags!r} can't be split: {error}") from None
    return tuple(arguments)
