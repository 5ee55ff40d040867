"""Link a library whose objects have deferred kernels: add their bundle, and `runtime.c`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._binary.build_record import LAZY_SECTION
from .._binary.elf import read_elf
from .._build import link as ordinary
from .._build.scheduler.step import CommandRunner
from .._errors import BuildError
from .._plan.commands import ExtensionPlan
from .bundle import Bundle, pack_library
from .deferral import RUNTIME_SOURCE, intercepted_functions

OBJECT_SECTION = ".cuda_build_ext.deferred"  # the linker drops it
_PACKAGE = Path(__file__).parent.parent
_MAIN = b"from cuda_build_ext._lazy.first_use import main\n\nmain()\n"
# First use imports nothing from the rooms above this one, nor from the fast path.
_ROOMS_LEFT_OUT = ("_backend", "_cli", "_fastpath", "_jit", "_run", "_setuptools")


def source_symbol(digest: str) -> str:
    """Return the name that an object gives to its placeholders' device code."""
    return f"__cuda_build_ext_source_{digest}"


def link(
    extension: ExtensionPlan, objects: Sequence[str], output: str, runner: CommandRunner
) -> None:
    """Link these objects into `output`. If none has deferred kernels, it is an ordinary link."""
    added = added_arguments(extension, objects, output, runner)
    if added:
        flags = (*added, *extension.link.trailing_flags, "-ldl")
        extension = replace(extension, link=replace(extension.link, trailing_flags=flags))
    ordinary.link(extension, objects, output, runner)


def added_arguments(
    extension: ExtensionPlan, objects: Sequence[str], output: str, runner: CommandRunner
) -> list[str]:
    """Return the runtime's object and then the link's options, if any kernel is deferred."""
    parts = [part for part in map(_bundle_in, objects) if part]
    if not parts:
        return []
    packed = pack_library(extension.name, parts, _program())
    flags = [_compile_runtime(extension, packed, Path(f"{output}.lazy"), runner)]
    flags += [f"-Wl,--wrap={name}" for name in sorted(intercepted_functions())]
    # CUDA keeps pointers to the kernels' names, so the library must never be unloaded.
    return [*flags, "-Wl,-z,nodelete", "-pthread"]


def _bundle_in(path: str) -> bytes:
    try:
        file = read_elf(path)
    except BuildError:  # Clang's objects for LTO aren't ELF files
        return b""
    return file.data(file.section_named(OBJECT_SECTION))


def _program() -> dict[str, bytes]:
    """Return the files of the program that compiles a kernel, by their names in the bundle."""
    files = {"__main__.py": _MAIN}
    for path in sorted(_PACKAGE.rglob("*.py")):
        relative = path.relative_to(_PACKAGE)
        if relative.parts[0] not in _ROOMS_LEFT_OUT:
            files[f"cuda_build_ext/{relative.as_posix()}"] = path.read_bytes()
    return files


def _compile_runtime(
    extension: ExtensionPlan, packed: bytes, directory: Path, runner: CommandRunner
) -> str:
    """Compile `runtime.c` with a library's bundle and table of kernels. Return the object."""
    directory.mkdir(exist_ok=True)
    (directory / "bundle.zip").write_bytes(packed)
    (directory / "kernels.h").write_text(_table(Bundle(packed, extension.output)), "ascii")
    (directory / "runtime.c").write_bytes(RUNTIME_SOURCE.read_bytes())
    flags = [*ordinary.machine_flags(extension), "-std=gnu11", "-O2", "-fPIC", "-fexceptions"]
    flags.append(f'-DBUNDLE_SECTION="{LAZY_SECTION}"')
    compiler = extension.link.linker.path
    runner.run([compiler, *flags, "-x", "c", "-c", "runtime.c"], directory=str(directory))
    return str(directory / "runtime.o")


def _table(bundle: Bundle) -> str:
    """Return the C text that lists each source and its kernels. Their names are identifiers."""
    lines, sources = [], []
    total = 0
    for digest in bundle.digests:
        kernels = bundle.source(digest).kernels
        symbol = source_symbol(digest)
        names = ",\n".join(f'"{name}"' for name in kernels)
        lines.append(f"extern const char {symbol}[];")
        lines.append(f"static const char *const names_{digest}[] = {{{names}}};")
        sources.append(f'{{{symbol}, "{digest}", names_{digest}, {len(kernels)}, {total}}}')
        total += len(kernels)
    lines.append(f"static struct source sources[] = {{{', '.join(sources)}}};")
    lines.append(f"static struct entity kernels[{total}];")
    return "\n".join(lines) + "\n"
