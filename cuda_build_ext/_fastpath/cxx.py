"""Compile a C++ source with torch's headers tree-shaken.

Compiling the preprocessed text would give the right code, but worse diagnostics. The preprocessor
writes a macro's whole expansion on one line, so GCC can't give an error's line inside
`AT_DISPATCH`. And it warns of things that it allows in a macro, or beside a `// fall through`.

So g++ gets the *original text*: the source as it was written, around torch's tree-shaken headers.
That comes from `g++ -E -fdirectives-only`, which resolves `#include` and `#if` and no more. It is
compiled only once it has been seen to expand to the same tokens as the tree-shaken unit.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from .._build import launcher
from .._build.diagnostics import has_error
from .._build.scheduler.step import CommandRunner, StepFailedError
from . import line_markers, safety_checks, stubs
from .binding import MODULE_PLACEHOLDER, Binding, read_binding
from .context import HOST_PASS, FastContext, read_unit, write_unit
from .dry_run import Argv
from .header_owners import HeaderDirectories
from .preprocess import includes_torch, preprocess_and_shake, run_preprocessor, shake_file
from .step_cache import cached_index, run_cached

# Below 768 MiB GCC collects no garbage. That saves a sixth of its time, and changes no output.
LARGE_HEAP_FLAGS = ("--param", "ggc-min-heapsize=786432")

_UNEXPANDED_FILE = "directives-only.ii"
_ORIGINAL_FILE = "original.ii"
_UNEXPANDED_FLAGS = ("-x", "c++", "-fpreprocessed", "-fdirectives-only")  # for reading either file


def compile_locally(context: FastContext, runner: CommandRunner) -> None:
    """Compile a C++ source to its object, in one step."""
    if _compile_as_binding(context, runner):
        assemble = ["-c", "-x", "assembler", context.binding_assembly, "-o", context.object]
        runner.run([*context.compiler, *assemble])
    else:
        stubs.retry_with_all_bodies(context, runner, partial(_try_to_compile, context, runner))
    safety_checks.require_definitions(context, runner)


def _preprocessor_command(context: FastContext) -> Argv:
    return (*context.compiler, "-E", context.source, "-o", context.unit)


def _try_to_compile(context: FastContext, runner: CommandRunner, strip_bodies: bool) -> None:
    """Make one try at the source: from its original text, if that gives the tree-shaken tokens."""
    argv = [*context.compiler, *LARGE_HEAP_FLAGS, "-o", context.object, "-c"]
    Path(context.path(_ORIGINAL_FILE)).unlink(missing_ok=True)  # an earlier try may have left one
    run_preprocessor(context, runner, _preprocessor_command(context), HOST_PASS)
    unexpanded_writer = None
    if includes_torch(read_unit(context.unit)):
        unexpanded_writer = runner.in_background(partial(_write_unexpanded, context, runner))

    if shake_file(context, runner, context.unit, HOST_PASS, strip_bodies=strip_bodies):
        if unexpanded_writer:
            runner.wait_for(unexpanded_writer)
        original = _write_original(context, runner)
        if original and _expands_to_unit(context, runner, original):
            runner.run([*argv, *_UNEXPANDED_FLAGS, original])
        else:  # as when both torch and the source count with __COUNTER__
            with _diagnostics_from_original(context, runner):
                runner.run([*argv, context.unit])
    else:
        runner.result.output = ""  # the preprocessor's warnings are about to be repeated
        runner.run([*argv, context.argv[-1]])
    if strip_bodies:
        safety_checks.require_bodies_in_object(context, runner)


# A binding that `load_inline` has generated.


def _compile_as_binding(context: FastContext, runner: CommandRunner) -> bool:
    """Write the source's assembly if it is a binding that can be shared. Return whether it is.

    After any error or warning, the source is left to the usual way, whose messages have its names.
    """
    binding = read_binding(read_unit(context.argv[-1]), context.compiler)
    if binding is None or context.keep_whole_because:
        return False
    Path(context.unit).write_text(binding.names_check)
    status, _, _ = runner.run_aside([*context.compiler, "-fsyntax-only", context.unit])
    if status != 0:
        return False

    with contextlib.suppress(StepFailedError, stubs.WrongGuessError):
        if _compile_with_placeholders(context, runner, binding):
            assembly = Path(context.binding_assembly)
            assembly.write_text(binding.with_names(assembly.read_text("latin-1")), "latin-1")
            runner.result.events.append("shared binding")
            return True
    if runner.result.was_killed:
        raise StepFailedError
    runner.result.status, runner.result.output = 0, ""
    Path(context.binding_assembly).unlink(missing_ok=True)
    return False


def _compile_with_placeholders(
    context: FastContext, runner: CommandRunner, binding: Binding
) -> bool:
    """Write a binding's assembly with placeholders. Return whether that gave no message."""
    unit, assembly = context.unit, context.binding_assembly
    renamed = ("-UTORCH_EXTENSION_NAME", f"-DTORCH_EXTENSION_NAME={MODULE_PLACEHOLDER}")
    preprocess = (*context.compiler, *renamed, "-E", context.argv[-1], "-o", unit)
    run_preprocessor(context, runner, preprocess, HOST_PASS)
    memo = partial(cached_index, context, runner)
    generic = binding.with_placeholders(read_unit(unit), context.headers, memo)
    if not generic or runner.result.output:
        return False
    removals = safety_checks.removals_file(context, HOST_PASS)

    def shake_and_compile(argv: Sequence[str]) -> None:
        write_unit(unit, generic)
        shake_file(context, runner, unit, HOST_PASS, strip_bodies=context.may_strip_bodies)
        if not os.path.exists(removals):  # it was kept whole, and the usual way will say why
            raise StepFailedError
        runner.run(argv)
        safety_checks.require_bodies_in_assembly(context, runner, assembly)

    # The module's name must not be in the command either, as that is part of the cache's key.
    flags = [flag for flag in context.compiler if not flag.startswith("-DTORCH_EXTENSION_NAME=")]
    argv = (*flags, *LARGE_HEAP_FLAGS, "-S", unit, "-o", assembly)
    run_cached(
        context, runner, argv, generic.encode("latin-1"), [assembly, removals], shake_and_compile
    )
    return not runner.result.output


