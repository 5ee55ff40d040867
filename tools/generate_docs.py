"""Write the settings page and the JSON schema into the folder that is the one argument."""

from __future__ import annotations

import json
import sys
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from cuda_build_ext._config.declared import CpuVariant, DeclaredExtension
from cuda_build_ext._config.settings import Settings
from cuda_build_ext._config.tables import SIZE

_PAGE = """\
# Settings

<!-- Generated: python tools/generate_docs.py docs -->

A setting can be given in these places. The first that has it counts.

1. The environment: `CUDA_BUILD_EXT_CACHE_DIR=/data/cache`
2. The installer's command line, under [the backend](backend.md): `-C cache-dir=/data/cache`
3. `BuildExtension.with_options(cache_dir="/data/cache")`
4. `pyproject.toml`: `cache-dir = "/data/cache"` under `[tool.cuda-build-ext]`

[schema.json](schema.json) is the JSON schema of that table. Where a list is expected, one string
stands for a list of one, and one string of flags is split as a shell would split it. A number is
read as it was typed, so `3.10` is not 3.1.

## `[tool.cuda-build-ext]`

{}
## `[[tool.cuda-build-ext.extensions]]`

Only the backend reads these. Paths are relative to `pyproject.toml`.

{}
### `cpu`

{}"""


def page() -> str:
    return _PAGE.format(*map(_table, (Settings, DeclaredExtension, CpuVariant)))


def schema() -> dict[str, Any]:
    top = _object(Settings)
    extension = {"$ref": "#/$defs/extension"}
    top["properties"]["extensions"] = {"oneOf": [{"type": "array", "items": extension}, extension]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "tool.cuda-build-ext",
        **top,
        "$defs": {
            "extension": {**_object(DeclaredExtension), "required": ["name", "sources"]},
            "cpu": {**_object(CpuVariant), "required": ["sources"]},
        },
    }


def files() -> dict[str, str]:
    return {"settings.md": page(), "schema.json": json.dumps(schema(), indent=2) + "\n"}


def _name(field: Field[Any]) -> str:
    return field.name.replace("_", "-")


def _object(table: type) -> dict[str, Any]:
    properties = {
        _name(each): {"description": each.metadata["description"], **each.metadata["kind"].schema}
        for each in fields(table)
    }
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _table(table: type) -> str:
    rows = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    for each in fields(table):
        kind, value = each.metadata["kind"], each.default
        default = str(value).lower() if isinstance(value, bool) else ""
        if kind is SIZE and isinstance(value, int):
            default = f"{value // 1024**3}G"
        rows.append(
            f"| `{_name(each)}` | {kind.label} | {default} | {each.metadata['description']} |"
        )
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    for name, text in files().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
