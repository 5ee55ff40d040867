"""A script that has pip read a command line, and prints the fields of a `Request` as JSON.

    python pip_query.py DIRECTORY_WITH_PIP ARGUMENT...

It runs in pip's Python, which may not have this package. pip has no public way to ask this, so it
makes the calls with which pip starts an install. They are the same from pip 23 to pip 26.
"""

from __future__ import annotations

import json
import os
import sys
from importlib import import_module
from typing import Any

# pip's name for each option that matters here, and its flag.
_OPTIONS = {
    "ignore_dependencies": "--no-deps",
    "dry_run": "--dry-run",
    "verbose": "--verbose",
    "python": "--python",
    "target_dir": "--target",
    "prefix_path": "--prefix",
    "root_path": "--root",
    "use_user_site": "--user",
    "override_externally_managed": "--break-system-packages",
}
_CONNECTION_OPTIONS = {
    "isolated_mode": "--isolated",
    "proxy": "--proxy",
    "no_proxy_env": "--no-proxy-env",
    "cert": "--cert",
    "client_cert": "--client-cert",
    "keyring_provider": "--keyring-provider",
    "timeout": "--timeout",
    "retries": "--retries",
    "cache_dir": "--cache-dir",
    "uploaded_prior_to": "--uploaded-prior-to",
}


def _describe(arguments: list[str]) -> dict[str, object]:
    """Return the fields of a `Request` for pip's arguments."""
    # pip's own `parse_command` would run the whole command, if that has `--python`.
    parser = import_module("pip._internal.cli.main_parser").create_main_parser()
    name = parser.parse_args(list(arguments))[1][0]
    arguments.remove(name)
    command = import_module("pip._internal.commands").create_command(name)
    options, operands = command.parse_args(arguments)
    options.no_input = True
    options.requirements = _without_pipes(options.requirements)
    options.constraints = _without_pipes(options.constraints)
    build_constraint_files = getattr(options, "build_constraints", [])  # new in pip 25.3
    read_file = import_module("pip._internal.req.req_file").parse_requirements
    with command.main_context():
        session = command.get_default_session(options)
        finder = command._build_package_finder(options=options, session=session)
        found = command.get_requirements(operands, options, finder, session)
        build_constraints = []
        for path in _without_pipes(build_constraint_files):
            lines = read_file(path, session, constraint=True)
            build_constraints += [line.requirement for line in lines]
    named = [one for one in found if one.req and one.match_markers()]
    chosen = _given_options(options, _OPTIONS)
    for key, values in (getattr(options, "config_settings", None) or {}).items():
        if not isinstance(values, list):
            values = [values]
        chosen += [("--config-settings", f"{key}={value}") for value in values]
    return {
        "command": name,
        "options": chosen,
        "requirements": [_requirement_text(one) for one in named if not one.constraint],
        "constraints": [_requirement_text(one) for one in named if one.constraint],
        "source_arguments": _source_arguments(options, finder),
        "build_constraint_files": build_constraint_files,
        "build_constraints": build_constraints,
    }


def _without_pipes(names: list[str]) -> list[str]:
    """Put an empty file in place of each pipe. Reading one would take its text away from pip."""
    return [os.devnull if _is_pipe(name) else name for name in names]


def _is_pipe(name: str) -> bool:
    if name.startswith(("/dev/", "/proc/self/fd/")) and not name.startswith("/dev/shm/"):
        return True
    return os.path.exists(name) and not os.path.isfile(name)


def _given_options(options: Any, flags: dict[str, str]) -> list[tuple[str, str | None]]:
    """Return the flag and the value of each of these options that pip was given."""
    chosen: list[tuple[str, str | None]] = []
    for name, flag in flags.items():
        value = getattr(options, name, None)
        if value:
            is_switch = value == 1 and name not in ("timeout", "retries")
            chosen.append((flag, None if is_switch else str(value)))
    return chosen


def _requirement_text(requirement: Any) -> str:
    """Return one of pip's requirement objects in the form of PEP 508."""
    if requirement.link:
        return f"{requirement.name} @ {requirement.link.url}"
    return str(requirement.req)


def _source_arguments(options: Any, finder: Any) -> list[str]:
    """List where pip gets packages. The finder also has the options from requirement files."""
    chosen = _given_options(options, _CONNECTION_OPTIONS)
    arguments = [flag if value is None else f"{flag}={value}" for flag, value in chosen]
    if not options.cache_dir:
        arguments.append("--no-cache-dir")
    if finder.index_urls:
        first, *others = finder.index_urls
        arguments += [f"--index-url={first}", *(f"--extra-index-url={url}" for url in others)]
    else:
        arguments.append("--no-index")
    arguments += (f"--find-links={location}" for location in finder.find_links)
    arguments += (f"--trusted-host={host}" for host in finder.trusted_hosts)
    return arguments


if __name__ == "__main__":
    # The modules beside this script must not hide those that pip imports.
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [sys.argv[1], *(entry for entry in sys.path if os.path.realpath(entry) != here)]
    try:
        print(json.dumps(_describe(sys.argv[2:])))
    except import_module("pip._internal.exceptions").PipError as error:
        sys.exit(str(error))
