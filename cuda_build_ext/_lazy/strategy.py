"""The `CompileStrategy` that defers kernels. It takes the fast path's steps, and adds to them."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .._binary.elf import SHT_SYMTAB, read_elf
from .._build.scheduler.step import CommandRunner, CompileSteps
from .._build.strategy import PLAIN, CompileJob, CompileStrategy, Declined, LinkAction
from .._fastpath.context import HOST_PASS, FastContext, read_unit
from .._fastpath.dry_run import Argv, NvccSteps, value_after
from .._fastpath.host import ASSEMBLY as HOST_ASSEMBLY
from .._fastpath.step_cache import fast_path_version
from .._fastpath.steps import fast_steps
from .._fastpath.strategy import reason_to_decline, reason_to_keep_whole
from .._settings import Settings
from . import bundle, deferral, guard
from .link import OBJECT_SECTION, link, source_symbol
from .ptx import Module
from .toolkit import version_in

_IMAGE = re.compile(r"--image3=kind=(?P<kind>elf|ptx),sm=(?P<number>\w+),file=(?P<file>.*)")
_OLD_STANDARDS = ("--c++03", "--c++11", "--c++14")


@dataclass(frozen=True)
class LazyStrategy:
    """Defers the kernels of each CUDA source that allows it, and gives the rest to `at_once`."""

    settings: Settings
    at_once: CompileStrategy

    @property
    def name(self) -> str:
        """A deferred source is told from the others by its event "deferred"."""
        return "fast"

    @property
    def cache_tag(self) -> str:
        return f"lazy {_builder_version()} {self.at_once.cache_tag}"

    @property
    def link_action(self) -> LinkAction:
        return link

    def steps(self, job: CompileJob) -> CompileSteps | Declined:
        """Return the steps that compile a source, with placeholders for kernels if it can."""
        command = job.command
        if command.toolkit is None:
            return Declined() if self.at_once is PLAIN else self.at_once.steps(job)
        unchecked = self.settings.fast_unchecked
        reason = reason_to_decline(command, allow_unchecked=unchecked)
        if reason:
            return Declined(f"{reason}, so its kernels aren't deferred")
        keep_whole_because = "`fast` is off"
        if self.settings.fast:
            framework = job.plan.framework
            keep_whole_because = reason_to_keep_whole(command, framework, allow_unchecked=unchecked)
        # A launcher's steps give it the preprocessed text, which we must have.
        return fast_steps(
            replace(job, launchers=None),
            verify=False,
            keep_whole_because=keep_whole_because,
            variant=_Deferring(),
        )


def _builder_version() -> str:
    """Return a digest of this package's code, which the library will hold a copy of."""
    runtime = deferral.RUNTIME_SOURCE.read_bytes()
    return bundle.content_digest(fast_path_version().encode() + runtime)


class _Deferring:
    """The `Variant` of the fast path's steps that compiles placeholders. It runs in workers."""

    def reason_to_refuse(self, nvcc: NvccSteps) -> str:
        if nvcc.is_relocatable:
            return "its device code is linked with that of other sources"
        if any(flag in _OLD_STANDARDS for flag in nvcc.cudafe):
            return "deferring needs C++17"
        if not any(map(_IMAGE.fullmatch, nvcc.fatbinary)):
            return "fatbinary takes its images in an unknown form"
        return ""

    def rewrite(self, context: FastContext, pass_name: str, whole: str, shaken: str) -> str:
        """Return a pass's text with no kernel picked. Keep a device pass's text for later."""
        from .._fastpath.tree_shake.syntax import mask  # slow to import, and few steps need it

        guarded = guard.guard_kernels(shaken, mask(shaken))
        if pass_name != HOST_PASS:
            texts = [guarded]
            # An error that tree shaking causes in a kernel's body shows only on first use.
            if shaken != whole:
                texts.append(guard.guard_kernels(whole, mask(whole)))
            directory = _chunk_directory(context, pass_name)
            directory.mkdir(parents=True, exist_ok=True)
            chunks = [bundle.write_chunks(text.encode("latin-1"), directory) for text in texts]
            (directory / "texts.json").write_text(json.dumps(chunks))
        return guard.with_picked(guarded, [])

    def assembly(self, context: FastContext, nvcc: NvccSteps) -> str:
        """Write the source's bundle, and return the assembly that puts it into the object."""
        modules = _placeholder_modules(nvcc)
        if not deferral.deferred_kernels(modules[0]) or deferral.reason_in_ptx(modules):
            return ""
        source = _describe(context, nvcc, modules)
        chunks = {}
        for name, device_pass in source.passes.items():
            for text in device_pass.texts:
                chunks.update({chunk: _chunk_directory(context, name) / chunk for chunk in text})
        digest, packed = bundle.pack_source(source, chunks)
        Path(context.path("bundle.zip")).write_bytes(packed)
        # `fatbinData` is nvcc's label for the device code, by which `runtime.c` knows the source.
        symbol = source_symbol(digest)
        return (
            f".globl {symbol}\n.hidden {symbol}\n.set {symbol}, fatbinData\n"
            f'.section {OBJECT_SECTION},"e"\n.incbin "bundle.zip"\n'
        )

    def reason_to_discard(
        self, context: FastContext, runner: CommandRunner, nvcc: NvccSteps
    ) -> str:
        """Judge the finished object, and note what became of the source."""
        shutil.rmtree(context.path("chunks"), ignore_errors=True)
        modules = _placeholder_modules(nvcc)
        counts = [len(deferral.deferred_kernels(module)) for module in modules]
        if not any(counts):  # then the object is an ordinary one
            runner.result.remarks.append(f"{context.source} has no kernel to defer")
            return ""
        symbols = read_elf(context.object).symbols(SHT_SYMTAB)
        undefined = [symbol.name for symbol in symbols if not symbol.section]
        reason = deferral.reason_in_symbols(undefined) or deferral.reason_in_ptx(modules)
        if not reason:
            runner.result.events.append("deferred")
            runner.result.remarks.append(f"{context.source}: deferred {counts[0]} kernels")
        return reason

    def note_reason(self, context: FastContext, runner: CommandRunner, reason: str) -> None:
        runner.result.events.append("compiled at once")
        runner.result.remarks.append(f"{context.source} is compiled at once: {reason}")


