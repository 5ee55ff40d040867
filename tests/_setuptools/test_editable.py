"""Importing an editable CUDA extension whose sources have changed, with the real torch."""

import re
import subprocess
import sys

import pytest
from installers import Demo, Venv, source_copy
from projects import architectures_in, clean_environment, run

pytestmark = pytest.mark.integration

BUILD = [sys.executable, "-m", "cuda_build_ext", "build"]
SHOW = "from demo import _C; print('value', _C.value)"
slow = pytest.mark.slow


class Editable(Demo):
    def rebuild(self, *arguments, ok=True, **variables):
        env = self.environment(CUDA_BUILD_EXT_VERBOSE=None, **variables)
        output = run([*BUILD, self.root, *arguments], ok=ok, env=env)
        assert "Traceback" not in output, output
        return output

    def imported(self, code=SHOW, ok=True, **variables):
        """Import the project in a shell that has none of the build's variables."""
        env = clean_environment(PYTHONPATH=self.root, **variables)
        return run([sys.executable, "-c", code], ok=ok, env=env)


@pytest.fixture
def demo(tmp_path):
    return Editable(tmp_path / "a demo", tmp_path / "cache")


def test_with_rebuilds_off_an_import_warns_of_edits_and_of_nothing_else(demo, tmp_path):
    outside = tmp_path / "outside.h"
    outside.write_text("#define VALUE 1")
    demo.declare(settings="rebuild-on-import = false")
    demo.write("csrc/detail/value.h", f'#define NAME "{outside}"\n#include NAME')
    demo.rebuild()
    outside.touch()
    assert demo.imported() == "value 1\n"
    for path in (outside, demo.root / "pyproject.toml", demo.root / "csrc/new.cu"):
        before = path.read_bytes() if path.exists() else None
        path.write_bytes((before or b"") + b"\n")
        output = demo.imported()
        assert re.search(f"demo._C is outdated: .*{path.name}", output), output
        assert f"fix:  cuda-build-ext build '{demo.root}'" in output and "value 1" in output
        if before is None:
            path.unlink()
        else:
            path.write_bytes(before)


def test_an_import_rebuilds_with_the_last_settings_and_shows_a_typo(demo):
    demo.declare().rebuild("-C", "archs=8.6", TORCH_CUDA_ARCH_LIST=None)
    demo.write("csrc/detail/value.h", "#define VALUE oops")
    output = demo.imported(ok=False)
    assert "ImportError: demo._C is outdated, and can't be built" in output
    assert 'identifier "oops" is undefined' in output
    demo.write("csrc/detail/value.h", "#define VALUE 2")
    assert demo.imported().endswith("value 2\n")
    assert architectures_in(demo.library("demo/_C")) == {"sm_86"}
    assert demo.imported() == "value 2\n"


@pytest.mark.parametrize("has_setup_py", [False, True])
def test_build_takes_architectures_and_jobs_and_an_import_repeats_them(has_setup_py, demo):
    demo.declare(extension='archs = "7.5"')
    if has_setup_py:
        (demo.root / "pyproject.toml").unlink()
        demo.setup("CUDAExtension('demo._C', ['csrc/demo.cu'], archs='7.5')")
    output = demo.rebuild("--arch", "sm_86", "-j", "7", "-v", MAX_JOBS=1)
    assert "up to 7 at a time" in output and " -shared " in output
    assert architectures_in(demo.library("demo/_C")) == {"sm_86"}
    demo.write("csrc/detail/value.h", "#define VALUE 2")
    assert demo.imported().endswith("value 2\n")
    assert architectures_in(demo.library("demo/_C")) == {"sm_86"}
    assert " -shared " not in demo.rebuild(TORCH_CUDA_ARCH_LIST=None)
    assert architectures_in(demo.library("demo/_C")) == {"sm_75"}


@slow
@pytest.mark.parametrize("value", ["2", "oops"])
def test_many_ranks_build_once(value, demo):
    demo.declare().rebuild()
    demo.write("csrc/detail/value.h", f"#define VALUE {value}")
    code = f"import torch; print(flush=True); input()\n{SHOW}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    ranks = [
        subprocess.Popen([sys.executable, "-c", code], cwd=demo.root, text=True, **pipes)
        for _ in range(4)
    ]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    outputs = [rank.communicate()[0] for rank in ranks]
    assert sum("building demo._C again" in output for output in outputs) == 1
    assert all(("value 2" if value == "2" else '"oops" is undefined') in text for text in outputs)


