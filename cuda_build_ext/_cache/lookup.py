"""Make the cache key of a compile or a link, and fetch or store its result under that key."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from .._environment import Environment
from .._isolation import isolated_root
from .._plan.commands import (
    CompileCommand,
    ExtensionPlan,
    flags_without_threads,
    needs_wrapper_source,
)
from .._toolchain.flags import Option, Trait, first_with
from .._toolchain.locations import find_executables
from .._toolchain.resources import cpu_identity
from .._toolchain.toolkits import Toolkit
from .._toolchain.torch_install import Framework
from . import keys
from .keys import Key
from .manifest import Files, Manifest, UncacheableError
from .store import FileHashes, Store, digest_of

_TOOLKIT_PLACEHOLDER = "\0toolkit/"
_ISOLATED_PLACEHOLDER = "\0isolated/"
_EXTENSION_NAME = re.compile(r"-DTORCH_EXTENSION_NAME=\w+")
_FLAG_BEFORE_PATH = re.compile(r"^(?:-l:?|:|-[ILTRYB]|-isystem|-iquote|-idirafter)")


@dataclass(frozen=True)
class CommandKeys:
    """Makes the keys of one build. Raises `UncacheableError` for a flag that can't be tracked."""

    files: Files
    framework: Framework | None
    environment: Environment

    def for_compile(self, command: CompileCommand, extension: str, mode: str) -> Key:
        """Return the key of a source's object. `mode` says which way it is compiled."""
        flags = [*command.verbatim_flags, *flags_without_threads(command)]
        root, toolkit = self.files.root, command.toolkit
        has_debug_info = first_with(Trait.DEBUG_INFO, command.options) is not None
        records_directory = has_debug_info or needs_wrapper_source(command, root)
        parts = {
            **_flag_parts(flags, command.options, toolkit),
            keys.SOURCE: command.source,
            keys.PROJECT_DIRECTORY: root if records_directory else False,
            keys.COMPILE_MODE: mode,
            keys.COMPILER: _directory_set(command.compiler.include_dirs, toolkit),
        }
        executables = list(command.compiler.executables)
        if toolkit:
            executables += toolkit.executables
        executables += self._chosen_by_flags(command.options, "as", "cc1", "cc1plus")
        inputs = {
            keys.SOURCE: [command.source],
            keys.NAMED_FILES: [*command.depends, *self._named_files(flags)],
            keys.COMPILER: executables,
        }
        return self._key(f"{extension} {command.source}", parts, inputs)

    def for_prefix(self, command: CompileCommand, key: Key, prefix: bytes) -> Key:
        """Return the key of a source's preprocessed includes, given the key of its object.

        It has no placeholders, as the output holds real paths. Extensions of any name share it.
        """
        flags = [
            "-DTORCH_EXTENSION_NAME" if _EXTENSION_NAME.fullmatch(flag) else flag
            for flag in flags_without_threads(command)
        ]
        named = [path for path in key.files if path != command.source]
        real = [command.executable, *command.verbatim_flags, *flags, *named]
        parts = {
            keys.FLAGS: digest_of([real, self.environment.read_by_compilers()]),
            keys.SOURCE: digest_of([command.source, digest_of(prefix)]),
        }
        # The preprocessor records its directory for -g, and never hears of nvcc's -lineinfo.
        debug_flags = [each.name for each in command.options if Trait.DEBUG_INFO in each.traits]
        if debug_flags and all(flag.endswith("info") for flag in debug_flags):
            parts[keys.PROJECT_DIRECTORY] = ""
        return Key(f"includes of {command.source}", {**key.parts, **parts}, {})

    def for_link(self, extension: ExtensionPlan, objects: Sequence[str]) -> Key:
        """Return the key of the binary that is linked from `objects`."""
        link, toolkit = extension.link, extension.toolkit
        flags = [*link.leading_flags, "", *link.trailing_flags, "", *(link.device_link_flags or ())]
        parts = _flag_parts(flags, link.options, toolkit)
        object_digests = [self.files.digest(path) for path in objects]
        parts[keys.OBJECTS] = [*object_digests, *_embedded_facts(extension)]
        parts[keys.LINKER] = _directory_set(link.linker.library_dirs, toolkit)
        executables = list(link.linker.executables)
        if toolkit and link.device_link_flags:
            executables += toolkit.executables
        executables += self._chosen_by_flags(link.options, "ld", "collect2")
        inputs = {keys.NAMED_FILES: self._named_files(flags), keys.LINKER: executables}
        return self._key(extension.name, parts, inputs)

    def _key(self, name: str, parts: dict[str, object], inputs: Mapping[str, list[str]]) -> Key:
        """Make a key. `inputs` lists the files whose contents join each part."""
        digests: dict[str, str] = {}
        for part, paths in inputs.items():
            digests |= {path: self.files.digest(path) or "" for path in paths}
            parts[part] = [parts.get(part), *(digests[path] for path in paths)]
        framework = f"{self.framework.version} {self.framework.revision}" if self.framework else ""
        variables = {
            variable: with_placeholders(value, None)
            for variable, value in self.environment.read_by_compilers().items()
        }
        return keys.make_key(name, framework, variables, parts)._replace(files=digests)

    def _named_files(self, flags: Iterable[str]) -> list[str]:
        """List the files that these flags may name: a version script, a plugin, an extra object."""
        return self._existing(possible_paths(flags))

    def _chosen_by_flags(self, options: Sequence[Option], *names: str) -> list[str]:
        """List the files that `-B` and `-fuse-ld` can put in the place of these executables."""
        linkers = [
            option.name.replace("-fuse-ld=", "ld.")
            for option in options
            if "-fuse-ld=" in option.name
        ]
        paths = []
        for linker in linkers:
            paths += find_executables(linker, self.environment)[:1]
        for option in options:
            if option.name == "-B":
                paths += [f"{option.value}/{name}" for name in (*names, *linkers, "specs")]
        return self._existing(paths)

    def _existing(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if os.path.isfile(self.files.absolute(path))]


