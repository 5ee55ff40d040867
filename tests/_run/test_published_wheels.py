"""A setup.py that downloads a wheel of its own, and compiles only if there is none."""

import shutil
import sys
import urllib.error
import urllib.request

import pytest
from index import write_wheel
from projects import architectures_in, call, kernel, run, toolkit

from cuda_build_ext._run import published_wheels

pytestmark = pytest.mark.integration

FOR_ANOTHER_TORCH = "namespace c10 { void gone(); }\nvoid (*used)() = c10::gone;\n"
SETUP = """
import os, urllib.error, urllib.request
from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

class Download(bdist_wheel):
    def run(self):
        os.makedirs(self.dist_dir, exist_ok=True)
        try:
            urllib.request.urlretrieve(URL, f"{self.dist_dir}/demo-1-py3-none-any.whl")
        except urllib.error.HTTPError:
            super().run()

setup(name="demo", version="1", py_modules=[], ext_modules=[CUDAExtension("ext", ["a.cu"])],
      cmdclass={"build_ext": BuildExtension, "bdist_wheel": Download})
"""


def publish(directory, name, source, *compiler):
    """Make a wheel with one library, and return its path."""
    directory.mkdir()
    (directory / "source").write_text(source)
    run([*compiler, "-shared", directory / "source", "-o", directory / "ext.so"])
    return write_wheel(directory, name, "1", {"ext.so": (directory / "ext.so").read_bytes()})


def publish_kernel(directory):
    flags = ["-x", "cu", "-Xcompiler=-fPIC", "-gencode=arch=compute_80,code=sm_80"]
    libraries = [f"-L{path}" for path in toolkit().library_dirs]
    return publish(directory, "demo", kernel(host=1), toolkit().nvcc, *flags, *libraries)


def test_only_an_unfit_wheel_of_the_project_itself_is_withheld(tmp_path, monkeypatch):
    opener = urllib.request.OpenerDirector
    monkeypatch.setattr(opener, "open", opener.open)  # so that it is put back
    published_wheels.check_downloads("Demo")

    def download(wheel):
        with urllib.request.urlopen(wheel.as_uri()) as response:
            return response.read()

    gxx = ("g++", "-fPIC", "-xc++")
    for wheel in (
        publish(tmp_path / "fits", "demo", "int answer = 42;", *gxx),
        publish(tmp_path / "other", "other", FOR_ANOTHER_TORCH, *gxx),
        write_wheel(tmp_path / "pure", "demo", "1", {"demo.py": ""}),
    ):
        assert download(wheel) == wheel.read_bytes()
    with pytest.raises(urllib.error.HTTPError, match="nothing defines") as raised:
        download(publish(tmp_path / "unfit", "demo", FOR_ANOTHER_TORCH, *gxx))
    assert raised.value.code == 404
    raised.value.close()


@pytest.mark.slow
def test_install_compiles_only_if_the_published_wheel_lacks_the_architecture(project, tmp_path):
    wheel = publish_kernel(tmp_path / "published")
    project.write("setup.py", SETUP.replace("URL,", f"{wheel.as_uri()!r},"))
    project.write("a.cu", kernel(host=2))
    for arch, value, code in (("8.0", 1, "sm_80"), ("9.0", 2, "sm_90")):
        site = tmp_path / "site"
        shutil.rmtree(site, ignore_errors=True)
        install = ["install", "--arch", arch, "--target", site, project.root]
        output = run([sys.executable, "-m", "cuda_build_ext", *install], env=project.environment())
        (library,) = site.glob("ext.*so")
        assert (call(library), architectures_in(library)) == (value, {code})
        assert ("the wheel that its setup.py downloads doesn't fit" in output) == (value == 2)
