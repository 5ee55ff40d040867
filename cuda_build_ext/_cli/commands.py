"""The handlers of the short commands. Each calls the room that does the work, and prints.

`doctor`, `init` and `inspect` have a file each.
"""

from __future__ import annotations

import argparse
import os
import shutil
from pathlib import Path

from .._build.context import BuildContext, current_context
from .._cache.store import Store
from .._environment import exported, read_environment
from .._errors import BuildError, SettingError
from .._intercept.main import intercept
from .._isolation import FETCHED_DIRECTORY
from .._jit.cache import cached_modules
from .._log import write_message
from .._proxies import VIEWS_DIRECTORY
from .._run.command import exec_command
from .._run.in_place import build_in_place
from .._run.install import install_and_check
from .._run.installed_packages import PackageReport
from .._settings import read_settings, variable_of
from .._settings.tables import parse_size
from .._toolchain.architectures import format_list
from .layout import readable_size

_PYPI_SIZE_LIMIT = 100 * 1024**2  # for one file, unless the project has been given more


def install(arguments: argparse.Namespace) -> int:
    """Install packages, and print each one's extensions and problems."""
    if not arguments.installer_arguments:
        raise BuildError("install needs a requirement", fix="cuda-build-ext install torch-scatter")
    context = _context_with_options(arguments)
    status, reports = install_and_check(arguments.installer_arguments, arguments.arch, context)
    for report in reports:
        _print_package(report, context)
    return status


def _context_with_options(arguments: argparse.Namespace) -> BuildContext:
    """Make the context of `install` or `run`, whose variables the builds inherit."""
    with exported({variable_of("lazy"): "1"} if arguments.lazy else {}):
        return current_context(quiet=True)


def _print_package(report: PackageReport, context: BuildContext) -> None:
    package = f"{report.distribution.name} {report.distribution.version}"
    if not report.libraries:
        print(f"{package} has no compiled extension")
        if report.compiles_at_import:
            print("  it compiles one when it is used, so start your program like this:")
            print("  cuda-build-ext run -- python PROGRAM.py")
        return
    print(f"{package}, {'built' if report.was_built else 'not built by this command'}:")
    for path, archs in report.archs.items():
        other = "no device code" if report.libraries[path].rocm_archs is None else "code for ROCm"
        print(f"  {os.path.basename(path)}: {format_list(archs) or other}")
    for severity, problems in (("error", report.errors), ("warning", report.warnings)):
        for problem in problems:
            print(f"  {severity}: {problem}".replace("\n", "\n  "))
    if not (report.errors or report.warnings):
        gpus = ", ".join(dict.fromkeys(gpu.name for gpu in context.gpus))
        fits = f"and fits {gpus}" if gpus else "and no GPU is visible to check it against"
        print(f"  it loads under {context.framework}, {fits}")


def run(arguments: argparse.Namespace) -> int:
    """Replace this process by the user's command."""
    if not arguments.command:
        fix = "cuda-build-ext run -- pip install --no-build-isolation ."
        raise BuildError("run needs a command", fix=fix)
    return exec_command(arguments.command, arguments.arch, _context_with_options(arguments))


def compile_one(arguments: argparse.Namespace) -> int:
    """Carry out one compiler command. `main` takes a shorter way here after `compile --`."""
    if not arguments.command:
        raise BuildError("compile needs a command", fix="cuda-build-ext compile -- nvcc -c a.cu")
    return intercept(arguments.command)


def build(arguments: argparse.Namespace) -> int:
    """Build a project's extensions into its source tree."""
    # A variable, unlike a setting, isn't repeated when an import builds the project again.
    with exported({variable_of("verbose"): "1"} if arguments.verbose else {}):
        return build_in_place(arguments.directory, build_settings(arguments), arguments.arch)


