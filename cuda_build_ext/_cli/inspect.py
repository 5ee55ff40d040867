"""`cuda-build-ext inspect`: report what binaries were built for, and whether they work here."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from .._binary import verdict
from .._binary.artifact import Artifact, Library, find_artifact
from .._binary.build_record import BuildRecord, has_deferred_kernels
from .._binary.fatbin import cuda_of_ptx
from .._binary.loader import Loader
from .._build.context import BuildContext, current_context
from .._errors import BuildError
from .._log import write_message
from .._run.reinstall import spelled_out
from . import layout

Report = dict[str, Any]  # what `--json` prints for one path


def run(arguments: argparse.Namespace) -> int:
    """Print a report on each path. Return 1 if any can't be read, or can't load or run here."""
    context = current_context(quiet=True)
    has_several = len(arguments.artifacts) > 1
    reports: list[Report] = []
    status = 0
    for name in arguments.artifacts:
        try:
            report, problems = _examine(find_artifact(name), context)
        except BuildError as error:  # the other paths still get their reports
            write_message(f"error: {error}\n")
            status = 1
            continue
        if problems:
            status = 1
        if not arguments.json:
            if reports:
                print()
            if has_several:
                layout.print_rows([("subject", name)])
            layout.print_rows([*_rows(report), *layout.problem_rows(problems)])
        reports.append(report)
    if arguments.json and has_several:
        print(json.dumps(reports, indent=2))
    elif arguments.json and reports:
        print(json.dumps(reports[0], indent=2))
    return status


def _examine(artifact: Artifact, context: BuildContext) -> tuple[Report, list[BuildError]]:
    """Return the report on one artifact, and the reasons why it can't load or run here."""
    torch = context.framework
    record, _ = artifact.select(torch)
    if record and len(artifact.records) > 1:
        variants = ", ".join(build.variant for build in artifact.records)
        artifact.notes.append(f"it holds the builds {variants}; this is {record.variant}")
    if record and record.repairs:
        artifact.notes.append(f"it was built with repairs: {', '.join(record.repairs)}")

    load_problems = verdict.load_problems(artifact, torch, Loader(context.environment, torch))
    problems = [*load_problems, *verdict.run_problems(artifact, context.gpus, torch)]
    for problem in problems:
        path = artifact.name if artifact.is_wheel else next(iter(artifact.libraries))
        problem.fix = spelled_out(problem.fix, path)
    has_device_code = any(library.images for library in artifact.libraries.values())
    runs: bool | None = not problems
    if runs and has_device_code and not context.gpus:
        runs = None  # unknown
    if runs and any(library.rocm_archs is not None for library in artifact.libraries.values()):
        runs = None

    built_for = _built_for(record) if record else _infer_built_for(artifact)
    report = {
        "format": layout.JSON_FORMAT,
        "subject": artifact.name,
        **built_for,
        "has_record": bool(artifact.records),
        "libraries": [_describe(path, each, context) for path, each in artifact.libraries.items()],
        "loads": not load_problems,
        "runs": runs,
        "gpus": [f"{gpu.name} ({gpu.arch})" for gpu in context.gpus],
        "notes": artifact.notes,
        "problems": layout.as_json(problems),
    }
    return report, problems


def _describe(path: str, library: Library, context: BuildContext) -> dict[str, object]:
    """Return one library's entry in the report."""
    archs = sorted({image.arch for images in library.images for image in images})
    entry: dict[str, object] = {
        "path": path,
        "targets": [str(arch) for arch in archs if not arch.ptx],
        "ptx": [str(arch.with_ptx(False)) for arch in archs if arch.ptx],
        "needs": library.needed,
    }
    if library.rocm_archs is not None:
        entry["rocm_targets"] = library.rocm_archs
    if library.file and has_deferred_kernels(library.file):
        from .._lazy.warm import readiness  # slow to import

        entry["deferred"] = readiness(library.file, path, context)
    return entry


def _built_for(record: BuildRecord) -> dict[str, object]:
    """Return the torch, CUDA and C++ ABI that a build record names."""
    torch = f"{record.stable_abi} or newer" if record.stable_abi else record.torch
    if record.torch_hip:
        torch += f" with ROCm {record.torch_hip}"
    return {"torch": torch, "cuda": record.toolkit, "cxx11_abi": record.cxx11_abi}


def _infer_built_for(artifact: Artifact) -> dict[str, object]:
    """Return the same facts for another builder's artifact, with None for each unknown one."""
    libraries = list(artifact.libraries.values())
    return {
        "torch": _torch_in_metadata(artifact.metadata),
        "cuda": _infer_cuda(libraries),
        "cxx11_abi": _infer_cxx11_abi(libraries),
    }


def _torch_in_metadata(metadata: str) -> str | None:
    """Return the torch release in a version label such as `+cu12torch2.4`, or else in a pin."""
    label = re.search(r"(?m)^Version: \S*\+\S*?(?:torch|pt)(\d)\.?(\d{1,2})", metadata)
    pin = re.search(r"(?m)^Requires-Dist: torch ?\(?[=~]= ?(\d+)\.(\d+)", metadata)
    found = label or pin
    return f"{found[1]}.{found[2]}" if found else None


def _infer_cuda(libraries: list[Library]) -> str | None:
    """Return the CUDA version that wrote the PTX, or else the major version of the runtime."""
    for library in libraries:
        for images in library.images:
            for image in images:
                if image.ptx_version:
                    return str(cuda_of_ptx(image.ptx_version))
    needed = " ".join(name for library in libraries for name in library.needed)
    runtime = re.search(r"(?:libcudart\S*\.so\.|cudart64_)(\d\d)", needed)
    return runtime[1] if runtime else None


def _infer_cxx11_abi(libraries: list[Library]) -> bool | None:
    """Tell the C++ ABI from the mangled names of `std::string`, if the libraries use that."""
    symbols = " ".join(name for library in libraries for name in library.undefined)
    if "__cxx11" in symbols:
        return True
    if re.search(r"\b_ZNK?Ss", symbols):
        return False
    return None


def _rows(report: Report) -> Iterator[layout.Row]:
    """Yield the lines of the report as text."""
    abi = {True: ", C++11 ABI", False: ", old C++ ABI", None: ""}[report["cxx11_abi"]]
    yield "torch", f"{report['torch'] or 'not stated'}{abi}"
    yield "CUDA", report["cuda"] or "none, or not stated"
    for library in report["libraries"]:
        device_code = []
        if library["targets"]:
            device_code.append(f"machine code for {' '.join(library['targets'])}")
        if "rocm_targets" in library:
            device_code.append(" ".join(["code for ROCm", *library["rocm_targets"]]))
        if library["ptx"]:
            device_code.append(f"PTX for {' '.join(library['ptx'])}")
        yield "library", os.path.basename(library["path"])
        yield "", "; ".join(device_code) or "no device code"
        deferred = library.get("deferred")
        if deferred:
            ready = ", ".join(f"{count} for {gpu}" for gpu, count in deferred["ready"].items())
            yield "", f"{deferred['kernels']} deferred kernels; ready: {ready}"
            yield "", f"the others are compiled on first use, which needs CUDA {deferred['cuda']}"
    for note in report["notes"]:
        yield "note", note
    yield "loads", "yes" if report["loads"] else "no"
    on_gpus = f", on {', '.join(report['gpus'])}" if report["gpus"] else ""
    answers = {True: f"yes{on_gpus}", False: "no", None: "unknown: no GPU is visible"}
    if any("rocm_targets" in library for library in report["libraries"]):
        answers[None] = "unknown: AMD's GPUs aren't checked"
    yield "runs", answers[report["runs"]]
