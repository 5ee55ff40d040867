"""Turn an intercepted call into a plan for one object, and have the pipeline carry that out."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from .. import _pipeline as pipeline
from .._build.context import BuildContext, installed_torch
from .._build.coverage import report
from .._build.pool import run_alone
from .._build.scheduler.shared_slots import SharedSlots
from .._build.summary import BuildSummary
from .._cache.include_scan import parse_depfile
from .._environment import Environment
from .._errors import BuildError, CompileError
from .._files import temporary_directory
from .._plan.commands import (
    BuildPlan,
    CompileCommand,
    ExtensionPlan,
    LinkCommand,
    needs_wrapper_source,
)
from .._plan.project_flags import with_settings, with_standard
from .._process import run_capture
from .._request import ExtensionSpec
from .._toolchain import torch_install
from .._toolchain.architecture_flags import codes_in, without_architectures
from .._toolchain.architectures import Architectures
from .._toolchain.compilers import Compiler
from .._toolchain.flags import Trait, is_relocatable, parse_nvcc_args, to_arguments, values_with
from .._toolchain.toolkit_choice import check_match, install_command
from .._toolchain.torch_install import Framework
from . import architectures
from .call import CompileCall
from .call_cache import Compiled
from .session import VERIFIED_FILE, Surroundings
from .temporary_dirs import TemporaryDirs

_DEFAULT_STANDARD = 17  # of nvcc 12 and 13, and of the GCCs that they take
_PREFIX_MAP_SINCE = {"gcc": 8, "clang": 10}
_API_DIRECTORY = "torch/csrc/api/include"


def compile_by_pipeline(
    call: CompileCall,
    surroundings: Surroundings,
    temporary: TemporaryDirs,
    *,
    has_no_gpu: bool,
    is_proxied: bool,
) -> Compiled | None:
    """Compile a call's source. Return None if its tools are unknown to us. Raises `BuildError`."""
    reporter, root = surroundings.reporter, os.getcwd()
    nvcc = call.compiler if call.is_cuda else None
    context = architectures.context_for(surroundings, nvcc, has_no_gpu=has_no_gpu)
    if context is None:
        return None
    torch = _torch_in(call, context)
    compiler = _host_compiler(call, torch, context)
    if compiler is None:
        return None
    command, chosen = _command(call, compiler, torch, temporary, context, is_proxied=is_proxied)
    from_planning = list(reporter.messages)

    # The name tells apart the file-local symbols of objects that are linked together.
    name = os.path.abspath(call.output) if is_relocatable(command.options) else call.output
    with temporary_directory() as directory:
        made = os.path.join(directory, "object.o")
        link = LinkCommand(compiler, (), ())
        extension = ExtensionPlan(name, made, (command,), link, command.toolkit)
        # Relocatable code can't go without an added architecture, which its link will ask for.
        if chosen and not is_relocatable(command.options):
            extension = replace(extension, architectures={command.source: chosen})
        force = surroundings.session.force
        plan = BuildPlan(root, (extension,), torch, force, is_partial=True, only_compiles=True)
        try:
            summary = _carry_out(plan, replace(context, framework=torch))
        except CompileError as error:
            raise _after_output(error, surroundings) from None
        data = Path(made).read_bytes()

    (result,) = summary.sources
    if "verified" in result.events and surroundings.session.directory:
        Path(surroundings.session.directory, VERIFIED_FILE).touch()
    later = reporter.messages[len(from_planning) :]
    changes = [each for each in later if each[1].startswith(("repaired ", "no code in "))]
    return Compiled(
        data,
        inputs=_for_depfile(call, command, summary.inputs[name], context),
        output=reporter.output,
        messages=[*from_planning, *changes],
        repairs=list(result.repairs),
        tools=list(dict.fromkeys([call.compiler, compiler.path])),
        # Such an object names this directory, which the call's key doesn't.
        manifests=None if needs_wrapper_source(command, root) else summary.manifests[name],
    )


def _carry_out(plan: BuildPlan, context: BuildContext) -> BuildSummary:
    """Run the plan on the share of this machine that the caller's other compiles leave."""
    budget = context.budget(_callers_jobs(context.environment))
    shared = SharedSlots.open(budget.jobs, budget.resources.cpus, budget.resources.memory)
    source = plan.extensions[0].compiles[0].source
    building = partial(pipeline.carry_out, plan, context)
    summary = run_alone(source, building, replace(budget, shared=shared), context.reporter)
    if context.settings.report:
        summary.append_to(context.settings.report, context.reporter)
    return summary


def _callers_jobs(environment: Environment) -> int | None:
    """Return the lowest limit on jobs that make, CMake or `MAX_JOBS` has."""
    limits = re.findall(r"(?:^| )-j(\d{1,4})\b", environment.get("MAKEFLAGS") or "")
    limits += re.findall(r"^\d{1,4}$", environment.get("CMAKE_BUILD_PARALLEL_LEVEL") or "")
    return min(filter(None, (*map(int, limits), environment.count("MAX_JOBS"))), default=None)


def _after_output(error: CompileError, surroundings: Surroundings) -> BuildError:
    """Print all that the compiler said, as its caller expects, and return the rest of the error."""
    surroundings.reporter.tool_output(error.output)
    details = [line for line in error.details if line.strip() not in error.output]
    return BuildError(error.summary, *details, fix=error.fix)


def _torch_in(call: CompileCall, context: BuildContext) -> Framework | None:
    """Return the torch whose headers a call searches. It may be that of another Python."""
    searched = list(map(os.path.abspath, values_with(Trait.SEARCH_PATH, call.options)))
    for directory in map(Path, searched):
        package = directory.parent
        if package.name == "torch" and directory.name == "include":
            if (package / "version.py").is_file() and (directory / "ATen").is_dir():
                cache = str(context.store.directory / "torch") if context.store else None
                return torch_install.read(package, context.environment, cache)
    if any(directory.endswith(_API_DIRECTORY) for directory in searched):  # as with conda's layout
        torch = installed_torch(context.environment, context.settings)
        if torch and not set(searched).isdisjoint(torch.own_header_dirs):
            return torch
    return None