def build_settings(arguments: argparse.Namespace) -> dict[str, str]:
    """Turn the options of `build` into settings. An option such as `--debug` wins over `-C`."""
    settings = {}
    for assignment in arguments.settings or ():
        name, equals_sign, value = assignment.partition("=")
        if not equals_sign:
            raise SettingError(f"-C {name} has no value", fix=f"write -C {name}=true")
        settings[name] = value
    for name in ("debug", "lineinfo", "resources"):
        if getattr(arguments, name):
            settings[name] = "true"
    for name in ("ptx", "sass"):
        sources = getattr(arguments, name)
        if sources:
            settings[name] = os.pathsep.join(sources)
    if arguments.jobs:
        given = settings.get("--build-option", "")
        settings["--build-option"] = f"{given} -j {arguments.jobs}".strip()
    return settings


def warm(arguments: argparse.Namespace) -> int:
    """Compile deferred kernels ahead."""
    from .warm import run as run_warm  # slow to import

    return run_warm(arguments)


def merge(arguments: argparse.Namespace) -> int:
    """Write the merged wheel, print its path, and warn if PyPI would refuse it."""
    from .._backend.merge import merge as merge_wheels  # slow to import

    path = merge_wheels(arguments.wheels, arguments.output)
    if "-linux_" in path.name:
        write_message("warning: PyPI refuses the tag linux\n  fix:  build with -C manylinux=true\n")
    size = path.stat().st_size
    if size > _PYPI_SIZE_LIMIT:
        write_message(
            f"warning: the wheel has {size / 1024**2:.0f} MiB, and PyPI's usual limit is 100 MiB\n"
            "  fix:  build for fewer releases or architectures, or with -C compress=true, "
            "or ask PyPI for a higher limit\n"
        )
    print(path)
    return 0


def archs(arguments: argparse.Namespace) -> int:
    """Print the given architectures in canonical form, or else those that a build would choose."""
    context = current_context()
    if arguments.list:
        chosen = context.architecture_chooser.from_list(" ".join(arguments.list), "the list")
    else:
        chosen = context.architectures()
    context.reporter.info(f"targets {chosen}")
    print(format_list(chosen.archs))
    return 0


def cache(arguments: argparse.Namespace) -> int:
    """Prune or clear the cache if asked, and print what it holds."""
    if arguments.size is not None and arguments.action != "prune":
        raise BuildError(
            "--size goes with prune", fix=f"cuda-build-ext cache prune --size {arguments.size}"
        )
    settings = read_settings(read_environment(), os.getcwd())
    assert settings.cache_dir is not None
    store = Store(settings.cache_dir)
    fetched = store.top / FETCHED_DIRECTORY
    limit = settings.cache_size if arguments.size is None else parse_size(arguments.size)
    if arguments.action == "prune":
        store.prune(limit)
    elif arguments.action == "clear":
        store.clear()
        shutil.rmtree(fetched, ignore_errors=True)
        shutil.rmtree(store.top / VIEWS_DIRECTORY, ignore_errors=True)
        limit = 0

    usage = store.usage()
    total = sum(used.size for used in usage.values())
    print(f"{'directory':<10}{store.top}")
    print(f"{'size':<10}{readable_size(total)} of {readable_size(settings.cache_size)}")
    for kind, used in usage.items():
        print(f"{kind:<10}{used.entries} ({readable_size(used.size)})")
    _print_fetched_toolkits(fetched)
    _print_modules(store)
    if arguments.action != "show" and total > limit:
        raise BuildError(
            f"some files in {store.directory} could not be removed", fix="check its permissions"
        )
    return 0


def _print_modules(store: Store) -> None:
    """Print a line for each name under which JIT builds are cached."""
    for module in cached_modules(store):
        builds = "1 build" if module.builds == 1 else f"{module.builds} builds"
        archs = f", for {' and '.join(module.archs)}" if module.archs else ""
        print(f"{'module':<10}{module.name}: {builds} ({readable_size(module.size)}){archs}")


def _print_fetched_toolkits(directory: Path) -> None:
    toolkits = list(directory.glob("*"))
    if toolkits:
        size = sum(path.lstat().st_size for toolkit in toolkits for path in toolkit.rglob("*"))
        print(f"{'fetched':<10}{len(toolkits)} ({readable_size(size)}, outside the limit)")
