"""What a wheel's binaries were built for. docs/wheels.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields

from .errors import BuildError

RECORD_FILE = "cuda-build-ext.json"
RECORD_FORMAT = 1


@dataclass(frozen=True)
class BuildRecord:
    """The contents of the file that a wheel carries in its `.dist-info` folder."""

    torch: str
    torch_cuda: str | None  # None where no extension uses CUDA
    toolkit: str | None
    cxx11_abi: bool
    stable_abi: str | None  # the oldest torch, where every extension keeps to the stable ABI
    targets: Mapping[str, str]  # by extension; "" for one with no device code
    sources: str  # a digest of the project's sources and build options
    repairs: tuple[str, ...] = ()  # stored only if there are any

    def to_json(self) -> str:
        stored = {"format": RECORD_FORMAT, **asdict(self)}
        if not self.repairs:
            del stored["repairs"]
        return json.dumps(stored, indent=2, sort_keys=True) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> BuildRecord:
        """Parse a record. Raises `BuildError` for one that is damaged or in an unknown format."""
        try:
            stored = json.loads(text)
            version = stored["format"]
            if version != RECORD_FORMAT:
                raise BuildError(f"its build record has format {version!r}, which is unknown here")
            stored["repairs"] = tuple(stored.get("repairs", ()))
            record = cls(**{field.name: stored[field.name] for field in fields(cls)})
            strings = [record.torch, record.sources, *record.targets.values(), *record.repairs]
            strings += filter(None, (record.torch_cuda, record.toolkit, record.stable_abi))
            if not all(isinstance(value, str) for value in strings):
                raise TypeError("a value is not text")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise BuildError(f"its build record can't be read: {error!r}") from None
        return record
