"""An editable install never runs old code: each input of its build is watched."""

import json
import os
import shutil
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
from index import small_torch
from installers import Demo, Venv, unpacked
from projects import REPOSITORY, clean_environment, run

pytestmark = pytest.mark.integration

MODULE = """
#include <Python.h>
extern "C" long value();
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "value", value());
  return module;
}
"""
BACKEND = '[build-system]\nrequires = []\nbuild-backend = "cuda_build_ext.backend"\n'
PROJECT = '[project]\nname = "demo"\nversion = "1"\n[tool.setuptools]\npackages = ["demo"]\n'
SHOW = "from demo import _C; print(_C.value)"


class Checkout(Demo):
    """A project with one C++ module. It is built against a torch that takes no time to import."""

    def __init__(self, directory):
        super().__init__(directory / "a demo", directory / "cache")
        self.python, self.site = sys.executable, self.torch("2.14.1")
        self.write("demo/__init__.py", "")
        self.write("csrc/module.cpp", MODULE)
        self.returns(1)

    def torch(self, version):
        """Unpack a small torch of this version, and return its site-packages directory."""
        directory = self.root.parent / version
        return unpacked(small_torch(directory / "files", version), directory / "site-packages")

    def returns(self, expression, preamble=""):
        """Make this C++ expression the module's `value`."""
        self.write(
            "csrc/value.cpp", f'{preamble}\nextern "C" long value() {{ return {expression}; }}'
        )
        return self

    def declared(self, extension="", settings="", sources='["csrc/*.cpp"]'):
        """Declare the module in pyproject.toml, with further lines for its two tables."""
        text = f"{BACKEND}{PROJECT}[tool.cuda-build-ext]\n{settings}\n"
        text += f'[[tool.cuda-build-ext.extensions]]\nname = "demo._C"\nsources = {sources}\n'
        self.write("pyproject.toml", f"{text}{extension}\n")
        return self

    def scripted(self, code, backend=BACKEND):
        """Write a setup.py whose `code` may set `tile`, for the macro TILE, and `sources`."""
        self.write("pyproject.toml", backend + PROJECT)
        self.write(
            "setup.py",
            "import glob, os, pathlib, subprocess, sys\n"
            "from setuptools import Extension, setup\n"
            "from cuda_build_ext import BuildExtension\n"
            "sys.path.insert(0, os.getcwd())\n"
            "tile, sources = 1, ['csrc/module.cpp', 'csrc/value.cpp']\n"
            f"{code}\n"
            "extension = Extension('demo._C', sources, define_macros=[('TILE', str(tile))])\n"
            "setup(ext_modules=[extension], cmdclass={'build_ext': BuildExtension})\n",
        )
        return self.returns("TILE")

    def environment(self, **variables):
        usual = {"PYTHONPATH": self.site, "CUDA_BUILD_EXT_VERBOSE": None}
        return super().environment(**{**usual, **variables})

    def build(self, *arguments, ok=True, **variables):
        command = [self.python, "-m", "cuda_build_ext", "build", self.root, *arguments]
        return run(command, ok=ok, cwd=os.sep, env=self.environment(**variables))

    def install(self, venv, *arguments, **variables):
        """Install the project with pip. From then on, that environment builds and imports it."""
        self.python = venv.python
        command = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "-e", self.root]
        return venv.run(*command, *arguments, env=self.environment(**variables))

    def imported(self, code=SHOW, ok=True, **variables):
        """Import the module in a shell that has none of the build's variables."""
        usual = {"PYTHONPATH": self.site, "CUDA_BUILD_EXT_CACHE_DIR": self.cache}
        directory = self.root if self.python == sys.executable else os.sep
        env = clean_environment(**{**usual, **variables})
        return run([self.python, "-c", code], ok=ok, cwd=directory, env=env)

    def is_current(self, value, **keywords):
        """Return whether an import gives that value without building."""
        return self.imported(**keywords) == f"{value}\n"

    def is_rebuilt(self, value, **keywords):
        """Return whether an import builds and gives that value, and the next doesn't build."""
        output = self.imported(**keywords)
        assert "building demo." in output and output.endswith(f"\n{value}\n"), output
        return self.is_current(value, **keywords)

    def stored(self):
        """Return the text of all the records in the project."""
        files = (self.root / ".cuda-build-ext").glob("*.json")
        return "".join(path.read_text() for path in files)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def venv_with_this_package(directory):
    venv = Venv(directory, with_torch=False)
    for path in (*venv.site.glob("setuptools*"), *venv.site.glob("*distutils*")):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    venv.link("setuptools", "setuptools-*", "*distutils*")  # but no plugin, such as setuptools_scm
    venv.link("packaging*", "psutil*", "tomli*", "wheel*")
    (venv.site / "this.pth").write_text(f"{REPOSITORY}\n")
    return venv


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    return venv_with_this_package(tmp_path_factory.mktemp("editable") / "venv")


