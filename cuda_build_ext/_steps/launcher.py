"""Run a compiler through the launcher. This happens in worker processes.

A launcher gets only finished, preprocessed text. So its idea of which headers matter can't make a
result stale, and no path of the project's is in its key. docs/sharing.md has the one exception.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._config.environment import Environment
from .._model.toolchain import Launcher
from .._probe import launcher as probe
from .diagnostics import has_error
from .step import CommandRunner, StepFailedError

# Whatever its configuration says, ccache must decide by the text and the compiler's contents.
_STRICT_CCACHE = {
    "CCACHE_NODIRECT": "1",
    "CCACHE_NODEPEND": "1",
    "CCACHE_COMPILERCHECK": "content",
    "CCACHE_SLOPPINESS": "",
    "CCACHE_IGNOREOPTIONS": "",
}
_UNSET = ("CCACHE_DISABLE", "CCACHE_DIRECT", "CCACHE_DEPEND")
_WITH_A_VALUE = (
    "-I",
    "-D",
    "-U",
    "-isystem",
    "-iquote",
    "-idirafter",
    "-include",
    "-imacros",
    "-x",
)
_FOR_THE_PREPROCESSOR = (*_WITH_A_VALUE, "-Wp,", "-fmacro-prefix-map=")
_READS_A_FILE = re.compile(rb'\.incbin\b|"\s*\.include\b')


def run(launcher: Launcher, argv: Sequence[str], runner: CommandRunner, folder: str) -> None:
    variables = {name: value for name, value in runner.variables.items() if name not in _UNSET}
    # sccache may start a server now, which outlives our temporary folder.
    variables["TMPDIR"] = os.path.dirname(runner.variables["TMPDIR"])
    if launcher.kind == "ccache":
        variables.update(_STRICT_CCACHE)

    def check_servers() -> None:
        if why := _trouble(launcher, runner.variables["TMPDIR"], variables):
            raise runner.failure(why)

    watch = (launcher.timeout, check_servers) if launcher.kind == "sccache" else None
    try:
        runner.run([*launcher.command, *argv], folder=folder, variables=variables, watch=watch)
    except StepFailedError:
        own = re.sub(r"(?m)^s?ccache: .*", "", runner.result.output)
        # What failed on another machine may not fail here.
        is_remote = "Job failed on server" in runner.result.output
        runner.result.launcher_failed = is_remote or not has_error(own)
        raise


def _trouble(launcher: Launcher, scratch: str, variables: Mapping[str, str]) -> str | None:
    """A long step is no fault. But meanwhile, a request that needs no work must be answered."""
    if launcher.cluster_cpus and not probe.cluster_cpus(launcher, Environment(variables)):
        return "its build servers are gone"
    folder = Path(scratch, f"canary{os.getpid()}")
    folder.mkdir(exist_ok=True)
    (folder / "canary.ii").write_text("int canary;\n")
    try:
        subprocess.run(
            [*launcher.command, launcher.canary_compiler, "-c", "canary.ii", "-o", "canary.o"],
            cwd=folder,
            env=variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=launcher.timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {launcher.timeout:g} s"
    return None


def compile_text(
    launcher: Launcher, compiler: Sequence[str], text: str, output: str, runner: CommandRunner
) -> None:
    """`text` and `output` are files in one folder."""
    folder = os.path.dirname(text)
    words = [
        word
        for word, before in zip(compiler, ["", *compiler], strict=False)
        if not word.startswith(_FOR_THE_PREPROCESSOR) and before not in _WITH_A_VALUE
    ]
    if _READS_A_FILE.search(Path(text).read_bytes()):
        runner.run([*words, "-c", text, "-o", output])
    else:
        names = [os.path.basename(each) for each in (text, output)]
        run(launcher, [*words, "-c", names[0], "-o", names[1]], runner, folder)
