"""Answer a repeated call without planning it, as a warm JIT load does.

The key holds the call and all that planning would read: the settings, the variables and the GPUs.
An entry holds the object with the pipeline's own manifests, and a fingerprint of the tools.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._cache import keys
from .._cache.manifest import Files, Manifest
from .._cache.store import FileHashes, Store, digest_of
from .._jit import machine
from .._settings import REPORT_SETTINGS
from .._toolchain.flags import Trait, first_with
from .call import CompileCall
from .session import Message, Surroundings
from .temporary_dirs import TemporaryDirs

_KIND = "calls"
_FORMAT = 1
_NOT_IN_KEY = (*REPORT_SETTINGS, "verbose", "cache_dir", "cache_size", "trust_cache")
_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "CC", "CXX", "NVCC_CCBIN")


class Compiled(NamedTuple):
    """A call's object, and all that is needed to answer the call with it."""

    data: bytes
    inputs: list[str]  # the files for its depfile
    output: str  # what the compiler printed
    messages: list[Message]  # what we said of the architectures, the C++ standard and repairs
    repairs: list[str]
    tools: list[str]  # the compilers' paths
    manifests: list[Manifest] | None  # None if the result must not be cached


def records_directory(call: CompileCall, surroundings: Surroundings) -> bool:
    """Return whether the object has debug information, which holds its sources' real paths."""
    settings = surroundings.settings
    return settings.debug or settings.lineinfo or bool(first_with(Trait.DEBUG_INFO, call.options))


class CallCache:
    """The cached results of one call."""

    def __init__(
        self,
        store: Store,
        call: CompileCall,
        surroundings: Surroundings,
        temporary: TemporaryDirs,
        other_facts: object,
    ) -> None:
        self._store = store
        self._call = call
        self._surroundings = surroundings
        self._temporary = temporary
        environment, settings = surroundings.environment, surroundings.settings
        variables = {name: environment.get(name) for name in _VARIABLES}
        variables.update(environment.read_by_compilers())
        parts = {
            keys.FLAGS: [temporary.hide(argument) for argument in (call.source, *call.flags)],
            keys.COMPILER: [call.compiler, other_facts],
            keys.COMPILE_MODE: [
                _FORMAT,
                _package_digest(),
                call.depfile and call.depfile.has_system_headers,
                environment.is_under_run,
                {name: str(it) for name, it in vars(settings).items() if name not in _NOT_IN_KEY},
            ],
            keys.PROJECT_DIRECTORY: records_directory(call, surroundings) and os.getcwd(),
        }
        # torch is left out, as the flags name its directory and the manifests list its headers.
        self._key = keys.make_key(call.source, "", variables, parts).digest

    def fetch(self) -> Compiled | None:
        """Return a result that is up to date, if there is one."""
        digests = FileHashes(self._store)
        files = Files(os.getcwd(), digests)
        reveal = self._temporary.reveal
        for entry in self._store.variants(_KIND, self._key):
            about = entry.about
            manifests = [Manifest(**stored).map_paths(reveal) for stored in about["manifests"]]
            if any(map(files.stale_reason, reversed(manifests))):  # the project's own files first
                continue
            if about["fingerprint"] != self._fingerprint(about["tools"]):
                continue
            self._store.mark_used(entry.path)
            digests.save()
            return Compiled(
                entry.payload,
                inputs=list(map(reveal, about["inputs"])),
                output=reveal(about["output"]),
                messages=about["messages"],
                repairs=about["repairs"],
                tools=about["tools"],
                manifests=manifests,
            )
        return None

    def put(self, compiled: Compiled) -> None:
        """Store a result, unless it must not be cached."""
        if compiled.manifests is None:
            return
        hide = self._temporary.hide
        manifests = [vars(manifest.map_paths(hide)) for manifest in compiled.manifests]
        about: dict[str, Any] = {
            "manifests": manifests,
            "fingerprint": self._fingerprint(compiled.tools),
            "inputs": list(map(hide, compiled.inputs)),
            "output": hide(compiled.output),
            "messages": compiled.messages,
            "repairs": compiled.repairs,
            "tools": compiled.tools,
        }
        variant = digest_of([manifests, about["fingerprint"]])[:16]
        self._store.put(_KIND, self._key, about, compiled.data, variant)

    def _fingerprint(self, tools: Sequence[str]) -> str:
        """Return a digest of the tools that planning would choose from now."""
        query = machine.ToolchainQuery(
            compilers=["c++", "g++", *tools, *map(os.path.basename, tools)],
            links=[],
            headers=[],
            framework=None,
            needs_nvcc=False,
            is_native=any(option.name.endswith("=native") for option in self._call.options),
        )
        environment, settings = self._surroundings.environment, self._surroundings.settings
        found = machine.toolchain_fingerprint(query, environment, settings)
        return digest_of([found, *map(self._version_behind_script, tools)])

    def _version_behind_script(self, path: str) -> str:
        """Ask a wrapper script for its version, since no file tells which compiler it starts."""
        try:
            with open(path, "rb") as file:
                if file.read(4) == b"\x7fELF":
                    return ""
        except OSError as error:
            return str(error)
        from .._process import run_capture  # slow to import

        return run_capture([path, "--version"], self._surroundings.environment).text


def _package_digest() -> str:
    """Return a digest of this package's code, which decides what a call is turned into."""
    sources = []
    for directory, subdirectories, names in os.walk(machine.PACKAGE_DIRECTORY):
        subdirectories[:] = sorted(name for name in subdirectories if name != "__pycache__")
        sources += [Path(directory, name) for name in sorted(names) if name.endswith(".py")]
    return digest_of(b"".join(path.read_bytes() for path in sources))