def test_an_extension_without_torch_is_rebuilt_by_default(checkout):
    checkout.scripted("").build()
    assert checkout.is_current(1)
    checkout.returns(2)
    assert checkout.is_rebuilt(2)
    assert checkout.is_current(False, code="import sys, demo._C; print('torch' in sys.modules)")


def test_a_rebuild_has_the_variables_that_setup_py_read_and_no_other_is_stored(checkout):
    checkout.scripted(
        "tile = int(os.getenv('DEMO_TILE', 0)) + 10 * ('DEMO_UNSET' in os.environ)\n"
        "subprocess.run(['true'], env=os.environ.copy())"
    )
    checkout.build(DEMO_TILE=3, UNREAD_NAME="unread-value")
    assert "UNREAD_NAME" not in checkout.stored() and "unread-value" not in checkout.stored()
    checkout.returns("TILE + 100")
    assert checkout.is_rebuilt(103, DEMO_UNSET=1)


def test_a_variable_that_is_read_from_a_copy_is_remembered(checkout):
    checkout.scripted("tile = dict(os.environ).get('DEMO_TILE', 0)").build(DEMO_TILE=3)
    checkout.returns("TILE + 100")
    assert checkout.is_rebuilt(103)


def test_a_credential_is_not_stored_and_a_rebuild_needs_it(checkout):
    checkout.scripted("tile = len(os.getenv('DEMO_TOKEN', ''))").build(DEMO_TOKEN="made-up")
    assert "made-up" not in checkout.stored()
    checkout.returns("TILE + 100")
    assert "the build may depend on DEMO_TOKEN" in checkout.imported(ok=False)
    assert checkout.is_rebuilt(107, DEMO_TOKEN="made-up")


@pytest.mark.parametrize(
    ("code", "name", "before", "after"),
    [
        ("from config import tile", "config.py", "tile = 1", "tile = 2"),
        ("try: from local import tile\nexcept ImportError: pass", "local.py", None, "tile = 2"),
        ("tile = pathlib.Path('tile.txt').read_text()", "tile.txt", "1", "2"),
        ("tile += os.path.exists('marker')", "marker", None, ""),
        ("tile = len(os.listdir('csrc')) - 1", "csrc/notes", None, ""),
        ("tile += len(glob.glob('csrc/**/*.in', recursive=True))", "csrc/a/b.in", None, ""),
        ("tile += len(list(pathlib.Path('csrc').rglob('*.in')))", "csrc/a/b.in", None, ""),
        ("tile = int(subprocess.check_output(['sh', 'tile.sh']))", "tile.sh", "echo 1", "echo 2"),
    ],
    ids=["module", "optional-module", "file", "probe", "directory", "glob", "rglob", "script"],
)
def test_what_setup_py_read_is_watched(code, name, before, after, checkout):
    if before is not None:
        checkout.write(name, before)
    checkout.scripted(code).build()
    checkout.write("unrelated.txt", "")
    assert checkout.is_current(1)
    checkout.write(name, after)
    assert checkout.is_rebuilt(2)


@pytest.mark.parametrize("cache", ["1", "0"], ids=["cached", "uncached"])
def test_a_header_outside_the_project_and_one_that_shadows_it_are_watched(
    cache, checkout, tmp_path
):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/tile.h").write_text("#define TILE 1")
    checkout.declared(f'include-dirs = ["first", "{tmp_path}/outside"]')
    checkout.write("first/other.h", "")
    checkout.returns("TILE", "#include <tile.h>").build(CUDA_BUILD_EXT_CACHE=cache)
    assert checkout.is_current(1)
    (tmp_path / "outside/tile.h").write_text("#define TILE 2")
    assert checkout.is_rebuilt(2)
    checkout.write("first/tile.h", "#define TILE 3")
    assert checkout.is_rebuilt(3)


