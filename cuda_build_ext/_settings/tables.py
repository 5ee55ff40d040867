"""Parse tables of keys, such as `[tool.cuda-build-ext]`, into dataclasses that declare them.

Each field of such a dataclass is made by `key`, and has a `Kind` that parses its values.
"""

from __future__ import annotations

import difflib
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, fields
from functools import partial
from typing import Any, NamedTuple

from .._errors import SettingError
from .._version import Version

_TOOL = "cuda-build-ext"
TABLE_PLACE = f"pyproject.toml: tool.{_TOOL}"  # how errors name our table
EXTENSIONS_KEY = "extensions"


class Kind(NamedTuple):
    """The type of a key: its name in the manual, its JSON schema and its parser."""

    label: str
    schema: Mapping[str, object]
    parse: Callable[[object], object]


def key(default: object, kind: Kind, description: str, role: str = "") -> Any:
    """Declare a dataclass field as a key of its table. The manual prints `description`."""
    return field(default=default, metadata={"kind": kind, "description": description, "role": role})


def key_names(table: type) -> list[str]:
    """Return the keys of a dataclass as TOML spells them, with hyphens."""
    return [column.name.replace("_", "-") for column in fields(table)]


def project_table(project: str) -> Mapping[str, Any]:
    """Read `[tool.cuda-build-ext]` of the project in this directory. A missing table is empty."""
    from .. import _toml  # not at the top: a warm JIT load reads no project, and has 50 ms

    path = os.path.join(project, "pyproject.toml")
    try:
        with open(path, encoding="utf-8") as file:
            # Floats stay text, because as a number the version 3.10 would be 3.1.
            document = _toml.loads(file.read(), parse_float=str)
    except FileNotFoundError:
        return {}
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8 text", fix="save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise SettingError(f"{path} can't be read: {error}") from None
    tools = document.get("tool")
    if not isinstance(tools, dict):
        return {}
    for name in tools:
        if name != _TOOL and name.lower().replace("_", "-") == _TOOL:
            raise unknown_key(f"pyproject.toml: tool.{name}", name, [_TOOL])
    table = tools.get(_TOOL, {})
    if not isinstance(table, dict):
        raise SettingError(f"{TABLE_PLACE} must be a table")
    return table


def read_table(
    table: type, values: Mapping[str, object], place: Callable[[str], str]
) -> dict[str, Any]:
    """Parse `values` into keyword arguments for the dataclass `table`.

    `place(key)` tells an error where a key was written.
    """
    kinds = {column.name: column.metadata["kind"] for column in fields(table)}
    parsed = {}
    for written, value in values.items():
        name = written.lower().replace("-", "_")
        if name not in kinds:
            raise unknown_key(place(written), written, key_names(table))
        if name in parsed:
            raise SettingError(f"{place(written)} is set twice, in two spellings")
        try:
            parsed[name] = kinds[name].parse(value)
        except SettingError as error:
            raise SettingError(f"{place(written)}: {error.summary}", fix=error.fix) from None
    return parsed


def unknown_key(place: str, written: str, known: Iterable[str]) -> SettingError:
    """Make the error for a key that doesn't exist, suggesting the closest that does."""
    known = list(known)
    close = difflib.get_close_matches(written.lower().replace("_", "-"), known, n=1, cutoff=0.5)
    fix = f"did you mean {close[0]}?" if close else f"use one of: {', '.join(known)}"
    return SettingError(f"{place} is not a setting", fix=fix)


def _parse_switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("0", "false", "no", "off"):
        return False
    raise SettingError(f"{value!r} is not true or false")


def parse_size(value: object) -> int:
    """Parse a size such as `500M` into bytes."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    if found is None:
        raise SettingError(f"{value!r} is not a size such as 500M or 10G")
    number, unit = found.groups()
    power = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}[unit]
    return int(float(number) * 1024.0**power)


def _parse_seconds(value: object) -> float:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?s?", str(value).strip(), re.ASCII)
    if found is None or not float(found[1]):
        raise SettingError(f"{value!r} is not a number of seconds, above 0 and below a million")
    return float(found[1])


def one_of(*words: str) -> Kind:
    """Return the type of a key whose value is one of these words."""

    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in words:
            raise SettingError(f"{value!r} is not {' or '.join(words)}")
        return word

    return Kind(" or ".join(f"`{word}`" for word in words), {"enum": list(words)}, parse)


def _parse_text(value: object) -> str:
    if not isinstance(value, (str, os.PathLike)) or not str(value).strip():
        raise SettingError(f"{value!r} is not text", fix="write it in quotes")
    return str(value).strip()


def _parse_texts(value: object) -> tuple[str, ...]:
    """Parse a list of strings. A single string stands for a list of one."""
    if isinstance(value, Mapping):
        raise SettingError("this is a table, where a list is needed", fix='write ["…", "…"]')
    is_collection = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    items: Any = value if is_collection else [value]
    return tuple(_parse_text(item) for item in items)


def _parse_flags(value: object) -> tuple[str, ...]:
    """Parse flags. One string is split as a shell would split it, and a list's items stay whole."""
    if isinstance(value, (list, tuple)):
        return _parse_texts([str(item) if type(item) is int else item for item in value])
    try:
        return tuple(shlex.split(_parse_text(value)))
    except ValueError as error:
        raise SettingError(f"{value!r} can't be split into flags: {error}") from None


