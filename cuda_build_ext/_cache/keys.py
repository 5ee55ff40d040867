"""Cache keys: all that is known about a result before it is made.

What a step turns out to read is in its manifest instead. A warm JIT load needs a key, so this
module imports little. The keys of compiles and links are put together in `lookup`.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import NamedTuple

from .._environment import Environment
from .._settings import FLAG_SETTINGS, Settings
from .._version import __version__
from .store import digest_of

# The names of a key's parts. Verbose output prints those that changed. They are hashed into every
# key, so rewording one would empty each user's cache.
SOURCE = "the source"
FLAGS = "the flags or targets"
NAMED_FILES = "a file named in flags or depends"
OBJECTS = "an object"
COMPILER = "the compiler"
LINKER = "the linker"
COMPILE_MODE = "the way of compiling"
PROJECT_DIRECTORY = "the project's directory, which debug information records"
FRAMEWORK = "the framework"
ENVIRONMENT = "the environment"
CPU = "the CPU"
RULES = "the cache's rules"

# In every key. Raise it after fixing a fault that could store a wrong result: the older entries
# then miss, and are pruned in time.
RULES_VERSION = 3

# Variables that select a compiler or its libraries. They aren't in the key of a load, so that a
# library built in a development image loads in a runtime image where they are unset.
TOOL_VARIABLES = "CUDA_HOME CUDA_PATH CUDACXX CC CXX NVCC_CCBIN LIBRARY_PATH".split()
# Variables that planning turns into flags. A warm load makes no plan, so its key holds them.
_FLAG_VARIABLES = """
    CFLAGS CXXFLAGS LDFLAGS NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS CUDNN_HOME CUDNN_PATH CUDA_INC_PATH
""".split()
# Don't add a new setting here: a load puts it into its `arguments` unless the setting's role in
# `Settings` says otherwise.
_SETTINGS_IN_MODE = ("fast", "fast_unchecked", "verify", "strict", "min_cuda", "force_archs")


class Key(NamedTuple):
    """The key of one result. Its parts are kept apart, to tell a user which of them changed."""

    name: str
    parts: Mapping[str, str]
    files: Mapping[str, str]  # the digests, by path, of the files whose contents are in `parts`

    @property
    def digest(self) -> str:
        """The hash under which the result is stored."""
        return digest_of(dict(self.parts))

    def without(self, *parts: str) -> Key:
        """Return a coarser key, shared by the results that differ only in these parts."""
        remaining = {part: value for part, value in self.parts.items() if part not in parts}
        return self._replace(parts=remaining)


def make_key(
    name: str, framework: str, variables: Mapping[str, object], parts: Mapping[str, object]
) -> Key:
    """Make a key from `parts`, and from what every result depends on."""
    parts = {RULES: RULES_VERSION, FRAMEWORK: framework, ENVIRONMENT: variables, **parts}
    return Key(name, {part: digest_of(value) for part, value in parts.items()}, {})


def load_variables(environment: Environment) -> dict[str, str | None]:
    """Return the variables that are in the key of a JIT load."""
    variables = {variable: environment.get(variable) for variable in _FLAG_VARIABLES}
    for variable, value in environment.read_by_compilers().items():
        if variable not in TOOL_VARIABLES:
            variables[variable] = value
    return variables


def load_key(
    name: str, framework: str, arguments: object, environment: Environment, settings: Settings
) -> Key:
    """Make the key of a whole JIT load, without planning it or starting a compiler."""
    variables = load_variables(environment)
    values = [getattr(settings, setting) for setting in (*_SETTINGS_IN_MODE, *FLAG_SETTINGS)]
    mode = [__version__, *values]
    python = [sys.implementation.cache_tag, sys.abiflags]
    return make_key(name, framework, variables, {FLAGS: [arguments, python], COMPILE_MODE: mode})
