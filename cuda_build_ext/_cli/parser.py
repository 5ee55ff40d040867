"""Every command's arguments and help. The manual's command reference is generated from these.

To add a command, write an `_add_...` function here, call it in `make_parser`, and give it a
handler in `commands.py`. A handler takes the parsed arguments, and returns the exit status.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .._version import __version__
from . import commands, doctor, init, inspect

if TYPE_CHECKING:
    Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the `cuda-build-ext` command, with a subparser for each command."""
    parser = argparse.ArgumentParser(
        prog="cuda-build-ext",
        description="Build, install and check PyTorch CUDA extensions.",
        epilog="To learn about a command, run: cuda-build-ext COMMAND --help",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    _add_install(subparsers)
    _add_run(subparsers)
    _add_compile(subparsers)
    _add_init(subparsers)
    _add_build(subparsers)
    _add_warm(subparsers)
    _add_merge(subparsers)
    _add_doctor(subparsers)
    _add_inspect(subparsers)
    _add_archs(subparsers)
    _add_cache(subparsers)
    return parser


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """Parse a command line. A usage error exits with status 2, and so does a missing command."""
    parser = make_parser()
    arguments, unknown = parser.parse_known_args(argv)
    if "installer_arguments" in arguments:
        arguments.installer_arguments = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if "command" in arguments and arguments.command[:1] == ["--"]:
        del arguments.command[0]
    if "handler" not in arguments:
        parser.exit(2, parser.format_help())
    return arguments


def _add_install(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "install",
        help="install someone else's project, built for your torch",
        usage="%(prog)s [--arch LIST] [--lazy] [-e] REQUIREMENT... [pip's options]",
        description=(
            "Install packages, and build their extensions for the torch that you have. Every "
            "argument but --arch and --lazy goes to pip install, or to uv pip install where there "
            "is no pip: names, paths, URLs, -e, -r and the rest. Your torch is never replaced. "
            "The exit status is 1 if an extension that was named or built can't load, or lacks "
            "code for an architecture that you want."
        ),
        epilog="example: %(prog)s --arch 9.0 torch-scatter",
        allow_abbrev=False,  # an abbreviation may be meant for one of pip's options
    )
    parser.add_argument(
        "--arch",
        metavar="LIST",
        help="build for these GPU architectures, such as 9.0; project keeps the project's own "
        "list (default: TORCH_CUDA_ARCH_LIST, or else the visible GPUs, or else project)",
    )
    _add_lazy_option(parser)
    parser.set_defaults(handler=commands.install, installer_arguments=[])


def _add_run(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a command with this builder in place of torch's",
        usage="%(prog)s [--arch LIST] [--lazy] -- COMMAND...",
        description=(
            "Run a command in which torch.utils.cpp_extension builds with cuda-build-ext. That "
            "holds for the command's child processes too, and no file of the project or of torch "
            "changes. The exit status is the command's own."
        ),
        epilog="example: %(prog)s -- pip install --no-build-isolation .",
    )
    _add_arch_option(parser)
    _add_lazy_option(parser)
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="the command to run, and its arguments",
    )
    parser.set_defaults(handler=commands.run)


def _add_compile(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "compile",
        help="run one compiler command with our architectures, cache and fast path",
        usage="%(prog)s -- COMPILER ARGUMENT...",
        description=(
            "Stand in front of nvcc or the C++ compiler in a CMake project or a Makefile, as "
            "ccache does. A compile of one source goes through cuda-build-ext, which writes the "
            "object and the depfile. Any other command goes to the compiler untouched."
        ),
        epilog="example: %(prog)s -- nvcc -O3 -c axpy.cu -o axpy.o",
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMPILER",
        help="the compiler, and its arguments",
    )
    parser.set_defaults(handler=commands.compile_one)


def _add_init(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "init",
        help="write a small working project",
        description=(
            "Write a new project with a CUDA kernel, a test, and a GitHub workflow that builds "
            "wheels. If one of those files exists, nothing is written."
        ),
        epilog="example: %(prog)s my-kernels",
    )
    _add_directory_argument(parser, "where to write the project")
    parser.add_argument("--name", help="the project's name (default: the directory's name)")
    parser.add_argument(
        "--pybind11",
        action="store_true",
        help="write a pybind11 module, in place of an operator on torch's stable ABI",
    )
    origin = parser.add_mutually_exclusive_group()
    origin.add_argument(
        "--vendor",
        action="store_true",
        help="copy cuda-build-ext into the project; an existing project only gets the copy",
    )
    origin.add_argument(
        "--from",
        dest="url",
        metavar="URL",
        help="the URL or path from which builds get cuda-build-ext "
        "(default: where this copy came from)",
    )
    parser.set_defaults(handler=init.run)