# With a launcher, which gets only preprocessed text.


def preprocess_for_launcher(context: FastContext, runner: CommandRunner) -> None:
    """Write the translation unit, tree-shaken if it can be."""
    preprocess_and_shake(context, runner, _preprocessor_command(context), HOST_PASS)


def compile_by_launcher(context: FastContext, runner: CommandRunner) -> None:
    """Compile a C++ source's translation unit through the launcher."""
    with _diagnostics_from_original(context, runner):
        launch_compiler(context, runner, context.compiler)


def launch_compiler(context: FastContext, runner: CommandRunner, compiler: Sequence[str]) -> None:
    """Have the launcher compile `context.unit` to the object, and check that object."""
    assert context.launcher is not None
    context.hide_directories(context.unit)
    launcher.compile_preprocessed(context.launcher, compiler, context.unit, context.object, runner)
    safety_checks.require_definitions(context, runner)


# The original text.

_MACRO_OR_MARKER = re.compile(rf"\n#(?:(?:define|undef) [^\n]*|{line_markers.FIELDS}(?=\n|$))")
# A macro such as Python's `#define Py_TYPE(ob) Py_TYPE(_PyObject_CAST(ob))`.
_SELF_REFERRING_MACRO = re.compile(r"\n#define (\w+)\b(?! \1\n)[^\n]*\b\1\b")
_INDENT_BEFORE_MARKER = re.compile(r"\n[ \t]+(?=#)")  # GCC leaves an `#include`'s indent there


