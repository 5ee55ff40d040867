"""The stages that every entry point goes through: probe, choose, plan, execute."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from ._context import BuildContext
from ._engine.build import BuildSummary, execute
from ._model.errors import BuildError
from ._model.plan import BuildPlan, ExtensionPlan
from ._model.spec import BuildRequest, ExtensionSpec
from ._plan.commands import Choices, Planner
from ._plan.compile_commands import compile_commands
from ._probe import toolkits
from ._select.target_precedence import targets_by_source


def choose(spec: ExtensionSpec, context: BuildContext) -> Choices:
    """Pick the toolkit, the compilers and the targets of one extension."""
    framework, compilers = context.framework, context.compiler_chooser
    standard = framework.cxx_standard if framework and spec.uses_framework else 11
    toolkit = context.toolkit if spec.needs_toolkit else None
    host, targets = None, {}
    if spec.has_cuda_sources:
        host = compilers.host(spec.nvcc_flags, context.toolkit, standard)
        targets = targets_by_source(
            spec, context.target_chooser, context.environment, context.settings
        )
    has_c = not spec.uses_framework and any(source.endswith(".c") for source in spec.sources)
    in_wheels = framework.cuda_library_dirs if framework else ()
    folders = (*toolkit.library_dirs, *in_wheels) if toolkit else ()
    return Choices(
        cxx=compilers.cxx(host, standard),
        cc=compilers.c() if has_c else None,
        toolkit=toolkit,
        host=host,
        targets=targets,
        versioned_libraries=toolkits.versioned_libraries(folders),
    )


def plan_extension(spec: ExtensionSpec, root: str, context: BuildContext) -> ExtensionPlan:
    """Work out the compile and link commands of one extension."""
    framework = context.torch if spec.uses_framework else None
    for source in spec.sources:
        if not os.path.isfile(os.path.join(root, source)):
            raise BuildError(
                f"{spec.name}: the source {source} does not exist", f"looked in: {root}"
            )
    choices = replace(choose(spec, context), library_files=_library_files(spec, root))
    return Planner(root, spec, choices, framework, context.environment, context.reporter).plan()


def _library_files(spec: ExtensionSpec, root: str) -> dict[str, str]:
    """Find the libraries that are named with a folder: `sub/x` is sub/libx.so, or else .a."""
    files = {}
    for library in filter(os.path.dirname, spec.libraries):
        folder, name = os.path.split(library)
        for suffix in (".a", ".so"):
            if os.path.exists(os.path.join(root, folder, f"lib{name}{suffix}")):
                files[library] = os.path.join(folder, f"lib{name}{suffix}")
    return files


def _as_utf8(spec: ExtensionSpec) -> ExtensionSpec:
    """Respell a spec's paths and flags so that an ASCII locale passes them on as UTF-8.

    A project's text is Unicode, and Python would refuse to encode it for a file or a command.
    """

    def respelled(value: Any) -> Any:
        if isinstance(value, str):
            return os.fsdecode(value.encode("utf-8", "surrogateescape"))
        return tuple(map(respelled, value)) if isinstance(value, tuple) else value

    changed = {field: respelled(value) for field, value in vars(spec).items() if field != "name"}
    return replace(spec, **changed)


def build(request: BuildRequest, context: BuildContext) -> BuildSummary:
    """Build every extension. The error of an optional one is put in the summary, not raised."""
    extensions = []
    skipped = {}
    for spec in request.specs:
        if sys.getfilesystemencoding() == "ascii":
            spec = _as_utf8(spec)
        try:
            extensions.append(plan_extension(spec, request.root, context))
        except BuildError as error:
            if not spec.optional:
                raise
            skipped[spec.name] = error
    plan = BuildPlan(request.root, tuple(extensions), context.framework, request.force)
    if context.settings.compile_commands:  # first, so that it is there when a compile fails
        database = Path(request.root, "compile_commands.json")
        text = json.dumps(compile_commands(plan), indent=1, ensure_ascii=False)
        database.write_bytes(os.fsencode(text + "\n"))
    budget = context.budget(request.jobs)
    summary = execute(plan, budget, context.environment, context.settings, context.reporter)
    summary.failed.update(skipped)
    return summary
