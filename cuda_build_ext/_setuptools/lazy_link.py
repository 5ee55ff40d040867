"""Give a library with deferred kernels what it needs, when setuptools links it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from .. import _patches
from .._build.context import BuildContext
from .._build.scheduler.step import CommandRunner, StepFailedError
from .._errors import BuildError
from .._files import temporary_directory
from .._lazy.link import added_arguments
from .._plan.commands import ExtensionPlan, LinkCommand
from .._toolchain.compilers import split_command


def adding_lazy_runtime(compiler: Any, context: BuildContext) -> _patches.Patch:
    """Inside this block, link each library as our own link would for `lazy`."""
    link = compiler.link_shared_object

    def link_with_runtime(objects: Sequence[str], output: str, *args: Any, **kwargs: Any) -> None:
        flags = split_command(compiler.linker_so).flags
        command = LinkCommand(context.compiler_chooser.cxx(None, 11), flags, ())
        extension = ExtensionPlan(os.path.basename(output).partition(".")[0], output, (), command)
        runner = CommandRunner(os.getcwd(), context.environment.for_compilers(), threads=1)
        with temporary_directory() as directory:
            try:
                added = added_arguments(extension, objects, f"{directory}/library", runner)
            except StepFailedError:
                summary = f"compiling the runtime of lazy for {extension.name} failed"
                raise BuildError(summary, *runner.result.output.splitlines()[:5]) from None
            if added:
                runtime, *options = added
                objects = [*objects, runtime]
                kwargs["extra_postargs"] = [*(kwargs.get("extra_postargs") or ()), *options, "-ldl"]
            link(objects, output, *args, **kwargs)

    return _patches.shared_object_linker(compiler, link_with_runtime)