def _chunk_directory(context: FastContext, pass_name: str) -> Path:
    return Path(context.path("chunks"), pass_name)


def _placeholder_modules(nvcc: NvccSteps) -> list[Module]:
    return [Module(read_unit(device_pass.ptx_file)) for device_pass in nvcc.device_passes]


def _describe(context: FastContext, nvcc: NvccSteps, modules: Sequence[Module]) -> bundle.Source:
    """Return what first use needs to know, with nvcc's commands made independent of this build."""

    def portable(arguments: Sequence[str]) -> list[str]:
        return [argument.replace(context.directory + os.sep, "") for argument in arguments]

    kernels = sorted(deferral.deferred_kernels(modules[0]))
    passes = {}
    for device_pass, module in zip(nvcc.device_passes, modules, strict=True):
        ids = deferral.deferred_kernels(module)
        texts = _chunk_directory(context, device_pass.name) / "texts.json"
        passes[device_pass.name] = bundle.DevicePass(
            cicc=portable(device_pass.cicc[1:]),
            unit_file=os.path.basename(value_after(device_pass.preprocess, "-o")),
            ptx_file=os.path.basename(device_pass.ptx_file),
            texts=json.loads(texts.read_text()),
            ids=[ids[name] for name in kernels],
        )

    outputs = ("--image3=", "--create=", "--embedded-fatbin=")
    options = [argument for argument in nvcc.fatbinary[1:] if not argument.startswith(outputs)]
    targets = []
    for image in filter(None, map(_IMAGE.fullmatch, nvcc.fatbinary)):
        pass_name, ptxas = _maker_of(image["file"], nvcc)
        fatbinary = portable([*options, image[0]])
        targets.append(bundle.Target(image["number"], pass_name, portable(ptxas[1:]), fatbinary))

    # The command's own nvcc may be a script or a link, far from the other tools.
    ptxas_path = shutil.which("ptxas", path=nvcc.variables["PATH"]) or context.argv[0]
    return bundle.Source(
        path=context.source,
        kernels=kernels,
        names_variables=deferral.names_variables(read_unit(context.path(HOST_ASSEMBLY))),
        module_id=Path(nvcc.module_id_file).read_text(),
        passes=passes,
        targets=targets,
        nvcc_version=version_in(read_unit(nvcc.device_passes[0].ptx_file)),
        nvcc_directory=os.path.dirname(os.path.realpath(ptxas_path)),
        builder=_builder_version(),
    )


def _maker_of(image_file: str, nvcc: NvccSteps) -> tuple[str, Argv]:
    """Return the name of the pass behind an image, and its ptxas command, which PTX lacks."""
    makers: dict[str, tuple[str, Argv]] = {}
    for device_pass in nvcc.device_passes:
        makers[device_pass.ptx_file] = device_pass.name, ()
        for ptxas in device_pass.ptxas:
            if "-o" in ptxas:
                makers[value_after(ptxas, "-o")] = device_pass.name, ptxas
    return makers[image_file]