@contextlib.contextmanager
def _diagnostics_from_original(context: FastContext, runner: CommandRunner) -> Iterator[None]:
    """Replace what GCC says of the preprocessed text by what it says of the original text."""
    result, start = runner.result, len(runner.result.output)
    try:
        yield
    finally:
        printed = result.output[start:]
        if (": warning: " in printed or has_error(printed)) and not result.launcher_failed:
            original = _write_original(context, runner)
            if original:
                argv = [*context.compiler, "-S", "-o", os.devnull, *_UNEXPANDED_FLAGS, original]
                status, _, restated = runner.run_aside(argv)
                if (status == 0) == (result.status == 0):
                    result.output = result.output[:start] + restated


def _write_original(context: FastContext, runner: CommandRunner) -> str | None:
    """Write the original text unless it is there. Return its path, or None if it can't be made."""
    original, unexpanded = context.path(_ORIGINAL_FILE), context.path(_UNEXPANDED_FILE)
    if not os.path.exists(original):
        if not (os.path.exists(unexpanded) or _write_unexpanded(context, runner)):
            return None
        shaken = context.with_real_paths(read_unit(context.unit))
        write_unit(original, with_original_text(shaken, read_unit(unexpanded), context.headers))
    return original


def _write_unexpanded(context: FastContext, runner: CommandRunner) -> bool:
    """Resolve only `#include` and `#if`. Return False if GCC can't, as with some `__COUNTER__`."""
    path = context.path(_UNEXPANDED_FILE)
    argv = [*context.compiler, "-E", "-fdirectives-only", context.source, "-o", f"{path}.part"]
    status, _, _ = runner.run_aside(argv)
    if status == 0:
        os.rename(f"{path}.part", path)
    return os.path.exists(path)


def _expands_to_unit(context: FastContext, runner: CommandRunner, original: str) -> bool:
    """Return whether the original text gives the tokens of the tree-shaken unit."""
    from .tree_shake.syntax import has_same_tokens  # not at the top: it is slow to import

    status, expanded, _ = runner.run_aside([*context.compiler, "-E", *_UNEXPANDED_FLAGS, original])
    return status == 0 and has_same_tokens(expanded, read_unit(context.unit))


def with_original_text(shaken: str, unexpanded: str, directories: HeaderDirectories) -> str:
    """Return torch's code from `shaken`, amid the other code and all macros from `unexpanded`."""
    from .tree_shake.regions import Owner, split  # not at the top: it is slow to import

    unexpanded = _INDENT_BEFORE_MARKER.sub("\n", unexpanded)
    self_referring = set(_SELF_REFERRING_MACRO.findall(unexpanded))
    parts = []
    region_pairs = zip(split(shaken, directories), split(unexpanded, directories), strict=False)
    for shaken_region, region in region_pairs:
        text = unexpanded[region.start : region.end]
        if region.owner is not Owner.TORCH:
            parts.append(text)
            continue
        # torch's code has been expanded already, and these macros would be expanded again in it.
        expanded = shaken[shaken_region.start : shaken_region.end]
        hidden = sorted(name for name in self_referring if name in expanded)
        parts += (f'\n#pragma push_macro("{name}")\n#undef {name}' for name in hidden)
        parts.append(expanded)
        parts += (f'\n#pragma pop_macro("{name}")' for name in hidden)
        parts += _macro_directives(text)
    return "".join(parts)


def _macro_directives(region: str) -> Iterator[str]:
    """Yield a region's `#define` and `#undef` lines, each after a line marker for its own place.

    A last marker then moves to the place at which the region ends.
    """
    file, line, position = "", 0, 0
    for match in _MACRO_OR_MARKER.finditer(region):
        line += region.count("\n", position, match.end())
        position = match.end()
        if match["line"]:
            file, line = match["file"] + match["flags"], int(match["line"]) - 1
        else:
            yield f"\n# {line} {file}{match[0]}"
    line += region.count("\n", position)
    yield f"\n# {line + 1} {file}"