def _embedded_facts(extension: ExtensionPlan) -> list[object]:
    """Return what decides the code that we add to a binary: its record, and its module's name."""
    if extension.record is None:
        return [None, None]
    record = [extension.record.to_comment(), extension.repairs]
    if not extension.is_module:
        return [record, False]
    return [record, [extension.name, sys.implementation.cache_tag, sys.abiflags]]


def possible_paths(flags: Iterable[str]) -> list[str]:
    """List every piece of these flags that could name a file, directory or library."""
    pieces = []
    for flag in flags:
        for item in (flag, *flag.split(",")):
            pieces += [item, item.partition("=")[2], *re.split("[= ]", item)]
    paths = dict.fromkeys(_FLAG_BEFORE_PATH.sub("", piece) for piece in pieces)
    return [path for path in paths if path and not path.startswith("-")]


def _directory_set(directories: Iterable[str], toolkit: Toolkit | None) -> list[str]:
    """Return a compiler's own directories, which tell two copies of it apart."""
    return sorted({with_placeholders(directory, toolkit) for directory in directories})


def _flag_parts(
    flags: Sequence[str], options: Sequence[Option], toolkit: Toolkit | None
) -> dict[str, object]:
    """Return the parts of a key that follow from a command's flags, which parse as `options`."""
    untracked = first_with(Trait.UNTRACKED, options)
    if untracked:
        raise UncacheableError(f"it has the flag {untracked}")
    is_native = any(option.name.endswith("=native") for option in options)
    return {
        keys.FLAGS: [with_placeholders(flag, toolkit) for flag in flags],
        keys.CPU: cpu_identity() if is_native else False,
    }


