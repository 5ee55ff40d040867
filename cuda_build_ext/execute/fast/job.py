"""What every step of one source's fast route knows."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..cache.store import Store, digest_of
from ..steps import Shell


@dataclass(frozen=True)
class Job:
    source: str
    folder: str
    object: str
    torch_include: str
    torch_libraries: tuple[str, ...]
    library_includes: tuple[str, ...]
    # The cache's folder, and the digest of the tools and environment.
    step_cache: tuple[str, str] | None

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def depfile(self, pass_name: str) -> str:
        return self.path(f"{pass_name}.d")

    def run_once(
        self,
        shell: Shell,
        argv: Sequence[str],
        text: bytes,
        outputs: Sequence[str],
    ) -> None:
        """Run a command whose outputs follow from its arguments and `text`, unless it has been."""
        if self.step_cache is None:
            shell.run(argv)
            return
        store = Store(self.step_cache[0])
        key = digest_of(
            [self.step_cache[1], self._portable(argv), digest_of(self._without_folder(text))]
        )
        if entry := store.get("steps", key):
            offset = 0
            for path, size in zip(outputs, entry.about["sizes"], strict=True):
                Path(path).write_bytes(entry.payload[offset : offset + size])
                offset += size
            shell.result.output += entry.about["output"]
            shell.result.remarks.append(f"{self.source}: reused {os.path.basename(outputs[0])}")
            return
        already_printed = len(shell.result.output)
        shell.run(argv)
        made = [Path(path).read_bytes() for path in outputs]
        about = {"sizes": list(map(len, made)), "output": shell.result.output[already_printed:]}
        store.put("steps", key, about, b"".join(made))

    def _without_folder(self, text: bytes) -> bytes:
        return text.replace(os.fsencode(self.folder), b"")

    def _portable(self, argv: Sequence[str]) -> list[str]:
        """Without our own files' names, which vary with the build and with the other targets."""
        # The full path of the source reaches the output only as debug information, and the
        # list of targets only through the text.
        return [
            word
            for word, before in zip(argv, ["", *argv], strict=False)
            if self.folder not in word
            and before != "--orig_src_path_name"
            and not word.startswith("-D__CUDA_ARCH_LIST__=")
        ]
