"""Catch what tree shaking got wrong, and tell that from an error in the user's source.

A declaration that was wrongly removed mostly gives a compile error, which a plain compile then
doesn't repeat. But a removed definition only leaves an undefined symbol, and the extension would
fail on import. So each object's symbols are checked against what was removed.
"""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from .._binary.elf import SHT_SYMTAB, read_elf
from .._build.diagnostics import first_error, located_error
from .._build.scheduler.step import CommandRunner, StepFailedError
from .._environment import Environment
from .._files import replacing
from . import stubs
from .context import HOST_PASS, FastContext
from .dry_run import NvccSteps

if TYPE_CHECKING:
    from .tree_shake import TreeShakeResult

_LEFT_OUT = "a definition that this file needs was left out"

# What each pass has removed. The steps are separate processes, so this goes through files.

_RECORD_SUFFIX = ".names"


def removals_file(context: FastContext, pass_name: str) -> str:
    """Return the path of a pass's record."""
    return context.path(pass_name + _RECORD_SUFFIX)


def record_removals(context: FastContext, pass_name: str, shaken: TreeShakeResult) -> None:
    """Write what a pass has removed into the source's directory, for its other steps."""
    record = {"names": list(shaken.removed_names)}
    if pass_name == HOST_PASS:
        record["definitions"] = list(shaken.removed_definitions)
        record["declared_only"] = list(shaken.declared_only)
    with replacing(Path(removals_file(context, pass_name))) as staged:
        staged.write_text(json.dumps(record))


def was_tree_shaken(directory: str) -> bool:
    """Return whether any pass of the source that is compiled in this directory was tree-shaken."""
    return any(Path(directory).glob(f"*{_RECORD_SUFFIX}"))


def has_listed_inputs(depfiles: Sequence[str]) -> bool:
    """Return whether each of these passes has been tree-shaken, so that its depfile is final."""
    records = [depfile.removesuffix(".d") + _RECORD_SUFFIX for depfile in depfiles]
    return bool(records) and all(map(os.path.exists, records))


def _recorded(context: FastContext, key: str) -> set[str]:
    """Return the union of one list in all passes' records."""
    values: set[str] = set()
    for path in Path(context.directory).glob(f"*{_RECORD_SUFFIX}"):
        values.update(json.loads(path.read_text()).get(key, ()))
    return values


# After a step has failed.

# An error that says nothing of types. A removed declaration can be behind it only if it is named.
_TYPO = re.compile(
    r"expected (?:a )?[\"'\u2018][;,)}\]]|missing terminating|stray |unrecognized token"
    r"|missing closing quote|identifier .* is undefined|.* (?:was not|has not been) declared"
    r"|.* does not name a type|.* is not a member of |.* has no member "
)
_QUOTED = re.compile("\"([^\"]*)\"|'([^']*)'|\u2018([^\u2019]*)\u2019")
_TRANSIENT_CAUSE = re.compile(
    r"No space left|quota|memory|Too many open|Input/output|Resource temp"
)


@contextmanager
def classify_failure(context: FastContext, runner: CommandRunner) -> Iterator[None]:
    """If the block fails, note in the step's result whether a plain compile is worth trying."""
    try:
        yield
    except StepFailedError:
        output = context.with_real_paths(runner.result.output)
        # What a variant does to the text could look like any mistake of the user's.
        is_users = context.variant is None and _is_users_error(context, output)
        runner.result.may_be_strategys_fault = not is_users
        runner.result.would_repeat = would_fail_again(output)
        runner.result.has_torch_headers = was_tree_shaken(context.directory)
        raise
    finally:
        runner.result.output = context.with_real_paths(runner.result.output)


def would_fail_again(output: str) -> bool:
    """Return whether a fast step's failure comes from the source, and not from the machine."""
    if _TRANSIENT_CAUSE.search("".join(first_error(output)[:1])):
        return False
    return _LEFT_OUT in output or located_error(output) is not None


def _is_users_error(context: FastContext, output: str) -> bool:
    """Return whether a plain compile is sure to give the same first error."""
    error = located_error(output)
    if error is None:
        return False
    file, message = error["file"], error["says"]
    if file.startswith(context.directory) or ".stub.c" in file:  # it is in generated code
        return False
    if "No such file" in message or message.startswith("#error"):  # it is the preprocessor's
        return True
    # Our text has a macro's whole body on its first line, so a plain compile gives a better line.
    source_line = "".join(first_error(output)[1:2])
    if re.search(r"\|\s*#\s*define\b", source_line):
        return False

    removed = _recorded(context, "names")
    if not removed:
        return True
    if context.headers.is_torch_header(file) or context.headers.is_library_header(file):
        return False
    if not _TYPO.match(message):
        return False
    if message.startswith("expected"):
        # A syntax error can follow from a missing template or type anywhere on that line.
        suspects = f"{message} {source_line}"
    else:
        quoted = _QUOTED.findall(message.split("; did you mean")[0])
        suspects = " ".join(map("".join, quoted))
    return removed.isdisjoint(re.findall(r"\w+\b(?!::)", suspects))