def with_placeholders(text: str, toolkit: Toolkit | None) -> str:
    """Replace the directories of the toolkit and of an isolated build in a path or flag.

    An isolated build installs its requirements in a new directory each time, and should still hit.
    """
    if toolkit is not None and toolkit.root != "/usr":
        for flag in ("", "-I", "-L"):
            prefix = f"{flag}{toolkit.root}/"
            if text.startswith(prefix):
                return flag + _TOOLKIT_PLACEHOLDER + text.removeprefix(prefix)
    root = isolated_root()
    return text.replace(f"{root}/", _ISOLATED_PLACEHOLDER) if root else text


def without_placeholders(text: str, toolkit: Toolkit | None) -> str:
    """Undo `with_placeholders`. Outside an isolated build, its paths lead to no file."""
    text = text.replace(_ISOLATED_PLACEHOLDER, f"{isolated_root() or os.devnull}/")
    return text.replace(_TOOLKIT_PLACEHOLDER, f"{toolkit.root}/") if toolkit else text


class CachedResult(NamedTuple):
    """What a step made, and from which inputs."""

    payload: bytes
    output: str  # what the compiler printed
    manifests: list[Manifest]


class Miss(NamedTuple):
    """Why a result must be made."""

    reason: str


class CacheLookup:
    """The results in a store, as a build in `root` sees them."""

    def __init__(self, store: Store, root: str) -> None:
        self.store = store
        self.digests = FileHashes(store)
        self.files = Files(root, self.digests)
        self._checked: dict[tuple[str, Toolkit | None], Manifest | Miss] = {}

    def fetch(self, kind: str, key: Key, toolkit: Toolkit | None) -> CachedResult | Miss:
        """Return a variant of the cached result that is up to date, or say why none is."""
        misses = []
        for entry in self.store.variants(kind, key.digest):
            # The stored format calls the result's own manifest "witness".
            checked = [self._check(entry.about["witness"], toolkit)]
            checked += [self._check_common(digest, toolkit) for digest in entry.about["common"]]
            manifests = [result for result in checked if isinstance(result, Manifest)]
            misses += [result for result in checked if isinstance(result, Miss)]
            if len(manifests) == len(checked):
                self.store.mark_used(entry.path)
                return CachedResult(entry.payload, entry.about["output"], manifests)
        return misses[0] if misses else Miss(self._what_changed(key))

    def _check(self, stored: dict[str, Any], toolkit: Toolkit | None) -> Manifest | Miss:
        """Return a stored manifest with real paths, or a miss if it is out of date."""
        manifest = Manifest(**stored).map_paths(partial(without_placeholders, toolkit=toolkit))
        stale_reason = self.files.stale_reason(manifest)
        return Miss(stale_reason) if stale_reason else manifest

    def _check_common(self, digest: str, toolkit: Toolkit | None) -> Manifest | Miss:
        """Check a manifest of installed headers, once for all the sources that share it."""
        if (digest, toolkit) not in self._checked:
            entry = self.store.get("headers", digest)
            result = self._check(entry.about, toolkit) if entry else Miss("it is not in the cache")
            self._checked[digest, toolkit] = result
        return self._checked[digest, toolkit]

    def put(self, kind: str, key: Key, toolkit: Toolkit | None, result: CachedResult) -> None:
        """Store a result with its last manifest. The others become entries that results share."""
        relocate = partial(with_placeholders, toolkit=toolkit)
        *common, own = (vars(manifest.map_paths(relocate)) for manifest in result.manifests)
        digests = list(map(digest_of, common))
        for digest, stored in zip(digests, common, strict=True):
            self.store.put("headers", digest, stored)
        about = {"witness": own, "common": digests, "output": result.output}
        variant = digest_of([own, digests])[:16]
        self.store.put(kind, key.digest, about, result.payload, variant)
        self.store.put("latest", digest_of(key.name), dict(key.parts))

    def _what_changed(self, key: Key) -> str:
        """Name the parts in which a key differs from the last one stored under its name."""
        latest = self.store.get("latest", digest_of(key.name))
        before: dict[str, Any] = latest.about if latest else dict(key.parts)
        changed = [part for part, value in key.parts.items() if before.get(part) != value]
        return f"{' and '.join(changed)} changed" if changed else "it is not in the cache"
