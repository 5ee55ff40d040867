"""The JIT cache: finished libraries, found again without starting a compiler.

It has these kinds of entry in a `Store`:

- `libraries`: the files themselves, each in a directory that is named after its digest.
- `sources`: inline sources that a library's debug information names.
- `modules`: the requests that were built under each name, to say how a further one differs.
- `loads`: a `StoredBuild` for each build of a request, followed by the paths of its inputs.
- `witnesses`: each build's manifest, which has the digests of those inputs.
- `stamps`: the inputs' stat signature when they last matched the manifest. While the signature
  stays the same, no input has to be read.
"""

from __future__ import annotations

import marshal
import os
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from .._cache import permissions
from .._cache.keys import RULES_VERSION, TOOL_VARIABLES, load_key, load_variables
from .._cache.store import Entry, FileHashes, Store, digest_of, is_settled
from .._environment import Environment
from .._files import file_digest, write_atomically
from .._settings import SETTINGS_NOT_IN_JIT_KEY, Settings, variable_of
from .._version import __version__
from .architecture_list import runs_on, spelled_out, with_users_gpus
from .machine import (
    PACKAGE_DIRECTORY,
    Capability,
    ToolchainQuery,
    toolchain_fingerprint,
    visible_capabilities,
)
from .request import JitRequest

if TYPE_CHECKING:
    from .._cache.manifest import Manifest

_DIRECTORY_SEPARATOR = b"\0\0"
_MISSING_FILE = (0, 0, 0, 0)


class Facts(TypedDict):
    """What a result says of its library. These are the keys of a stored format."""

    archs: str
    python: str  # the SOABI of the Python that it is for
    cpu: str  # the CPU's description, if a flag such as -march=native ties the library to it
    diagnostics: Sequence[Sequence[Any]]  # the fields of each `Diagnostic`
    kernels: Sequence[Sequence[Any]]  # the fields of each `Kernel`, with its mangled name
    sources: Sequence[Sequence[Any]]  # each one's path, repairs and `at_own_standard`
    repairs: Sequence[str]
    names_sources: bool  # whether it names its inline sources' directory, for a debugger


class Found(NamedTuple):
    """A finished library."""

    library: Path
    facts: Facts
    is_cached: bool = True  # no source was compiled for it just now


class StoredBuild(TypedDict):
    """One build of a request. These are the keys of a stored format."""

    file: str  # the library's name
    digest: str  # of the library
    archs: str  # "" if it has no device code
    is_pinned: bool  # whether the caller's flags name architectures
    gpus: str  # the visible GPUs, if it was built for them; the flags may have ruled some out
    list: str | None  # the architectures that the user asked for, as they were typed
    is_portable: bool  # whether it was built for all of the framework's architectures
    tools: dict[str, str]  # the variables that chose a tool
    question: ToolchainQuery
    located: list[object] | None  # the toolchain fingerprint
    toolchain: list[str]  # the files and directories that an image with no compiler may lack
    by: str  # the versions of this package and of its cache's rules
    facts: Facts
    variant: str  # the key of its manifest and of its stat signature


