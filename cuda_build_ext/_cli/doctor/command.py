"""`cuda-build-ext doctor [--json]`"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import Any

from .. import layout
from .checks import Checks


def add_to(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "doctor",
        help="check that this machine can build CUDA extensions",
        description="The exit status is 1 if there is a problem.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """Run the checks and print the report. Returns 1 if there is a problem."""
    checks = Checks()
    checks.run()
    if arguments.json:
        found = {"warnings": checks.warnings, "problems": checks.problems}
        listed = {name: layout.as_json(errors) for name, errors in found.items()}
        print(json.dumps({"format": layout.JSON_FORMAT, **checks.facts, **listed}, indent=2))
    else:
        layout.print_rows(_rows(checks.facts))
        print()
        layout.print_rows(layout.problem_rows(checks.warnings, "warning"))
        layout.print_rows(layout.problem_rows(checks.problems))
        if not checks.problems:
            print("No problem was found.")
    return 1 if checks.problems else 0


def _rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each line of the report."""

    def shown(name: str, pattern: str, otherwise: str) -> str:
        return pattern.format(**facts[name]) if facts[name] else otherwise

    yield "Python", shown("python", "{version} ({path})", "")
    has_cuda = facts["torch"] and facts["torch"]["cuda"]
    built = "built with CUDA {cuda}" if has_cuda else "with no CUDA"
    yield "torch", shown("torch", f"{{version}}, {built}", "not found")
    for number, toolkit in enumerate(facts["toolkits"] or [None]):
        yield "" if number else "toolkits", _toolkit(toolkit) if toolkit else "none found"
    yield "chosen", shown("toolkit", "{version} in {path}: {reason}", "none")
    yield "compiler", shown("compiler", "{family} {version} ({path})", "none chosen")
    yield "driver", shown("driver", "runs CUDA up to {cuda}", "none that has a GPU")
    gpus = ("{name} ({capability})".format(**gpu) for gpu in facts["gpus"] or ())
    yield "GPUs", ", ".join(gpus) or "none visible"
    yield "targets", shown("targets", "{list} ({reason})", "none chosen")
    if jobs := facts["jobs"]:
        memory = layout.readable_size(jobs["memory"])
        yield "jobs", f"{jobs['jobs']}, with {jobs['cpus']} CPUs and {memory} of free memory"
    if cache := facts["cache"]:
        size, limit = (layout.readable_size(cache[name]) for name in ("size", "limit"))
        yield "cache", f"{size} of {limit} in {cache['path']}"
    else:
        yield "cache", "off"
    if launcher := facts["launcher"]:
        cpus = launcher["cluster_cpus"]
        yield "launcher", launcher["path"] + f", with a cluster of {cpus} CPUs" * (cpus is not None)
    yield "kernel", facts["kernel"] or "not compiled"


def _toolkit(toolkit: dict[str, str]) -> str:
    pattern = "{path} ({origin}): {fault}" if toolkit["fault"] else "{version} in {path} ({origin})"
    return pattern.format(**toolkit)
