"""Projects with other build systems, installed where NVIDIA's wheels are the only toolkit."""

import os
import shutil
import sys
import tarfile
from pathlib import Path

from needs import needs
from projects import PACKAGES, Output, Project, run

from cuda_build_ext._toolchain.torch_install import torch_directory

PROGRAMS = {"cmake": ("cmake",), "make": ("make",), "wrapped_compile": (), "patched_ninja": ()}


def only_wheels():
    """Return variables under which there is no toolkit but the one beside torch, if it has one."""
    if not any(torch_directory().parent.glob("nvidia/cu*/bin/nvcc")):
        return {}
    directories = [str(Path(sys.executable).parent), *os.environ["PATH"].split(os.pathsep)]
    path = [directory for directory in directories if not Path(directory, "nvcc").exists()]
    return {"PATH": os.pathsep.join(path), "CUDA_BUILD_EXT_SYSTEM_TOOLKITS": "0"}


class Installed(Project):
    """A project that `install` puts into a directory of its own."""

    @property
    def site(self):
        return self.root.parent / "site"

    def of_kind(self, kind):
        """Copy in the module `demo`, with one of the build systems in `PROGRAMS`."""
        needs(*PROGRAMS[kind])
        assert (PACKAGES / "build_systems" / kind).is_dir()
        return self.copy_in("build_systems/common").copy_in(f"build_systems/{kind}")

    def sdist(self):
        """Pack the project. pip unpacks an sdist into another directory each time."""
        path = self.root.parent / "demo-1.tar.gz"
        with tarfile.open(path, "w:gz") as archive:
            archive.add(self.root, "demo-1")
        return path

    def install(self, *arguments, **variables):
        """Run `cuda-build-ext install` with an empty `site`, and return its `Output`."""
        shutil.rmtree(self.site, ignore_errors=True)
        report = self.root.parent / "report.jsonl"
        usual = {"CUDA_BUILD_EXT_REPORT": report, "CUDA_BUILD_EXT_VERBOSE": None}
        usual |= {"TORCH_CUDA_ARCH_LIST": None, **only_wheels()}
        command = [sys.executable, "-m", "cuda_build_ext", "install", "--no-deps", "--target"]
        environment = self.environment(**usual | variables)
        text = run([*command, self.site, *arguments], cwd=self.root.parent, env=environment)
        return Output.from_report(text, report)

    def python(self, code, **variables):
        """Run code that can import what was installed, and return what it printed."""
        environment = self.environment(PYTHONPATH=self.site, **variables)
        return run([sys.executable, "-c", code], cwd=self.site, env=environment)