class JitCache:
    """The builds of one request in one directory.

    Each is a variant of the request's key: for other architectures, other tools or other headers.
    """

    def __init__(
        self, directory: str, request: JitRequest, environment: Environment, settings: Settings
    ) -> None:
        self.store = Store(directory)
        self.request = request
        self._gpus = cache(partial(_capabilities, request, environment, self.store))
        self.environment = environment = with_users_gpus(environment, self._gpus)
        self.settings = settings
        self._settings_in_key = {
            name: value
            for name, value in vars(settings).items()
            if name not in SETTINGS_NOT_IN_JIT_KEY
        }
        arguments = [request.filename, request.options, request.sources, request.inline]
        arguments.append(self._settings_in_key)
        self.key = load_key(request.name, request.framework_id, arguments, environment, settings)
        requested = environment.arch_list(settings.archs)
        self._requested_archs = requested[0] if requested else None
        self._tool_variables = {}
        for name in (*TOOL_VARIABLES, "PYTORCH_NVCC"):
            value = environment.get(name)
            if value:
                self._tool_variables[name] = value

    @property
    def build_id(self) -> str:
        """Return a key that is the same for all processes that would make the same build."""
        return digest_of([self.key.digest, self._requested_archs, self._tool_variables])

    def library_path(self, digest: str) -> Path:
        """Return where the library with this digest is stored."""
        return _library_path(self.store, digest, self.request.filename)

    def keep_sources(self) -> str:
        """Write the inline sources where they last as long as the library, and return the place."""
        directory = self.store.directory / "sources" / self.key.digest[:24]
        try:
            self.store.prepare_directory(directory)
            self._write_sources(directory)
        except OSError:  # the cache is read-only or full
            directory = Path(permissions.private_directory(), directory.name)
            self._write_sources(directory)
        return str(directory)

    def _write_sources(self, directory: Path) -> None:
        for name, source in self.request.inline.items():
            write_atomically(directory / name, source.text.encode())
            self.store.mark_used(directory / name)

    def find(self, *, can_compile: bool = True) -> Found | None:
        """Return a library that is up to date, undamaged and fit for this machine's GPUs.

        Where no compiler is found, or `can_compile` is False, the tools that made it don't count.
        """
        for entry in self.store.variants("loads", self.key.digest):
            if self._mismatch(entry, can_compile=can_compile) is None:
                library = self.library_path(entry.about["digest"])
                self.store.mark_used(entry.path)
                self.store.mark_used(library)
                return Found(library, entry.about["facts"])
        return None

    def explain_miss(self, *, can_compile: bool) -> list[str]:
        """Return lines that say how the closest cached build differs from this request."""
        builds = self.store.variants("loads", self.key.digest)
        reasons = [self._mismatch(entry, can_compile=can_compile) for entry in builds]
        differences = list(dict.fromkeys(filter(None, reasons)))
        if not differences:
            wanted = self._description()
            others = self.store.variants("modules", digest_of(self.request.name))
            candidates = (_differences(entry.about, wanted) for entry in others)
            differences = min(filter(None, candidates), key=len, default=[])
        if not differences:
            return [f"the cache in {self.store.top} has no build of {self.request.name}"]
        return [f"the cached build differs: {difference}" for difference in differences]

    def _description(self) -> dict[str, str]:
        """Return each part of the key as text, by the name that the user knows it by."""
        request = self.request
        settings = {variable_of(name): value for name, value in self._settings_in_key.items()}
        parts = {
            "the framework": request.framework_id,
            "Python": f"{sys.implementation.cache_tag}{sys.abiflags}",
            "cuda-build-ext": f"{__version__} {RULES_VERSION}",
            "sources": request.sources,
            **{
                f"the hash of {name}": digest_of(each)[:12] for name, each in request.inline.items()
            },
            **request.options,
            **settings,
            **load_variables(self.environment),
        }
        return {name: _as_text(value) for name, value in parts.items()}

    def _mismatch(self, entry: Entry, *, can_compile: bool) -> str | None:
        """Say why a stored build of this request can't be used, or return None if it can."""
        build: StoredBuild = entry.about
        # A variable that is unset now is no mismatch: a runtime image has no use for it.
        for name, value in self._tool_variables.items():
            if build["tools"].get(name) != value:
                return f"{name} was {_as_text(build['tools'].get(name))}, and is {value}"
        if not self._has_architectures(build):
            gpus = ";".join(f"{major}.{minor}" for major, minor in self._gpus())
            wanted = gpus if self._follows_gpus else self._requested_archs
            return f"it is for {build['archs']}, and not for {wanted or 'all architectures'}"
        fingerprint = self._fingerprint(build["question"]) if can_compile else None
        if fingerprint is not None:
            if fingerprint != build["located"] or self._tool_variables != build["tools"]:
                return "other compilers built it"
        stale_reason = self._stale_reason(build, entry.payload, can_compile=fingerprint is not None)
        if stale_reason is not None:
            return stale_reason
        library = self.library_path(build["digest"])
        return None if _is_intact(library, build["digest"]) else f"{library} is gone or damaged"

    def put(
        self,
        digest: str,
        manifest: Manifest,
        facts: Facts,
        *,
        archs: str,
        is_portable: bool,
        is_pinned: bool = False,
        query: ToolchainQuery,
        toolchain_paths: list[str],
    ) -> None:
        """Record the build of the library that has this digest."""
        build = StoredBuild(
            file=self.request.filename,
            digest=digest,
            archs=archs,
            is_pinned=is_pinned,
            gpus=str(self._gpus()) if archs and self._follows_gpus else "",
            list=self._requested_archs,
            is_portable=is_portable,
            tools=self._tool_variables,
            question=query,
            located=self._fingerprint(query),
            toolchain=toolchain_paths,
            by=f"{__version__} {RULES_VERSION}",
            facts=facts,
            variant="",
        )
        variant = digest_of([build, vars(manifest)])[:16]
        build["variant"] = variant
        self.store.put("witnesses", variant, vars(manifest))
        self.store.put("loads", self.key.digest, build, _pack_paths(manifest), variant)
        name = digest_of(self.request.name)
        self.store.put("modules", name, self._description(), variant=self.key.digest[:16])

    def _fingerprint(self, query: ToolchainQuery) -> list[object] | None:
        return toolchain_fingerprint(query, self.environment, self.settings)

    def _has_architectures(self, build: StoredBuild) -> bool:
        """Return whether a build is for the architectures that the user named.

        If the user named none, or named `native`, it must run on every visible GPU.
        """
        if not build["archs"]:
            return True
        requested, is_pinned = self._requested_archs, build.get("is_pinned")
        if requested is not None and build["list"] != requested:
            # A build for pinned architectures may have all that another list asks for.
            named = spelled_out(requested) if is_pinned else None
            return bool(named and runs_on(build["archs"], [arch.capability for arch in named]))
        if not self._follows_gpus:
            return True
        if not self._gpus():
            return bool(build["is_portable"] or is_pinned)
        if build["list"] == requested and build.get("gpus") == str(self._gpus()):
            return True
        return bool(runs_on(build["archs"], self._gpus()))

    @property
    def _follows_gpus(self) -> bool:
        return self._requested_archs is None or "native" in self._requested_archs.lower()

    def _stale_reason(self, build: StoredBuild, paths: bytes, *, can_compile: bool) -> str | None:
        """Say which input has changed. While none has been touched, the last full check stands."""
        signature, is_reliable = _stat_signature(paths)
        signature_key = build["variant"] if can_compile else f"{build['variant']}-runtime"
        checked = self.store.get("stamps", signature_key)
        if checked is not None and checked.about == signature:
            return None
        manifest = self.store.get("witnesses", build["variant"])
        if manifest is None:
            return "the list of its inputs has been pruned"
        reason = self._changed_input(manifest.about, build, can_compile=can_compile)
        if reason is None and is_reliable:
            self.store.put("stamps", signature_key, signature)
        return reason

    def _changed_input(
        self, stored: Mapping[str, Any], build: StoredBuild, *, can_compile: bool
    ) -> str | None:
        """Say which input lacks the contents that a build's manifest lists, if any does."""
        from .._cache.manifest import Files, Manifest

        manifest = Manifest(**stored)
        if not can_compile:
            toolchain = tuple(build["toolchain"])
            manifest = manifest.map_paths(
                lambda path: path if _matters_at_run_time(path, toolchain) else None
            )
        hashes = FileHashes(self.store)
        stale_reason = Files(os.sep, hashes).stale_reason(manifest)
        hashes.save()
        return stale_reason


