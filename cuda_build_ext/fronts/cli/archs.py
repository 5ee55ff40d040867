"""`cuda-build-ext archs [LIST]`"""

from __future__ import annotations

import argparse
from typing import Any

from ...values.arch import format_list
from ..machine import this_machine


def add_to(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "archs",
        help="print the GPU targets of a build",
        description="Print a list of targets in canonical form, ready for TORCH_CUDA_ARCH_LIST.",
    )
    parser.add_argument(
        "list", nargs="*", metavar="LIST", help="default: what a build would choose"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    machine = this_machine()
    if arguments.list:
        targets = machine.target_chooser.from_list(" ".join(arguments.list), "the list")
    else:
        targets = machine.targets()
    machine.reporter.info(f"targets {targets}")
    print(format_list(targets.archs))