@pytest.mark.slow
def test_two_environments_with_two_torches_each_keep_their_library(checkout, venv):
    checkout.declared().returns("TORCH_VERSION[3] - '0'", "#include <stand_in.h>").build()
    first = checkout.python, checkout.site
    second = venv.python, checkout.torch("2.11.0")
    checkout.python, checkout.site = second
    checkout.build()
    path = f"{checkout.site}:{checkout.root}"
    assert checkout.is_current(1, PYTHONPATH=path)
    checkout.python, checkout.site = first
    assert checkout.is_current(4)
    checkout.returns("TORCH_VERSION[3] - '0' + 10", "#include <stand_in.h>")
    assert checkout.is_rebuilt(14)
    checkout.python, checkout.site = second
    assert checkout.is_rebuilt(11, PYTHONPATH=path)


def test_another_pythons_build_is_not_imported(checkout):
    checkout.scripted("tile = os.environ['DEMO_TILE']").build(DEMO_TILE=1)
    checkout.build(DEMO_TILE=2, SETUPTOOLS_EXT_SUFFIX=".cpython-399-x86_64-linux-gnu.so")
    output = checkout.imported("from demo import _C; print(_C.value, _C.__file__)")
    assert output.endswith(f"1 {checkout.root}/demo/_C{EXTENSION_SUFFIXES[0]}\n"), output


def test_a_new_torch_causes_a_rebuild(checkout):
    checkout.declared().returns("TORCH_VERSION[3] - '0'", "#include <stand_in.h>").build()
    checkout.site = checkout.torch("2.11.0")
    assert checkout.is_rebuilt(1)


def test_an_optional_extension_that_fails_raises_the_compilers_message(checkout):
    checkout.declared("optional = true").build()
    checkout.returns("oops")
    for _ in range(2):
        error = checkout.imported(ok=False).partition("ImportError: demo._C was not built")[2]
        assert "oops" in error and "was not declared" in error
    checkout.returns(2)
    assert checkout.is_rebuilt(2)


GENERATOR = """
import os
os.makedirs("csrc/generated", exist_ok=True)
for name in open("names.txt").read().split():
    with open(f"csrc/generated/{name}.cpp", "w") as file:
        file.write(f"extern long count; static long {name} = ++count;")
"""


def test_a_file_that_is_no_longer_generated_is_not_compiled(checkout):
    checkout.declared('generate = ["python", "gen.py"]', sources='["csrc/**/*.cpp"]')
    checkout.write("gen.py", GENERATOR)
    checkout.write("names.txt", "a b")
    own = checkout.write("csrc/generated/own.cpp", "")
    checkout.returns("count", "long count;").build()
    assert checkout.is_current(2)
    checkout.write("names.txt", "a")
    assert checkout.is_rebuilt(1)
    assert sorted(path.name for path in own.parent.iterdir()) == ["a.cpp", "own.cpp"]

    checkout.write("gen.py", "raise SystemExit('broken generator')")
    assert "broken generator" in checkout.imported(ok=False)
    assert (own.parent / "a.cpp").exists()
    checkout.write("gen.py", "")
    wheel = unpacked(checkout.wheel(), checkout.root.parent / "wheel")
    env = clean_environment(PYTHONPATH=checkout.site)
    assert run([sys.executable, "-c", SHOW], cwd=wheel, env=env) == "0\n"


def test_a_shell_script_that_generates_keeps_its_variable(checkout):
    checkout.declared('generate = ["sh", "gen.sh", "csrc/tile.h"]')
    checkout.write("gen.sh", 'echo "#define TILE ${DEMO_TILE:-0}" > "$1"')
    checkout.returns("TILE", '#include "tile.h"').build(DEMO_TILE=3)
    checkout.write("gen.sh", 'echo "#define TILE 1${DEMO_TILE:-0}" > "$1"')
    assert checkout.is_rebuilt(13)


