"""Real environments and installers, for projects that use the backend."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

from projects import REPOSITORY, Project, run

from cuda_build_ext._probe.torch_install import torch_folder

SITE = torch_folder().parent
# A module with a kernel, and none of torch's headers.
MODULE = """\
#include <Python.h>
#include "detail/value.h"
__global__ void kernel(int* out) { *out = VALUE; }
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "value", VALUE);
  return module;
}
"""
PYPROJECT = """\
[build-system]
requires = ["cuda-build-ext @ {source}"]
build-backend = "cuda_build_ext.backend"

[project]
name = "demo"
version = "1.0"

[tool.cuda-build-ext]
{settings}

[[tool.cuda-build-ext.extensions]]
name = "demo._C"
sources = ["csrc/*.cu"]
{extension}
"""


class Demo(Project):
    """The smallest whole project."""

    def declare(self, source="file:///unused", settings="", extension="", value=1):
        self.write(
            "pyproject.toml",
            PYPROJECT.format(source=source, settings=settings, extension=extension),
        )
        self.write("csrc/demo.cu", MODULE)
        self.write("csrc/detail/value.h", f"#define VALUE {value}\n")
        return self

    def hook(self, name, *arguments, ok=True, **variables):
        """Call the backend as a frontend would, with no isolation."""
        code = f"import cuda_build_ext.backend as backend; print(backend.{name}(*{arguments!r}))"
        output = run(
            [sys.executable, "-c", code], ok=ok, cwd=self.root, env=self.environment(**variables)
        )
        assert "Traceback" not in output, output
        return output

    def wheel(self, settings=None, **variables):
        folder = self.root.parent / f"{self.root.name}-wheels"
        shutil.rmtree(folder, ignore_errors=True)
        self.output = self.hook("build_wheel", str(folder), settings, **variables)
        (made,) = folder.iterdir()
        return made

    def tree(self):
        return {path: path.is_file() and path.read_bytes() for path in self.root.rglob("*")}


def read(wheel, ending):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (each for each in archive.namelist() if each.endswith(ending))
        return archive.read(name)


def unpacked(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def repository_copy(folder):
    """The working tree as a git repository of its own, so that no build writes into ours."""
    folder.mkdir()
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, folder)
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY / "cuda_build_ext", folder / "cuda_build_ext", ignore=ignored)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Copy"]):
        run(["git", *command], cwd=folder)
    return folder


class Venv:
    """Holds pip and, unless told otherwise, links to our torch and what that needs."""

    def __init__(self, folder, *, with_torch=True):
        shutil.rmtree(folder, ignore_errors=True)
        self.folder = folder
        self.python = folder / "bin/python"
        run([sys.executable, "-m", "venv", folder])
        self.site = Path(self.run("-c", "import site; print(site.getsitepackages()[0])").strip())
        if with_torch:
            self.link("torch*", "functorch", "typing_extensions*", "numpy*", "sympy*", "mpmath*")
            # NVIDIA's libraries, less a compiler that may lie among them.
            for path in (*SITE.glob("nvidia/*/lib"), *SITE.glob("nvidia/*/include")):
                link = self.site / path.relative_to(SITE)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)

    def link(self, *patterns):
        for path in (each for pattern in patterns for each in SITE.glob(pattern)):
            (self.site / path.name).symlink_to(path)

    def run(self, *arguments, **keywords):
        return run([self.python, *arguments], **{"cwd": os.sep, **keywords})

    def value(self):
        return int(self.run("-c", "from demo import _C; print(_C.value)"))


def hide_system_toolkits(folder):
    """Variables under which no toolkit outside Python's own packages can be found."""
    (folder / "bin").mkdir(parents=True)
    for name in "sh gcc g++ c++ cc as ld nm ar git uname".split():
        (folder / "bin" / name).symlink_to(shutil.which(name))
    return {"PATH": folder / "bin", "CONDA_PREFIX": None, "CUDA_BUILD_EXT_SYSTEM_TOOLKITS": "0"}


def install_toolkit(release, tmp_path_factory):
    """Into TEST_TOOLKITS, if that names a folder in which to keep them."""
    folder = Path(
        os.environ.get("TEST_TOOLKITS") or tmp_path_factory.getbasetemp(), f"cuda-{release}"
    )
    if release.startswith("12."):
        conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")))
        if not folder.exists():
            packages = [f"cuda-nvcc={release}", f"cuda-version={release}"]
            run([conda, "create", "-y", "-p", folder, "-c", "conda-forge", *packages])
        return folder
    if not folder.exists():
        wheels = f"cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]=={release}.*"
        run([sys.executable, "-m", "pip", "install", "--target", folder, wheels])
    return folder / "nvidia/cu13"
