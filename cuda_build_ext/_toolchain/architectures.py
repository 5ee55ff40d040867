"""GPU architectures, which GPUs can run their code, and lists of them as people type them.

nvcc is asked which architectures it supports, so a new one usually needs no change here. Add it to
the tables below if it has a family name, is a Tegra chip, or has a lower number than an older one.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .._errors import SettingError
from .._version import Version

MAX_LIST_LENGTH = 10_000
KEYWORDS = ("native", "all", "all-major")

_TEGRA = {(3, 2), (5, 3), (6, 2), (7, 2), (8, 7), (8, 8), (10, 1), (11, 0)}
THOR_BEFORE_CUDA_13 = (10, 1)
THOR = {THOR_BEFORE_CUDA_13, (11, 0)}  # one chip, which CUDA 13 renamed
_ORIN = (8, 7)
_ORIN_UNIFIED_SINCE = Version(13, 2)
# The architectures that older toolkits had. If nvcc lacks one of these, it is dropped with a
# warning. If nvcc lacks any other, that is an error.
RETIRED_NUMBERS = "20 21 30 32 35 37 50 52 53 60 61 62 70 72 75 101".split()
# The architectures that came after one with a higher number, with the first CUDA that has each.
LATECOMERS = {
    (8, 8): Version(13, 0),
    (10, 3): Version(12, 9),
    (10, 7): Version(13, 4),
    (11, 0): Version(13, 0),
}
SUFFIX_F_SINCE = Version(12, 9)
_FAMILIES = {
    "kepler+tesla": "3.7",
    "kepler": "3.5+PTX",
    "maxwell+tegra": "5.3",
    "maxwell": "5.0 5.2+PTX",
    "pascal": "6.0 6.1+PTX",
    "volta+tegra": "7.2",
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere+tegra": "8.7",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell+tegra": "11.0",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "rubin": "10.7+PTX",
}

_ITEM = re.compile(
    r"(?:(sm|compute)[_-]?)?(?:(\d{1,2})\.(\d)0?|(\d{1,3}))([af]?)(-real|-virtual|\+ptx)?", re.ASCII
)
# Items are separated by blanks and punctuation, including quotes and marks that were pasted along.
_BETWEEN_SEPARATORS = re.compile(r"[^\s;,|\\\"'`\[\]()\u2018\u2019\u201c\u201d\ufeff\u200b]+")
_EXAMPLE = 'write a list like "8.0;8.6;9.0a;12.0+PTX", or one of: ' + ", ".join(KEYWORDS)


@dataclass(frozen=True, order=True)
class Arch:
    """One GPU architecture, such as 8.6, 9.0a or 12.0+PTX.

    `str()` spells it that way, and architectures sort by number.
    """

    major: int
    minor: int
    suffix: str = ""
    ptx: bool = False

    def __str__(self) -> str:
        name = f"{self.major}.{self.minor}{self.suffix}"
        return f"{name}+PTX" if self.ptx else name

    @property
    def number(self) -> str:
        """The part of nvcc's name that follows `sm_`, such as `90a`."""
        return f"{self.major}{self.minor}{self.suffix}"

    @property
    def capability(self) -> tuple[int, int]:
        """The compute capability, which has no suffix."""
        return self.major, self.minor

    @property
    def is_tegra(self) -> bool:
        """Whether this is an embedded chip, such as a Jetson's."""
        return self.capability in _TEGRA

    def with_ptx(self, ptx: bool = True) -> Arch:
        """Return the same architecture with or without PTX."""
        return replace(self, ptx=ptx)

    @classmethod
    def from_number(cls, number: str) -> Arch:
        """Parse a number as nvcc spells it, such as `86`, `90a` or `120`."""
        digits = number.rstrip("af")
        return cls(int(digits[:-1]), int(digits[-1]), number[len(digits) :])


FUTURE_GPU = Arch(99, 0)  # stands for the GPUs that can run only today's PTX


@dataclass(frozen=True)
class Architectures:
    """The architectures that were chosen for a source, nvcc's flags for them, and the reason."""

    archs: tuple[Arch, ...]  # empty if the source is left out
    flags: tuple[str, ...]
    reason: str
    added: tuple[Arch, ...] = ()  # those that are beyond the project's own list
    covered: tuple[Arch, ...] = ()  # the wanted GPUs that have code
    gaps: tuple[tuple[Arch, str], ...] = ()  # each wanted GPU that has none, and why

    @classmethod
    def of(cls, archs: Iterable[Arch], reason: str) -> Architectures:
        """Return these architectures with the usual flags for them."""
        archs = canonical(archs)
        return cls(archs, tuple(to_gencode(archs)), reason)

    @property
    def is_useful(self) -> bool:
        """Whether there is code for a wanted GPU, or any code if no GPU in particular is wanted."""
        return bool(self.covered if self.gaps else self.archs)

    def __str__(self) -> str:
        return f"{format_list(self.archs)} ({self.reason})"