def _host_compiler(
    call: CompileCall, torch: Framework | None, context: BuildContext
) -> Compiler | None:
    """Return the call's C++ compiler or nvcc's host compiler, if we can use it."""
    if not call.is_cuda:
        found = context.compiler_chooser.describe((call.compiler,), "the command", "c++")
        return found if isinstance(found, Compiler) else None
    try:
        standard = torch.cxx_standard if torch else 11
        return context.compiler_chooser.host(call.flags, context.toolkit, standard)
    except BuildError as error:  # nvcc may accept more than we would choose
        context.reporter.warn(str(error))
        return None


def _command(
    call: CompileCall,
    compiler: Compiler,
    torch: Framework | None,
    temporary: TemporaryDirs,
    context: BuildContext,
    *,
    is_proxied: bool,
) -> tuple[CompileCommand, Architectures | None]:
    """Return the call's command with our C++ standard and settings, and its architectures."""
    chosen = None
    toolkit = context.toolkit if call.is_cuda else None
    spec = ExtensionSpec("", "", (), cxx_flags=call.flags, nvcc_flags=call.flags if toolkit else ())
    spec = with_settings(spec, context.settings, toolkit.release if toolkit else None)
    flags = [*(spec.nvcc_flags if toolkit else spec.cxx_flags), *_missing_headers(call, torch)]
    if compiler.version.major >= _PREFIX_MAP_SINCE.get(compiler.family, 0):
        flags += [f"-Xcompiler={flag}" if toolkit else flag for flag in temporary.prefix_maps()]
    if toolkit:
        if torch and torch.cuda:
            fix, strict = install_command(torch.cuda), context.settings.strict
            check_match(toolkit, torch, fix, context.reporter, strict=strict)
        chosen = architectures.choose(flags, context, has_source=True, is_proxied=is_proxied)
        if chosen:
            report(architectures.SUBJECT, chosen, context.reporter)
            flags = [*without_architectures(flags), *chosen.flags]
        others = (option for option in parse_nvcc_args(flags) if option.name != "-ccbin")
        flags = [*to_arguments(others), "-ccbin", compiler.path]
    command = CompileCommand(
        call.source,
        tuple(flags),
        compiler,
        toolkit,
        architecture_count=len({code.arch for code in codes_in(flags)}) or 1,
        directory=os.getcwd(),
    )
    if torch:
        command = _with_torchs_standard(command, torch, context)
    return command, chosen


def _missing_headers(call: CompileCall, torch: Framework | None) -> list[str]:
    """Return flags for the CUDA headers that torch's own need, and that the call wouldn't find."""
    if torch is None:
        return []
    searched = values_with(Trait.SEARCH_PATH, call.options)
    toolkits = [each for each in searched if os.path.isfile(f"{each}/cuda_runtime.h")]
    if not (call.is_cuda or toolkits):
        return []
    wanted = [*(f"{each}/cccl" for each in toolkits), *torch.cuda_include_dirs]
    known = set(map(os.path.realpath, searched))
    if call.is_cuda:  # nvcc adds its own
        known.add(os.path.realpath(f"{os.path.realpath(call.compiler)}/../../include"))
    flags = []
    for directory in filter(os.path.isdir, wanted):
        if os.path.realpath(directory) not in known:
            flags += ["-isystem", directory]
    return flags


def _with_torchs_standard(
    command: CompileCommand, torch: Framework, context: BuildContext
) -> CompileCommand:
    """Raise the C++ standard to torch's, and keep the command as it was for a second try."""
    flags = list(command.flags)
    if not any(option.name == "-std" for option in command.options):
        if torch.cxx_standard <= _DEFAULT_STANDARD:
            return command
        flags.append(f"-std={'c++' if command.toolkit else 'gnu++'}{_DEFAULT_STANDARD}")
    # Where only the host compiler is given a standard, `with_standard` adds one for nvcc too.
    raised = tuple(with_standard(flags, torch, context.reporter))
    if raised == command.flags:
        return command
    own = command
    if command.toolkit is None:  # torch's headers may refuse it with #error, and GCC would go on
        own = replace(command, flags=(*command.flags, "-Wfatal-errors"))
    return replace(command, flags=raised, at_own_standard=own)


def _for_depfile(
    call: CompileCall, command: CompileCommand, inputs: list[str], context: BuildContext
) -> list[str]:
    """Return the files that the call's depfile must list."""
    if call.depfile is None:
        return []
    if not inputs:  # sccache has compiled it, and listed nothing
        argv = [command.executable, *command.flags, "-M", "-x", "cu", command.source]
        listed = run_capture(argv, context.environment, timeout=600)
        rule = re.search(r"^\S.* : .*", listed.text, re.MULTILINE | re.DOTALL)
        if not (listed.ok and rule):
            raise BuildError(f"nvcc can't list the headers of {call.source}: {listed.last_line}")
        inputs = parse_depfile(rule[0])
    if call.depfile.has_system_headers:
        return inputs
    # We can't tell all of the system headers, and listing too many does no harm.
    system = tuple(os.path.join(each, "") for each in command.compiler.include_dirs)
    own_dirs = [option.value for option in command.options if option.name == "-I"]
    own_dirs.append(os.path.dirname(os.path.abspath(command.source)))
    own = tuple(os.path.join(each, "") for each in own_dirs)
    return [path for path in inputs if path.startswith(own) or not path.startswith(system)]