# After a compile has succeeded.

_MISSING_DEFINITION_WARNING = re.compile(
    r"used but never defined|declared .static. but never defined|delete-incomplete"
)
# `_Z`, and for a qualified name `N` with any `const` or reference qualifier.
_MANGLED_START = re.compile(r"_Z(?P<nested>N[KRO]*)?")
# The small libraries and the likely ones come first, as the search stops once all is found.
_TORCH_LIBRARIES = ("libc10*.so", "libtorch_python.so", "libtorch_cpu.so", "libtorch_*.so")


def require_bodies_in_object(context: FastContext, runner: CommandRunner) -> None:
    """Raise `WrongGuessError` if the object needs a stripped body."""
    _require_bodies(context, runner, _undefined_in_object(context))


def require_bodies_in_assembly(context: FastContext, runner: CommandRunner, path: str) -> None:
    """Raise `WrongGuessError` if this file of assembly needs a stripped body."""
    _require_bodies(context, runner, stubs.undefined_in_assembly(Path(path).read_text("latin-1")))


def _require_bodies(context: FastContext, runner: CommandRunner, undefined: set[str]) -> None:
    if was_tree_shaken(context.directory):
        stubs.require_bodies(undefined, _recorded(context, "declared_only"), runner.result.output)


def require_no_missing_definition(runner: CommandRunner) -> None:
    """Fail the step if the compiler has warned of a function or class that has no definition."""
    if _MISSING_DEFINITION_WARNING.search(runner.result.output):
        raise runner.failure(_LEFT_OUT)


def require_definitions(context: FastContext, runner: CommandRunner) -> None:
    """Fail the step if the object uses a function whose definition was removed.

    Only names are compared, so an overload that one of torch's libraries defines is no fault.
    """
    undefined = _undefined_in_object(context)
    removed = _recorded(context, "definitions")
    if not removed:
        return
    require_no_missing_definition(runner)
    suspects = {symbol for symbol in undefined if scope_and_name(symbol) in removed}
    for library in _torch_library_files(context):
        if suspects:
            suspects -= read_elf(library).defined_names()
    if suspects:
        raise runner.failure(f"{_LEFT_OUT}: {min(suspects)}")


def require_device_instances(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Fail the step if the host uses an instance of a kernel or device variable that cicc lacks.

    That happens when only a body that the device pass has stripped instantiates it.
    """
    if nvcc.is_relocatable or not was_tree_shaken(context.directory):
        return
    symbols = list(read_elf(context.object).symbols(SHT_SYMTAB))
    if any(symbol.name == stubs.MISSING_KERNEL for symbol in symbols):
        raise runner.failure(f"{_LEFT_OUT}: an instance of a template kernel")
    stub_file_text = Path(nvcc.stub_file).read_text("latin-1")
    if stubs.has_unregistered_variable(symbols, stub_file_text, Environment(runner.variables)):
        raise runner.failure(f"{_LEFT_OUT}: an instance of a device variable template")


def scope_and_name(symbol: str) -> str:
    """Return a function's symbol in the form of `TreeShakeResult.removed_definitions`.

    `_ZNK2at6Tensor3dimEv` gives `Tensor::dim`, and both `_Z1fv` and `f` give `::f`.
    """
    start = _MANGLED_START.match(symbol)
    if start is None:
        return f"::{symbol}"
    names, rest = [""], symbol[start.end() :]
    # Each name follows its length. Unless the name is nested, a second one is a parameter's type.
    while start["nested"] or len(names) == 1:
        length = re.match(r"\d+", rest)
        if length is None:
            if rest[:1].islower():  # such as `pl` for `operator+`
                names.append("operator")
            break
        end = length.end() + int(length[0])
        names.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(names[-2:])


def _undefined_in_object(context: FastContext) -> set[str]:
    symbols = read_elf(context.object).symbols(SHT_SYMTAB)
    return {symbol.name for symbol in symbols if not symbol.section}


def _torch_library_files(context: FastContext) -> list[str]:
    """Return the paths of torch's shared libraries, each once."""
    paths = []
    for pattern in _TORCH_LIBRARIES:
        for directory in context.torch_libraries:
            paths += glob.glob(os.path.join(glob.escape(directory), pattern))
    return list(dict.fromkeys(paths))
