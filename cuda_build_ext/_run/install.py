"""`cuda-build-ext install`: run pip or uv, check each extension, and rebuild any that is unfit."""

from __future__ import annotations

import contextlib
import importlib.machinery
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
from packaging.utils import canonicalize_name

from .._backend import nvcc
from .._backend.install_request import Request
from .._backend.installer import Installer
from .._backend.uv_request import split_uv_command
from .._binary.build_record import has_deferred_kernels
from .._build.context import BuildContext
from .._environment import Environment
from .._errors import BuildError
from .._files import temporary_directory
from .._isolation import INSTALL_BUILD_DIRECTORY
from .._log import write_message
from .._settings import variable_of
from .._toolchain import probes, resources
from .._toolchain.architectures import format_list
from .._toolchain.locations import find_executables
from .._toolchain.toolkit_choice import compiler_wheels
from .._version import Version
from . import build_log, install_archs, torch_server
from .backend_hooks import built_packages
from .command import hooked_environment
from .install_archs import Wanted
from .installed_packages import (
    PackageReport,
    Snapshot,
    check_packages,
    source_requirement,
    take_snapshot,
)
from .installers import Outcome, Runner, install_command

# These options of the user's command also apply when a package is rebuilt.
_OPTIONS_FOR_A_REBUILD = """
    --target --prefix --root --user --break-system-packages --config-settings --config-setting
    --config-settings-package
""".split()
_BUILT_LIST = "built"  # a scratch file, to which each build appends its wheel's name
_LOG_DIRECTORY = "logs"
_PROBES = "probes.json"
_SERVER_SOCKET = "torch"
_CPUS_FOR_AN_EAGER_SERVER = 4  # on fewer, an import that no setup.py needs would slow the build
_SECONDS_TO_CLEAN_UP = 5  # between passing a signal on to a process and killing that process


def install_and_check(
    arguments: Sequence[str], arch: str | None, context: BuildContext
) -> tuple[int, list[PackageReport]]:
    """Run pip or uv on its arguments. Return the exit status, and a report on each package.

    The status is the installer's if that fails. It is 1 if a report has an error.
    """
    with (
        temporary_directory() as directory,
        _forwarding_signals(),
        contextlib.ExitStack() as server,
    ):
        scratch = Path(directory)
        address, variables = str(scratch / _SERVER_SOCKET), context.environment.variables
        has_idle_core = resources.available().cpus >= _CPUS_FOR_AN_EAGER_SERVER
        server.enter_context(torch_server.running(address, variables, is_eager=has_idle_core))
        build_site, logs = scratch / INSTALL_BUILD_DIRECTORY, scratch / _LOG_DIRECTORY
        build_site.mkdir()
        logs.mkdir()
        with ThreadPoolExecutor() as pool:  # pip, nvcc and the driver each take a while to answer
            pool.submit(lambda: context.gpus)
            pool.submit(lambda: context.users_toolkit or context.installed_toolkits)
            installer = choose_installer(arguments, context)
        missing_cuda = nvcc.missing_version(context)
        context = _with_nvcc(context, installer, build_site)
        wanted = install_archs.choose(arch, _config_settings(installer), context)
        runner = Runner(installer, _environment(context, installer, wanted, scratch), scratch)
        before = take_snapshot(installer)
        with build_log.showing_progress(logs, context.reporter):
            outcome = runner.install(arguments)
            server.close()  # what it has imported may just have been upgraded
            status, reports = _check_and_rebuild(runner, before, outcome, wanted, context)
            if missing_cuda and status == 0:
                status = _install_compiler(runner, reports, missing_cuda, context)
        build_log.keep(logs, status != 0, context)
    return status, reports


def _check_and_rebuild(
    runner: Runner, before: Snapshot, outcome: Outcome, wanted: Wanted, context: BuildContext
) -> tuple[int, list[PackageReport]]:
    """Check what the installer has installed, and build each unfit package from its source."""
    installer = runner.installer
    if outcome.is_conflict and not installer.has("--no-deps"):
        write_message(
            f"cuda-build-ext: {context.framework} stays as it is. If a package requires "
            "another torch, add --no-deps\n"
        )
    if outcome.status != 0 or installer.has("--dry-run", "--check"):
        return outcome.status, []

    def check() -> list[PackageReport]:
        built = set(map(canonicalize_name, built_packages(runner.scratch / _BUILT_LIST)))
        return check_packages(installer, before, outcome.named, built, wanted, context)

    reports = check()
    unfit = [report for report in reports if report.needs_rebuild]
    for report in unfit:
        name = report.distribution.name
        context.reporter.notice(f"building {name} from source: {report.errors[0].summary}")
        status = runner.install(rebuild_arguments(installer, report)).status
        if status != 0:
            return status, []
    if unfit:
        reports = check()
    has_errors = any(report.errors for report in reports)
    return (1 if has_errors else 0), reports


def _install_compiler(
    runner: Runner, reports: Sequence[PackageReport], version: Version, context: BuildContext
) -> int:
    """Install NVIDIA's compiler wheels if a package has deferred kernels. Return the status.

    The build has used a copy in the cache, which may be cleared at any time.
    """
    libraries = [library for report in reports for library in report.libraries.values()]
    if not any(has_deferred_kernels(library.file) for library in libraries):
        return 0
    context.reporter.notice(f"installing {compiler_wheels(version)}, which lazy kernels need")
    installer = runner.installer
    options = [*installer.source_arguments(), *installer.arguments(*_OPTIONS_FOR_A_REBUILD)]
    return runner.install([*options, compiler_wheels(version)]).status


