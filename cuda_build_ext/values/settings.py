"""Each setting, declared once. Every source of settings is read through this table."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from .errors import SettingError
from .release import Release

VARIABLE_PREFIX = "CUDA_BUILD_EXT_"
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def _switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in _TRUE + _FALSE:
        raise SettingError(f"{value!r} is not true or false")
    return text in _TRUE


def _path(value: object) -> str:
    if not isinstance(value, str) and not hasattr(value, "__fspath__"):
        raise SettingError(f"{value!r} is not a path")
    return str(value)


def _release(value: object) -> Release:
    return Release.parse(str(value))


def parse_size(value: object) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    if found is None:
        raise SettingError(f"{value!r} is not a size such as 500M or 10G")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


def _setting(default: object, parse: Callable[[object], object], description: str) -> Any:
    return field(default=default, metadata={"parse": parse, "description": description})


@dataclass(frozen=True)
class Settings:
    cache: bool = _setting(True, _switch, "Reuse objects and libraries from earlier builds.")
    cache_dir: str | None = _setting(None, _path, "Where the cache is kept.")
    cache_size: int = _setting(5 * 1024**3, parse_size, "The most that the cache may hold.")
    fast: bool = _setting(True, _switch, "Use the fast compile path.")
    verify: bool = _setting(False, _switch, "Compile both ways and compare the machine code.")
    strict: bool = _setting(False, _switch, "Fail on a minor CUDA mismatch or a dropped target.")
    min_cuda: Release | None = _setting(None, _release, "The oldest toolkit that may be used.")
    verbose: bool = _setting(False, _switch, "Print commands, and why each file is rebuilt.")

    def updated(self, values: Mapping[str, object], place: Callable[[str], str]) -> Settings:
        """Apply `values`. `place` names where a key was written, for an error."""
        parsers = {each.name: each.metadata["parse"] for each in fields(self)}
        changes = {}
        for key, value in values.items():
            name = key.lower().replace("-", "_")
            if name not in parsers:
                raise unknown_key(place(key), key, setting_names())
            try:
                changes[name] = parsers[name](value)
            except SettingError as error:
                raise SettingError(f"{place(key)}: {error.summary}") from None
        return replace(self, **changes)


def setting_names() -> list[str]:
    return [each.name.replace("_", "-") for each in fields(Settings)]


def unknown_key(place: str, key: str, known: Iterable[str]) -> SettingError:
    known = list(known)
    close = difflib.get_close_matches(key.lower().replace("_", "-"), known, n=1)
    fix = f"did you mean {close[0]}?" if close else f"use one of: {', '.join(known)}"
    return SettingError(f"{place} is not a setting", fix=fix)