def _add_build(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "build",
        help="build a project's extensions in place",
        description=(
            "Build a project's extensions into its source tree, and install nothing. The project "
            "may declare them in pyproject.toml or in setup.py."
        ),
        epilog="example: %(prog)s --lineinfo --sass csrc/axpy.cu",
    )
    _add_directory_argument(parser, "the project's directory")
    _add_arch_option(parser)
    _add_jobs_option(parser)
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="print each command, and the reason why each file is rebuilt",
    )
    parser.add_argument(
        "--debug",
        action="store_true",
        help="turn optimisation off, and add symbols for gdb and cuda-gdb",
    )
    parser.add_argument(
        "--lineinfo", action="store_true", help="add line numbers for ncu and compute-sanitizer"
    )
    parser.add_argument(
        "--resources",
        action="store_true",
        help="print each kernel's registers, spills and shared memory",
    )
    for flag, kind in (("--ptx", "PTX"), ("--sass", "machine code")):
        parser.add_argument(
            flag,
            action="extend",
            nargs="+",
            type=os.path.abspath,
            metavar="SOURCE",
            help=f"write the {kind} of these sources into build/device-code",
        )
    parser.add_argument(
        "-C",
        action="append",
        dest="settings",
        metavar="NAME=VALUE",
        help="set any other setting; may be repeated",
    )
    parser.set_defaults(handler=commands.build)


def _add_warm(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "warm",
        help="compile the kernels of a lazy build ahead of their use",
        description=(
            "Compile deferred kernels on all cores, with no GPU, and store them beside their "
            "library. Those kernels then need no compiler. With no option, it takes the kernels "
            "that earlier runs have used."
        ),
        epilog="example: %(prog)s flash_attn_2_cuda --list kernels.txt",
    )
    parser.add_argument(
        "package", metavar="PACKAGE_OR_LIBRARY", help="an installed package or module, or a path"
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--all", action="store_true", help="compile every kernel")
    choice.add_argument("--list", metavar="FILE", help="compile the kernels that --export listed")
    choice.add_argument(
        "--export",
        metavar="FILE",
        help="compile nothing, and write the list of the kernels that earlier runs have used",
    )
    parser.add_argument(
        "--arch",
        metavar="LIST",
        help="compile for these GPUs (default: those of the list; with --all, the visible ones, "
        "or else all that it was built for)",
    )
    _add_jobs_option(parser)
    parser.set_defaults(handler=commands.warm)


def _add_merge(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "merge",
        help="join wheels for several torch releases into one",
        description=(
            "Join wheels of one project that were built for different releases of torch or CUDA, "
            "and print the new wheel's path. At import, that wheel loads the build that fits."
        ),
        epilog="example: %(prog)s -o dist separate/*.whl",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="DIR",
        help="the directory to write the merged wheel into",
    )
    parser.add_argument(
        "wheels", nargs="+", type=Path, metavar="WHEEL", help="a wheel that cuda-build-ext built"
    )
    parser.set_defaults(handler=commands.merge)


def _add_doctor(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check that this machine can build CUDA extensions",
        description=(
            "Check Python, torch, the CUDA toolkits, the host compiler, the driver, the GPUs and "
            "the cache. Then compile a small kernel, and run it if there is a GPU. Each problem "
            "comes with its fix, and makes the exit status 1."
        ),
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(handler=doctor.run)


def _add_inspect(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "inspect",
        help="show what a binary was built for, and whether it works here",
        description=(
            "Show which torch, CUDA and GPU architectures each binary was built for, and whether "
            "it loads and runs here. None of its code is run. The exit status is 1 if any of "
            "them can't load or run."
        ),
        epilog="example: %(prog)s dist/*.whl",
    )
    parser.add_argument(
        "artifacts",
        nargs="+",
        metavar="PATH",
        help="a wheel, a shared library, a directory, or the name of a module or package",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print the report as a JSON object, or as a list of objects for several paths",
    )
    parser.set_defaults(handler=inspect.run)


def _add_archs(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "archs",
        help="print the GPU architectures that a build would compile for",
        description=(
            "Print a list of GPU architectures in the form that TORCH_CUDA_ARCH_LIST takes, with "
            "names and keywords expanded."
        ),
        epilog="example: %(prog)s sm_80 Hopper",
    )
    parser.add_argument(
        "list",
        nargs="*",
        metavar="LIST",
        help="architectures, such as 8.6, sm_90a or native (default: what a build would choose)",
    )
    parser.set_defaults(handler=commands.archs)


def _add_cache(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "cache",
        help="show, prune or clear the cache",
        description="Print where the cache is and what it holds, after pruning or clearing it.",
        epilog="example: %(prog)s prune --size 500M",
    )
    parser.add_argument(
        "action",
        nargs="?",
        default="show",
        choices=("show", "prune", "clear"),
        help="show changes nothing, prune removes the least recently used entries, and clear "
        "removes every entry (default: show)",
    )
    parser.add_argument(
        "--size", help="the size to prune to, such as 500M (default: the cache-size setting)"
    )
    parser.set_defaults(handler=commands.cache)


def _add_arch_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        metavar="LIST",
        help="build for these GPU architectures, such as 9.0 or native, even if the project "
        "names others",
    )


def _add_jobs_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-j", "--jobs", type=_job_count, metavar="N", help="run at most N compilers at a time"
    )


def _job_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return int(text)


def _add_lazy_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lazy",
        action="store_true",
        help="compile each kernel when it is first used, which needs a compiler at run time",
    )


def _add_directory_argument(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        default=Path(),
        metavar="DIRECTORY",
        help=f"{meaning} (default: the current directory)",
    )