@dataclass(frozen=True)
class ArchList:
    """A list of architectures as typed. Its keywords and families depend on the machine."""

    archs: tuple[Arch, ...] = ()
    families: tuple[tuple[Arch, ...], ...] = ()
    keywords: tuple[str, ...] = ()

    @property
    def named(self) -> list[Arch]:
        """The architectures that were spelled out, and the members of each family."""
        named = list(self.archs)
        for family in self.families:
            named += family
        return named

    @classmethod
    def parse(cls, text: str) -> ArchList:
        """Parse a list in any of the usual spellings. Raises `SettingError`."""
        archs, families, keywords = [], [], []
        for item in _split_list(text):
            if item in KEYWORDS:
                keywords.append(item)
            elif item.removesuffix("+ptx") in _FAMILIES:
                families.append(_parse_family(item))
            else:
                archs.append(_parse_arch(item))
        if not (archs or families or keywords):
            raise SettingError(f"{text!r} names no GPU architecture", fix=_EXAMPLE)
        return cls(canonical(archs), tuple(families), tuple(keywords))


def canonical(archs: Iterable[Arch]) -> tuple[Arch, ...]:
    """Sort architectures and merge duplicates. The result has PTX if any duplicate has."""
    has_ptx: dict[Arch, bool] = {}
    for arch in archs:
        without_ptx = arch.with_ptx(False)
        has_ptx[without_ptx] = arch.ptx or has_ptx.get(without_ptx, False)
    return tuple(sorted(arch.with_ptx(ptx) for arch, ptx in has_ptx.items()))


def can_run(built: Arch, gpu: Arch, cuda: Version | None = None) -> bool:
    """Return whether code for `built` runs on `gpu`, under this version of CUDA if it is known."""
    if built.capability == gpu.capability or {built.capability, gpu.capability} == THOR:
        return True
    if built.suffix == "a" or built.capability > gpu.capability:
        return False
    if built.ptx and not built.suffix:
        return True
    # A Tegra chip runs only its own machine code, except for Orin under a recent CUDA.
    is_unified = gpu.capability == _ORIN and cuda is not None and cuda >= _ORIN_UNIFIED_SINCE
    return built.major == gpu.major and not built.is_tegra and (is_unified or not gpu.is_tegra)


def any_can_run(built: Iterable[Arch], gpu: Arch) -> bool:
    """Return whether the code for one of these architectures runs on `gpu`."""
    return any(can_run(arch, gpu) for arch in built)


def format_list(archs: Iterable[Arch]) -> str:
    """Spell architectures as `TORCH_CUDA_ARCH_LIST` takes them."""
    return ";".join(map(str, archs))


def to_gencode(archs: Iterable[Arch]) -> list[str]:
    """Return nvcc's `-gencode` flags for these architectures."""
    archs = canonical(archs)
    # nvcc refuses sm_100 beside sm_100f, whose machine code runs on the same chips.
    covered = {arch.capability for arch in archs if arch.suffix == "f"}
    flags = []
    for arch in archs:
        if arch.suffix or arch.capability not in covered:
            flags.append(f"-gencode=arch=compute_{arch.number},code=sm_{arch.number}")
        if arch.ptx:
            flags.append(f"-gencode=arch=compute_{arch.number},code=compute_{arch.number}")
    return flags


def _split_list(text: str) -> list[str]:
    """Split a list into lower-case items, dropping whatever was pasted along with it."""
    if len(text) > MAX_LIST_LENGTH:
        raise SettingError(f"the list may have at most {MAX_LIST_LENGTH} characters")
    text = unicodedata.normalize("NFKC", text).lower()
    text = re.sub(r"^\W*(?:(?:export|set)\s+|env:?\s*)?torch_cuda_arch_list\s*[=:]?", "", text)
    # A pasted flag names its virtual architecture as well, and only its `code=` counts.
    text = re.sub(
        r"--?(?:gencode|generate-code)[=\s]*|arch=compute_\w+,code=|-arch[=\s]", " ", text
    )
    text = re.sub(r"\(\s*(\d{1,2})\s*,\s*(\d)\s*\)", r" \1.\2 ", text)  # get_device_capability()
    found = re.search(r"(?<![\w.])(\d|1\d),(\d)(?![\d.])", text)
    if found:
        raise SettingError(
            f"{found[0]!r} is ambiguous: a decimal comma, or two architectures",
            fix=f'write "{found[1]}.{found[2]}", and separate architectures with ";"',
        )
    text = re.sub(r"\s*\+\s*", "+", text.replace("ada lovelace", "ada"))
    return _BETWEEN_SEPARATORS.findall(text)


def _parse_family(item: str) -> tuple[Arch, ...]:
    """Return the members of a family such as `ampere`. `+ptx` applies to the newest member."""
    members = [_parse_arch(name) for name in _FAMILIES[item.removesuffix("+ptx")].lower().split()]
    if item.endswith("+ptx"):
        members[-1] = members[-1].with_ptx()
    return tuple(members)


def _parse_arch(item: str) -> Arch:
    """Parse one item such as `8.6`, `86`, `sm_90a` or `12.0+ptx`."""
    found = _ITEM.fullmatch(item)
    if found is None:
        raise SettingError(f"{item!r} is not a GPU architecture", fix=_EXAMPLE)
    prefix, major, minor, digits, suffix, ending = found.groups()
    ptx = prefix == "compute" or ending in ("+ptx", "-virtual")
    if digits is None:
        return Arch(int(major), int(minor), suffix, ptx)
    if int(digits) < 20:  # a bare major, such as 8 or 12
        return Arch(int(digits), 0, suffix, ptx)
    return Arch.from_number(digits + suffix).with_ptx(ptx)
