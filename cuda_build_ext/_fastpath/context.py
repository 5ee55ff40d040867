"""What every step of one source's fast route knows."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .._cache.store import Store, digest_of
from .._model.toolchain import Launcher
from .._steps import launcher as launch
from .._steps.step import CommandRunner


@dataclass(frozen=True)
class FastContext:
    source: str
    folder: str
    object: str
    torch_include: str
    torch_libraries: tuple[str, ...]
    library_includes: tuple[str, ...]
    # The cache's folder, and the digest of the tools and environment.
    step_cache: tuple[str, str] | None
    launcher: Launcher | None = None
    has_debug_info: bool = False

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def depfile(self, pass_name: str) -> str:
        return self.path(f"{pass_name}.d")

    def run_once(
        self,
        runner: CommandRunner,
        argv: Sequence[str],
        text: bytes,
        outputs: Sequence[str],
        device_input: str = "",
    ) -> None:
        """Run a command whose outputs follow from its arguments and `text`, unless it has been."""
        if self.step_cache is None:
            self._run(runner, argv, device_input)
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
            runner.result.output += entry.about["output"]
            runner.result.remarks.append(f"{self.source}: reused {os.path.basename(outputs[0])}")
            return
        already_printed = len(runner.result.output)
        self._run(runner, argv, device_input)
        made = [Path(path).read_bytes() for path in outputs]
        about = {"sizes": list(map(len, made)), "output": runner.result.output[already_printed:]}
        store.put("steps", key, about, b"".join(made))

    @property
    def shares_device_steps(self) -> bool:
        return self.launcher is not None and self.launcher.kind == "sccache"

    def _run(self, runner: CommandRunner, argv: Sequence[str], device_input: str) -> None:
        if self.shares_device_steps and device_input:
            self.launch_tool(runner, argv, device_input)
        else:
            runner.run(argv)

    def launch_tool(self, runner: CommandRunner, argv: Sequence[str], input_file: str) -> None:
        """Run cudafe++, cicc or ptxas through sccache."""
        assert self.launcher is not None
        # sccache finds the input by its distance from the end, wherever nvcc put it.
        at = argv.index("-o") if "-o" in argv else len(argv)
        program = shutil.which(argv[0], path=runner.variables["PATH"]) or argv[0]
        options = [word for word in (*argv[1:at], *argv[at + 2 :]) if word != input_file]
        words = [os.path.realpath(program), *options, input_file, *argv[at : at + 2]]
        folder = runner.root  # cicc's debug information records where it ran
        if not (self.has_debug_info and "--orig_src_path_name" in words):
            folder = self.folder
            words = [
                self.source if before == "--orig_src_path_name" else word.removeprefix(folder + "/")
                for word, before in zip(words, ["", *words], strict=False)
            ]
        launch.run(self.launcher, words, runner, folder)

    def _aliases(self) -> dict[str, str]:
        """Names for the installed headers' folders that are the same for every user."""
        if self.launcher is None or self.has_debug_info:
            return {}
        named = {each: f"/installed/{n}" for n, each in enumerate(self.library_includes)}
        named[self.torch_include] = "/installed/torch"
        private = (each for each in named if each.startswith("/") and not each.startswith("/usr/"))
        return {f"{each}/": f"{named[each]}/" for each in sorted(private, key=len)}

    def macro_prefix_maps(self) -> list[str]:
        return [f"-fmacro-prefix-map={real}={alias}" for real, alias in self._aliases().items()]

    def make_portable(self, path: str) -> None:
        """Take this build's and this user's folders out of a preprocessed file's line markers."""
        if self.launcher is not None:
            text = Path(path).read_bytes()
            for real, alias in reversed({**self._aliases(), f"{self.folder}/": ""}.items()):
                marker = re.compile(rb'(\n# \d+ ")' + re.escape(os.fsencode(real)))
                text = marker.sub(rb"\1" + alias.encode(), b"\n" + text)[1:]
            Path(path).write_bytes(text)

    def with_real_paths(self, output: str) -> str:
        for real, alias in self._aliases().items():
            output = output.replace(alias, real)
        return output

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