class CachedModule(NamedTuple):
    """The libraries that a cache has under one name."""

    name: str
    builds: int
    size: int  # bytes
    archs: list[str]  # each distinct list


def cached_modules(store: Store) -> list[CachedModule]:
    """List the JIT modules in a cache, by name."""
    libraries: dict[str, dict[Path, str]] = {}  # each one's architectures, by name and path
    for entry in store.entries("loads"):
        build: StoredBuild = entry.about
        library = _library_path(store, build["digest"], build["file"])
        if library.is_file():
            libraries.setdefault(build["file"].removesuffix(".so"), {})[library] = build["archs"]
    modules = []
    for name, archs in sorted(libraries.items()):
        size = sum(library.stat().st_size for library in archs)
        modules.append(CachedModule(name, len(archs), size, sorted(set(archs.values()) - {""})))
    return modules


def _library_path(store: Store, digest: str, filename: str) -> Path:
    return store.directory / "libraries" / digest[:24] / filename


def _as_text(value: object) -> str:
    if isinstance(value, (list, tuple)):
        value = " ".join(value) or None
    return "not set" if value is None else str(value)


def _differences(built: Mapping[str, str], wanted: Mapping[str, str]) -> list[str]:
    """Compare the descriptions of two requests."""
    differences = []
    for name in {**built, **wanted}:
        before, now = built.get(name, _as_text(None)), wanted.get(name, _as_text(None))
        if before != now:
            differences.append(f"{name} was {before}, and is {now}")
    return differences


