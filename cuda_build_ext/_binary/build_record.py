"""The build record, which says what torch, CUDA and ABI a binary was built for.

A wheel carries it as a JSON file, and each binary as a string in its `.comment` section.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any
from urllib.parse import parse_qsl, urlencode

from .._errors import BuildError
from .elf import Elf
from .pe import Pe

RECORD_FILE = "cuda-build-ext.json"
RECORD_FORMAT = 1
MERGED_FORMAT = 2  # a list of records in format 1
# Format 1 and the key `lazy`. Its own number keeps older releases from taking such a wheel.
LAZY_FORMAT = 3
LAZY_SECTION = ".cuda_build_ext.lazy"  # of a library with deferred kernels; it holds their source
_COMMENT_START = "cuda-build-ext 1 "

# The stable ABI is made of C functions, named `aoti_torch_…` and `torch_…`. These are the others:
# a member of one of torch's C++ namespaces, with its vtable or type information, and the
# `THP…` names of torch's Python bindings.
_UNSTABLE = re.compile(
    r"_Z(?:T[VISTHW]|GV)?Z?N[rVKRO]*"
    r"(?:2at|3c10|4c10d|6caffe2|5torch(?!6stable|10headeronly)|8pybind11.*2at)"
    r"|(?:_Z\d+)?THC?P[A-Z]"
)


@dataclass(frozen=True)
class BuildRecord:
    """One build's record. The fields' names are the keys of the stored format."""

    torch: str
    torch_cuda: str | None  # None where no extension uses CUDA
    toolkit: str | None
    cxx11_abi: bool
    stable_abi: str | None  # the oldest torch, where every extension keeps to the stable ABI
    # The architectures of each extension, which are "" for one with no device code.
    targets: Mapping[str, str] = field(default_factory=dict)
    sources: str = ""  # a digest of the project's sources and build options
    repairs: tuple[str, ...] = ()  # stored only if there are any
    torch_hip: str | None = None  # stored only for a build with device code for ROCm
    lazy: bool = False  # it needs the compiler of `toolkit` at run time; stored only if so

    @property
    def variant(self) -> str:
        """Return the label of its libraries in a merged wheel, such as `cu130torch2_14`."""
        device = f"cu{self.torch_cuda.replace('.', '')}" if self.torch_cuda else "cpu"
        if self.torch_hip:
            device = f"rocm{self.torch_hip.replace('.', '')}"
        if self.stable_abi:
            torch = "stable" + self.stable_abi.replace(".", "_")
        else:
            torch = "torch" + "_".join(re.findall(r"\d+", self.torch)[:2])
        abi = "" if self.cxx11_abi else "oldabi"
        return f"{device}{torch}{abi}"

    def to_json(self) -> str:
        """Return the text of the file in a wheel's `.dist-info` directory."""
        return _as_json(self._stored())

    def to_comment(self) -> str:
        """Return the text for a binary's `.comment` section, with no quote or backslash in it."""
        values = {
            "torch": self.torch,
            "torch_cuda": self.torch_cuda,
            "toolkit": self.toolkit,
            "stable_abi": self.stable_abi,
            "cxx11_abi": "1" if self.cxx11_abi else None,
            "repairs": ",".join(self.repairs),
        }
        given = {name: value for name, value in values.items() if value}
        return _COMMENT_START + urlencode(given, safe=",/")

    @classmethod
    def from_comment(cls, section: bytes) -> BuildRecord | None:
        """Return the record among the strings of a `.comment` section, if there is one."""
        for text in section.decode("latin-1").split("\0"):
            if not text.startswith(_COMMENT_START):
                continue
            values = dict(parse_qsl(text.removeprefix(_COMMENT_START)))
            if "torch" in values:
                return cls(
                    torch=values["torch"],
                    torch_cuda=values.get("torch_cuda"),
                    toolkit=values.get("toolkit"),
                    cxx11_abi="cxx11_abi" in values,
                    stable_abi=values.get("stable_abi"),
                    repairs=tuple(filter(None, values.get("repairs", "").split(","))),
                )
        return None

    def _stored(self) -> dict[str, object]:
        stored = {"format": LAZY_FORMAT if self.lazy else RECORD_FORMAT, **asdict(self)}
        for optional in ("repairs", "torch_hip", "lazy"):
            if not stored[optional]:
                del stored[optional]
        return stored


def merged_json(records: Sequence[BuildRecord]) -> str:
    """Return the text of the file in a wheel that was merged from these builds."""
    return _as_json({"format": MERGED_FORMAT, "builds": [record._stored() for record in records]})


def _as_json(stored: Mapping[str, object]) -> str:
    return json.dumps(stored, indent=2, sort_keys=True) + "\n"


def read_records(text: str | bytes) -> list[BuildRecord]:
    """Parse a wheel's file. Raise `BuildError` if it is damaged or in an unknown format."""
    try:
        stored = json.loads(text)
        builds = stored["builds"] if stored["format"] == MERGED_FORMAT else [stored]
        if not builds:
            raise ValueError("it lists no build")
        return [_parse(build) for build in builds]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BuildError(f"its build record can't be read: {error!r}") from None


def _parse(stored: dict[str, Any]) -> BuildRecord:
    version = stored["format"]
    if version not in (RECORD_FORMAT, LAZY_FORMAT):
        raise BuildError(f"its build record has format {version!r}, which is unknown here")
    stored["repairs"] = tuple(stored.get("repairs", ()))
    stored.setdefault("torch_hip", None)
    stored["lazy"] = version == LAZY_FORMAT
    record = BuildRecord(**{key.name: stored[key.name] for key in fields(BuildRecord)})
    strings = [record.torch, record.sources, *record.targets.values(), *record.repairs]
    strings += filter(
        None, (record.torch_cuda, record.torch_hip, record.toolkit, record.stable_abi)
    )
    if not all(isinstance(value, str) for value in strings):
        raise TypeError("a value is not text")
    return record


def is_torch_dll(name: str) -> bool:
    """Return whether this is the file name of one of torch's libraries for Windows."""
    return re.fullmatch(r"(?:c10|torch)(?:_\w+)?\.dll", name, re.IGNORECASE) is not None


def has_deferred_kernels(binary: Elf | Pe | None) -> bool:
    """Return whether a library was built with `lazy`, and compiles some kernels on first use."""
    return isinstance(binary, Elf) and binary.section_named(LAZY_SECTION).size > 0


def unstable_symbols(binary: Elf | Pe) -> list[str]:
    """List the symbols that a binary takes from torch, and that are outside the stable ABI."""
    if isinstance(binary, Pe):  # it says which library each name comes from
        imports = binary.imports()
        taken = (name for library in filter(is_torch_dll, imports) for name in imports[library])
        return sorted(name for name in taken if not name.startswith(("aoti_torch_", "torch_")))
    undefined = (symbol.name for symbol in binary.symbols() if not symbol.section)
    return sorted(filter(_UNSTABLE.match, undefined))


def checked_record(record: BuildRecord | None, binary: Elf) -> BuildRecord | None:
    """Return the record, without its claim to the stable ABI if the binary's symbols belie it.

    The flags only state an intention. torch 2.9 doesn't enforce them, and a source or a static
    library may have been compiled without them.
    """
    if record is not None and record.stable_abi and unstable_symbols(binary):
        return replace(record, stable_abi=None)
    return record