@slow
def test_an_import_warns_with_the_variable_off_and_fails_without_this_package(demo):
    demo.declare().rebuild()
    demo.write("csrc/detail/value.h", "#define VALUE 2")
    assert "is outdated" in demo.imported(CUDA_BUILD_EXT_REBUILD_ON_IMPORT="0")
    hidden = demo.imported(f"import sys; sys.modules['cuda_build_ext'] = None\n{SHOW}", ok=False)
    assert "ImportError: demo._C is outdated: csrc/detail/value.h has changed" in hidden
    assert "cuda-build-ext is not installed" in hidden and "fix:  pip install -e" in hidden


OPERATOR = """
#include <torch/csrc/stable/library.h>
int64_t seven() { return 7; }
STABLE_TORCH_LIBRARY(demo, m) { m.def("seven() -> int"); }
STABLE_TORCH_LIBRARY_IMPL(demo, CompositeExplicitAutograd, m) { m.impl("seven", TORCH_BOX(&seven)); }
"""


def test_a_library_of_operators_is_importable_and_checked_unless_it_is_loaded_by_path(demo):
    demo.declare().write("csrc/demo.cu", OPERATOR)
    demo.rebuild()
    assert demo.imported("import demo._C, torch; print(torch.ops.demo.seven())") == "7\n"
    assert (demo.root / "demo/_C/__init__.py").exists()
    by_path = "import importlib.util, torch\ntorch.ops.load_library(importlib.util.find_spec('demo._C').origin)"
    demo.write("demo/__init__.py", by_path)
    demo.rebuild()
    assert demo.imported("import demo, torch; print(torch.ops.demo.seven())") == "7\n"


@slow
def test_torch_library_from_a_plain_setup_py_is_importable(project):
    project.cpp(
        '#include <torch/library.h>\nTORCH_LIBRARY(ext, m) { m.def("seven", []() -> int64_t { return 7; }); }'
    ).build()
    code = "import torch, ext; print(torch.ops.ext.seven())"
    assert run([sys.executable, "-c", code], cwd=project.root) == "7\n"


@slow
@pytest.mark.needs("mypy")
@pytest.mark.parametrize("imports", ["", "from . import Unit\n"])
def test_type_checkers_see_the_projects_stub(imports, demo):
    demo.declare().write("demo/_C.pyi", f"{imports}value: int\n")
    demo.write("demo/__init__.py", "Unit = int")
    demo.write("use.py", "from demo import _C\nreveal_type(_C.value)")
    demo.rebuild()
    assert re.search(r'Revealed type is "(builtins\.)?int"', run(["mypy", "use.py"], cwd=demo.root))


@slow
def test_a_project_goes_from_init_through_edits_to_a_wheel(tmp_path, shared_cache):
    venv, project = Venv(tmp_path / "venv"), Demo(tmp_path / "my-kernels", shared_cache)
    venv.link("filelock*", "jinja2*", "[mM]arkup[sS]afe*", "networkx*", "fsspec*")
    venv.run("-m", "pip", "install", "pytest", "build", source_copy(tmp_path / "source"))

    def python(*arguments, cwd=project.root, **keywords):
        env = project.environment(CUDA_BUILD_EXT_VERBOSE=None)
        return venv.run(*arguments, cwd=cwd, env=env, **keywords)

    def edit(old, new):
        path = project.root / "csrc/axpy.cu"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    show = "-c", "import my_kernels, torch; print(my_kernels.axpy(2, *torch.ones(2, 1)).item())"
    python("-m", "cuda_build_ext", "init")
    python("-m", "pip", "install", "--no-deps", "-e", ".")
    assert "3 passed" in python("-m", "pytest")
    edit("a * x + y;", "a * x - y;")
    assert python(*show, cwd="/").endswith("1.0\n")
    edit("a * x - y;", "a * x + z;")
    assert '"z" is undefined' in python(*show, cwd="/", ok=False).partition("ImportError")[2]
    edit("a * x + z;", "a * x + y;")
    assert python(*show, cwd="/").endswith("3.0\n")

    python("-m", "build")  # the wheel, from the sdist
    (wheel,) = project.root.glob("dist/*-cp310-abi3-*.whl")
    run([sys.executable, "-m", "twine", "check", "--strict", *project.root.glob("dist/*")])
    python("-m", "pip", "install", "--no-deps", "--force-reinstall", wheel)
    edit("a * x + y;", "0;")
    assert python(*show, cwd="/") == "3.0\n"
