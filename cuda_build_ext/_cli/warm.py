"""`cuda-build-ext warm`: compile a package's deferred kernels ahead, or export the list of them."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from .._binary.artifact import find_artifact
from .._binary.build_record import has_deferred_kernels
from .._build.context import BuildContext, current_context
from .._errors import BuildError, SettingError
from .._lazy import kernel_lists, warm
from .._lazy.bundle import Kernel, read_bundle
from .._lazy.kernel_lists import Entry
from .._lazy.kernel_store import KernelStore
from .._toolchain.architectures import Arch, ArchList, format_list


def run(arguments: argparse.Namespace) -> int:
    """Make the chosen kernels ready, and print a line for each library."""
    context = current_context()
    stores = _stores(arguments.package, context)
    if arguments.export:
        _export(stores, arguments.export)
        return 0
    gpus = _parse_gpus(arguments.arch, context) if arguments.arch else []
    if arguments.all:
        chosen = [_all_kernels(store, gpus, context) for store in stores]
    else:
        chosen = _listed_kernels(stores, arguments, gpus, context)
    for store, kernels in zip(stores, chosen, strict=True):
        if kernels:
            try:
                directory, compiled = warm.warm(store, kernels, context, arguments.jobs)
            except OSError as error:
                raise BuildError(f"the kernels can't be stored: {error}") from None
            archs = format_list(sorted({kernel.gpu for kernel in kernels}))
            print(
                f"{store.bundle.extension}: {len(kernels)} kernels are ready for {archs} in "
                f"{directory}; {compiled} had to be compiled"
            )
    return 0


def _stores(name: str, context: BuildContext) -> list[KernelStore]:
    """Return the store of each library in a package that has deferred kernels."""
    artifact = find_artifact(name)
    if artifact.is_wheel:
        raise BuildError(f"{name} is a wheel", fix="install it, and then name its package")
    paths = [path for path, each in artifact.libraries.items() if has_deferred_kernels(each.file)]
    bundles = filter(None, map(read_bundle, paths))
    stores = [KernelStore(bundle, context.settings) for bundle in bundles]
    if not stores:
        raise BuildError(f"{name} has no deferred kernel, and so needs no warming")
    if stores[0].warning:
        context.reporter.warn(stores[0].warning)
    return stores


def _export(stores: Sequence[KernelStore], path: str) -> None:
    entries = set().union(*map(kernel_lists.used_before, stores))
    if not entries:
        raise BuildError("no run has used a kernel of it yet", fix="run your program first")
    try:
        Path(path).write_bytes(os.fsencode(kernel_lists.format_list(entries)))
    except OSError as error:
        raise BuildError(f"{path} can't be written: {error.strerror}") from None
    print(f"{path} lists {len(entries)} kernels")


def _parse_gpus(text: str, context: BuildContext) -> list[Arch]:
    parsed = ArchList.parse(text)
    gpus = {Arch(*arch.capability) for arch in parsed.named}
    if parsed.keywords == ("native",) and context.gpus:
        gpus.update(_visible_gpus(context))
    elif parsed.keywords:
        raise SettingError(f"--arch {text} names no GPU here", fix='write a list like "8.6;9.0"')
    return sorted(gpus)


def _visible_gpus(context: BuildContext) -> list[Arch]:
    return sorted({Arch(*gpu.arch.capability) for gpu in context.gpus})


def _all_kernels(store: KernelStore, gpus: list[Arch], context: BuildContext) -> list[Kernel]:
    """List a library's kernels for the named GPUs, or the visible ones, or all it was built for."""
    gpus = gpus or _visible_gpus(context) or warm.built_gpus(store.bundle)
    for gpu in gpus:
        warm.require_code_for(store.bundle, gpu)
    return warm.all_kernels(store.bundle, gpus)


def _listed_kernels(
    stores: Sequence[KernelStore],
    arguments: argparse.Namespace,
    gpus: list[Arch],
    context: BuildContext,
) -> list[list[Kernel]]:
    """Return, for each library, the kernels of the given list, or those that earlier runs used."""
    if arguments.list:
        entries = _read_list(arguments.list)
    else:
        entries = set().union(*map(kernel_lists.used_before, stores))
    if gpus:
        entries = {(gpu, name) for gpu in gpus for _, name in entries}

    chosen = []
    unknown = set(entries)
    for store in stores:
        kernels = []
        for entry, named in kernel_lists.kernels_named(store.bundle, entries).items():
            if named:
                warm.require_code_for(store.bundle, entry[0])
                unknown.discard(entry)
            kernels += [
                each for each in named if store.bundle.source(each.digest).target_for(each.gpu)
            ]
        chosen.append(kernels)
    if not any(chosen):
        origin = f"{arguments.list} names" if arguments.list else "earlier runs have used"
        raise BuildError(
            f"{origin} no kernel of {arguments.package}",
            fix=f"cuda-build-ext warm {shlex.quote(arguments.package)} --all",
        )
    if unknown and arguments.list:
        lacking = f"{len(unknown)} kernels of the list, such as {min(unknown)[1]}"
        context.reporter.warn(f"{arguments.package} lacks {lacking}")
    return chosen


def _read_list(path: str) -> set[Entry]:
    try:
        text = Path(path).read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise BuildError(f"{path} is not UTF-8 text", fix="save it as UTF-8") from None
    except OSError as error:
        raise BuildError(f"{path} can't be read: {error.strerror}") from None
    return kernel_lists.parse_list(text, path)
