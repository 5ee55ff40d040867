"""The part of a cache key that is known before a step runs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .._model.plan import CompileCommand, ExtensionPlan
from .._model.toolchain import Framework, Toolkit
from .._plan.flags import flags_without_threads, needs_wrapper_source
from .._probe.resources import cpu_identity
from .include_scan import UncacheableError
from .manifest import Files
from .store import digest_of

# These record the project's folder in their output.
_DEBUG_INFO = re.compile(r"-g(?!0$|encode)\S*|-G|--?(?:device-)?debug|--?(?:generate-)?line-?info")
# These write further files, or read files that no depfile lists.
_UNCACHEABLE = re.compile(
    r"@.*|--?(?:optf|options-file|keep|save-temps|time|coverage|sysroot|isysroot|specs|Map|iprefix"
    r"|include-pch|gsplit-dwarf|M[FDMTQ]?D?)(?:[= ].*)?|--keep-dir.*|-B.*"
    r"|-f(?:profile|auto-profile|test-coverage|branch-prob|dump|stack-usage|time-trace|modules).*"
    r"|.*__(?:DATE|TIME|TIMESTAMP)__.*"
)
_HARMLESS = re.compile(r"-B(?:static|dynamic|symbolic.*|/.*/compiler_compat)")


@dataclass(frozen=True)
class Key:
    """`parts` are kept apart so that verbose output can say which of them changed."""

    name: str
    parts: Mapping[str, str]
    files: Mapping[str, str]  # the digests of those whose contents are in `parts`

    @property
    def digest(self) -> str:
        return digest_of(dict(self.parts))


def untracked_flag(flags: Iterable[str]) -> str | None:
    untracked = filter(_UNCACHEABLE.fullmatch, _words(flags))
    return next((word for word in untracked if not _HARMLESS.fullmatch(word)), None)


def has_debug_info(compile: CompileCommand) -> bool:
    return any(_DEBUG_INFO.fullmatch(word) for word in _words(compile.flags))


def _programs(compile: CompileCommand) -> tuple[str, ...]:
    return (*compile.compiler.programs, *(compile.toolkit.programs if compile.toolkit else ()))


@dataclass(frozen=True)
class KeyMaker:
    files: Files
    framework: Framework | None
    variables: Mapping[str, str]

    def for_compile(self, compile: CompileCommand, spec: str, way: str) -> Key:
        flags = [*compile.verbatim_flags, *flags_without_threads(compile)]
        is_placed = has_debug_info(compile) or needs_wrapper_source(compile, self.files.root)
        named = (*compile.depends, *self._named_files(flags))
        parts = {
            **self._common(flags, compile.toolkit),
            "the source": digest_of([compile.source, self.files.digest(compile.source)]),
            "a file named in flags or depends": digest_of(
                [self.files.digest(each) for each in named]
            ),
            "the compiler": self._identity(_programs(compile)),
            "the project's folder, which debug information records": self.files.root * is_placed,
            "the way of compiling": way,
        }
        files = self._digests((compile.source, *named, *_programs(compile)))
        return Key(f"{spec} {compile.source}", parts, files)

    def for_link(self, extension: ExtensionPlan, objects: Sequence[str]) -> Key:
        link = extension.link
        flags = [*link.leading_flags, "", *link.trailing_flags, "", *(link.device_link_flags or ())]
        named = self._named_files(flags)
        device_linker = (
            extension.toolkit.programs if extension.toolkit and link.device_link_flags else ()
        )
        parts = {
            **self._common(flags, extension.toolkit),
            "an object": digest_of([self.files.digest(each) for each in (*objects, *named)]),
            "the linker": self._identity((*link.linker.programs, *device_linker)),
        }
        return Key(extension.name, parts, self._digests(named))

    def _common(self, flags: Sequence[str], toolkit: Toolkit | None) -> dict[str, str]:
        if word := untracked_flag(flags):
            raise UncacheableError(f"it has the flag {word}")
        is_native = any(flag.endswith("=native") or "=native," in flag for flag in flags)
        framework = self.framework
        return {
            "the flags or targets": digest_of([portable(flag, toolkit) for flag in flags]),
            "the framework": f"{framework.version} {framework.revision}" if framework else "",
            "the environment": digest_of(dict(self.variables)),
            "the CPU": digest_of(cpu_identity()) if is_native else "",
        }

    def _digests(self, paths: Iterable[str]) -> dict[str, str]:
        return {path: self.files.digest(path) or "" for path in paths}

    def _identity(self, programs: Iterable[str]) -> str:
        return digest_of([self.files.digest(path) for path in programs])

    def _named_files(self, flags: Iterable[str]) -> tuple[str, ...]:
        """Whatever could be a file's name: a version script, a plugin, an extra object."""
        pieces = (piece for flag in flags for piece in (flag, *re.split(r"[=,]|^-T", flag)))
        named = (each for each in dict.fromkeys(pieces) if each and not each.startswith("-"))
        return tuple(each for each in named if os.path.isfile(self.files.full(each)))


_TOOLKIT = "\0toolkit/"


def portable(text: str, toolkit: Toolkit | None) -> str:
    """Without the toolkit's folder: an isolated build installs it somewhere new each time."""
    if toolkit is None or toolkit.root == "/usr":
        return text
    for flag in ("", "-I", "-L"):
        if text.startswith(prefix := f"{flag}{toolkit.root}/"):
            return flag + _TOOLKIT + text[len(prefix) :]
    return text


def local(text: str, toolkit: Toolkit | None) -> str:
    """Undo `portable`."""
    return text.replace(_TOOLKIT, f"{toolkit.root}/") if toolkit else text


def _words(flags: Iterable[str]) -> Iterable[str]:
    """Each flag, or each one that it passes on to another tool."""
    for flag in flags:
        if flag.startswith(("-D", "-I", "-L")):
            yield flag
        else:
            passed_on = re.sub(r"^(?:-X\w+|--\w+-options)=", "", flag)
            yield from (word.strip("'\"") for word in re.split(r"[, ]", passed_on))
