"""Have the compiler calls of torch's builder or of setuptools come back to our pipeline."""

from __future__ import annotations

import os
import shlex
import sys
from dataclasses import dataclass, fields
from pathlib import Path

from .._build.context import BuildContext
from .._cache.permissions import private_directory
from .._intercept import proxies
from .._intercept.session import VERIFIED_FILE
from .._isolation import is_isolated
from .._settings import Settings, variable_of
from .._toolchain.locations import find_executables, is_compiler_cache
from .._toolchain.toolkits import Toolkit


@dataclass(frozen=True)
class Interception:
    """The variables under which another builder calls our proxies."""

    view: str
    variables: dict[str, str]
    reaches_nvcc: bool  # it doesn't if `PYTORCH_NVCC` names a wrapper


def prepare(
    context: BuildContext,
    toolkit: Toolkit | None,
    *,
    force: bool = False,
    has_lazy_link: bool = False,
    build_dirs: tuple[str, ...] = (),
) -> Interception | None:
    """Make the proxies for one build, unless this platform can have none.

    `build_dirs` may hold objects that the builder would take for up to date.
    """
    view = _view_for(toolkit, context) if proxies.can_intercept(context) else None
    if view is None:
        return None
    users_list = (context.environment.initial or context.environment).arch_list(
        context.settings.archs
    )
    session = proxies.start_session(
        context, context.settings.force_archs, private_directory(), build_dirs
    )
    session = session._replace(
        arch_list=users_list[0] if users_list else "", force=force, has_lazy_link=has_lazy_link
    )
    variables = {
        **proxies.proxy_variables(view, context),
        **_settings_as_variables(context.settings),
        **session.to_variables(),
    }
    named_cxx = proxies.proxy_for_cxx(view, context)
    if named_cxx:
        variables["CXX"] = named_cxx
    reaches_nvcc = True
    if context.environment.get("PYTORCH_NVCC"):
        nvcc = _real_pytorch_nvcc(context)
        reaches_nvcc = nvcc is not None
        if nvcc:
            variables["PYTORCH_NVCC"] = shlex.join([proxies.any_compiler_script(view), nvcc])
    return Interception(view, variables, reaches_nvcc)


def has_verified() -> bool:
    """Return whether a call from a builder in this process has passed `verify`."""
    return os.path.exists(os.path.join(private_directory(), VERIFIED_FILE))


def _view_for(toolkit: Toolkit | None, context: BuildContext) -> str | None:
    """Return the view that `run` has made if it is of this toolkit, or else make one."""
    view = proxies.view_of_run(toolkit, context)
    if view:
        return view
    # The proxies name this Python and this package, and an isolated build has new ones each time.
    is_temporary = any(is_isolated(Path(path).parts) for path in (sys.executable, __file__))
    return proxies.make_view(context, toolkit, [private_directory()] if is_temporary else ())


def _settings_as_variables(settings: Settings) -> dict[str, str]:
    """Hand on the settings from pyproject.toml and options, which a call doesn't see."""
    variables = {}
    for field in fields(Settings):
        value = getattr(settings, field.name)
        if value not in (None, field.default) and field.name != "archs":  # the session has that
            variables[variable_of(field.name)] = str(value)
    return variables


def _real_pytorch_nvcc(context: BuildContext) -> str | None:
    """Return the nvcc of `PYTORCH_NVCC` if that is a toolkit's own, perhaps behind a cache."""
    command = context.environment.arguments("PYTORCH_NVCC")
    if len(command) == 2 and is_compiler_cache(command[0]):
        command = command[1:]
    found = find_executables(command[0], context.environment) if len(command) == 1 else []
    if found and os.path.isfile(os.path.realpath(found[0]) + ".profile"):
        return os.path.realpath(found[0])
    return None