def _parse_defines(value: object) -> tuple[str, ...]:
    """Parse a list or a table of macros into `NAME` and `NAME=value` strings."""
    if isinstance(value, Mapping):
        value = [_define_from_table(name, item) for name, item in value.items()]
    defines = tuple(item.removeprefix("-D") for item in _parse_texts(value))
    for define in defines:
        if not re.match(r"[A-Za-z_]\w*(?:\([^)]*\))?(?:=|$)", define):
            raise SettingError(f"{define!r} is not NAME or NAME=value")
    return defines


def _define_from_table(name: str, value: object) -> str:
    if isinstance(value, (list, Mapping)):
        raise SettingError(f"{name} must be text, a number, true or false")
    if isinstance(value, bool):
        value = int(value)
    return f"{name}={value}"


def _parse_archs(value: object) -> str:
    """Check a list of architectures, and return it as one string."""
    # Not at the top: it is slow to import, and a warm JIT load seldom needs it.
    from .._toolchain.architectures import ArchList

    text = ";".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
    ArchList.parse(text)
    return text


def _parse_by_source(
    parse: Callable[[object], object], example: str, value: object
) -> tuple[tuple[str, object], ...]:
    """Parse a table whose keys are globs for sources."""
    if not isinstance(value, Mapping) or any(isinstance(item, Mapping) for item in value.values()):
        raise SettingError("this must be a table", fix=f'write {{ "csrc/hopper.cu" = {example} }}')
    return tuple((_parse_text(pattern), parse(item)) for pattern, item in value.items())


def _parse_constraint(value: object) -> str:
    """Check a constraint on architectures, and return it as one string."""
    from .._toolchain.supported_archs import SupportedArchs  # not at the top, as above

    text = ";".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
    SupportedArchs.parse(text)
    return text


def _parse_supported_archs(value: object) -> tuple[tuple[str, object], ...]:
    """Parse a table of constraints. One for the whole extension gets the empty glob."""
    if isinstance(value, Mapping):
        return _parse_by_source(_parse_constraint, '"9.0a"', value)
    return (("", _parse_constraint(value)),)


def _parse_version(value: object) -> Version:
    return Version.parse(str(value))


def _parse_switch_or_version(value: object) -> bool | Version:
    return _parse_version(value) if "." in str(value) else _parse_switch(value)


def _list_schema(*other_types: str) -> dict[str, object]:
    """Return the JSON schema of a list, which may also be written as one string."""
    return {"type": ["string", "array", *other_types], "items": {"type": ["string", "number"]}}


SWITCH = Kind("true or false", {"type": "boolean"}, _parse_switch)
SIZE = Kind("size", {"type": ["string", "integer"]}, parse_size)
SECONDS = Kind("number", {"type": ["string", "number"]}, _parse_seconds)
TEXT = Kind("text", {"type": "string"}, _parse_text)
TEXTS = Kind("list", _list_schema(), _parse_texts)
FLAGS = Kind("list", _list_schema(), _parse_flags)
DEFINES = Kind("list or table", _list_schema("object"), _parse_defines)
ARCHS = Kind("architectures", _list_schema("number"), _parse_archs)
ARCHS_BY_SOURCE = Kind(
    "table",
    {"type": "object", "additionalProperties": ARCHS.schema},
    partial(_parse_by_source, _parse_archs, '"9.0a"'),
)
FLAGS_BY_SOURCE = Kind(
    "table",
    {"type": "object", "additionalProperties": FLAGS.schema},
    partial(_parse_by_source, _parse_flags, '["-O1"]'),
)
SUPPORTED_ARCHS = Kind(
    "constraint, or table",
    {**_list_schema("number", "object"), "additionalProperties": ARCHS.schema},
    _parse_supported_archs,
)
VERSION = Kind("version", {"type": ["string", "number"]}, _parse_version)
SWITCH_OR_VERSION = Kind(
    "true, or a version", {"type": ["boolean", "string", "number"]}, _parse_switch_or_version
)
