"""`cuda-build-ext install`, with the real pip, uv, torch and nvcc, and an index in a directory."""

import importlib.metadata
import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import uv
from index import Index, compiler_wheels, write_wheel
from installers import SITE, hide_system_toolkits, kept_directory
from projects import HAS_FAST_PATH, REPOSITORY, Project, architectures_in, call, run

pytestmark = pytest.mark.integration

TORCH = importlib.metadata.version("torch")
slow = pytest.mark.slow


class User:
    """A venv with our torch and this package, and with pip or else uv."""

    def __init__(self, directory, tool, old_setuptools):
        self.directory, self.python = directory, directory / "venv/bin/python"
        self.index = Index(directory / "index").add(old_setuptools)
        self.project = Project(directory / "project", directory / "cache").copy_in("wants_gpu")
        run([sys.executable, "-m", "venv", "--without-pip", directory / "venv"])
        (self.site,) = directory.glob("venv/lib/*/site-packages")
        omitted = ("pkg_resources", "__editable__", "cuda_build_ext")
        for path in SITE.iterdir():
            is_pip = path.name.partition("-")[0] == "pip"
            if path.name.startswith(omitted) or (is_pip and tool != "pip"):
                continue
            if path.suffix == ".dist-info":  # uv ignores a link
                shutil.copytree(path, self.site / path.name)
            else:
                (self.site / path.name).symlink_to(path)
        (self.site / "cuda_build_ext").symlink_to(REPOSITORY / "cuda_build_ext")
        self.path = f"{Path(uv.find_uv_bin()).parent}:{os.environ['PATH']}"

    def tool(self, *arguments, ok=True, **variables):
        """Run cuda-build-ext in the venv, and return its output."""
        quiet = {"CUDA_BUILD_EXT_VERBOSE": None, "TORCH_CUDA_ARCH_LIST": None, "PATH": self.path}
        env = self.project.environment(**{**self.index.variables, **quiet, **variables})
        return run(
            [self.python, "-m", "cuda_build_ext", *arguments], ok=ok, cwd=self.directory, env=env
        )

    def edit(self, old, new):
        """Replace some text in the project's setup.py."""
        script = self.project.root / "setup.py"
        assert old in script.read_text()
        script.write_text(script.read_text().replace(old, new))

    def publish(self):
        """Add the project's sdist to the index."""
        sdist = self.directory / "wants_gpu-1.0.tar.gz"
        with tarfile.open(sdist, "w:gz") as archive:
            archive.add(self.project.root, "wants_gpu-1.0")
        self.index.add(sdist)

    def built(self, directory=None):
        """Return the installed extension's value and its architectures."""
        (library,) = (directory or self.site).glob("ext.*so")
        return call(library), architectures_in(library)

    def packages(self):
        return {path.name for path in self.site.glob("*.dist-info")}


@pytest.fixture(scope="module")
def old_setuptools(tmp_path_factory):
    def download(directory):
        run([sys.executable, "-m", "pip", "download", "--dest", directory, "setuptools<81"])

    return next(kept_directory("old-setuptools", tmp_path_factory, download).iterdir())


@pytest.fixture(params=["pip", pytest.param("uv", marks=slow)])
def user(request, tmp_path, old_setuptools):
    return User(tmp_path, request.param, old_setuptools)


def test_an_outdated_project_that_wants_a_gpu_installs_by_name_and_nothing_else_does(user):
    user.publish()
    before = user.packages()
    output = user.tool("install", "--arch", "8.6", "wants-gpu")
    assert user.built() == (86, {"sm_86"})
    assert user.packages() - before == {"wants_gpu-1.0.dist-info"} and before <= user.packages()
    for line in ("fetching setuptools<81", "telling setup.py that there is a GPU", "repaired a.cu"):
        assert line in output
    assert "wants-gpu 1.0, built:" in output and ".so: 8.6\n  it loads under torch" in output


@slow
def test_a_binary_for_other_architectures_is_not_kept_or_reused(user):
    user.publish()
    user.tool("install", "--arch", "8.0", "wants-gpu")
    assert "not built by this command" in user.tool("install", "--arch", "8.6", "wants-gpu")
    (user.directory / "requirements.txt").write_text("wants-gpu==1.0  # pinned\n")
    user.tool("install", "--arch", "9.0", "-r", "requirements.txt")
    assert user.built() == (90, {"sm_90"})
    user.tool("install", "--force-reinstall", "--arch=8.9", "wants-gpu")  # the index has no torch
    assert user.built() == (89, {"sm_89"})


