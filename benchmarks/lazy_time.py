"""Measure `install --lazy` on three heavy public projects, unedited, against torch's builder.

Each part is a command of its own, and they share a directory. Run `install` first; `compare` also
needs `torch`. docs/internals/benchmarks.md has the figures.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import downloads
from build_time import environment

from cuda_build_ext._binary.elf import read_elf

TOOL = [sys.executable, "-m", "cuda_build_ext"]
CHECKS = [sys.executable, str(Path(__file__).with_name("lazy_checks.py"))]


@dataclass(frozen=True)
class Project:
    version: str
    module: str
    force_build: str  # the variable that keeps its setup.py from downloading a wheel
    sample: str = ""  # torch's builder compiles only the sources with this in their name


PROJECTS = {
    # The sample is one file of each of its three kinds, which have 24 files each.
    "flash-attn": Project(
        "2.8.3.post2", "flash_attn_2_cuda", "FLASH_ATTENTION_FORCE_BUILD", "_hdim64_fp16_causal_"
    ),
    "mamba-ssm": Project("2.3.2.post1", "selective_scan_cuda", "MAMBA_FORCE_BUILD"),
    "causal-conv1d": Project("1.7.0", "causal_conv1d_cuda", "CAUSAL_CONV1D_FORCE_BUILD"),
}
# Runs a setup.py with torch's builder, for 9.0 alone and with only the sampled sources.
_WITH_TORCH = """
import os, runpy, sys, setuptools
sample, setup = sys.argv.pop(1), setuptools.setup

def setup_for_one_target(**arguments):
    for extension in arguments["ext_modules"]:
        extension.sources = [source for source in extension.sources if sample in source]
        flags = extension.extra_compile_args["nvcc"]
        flags[:] = [flag for flag in flags if not flag.startswith(("-gencode", "arch="))]
        flags.append("-gencode=arch=compute_90,code=sm_90")
    setup(**arguments)

setuptools.setup = setup_for_one_target
sys.argv[0] = "setup.py"
runpy.run_path("setup.py", run_name="__main__")
print("compilers' CPU seconds:", round(sum(os.times()[2:4])))
"""


class Benchmark:
    """The parts of the benchmark, for one project."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.project = name, PROJECTS[name]
        self.directory = options.directory.resolve() / name
        self.site = self.directory / "site"
        self.sdist = downloads.sdist(name, self.project.version, options.downloads)
        self.variables = environment(self.directory / "cache", 1)
        self.variables[self.project.force_build] = "TRUE"
        paths = filter(None, (str(self.site), os.environ.get("PYTHONPATH")))
        self.variables["PYTHONPATH"] = os.pathsep.join(paths)
        self.directory.mkdir(parents=True, exist_ok=True)

    def install(self) -> None:
        for old in (self.site, self.directory / "cache"):
            shutil.rmtree(old, ignore_errors=True)
        options = ["--lazy", "--arch", "9.0", "--no-deps", "--target", self.site]
        self._time("install --lazy", [*TOOL, "install", *options, self.sdist])
        self._run([*TOOL, "inspect", self.project.module])

    def torch(self) -> None:
        sources = self._unpacked()
        shutil.rmtree(sources / "build", ignore_errors=True)
        argv = [sys.executable, "-c", _WITH_TORCH, self.project.sample, "build_ext"]
        self._time("torch's builder", argv, sources)

    def use(self) -> None:
        """Time a forward and a backward pass with no kernel compiled, then in new processes."""
        shutil.rmtree(self.directory / "cache/v1/kernels", ignore_errors=True)
        for _ in range(3):
            self._run([*CHECKS, "use", self.name])

    def warm(self) -> None:
        shutil.rmtree(self.directory / "cache/v1/kernels", ignore_errors=True)
        self._time("warm --all", [*TOOL, "warm", self.project.module, "--all"])

    def test(self) -> None:
        self._run([*CHECKS, "test", self.name, self._unpacked()])

    def compare(self) -> None:
        """Count the compiled kernels whose instructions are those of torch's builder."""
        (library,) = self._unpacked().glob(f"build/lib*/{self.project.module}*.so")
        complete = _machine_code(library)
        lazy = {}
        stored = [*self.site.glob("*.kernels/*/sm_*"), *self.directory.glob("cache/v1/kernels/*/*")]
        for path in stored:
            fatbin = path.read_bytes()[16:]  # after the header of `kernel_store`
            if fatbin:
                with tempfile.NamedTemporaryFile(suffix=".fatbin") as file:
                    Path(file.name).write_bytes(fatbin)
                    lazy |= _machine_code(Path(file.name))
        both = complete.keys() & lazy.keys()
        different = sorted(name for name in both if complete[name] != lazy[name])
        print(f"{self.name}: {len(both) - len(different)} of {len(both)} kernels are the same")
        for name in different[:5]:
            print(f"  {len(lazy[name])} bytes for {len(complete[name])}: {name}")

    def _unpacked(self) -> Path:
        top = self.directory / self.sdist.name.removesuffix(".tar.gz")
        if not top.exists():
            with tarfile.open(self.sdist) as archive:
                archive.extractall(self.directory, filter="data")
        return top

    def _run(self, argv: list[str | Path]) -> None:
        subprocess.run(argv, env=self.variables, cwd=self.directory, check=True)

    def _time(self, label: str, argv: list[str | Path], directory: Path | None = None) -> None:
        log = self.directory / f"{label.split()[0]}.log"
        started = time.monotonic()
        with log.open("wb") as file:
            process = subprocess.Popen(
                argv, env=self.variables, cwd=directory or self.directory, stdout=file, stderr=file
            )
            _, status, usage = os.wait4(process.pid, 0)
        lines = log.read_text(errors="replace").splitlines()
        if status:
            raise SystemExit("\n".join([f"{self.name}: {label} failed:", *lines[-30:]]))
        print(
            f"{self.name}: {label}: {time.monotonic() - started:.0f} s, "
            f"{usage.ru_utime + usage.ru_stime:.0f} CPU s, "
            f"largest process {usage.ru_maxrss / 1024**2:.2f} GiB\n  {lines[-1]}",
            flush=True,
        )


def _machine_code(binary: Path) -> dict[str, bytes]:
    code = {}
    with tempfile.TemporaryDirectory() as directory:
        argv = ["cuobjdump", "--extract-elf", "all", binary]
        subprocess.run(argv, cwd=directory, stdout=subprocess.DEVNULL, check=True)
        for cubin in map(read_elf, Path(directory).iterdir()):
            for section in cubin.sections:
                if section.name.startswith(".text."):
                    code[section.name.removeprefix(".text.")] = cubin.data(section)
    return code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["install", "torch", "use", "warm", "test", "compare"])
    parser.add_argument("projects", nargs="+", choices=PROJECTS)
    parser.add_argument("--directory", type=Path, default=Path("build/lazy"))
    parser.add_argument("--downloads", type=Path, default=Path("build/downloads"))
    options = parser.parse_args()
    for name in options.projects:
        getattr(Benchmark(name, options), options.part)()


if __name__ == "__main__":
    main()
