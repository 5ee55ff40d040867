"""Read the architectures in nvcc's `-gencode`, `-arch` and `-code` flags, and write such flags."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .architectures import Arch
from .flags import Option, parse_nvcc_args, to_arguments

ARCH_OPTIONS = ("-gencode", "-arch", "-code")
_CODE = re.compile(r"\b(sm|compute|lto)_(\d{2,3}[af]?)\b")


class Code(NamedTuple):
    """One name in a `-gencode` option, such as `sm_80` or `compute_90a`."""

    kind: str  # "sm" for machine code, "compute" for PTX, or "lto"
    arch: Arch

    @property
    def built(self) -> Arch:
        return self.arch.with_ptx(self.kind == "compute")


def names_architectures(nvcc_flags: Iterable[str]) -> bool:
    """Return whether these flags choose architectures themselves."""
    return any(option.name in ARCH_OPTIONS for option in parse_nvcc_args(nvcc_flags))


def without_architectures(nvcc_flags: Iterable[str]) -> tuple[str, ...]:
    """Return the flags that don't choose architectures."""
    options = parse_nvcc_args(nvcc_flags)
    return to_arguments(option for option in options if option.name not in ARCH_OPTIONS)


def codes_in(nvcc_flags: Iterable[str]) -> list[Code]:
    """List all the code that these flags ask for by number, whether or not nvcc can build it."""
    codes = []
    for option in as_gencode(parse_nvcc_args(nvcc_flags)):
        codes += parse_gencode(option.value)[1]
    return codes


def as_lto(nvcc_flags: Iterable[str]) -> tuple[str, ...]:
    """Return architecture flags that do what these do beside `-dlto`."""
    codes = [Code(code.kind.replace("sm", "lto"), code.arch) for code in codes_in(nvcc_flags)]
    return to_arguments(gencode_option([code]) for code in codes)


def parse_gencode(value: str) -> tuple[list[Code], list[Code]]:
    """Return the names in the `arch=` part of a `-gencode` value, and those in its `code=` part."""

    def parse(text: str) -> list[Code]:
        return [Code(kind, Arch.from_number(number)) for kind, number in _CODE.findall(text)]

    virtual, _, codes = value.partition("code=")
    return parse(virtual), parse(codes)


def gencode_option(codes: Sequence[Code]) -> Option:
    """Make a `-gencode` option that builds these codes from the PTX of the oldest."""
    oldest = min(code.arch for code in codes)
    names = ",".join(f"{code.kind}_{code.arch.number}" for code in codes)
    value = f"arch=compute_{oldest.number},code=[{names}]"
    return Option("-gencode", value, (f"-gencode={value}",))


def as_gencode(options: Sequence[Option]) -> list[Option]:
    """Return the architecture options, with `-arch` and `-code` turned into a `-gencode`.

    Each keeps the arguments that were typed. An `-arch` that names a keyword stays as it is.
    """
    gencodes = [option for option in options if option.name == "-gencode"]
    archs = [option for option in options if option.name == "-arch"]
    codes = [option for option in options if option.name == "-code"]
    if not archs:
        gencodes += [Option("-gencode", f"code={code.value}", code.arguments) for code in codes]
        return gencodes
    arch = archs[-1]
    named = _CODE.search(arch.value)
    if named is None:
        return [*gencodes, arch]
    virtual = f"compute_{named[2]}"
    # With no -code, `-arch=sm_80` stands for both machine code and PTX.
    built = ",".join(code.value for code in codes) or f"{arch.value},{virtual}"
    value = f"arch={virtual},code={built}"
    return [*gencodes, Option("-gencode", value, to_arguments([arch, *codes]))]
