"""The one reader of `os.environ`, and of the other places where settings are written."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import platformdirs

from ..values.environment import Environment
from ..values.errors import SettingError
from ..values.settings import VARIABLE_PREFIX, Settings, setting_names

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_environment() -> Environment:
    return Environment(dict(os.environ))


@contextmanager
def exported(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for torch's builder, which takes its choices in no other way."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def read_settings(
    environment: Environment,
    project: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Settings:
    """The environment overrides `options`, which override the project's pyproject.toml."""
    settings = Settings()
    if project is not None:
        table = _project_table(os.path.join(project, "pyproject.toml"))
        settings = settings.updated(table, lambda key: f"pyproject.toml: tool.cuda-build-ext.{key}")
    settings = settings.updated(options or {}, lambda key: f"the option {key}")
    variables = {
        name: value for name in setting_names() if (value := environment.get(_variable(name)))
    }
    settings = settings.updated(variables, _variable)
    folder = settings.cache_dir or platformdirs.user_cache_dir("cuda-build-ext", appauthor=False)
    folder = os.path.join(project or "", os.path.expanduser(folder))
    return replace(settings, cache_dir=os.path.abspath(folder))


def _variable(setting: str) -> str:
    return VARIABLE_PREFIX + setting.upper().replace("-", "_")


def _project_table(path: str) -> Mapping[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            document = tomllib.loads(file.read())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SettingError(f"{path} can't be read: {error}") from None
    table = document.get("tool", {}).get("cuda-build-ext", {})
    if not isinstance(table, dict):
        raise SettingError(f"{path}: tool.cuda-build-ext must be a table")
    return table