def test_an_import_fails_without_its_record_and_a_build_fixes_that(checkout):
    checkout.scripted("").build()
    (record,) = checkout.root.glob(".cuda-build-ext/inputs-*.json")
    assert json.loads(record.read_text())["format"] == 2
    record.write_text("{")
    assert "ImportError: demo._C may be outdated" in checkout.imported(ok=False)
    shutil.rmtree(record.parent)
    assert "ImportError: demo._C may be outdated" in checkout.imported(ok=False)
    checkout.build()
    assert checkout.is_current(1)


def test_a_setup_py_may_import_its_own_package(checkout):
    checkout.scripted("try: import demo._C\nexcept ImportError: pass").build()
    checkout.returns(2)
    assert checkout.is_rebuilt(2)


def test_a_project_that_is_moved_is_still_current(checkout):
    checkout.scripted("tile = open('tile.txt').read()").write("tile.txt", "1")
    checkout.build()
    checkout.root = checkout.root.rename(checkout.root.with_name("moved"))
    assert checkout.is_current(1)
    checkout.write("tile.txt", "2")
    assert checkout.is_rebuilt(2)


def test_a_project_whose_path_looks_like_a_compilers_is_watched(tmp_path):
    checkout = Checkout(tmp_path / "lib/gcc")
    checkout.declared().build()
    checkout.returns(2)
    assert checkout.is_rebuilt(2)


TORCH_SETUP = """
import os
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

class Build(BuildExtension):
    def build_extensions(self):
        original = self.compiler.compile
        self.compiler.compile = lambda *args, **kwargs: original(*args, **kwargs)
        super().build_extensions()

sources, macros = ["csrc/module.cpp", "csrc/value.cpp"], [("BASE", os.environ["DEMO_BASE"])]
extension = CppExtension("demo._C", sources, define_macros=macros)
setup(name="demo", packages=["demo"], ext_modules=[extension], cmdclass={"build_ext": Build})
"""


@pytest.mark.slow
def test_a_project_that_torchs_builder_compiles_is_rebuilt(checkout):
    checkout.site = None
    checkout.write("setup.py", TORCH_SETUP)
    checkout.write("csrc/tile.h", "#define TILE 1")
    output = checkout.returns("BASE + TILE", '#include "tile.h"').build(DEMO_BASE=10)
    assert "torch's builder" in output
    assert checkout.is_current(11)
    checkout.write("csrc/tile.h", "#define TILE 2")
    assert checkout.is_rebuilt(12)


@pytest.mark.parametrize(
    ("backend", "arguments"),
    [(BACKEND, []), ("", []), (BACKEND, ["--config-settings", "editable-mode=strict"])],
    ids=["ours", "setuptools", "strict"],
)
def test_pip_install_editable(backend, arguments, checkout, venv):
    checkout.scripted("from config import tile; tile += int(os.environ['DEMO_TILE'])", backend)
    checkout.write("config.py", "tile = 1")
    checkout.install(venv, *arguments, DEMO_TILE=10)
    assert checkout.is_current(11)
    checkout.write("config.py", "tile = 2")
    assert checkout.is_rebuilt(12)


BY_PATH = """
import ctypes, pathlib
(path,) = pathlib.Path(__file__).parent.glob("_C*.so")
value = ctypes.CDLL(str(path)).value()
"""


@pytest.mark.parametrize("backend", [BACKEND, ""], ids=["ours", "setuptools"])
def test_a_library_that_is_loaded_by_its_path_is_rebuilt_too(backend, checkout, venv, tmp_path):
    checkout.scripted("sources = ['csrc/value.cpp']", backend).write("demo/__init__.py", BY_PATH)
    checkout.install(venv)
    code = "import demo; print(demo.value)"
    assert checkout.is_current(1, code=code)
    checkout.returns(2)
    assert checkout.is_rebuilt(2, code=code)
    checkout.returns("oops")
    assert "ImportError: demo._C is outdated" in checkout.imported(code, ok=False)

    (tmp_path / "other").mkdir()
    (tmp_path / "other/demo.py").write_text("value = 7")
    assert checkout.is_current(7, code=code, PYTHONPATH=tmp_path / "other")
    venv.run("-m", "pip", "uninstall", "--yes", "demo")
    assert not list(venv.site.glob("*demo*"))