@slow
def test_a_published_wheel_that_cannot_load_is_replaced_by_a_build(user):
    library = user.directory / "ext.so"
    source = user.directory / "old.cpp"
    source.write_text("namespace c10 { void gone(); } void f() { c10::gone(); }")
    link_to_torch = ["-Wl,--no-as-needed", f"-L{SITE}/torch/lib", "-lc10"]
    run(["g++", "-shared", "-fPIC", source, "-o", library, *link_to_torch])
    user.index.add(
        write_wheel(user.directory, "wants_gpu", "1.0", {"ext.so": library.read_bytes()})
    )
    assert "building wants_gpu from source" in user.tool("install", "wants-gpu", ok=False)
    user.publish()
    user.tool("install", "--arch", "8.0", "wants-gpu")
    assert user.built() == (80, {"sm_80"})


@slow
def test_declared_build_requirements_are_provided_and_torchs_pin_is_not(user):
    helper = write_wheel(
        user.directory, "helper", "1", {"helper.py": "import inner"}, ["inner", "torch<2"]
    )
    others = (
        write_wheel(user.directory, name, "1", {f"{name}.py": ""}) for name in ("inner", "late")
    )
    user.index.add(helper, *others)
    user.project.write(
        "pyproject.toml", '[build-system]\nrequires = ["setuptools<60", "torch==1.4.0", "helper"]'
    )
    user.edit("import torch\n", "import torch, helper\n")
    user.edit("    packages=[],\n", "    packages=[], setup_requires=['late'],\n")
    user.project.write("setup.py", (user.project.root / "setup.py").read_text() + "import late\n")
    before = user.packages()
    output = user.tool("install", "--arch", "8.0", "-e", "./project")
    assert user.packages() - before == {"wants_gpu-1.0.dist-info"}
    assert user.built(user.project.root) == (80, {"sm_80"})
    assert ".so: 8.0\n" in output


@slow
def test_torch_is_never_replaced(user):
    user.index.add(write_wheel(user.directory, "torch", "1.4.0", {"torch/__init__.py": ""}))
    user.edit('["torch"]', '["torch<2"]')
    assert "add --no-deps" in user.tool("install", "--arch", "8.0", "./project", ok=False)
    user.tool("install", "--arch", "8.0", "./project", "--no-deps", "--target", "site")
    assert f"torch-{TORCH}.dist-info" in user.packages()
    assert user.built(user.directory / "site") == (80, {"sm_80"})


@slow
def test_an_extension_that_cannot_load_fails_the_command(user):
    user.project.write("a.cu", "void missing();\n__global__ void k() {}\nvoid f() { missing(); }")
    output = user.tool("install", "--arch", "8.0", "./project", ok=False)
    assert "missing()" in output.partition("wants-gpu 1.0, built:")[2]


@slow
def test_a_project_that_ends_with_no_extension_gets_a_warning(user):
    output = user.tool("install", "./project", FORCE_CUDA="0")
    assert "wants-gpu is being built with no extension" in output
    assert "wants-gpu 1.0 has no compiled extension" in output


@slow
def test_nvcc_is_fetched_where_there_is_none(user, tmp_path, tmp_path_factory):
    (user.site / "nvidia").unlink()
    for path in (*SITE.glob("nvidia/*/lib"), *SITE.glob("nvidia/*/include")):
        (user.site / path.relative_to(SITE)).parent.mkdir(parents=True, exist_ok=True)
        (user.site / path.relative_to(SITE)).symlink_to(path)
    user.index.add(*compiler_wheels(tmp_path_factory))
    hidden = hide_system_toolkits(tmp_path / "hidden")
    hidden["PATH"] = f"{hidden['PATH']}:{Path(uv.find_uv_bin()).parent}"
    before = user.packages()
    output = user.tool("install", "--arch", "8.0", "--no-deps", "./project", **hidden)
    assert "fetching cuda-toolkit" in output and "fetched-v1" in output
    assert user.built() == (80, {"sm_80"})
    assert user.packages() - before == {"wants_gpu-1.0.dist-info"}

    if HAS_FAST_PATH:  # a lazy package must keep its compiler when the cache is cleared
        lazy = ["--lazy", "--arch", "8.0", "--no-deps", "--target", "target", "./project"]
        user.tool("install", *lazy, **hidden)
        shutil.rmtree(user.project.cache)
        assert "had to be compiled" in user.tool("warm", "target", "--all", **hidden)


@slow
def test_run_neither_reuses_pips_wheel_nor_loses_torch_in_develop(tmp_path, old_setuptools):
    user = User(tmp_path, "pip", old_setuptools)
    pip = user.python, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "--use-pep517"
    assert "pip install 'setuptools<81'" in user.tool("run", "--", *pip, "./project", ok=False)
    user.edit(
        "pkg_resources import parse_version", "packaging.version import parse as parse_version"
    )
    user.publish()
    for number in (80, 90):
        user.tool("run", "--arch", f"sm_{number}", "--", *pip, "--target", str(number), "wants-gpu")
        assert user.built(tmp_path / str(number)) == (number, {f"sm_{number}"})
    develop = "sh", "-c", f"cd project && {user.python} setup.py develop"
    user.tool("run", "--arch", "8.6", "--", *develop)
    assert user.built(user.project.root) == (86, {"sm_86"})