def _capabilities(request: JitRequest, environment: Environment, store: Store) -> list[Capability]:
    """List the compute capabilities of the visible GPUs, each once."""
    if request.known_gpus is not None:
        return sorted({gpu.arch.capability for gpu in request.known_gpus})
    return sorted(set(visible_capabilities(environment, store)))


def _matters_at_run_time(path: str, toolchain: tuple[str, ...]) -> bool:
    """Return whether an input must be unchanged even in an image that can't compile.

    Such an image may lack the toolchain's files. Its shared libraries and its copy of this package
    may differ too.
    """
    if path.startswith(toolchain) and not os.path.exists(path):
        return False
    is_shared_library = re.search(r"\.so(?:\.\d+)*$", path) is not None
    return not (is_shared_library or path.startswith(f"{PACKAGE_DIRECTORY}/"))


def _pack_paths(manifest: Manifest) -> bytes:
    """Return a manifest's paths for `_stat_signature`: each directory, then its files' names."""
    # A directory's own times change when a file that had to be absent is added to it.
    names = {directory: [os.curdir] for directory in manifest.absent}
    for path in {**manifest.contents, **manifest.is_file}:
        directory, name = os.path.split(path)
        names.setdefault(directory, []).append(name)
    groups = ("\0".join([directory, *names[directory]]) for directory in names)
    return _DIRECTORY_SEPARATOR.join(map(os.fsencode, groups))


def _stat_signature(paths: bytes) -> tuple[str, bool]:
    """Return a digest of the files' inodes, sizes and times, and whether it is reliable.

    It isn't reliable while a file is so new that a further edit could leave its times as they are.
    """
    numbers: list[int] = []
    for group in paths.split(_DIRECTORY_SEPARATOR):
        directory, *names = group.split(b"\0")
        try:
            # The kernel resolves a path one directory at a time. Doing that again for every file
            # would take most of a warm load's time.
            descriptor = os.open(directory, os.O_PATH)
        except OSError:
            numbers += _MISSING_FILE
            continue
        for name in names:
            try:
                status = os.stat(name, dir_fd=descriptor)
                numbers += (status.st_ctime_ns, status.st_ino, status.st_size, status.st_mtime_ns)
            except OSError:
                numbers += _MISSING_FILE
        os.close(descriptor)
    newest_ctime = max(numbers[::4])
    return digest_of(marshal.dumps(numbers, 2)), is_settled(newest_ctime)


def _is_intact(library: Path, digest: str) -> bool:
    """Return whether a library has its digest. Loading a truncated one would kill the process."""
    try:
        return file_digest(library) == digest
    except OSError:
        return False