def _config_settings(installer: Installer) -> dict[str, str]:
    """Return the settings that the command has after `-C`."""
    settings = {}
    for assignment in installer.values("--config-settings", "--config-setting"):
        name, _, value = assignment.partition("=")
        settings[name.replace("_", "-")] = value
    return settings


def choose_installer(arguments: Sequence[str], context: BuildContext) -> Installer:
    """Return this environment's pip, or else uv. Refuse a command for another environment."""
    if context.framework is None:
        raise BuildError(
            f"install builds for the torch of {sys.executable}, which has none",
            fix="install torch first, and cuda-build-ext beside it",
        )
    environment = context.environment
    # `importlib.util.find_spec` would run setuptools' hook for pip, which unloads distutils.
    if importlib.machinery.PathFinder.find_spec("pip"):
        pip = (sys.executable, "-m", "pip")
        installer = Installer("pip", pip, ("install", *arguments), os.getcwd(), environment)
    else:
        installer = uv_installer(arguments, environment)
    if installer.has("--python", "--system"):
        raise BuildError(
            "install works on the environment that it runs in",
            fix="install cuda-build-ext in the other one, and run it from there",
        )
    return installer


def uv_installer(arguments: Sequence[str], environment: Environment) -> Installer:
    """Describe `uv pip install` as it is once uv has changed to its working directory."""
    beside_python = os.path.join(os.path.dirname(sys.executable), "uv")
    found = find_executables(beside_python, environment) or find_executables("uv", environment)
    if not found:
        fix = f"{shlex.quote(sys.executable)} -m ensurepip"
        raise BuildError("this environment has neither pip nor uv", fix=fix)
    uv = found[0]
    command_line = ("pip", "install", *arguments)
    _, options, _ = split_uv_command(uv, command_line, environment)
    variables = dict(environment.variables)
    from_variable = variables.pop("UV_WORKING_DIR", "")
    directory = os.path.abspath(Request(options=options).last_value("--directory") or from_variable)
    if not os.path.isdir(directory):
        raise BuildError(f"uv's working directory, {directory}, doesn't exist")
    return Installer("uv", (uv,), command_line, directory, Environment(variables))


def _with_nvcc(context: BuildContext, installer: Installer, build_site: Path) -> BuildContext:
    """Fetch nvcc if it is missing, and return a context whose `CUDA_HOME` names it."""
    if not nvcc.missing_version(context):
        return context
    context = nvcc.fetch(nvcc.use_cached(context), installer, build_site)
    variables = {**context.environment.variables, "CUDA_HOME": context.toolkit.root}
    return replace(context, environment=Environment(variables))


def _environment(
    context: BuildContext, installer: Installer, wanted: Wanted, scratch: Path
) -> dict[str, str]:
    """Return the environment variables for the installer and its builds."""
    fetch_command = [*install_command(installer), *installer.build_requirement_arguments()]
    if installer.name == "pip":
        fetch_command.append("--no-user")
    if not wanted.archs and context.environment.get(variable_of("force-archs")):  # --arch project
        unforced = {**context.environment.variables, variable_of("force-archs"): ""}
        context = replace(context, environment=Environment(unforced))
    is_verbose = installer.has("--verbose") or context.settings.verbose
    variables = hooked_environment(
        context,
        format_list(wanted.archs) or None,
        installer.command_line,
        # The fields of `build_requirements.Provider`.
        requirements={
            "command": fetch_command,
            "directory": str(scratch / INSTALL_BUILD_DIRECTORY),
            "working_directory": installer.directory,
            "constraints": installer.request.build_constraints,
        },
        built=str(scratch / _BUILT_LIST),
        logs=None if is_verbose else str(scratch / _LOG_DIRECTORY),
        torch_server=str(scratch / _SERVER_SOCKET),
        probes=str(scratch / _PROBES),
        are_archs_a_default=not wanted.is_explicit,
        prefix=sys.prefix,
        torch_root=str(context.torch.root),
    )
    variables.pop("UV_WORKING_DIR", None)  # uv is started in that directory
    probes.save(scratch / _PROBES, variables)
    return variables


def rebuild_arguments(installer: Installer, report: PackageReport) -> list[str]:
    """Return the installer's arguments that replace a package by a build from its source."""
    return [
        *("--force-reinstall", "--upgrade", "--no-deps", "--no-binary", report.distribution.name),
        *installer.source_arguments(),
        *installer.arguments(*_OPTIONS_FOR_A_REBUILD),
        *source_requirement(report.distribution),
    ]


@contextlib.contextmanager
def _forwarding_signals() -> Iterator[None]:
    """Inside this block, have a signal end every descendant process, and then this one."""
    previous = {}
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"):
        number = getattr(signal, name, None)
        # A signal that is ignored, as under nohup, stays ignored.
        if number is not None and signal.getsignal(number) != signal.SIG_IGN:
            previous[number] = signal.signal(number, _end_descendants_and_exit)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _end_descendants_and_exit(number: int, _frame: object) -> None:
    # The installer doesn't pass a signal on to its builds, so each process gets it from here.
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error, ValueError):  # Windows can't send every signal
            process.send_signal(number)
    _, still_running = psutil.wait_procs(descendants, timeout=_SECONDS_TO_CLEAN_UP)
    for process in still_running:
        with contextlib.suppress(psutil.Error):
            process.kill()
    raise SystemExit(128 + number)  # the status that a shell reports
