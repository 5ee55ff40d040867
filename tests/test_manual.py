"""The manual: its examples run, its links and paths lead somewhere, and its reference is current."""

import json
import os
import re
import runpy
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from loads import module
from projects import (
    HAS_FAST_PATH,
    PACKAGES,
    REPOSITORY,
    architectures_in,
    call,
    function,
    kernel,
    run,
)

DOCS = REPOSITORY / "docs"
PACKAGE = REPOSITORY / "cuda_build_ext"
PAGES = sorted([*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md")])
CODE_BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Return the anchor that GitHub gives to each heading."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Return the file and the anchor of each link within the repository."""
    found = []
    for target in re.findall(r"\]\(([^)]*)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            found.append(((page.parent / path).resolve() if path else page, anchor))
    return found


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in links(page):
        assert path.exists()
        if anchor:
            assert anchor in anchors(path), path


def test_the_readme_links_to_every_page():
    linked = {path for path, _ in links(REPOSITORY / "README.md")}
    assert set(PAGES) - linked == {REPOSITORY / "README.md"}


@each_page
def test_the_source_files_that_a_page_cites_exist(page):
    text = page.read_text(encoding="utf-8")
    from_the_root = re.findall(
        r"(?<![\w./-])(?:benchmarks|cuda_build_ext|sample_ext|tests)/[\w./-]*[\w/]", text
    )
    from_the_package = re.findall(r"`(_[a-z]+(?:/[\w./]*|\.py))`", text)
    paths = [REPOSITORY / name for name in from_the_root]
    paths += [PACKAGE / name for name in from_the_package]
    if not (PACKAGE / "_fastpath/strategy.py").exists():  # the seam's test deletes it
        paths = [path for path in paths if "_fastpath" not in path.parts]
    assert [path for path in paths if not path.exists()] == []


def test_the_pages_that_the_code_cites_exist():
    files = []
    for directory in ("benchmarks", "cuda_build_ext", "tests", "tools"):
        for suffix in ("py", "in", "h"):
            files += (REPOSITORY / directory).rglob(f"*.{suffix}")
    cited = {}
    for file in files:
        text = file.read_text(encoding="utf-8")
        for name in re.findall(r"(?<![\w./-])docs/[\w/-]+\.(?:md|json)", text):
            cited[name] = file
    assert cited
    assert {name: file for name, file in cited.items() if not (REPOSITORY / name).exists()} == {}


def test_the_generated_pages_are_current():
    generator = runpy.run_path(str(REPOSITORY / "tools/generate_docs.py"))
    for name, text in generator["files"]().items():
        written = (DOCS / name).read_text(encoding="utf-8")
        assert written == text, "run: python tools/generate_docs.py docs"


def examples(page, language, heading=None):
    """Return the code blocks under a heading, or else those that lead the page."""
    sections = (DOCS / page).read_text(encoding="utf-8").split("\n## ")
    if heading is None:
        section = sections[0]
    else:
        (section,) = (each for each in sections if each.startswith(f"{heading}\n"))
    return [code for kind, code in CODE_BLOCK.findall(section) if kind == language]


class Shell:
    """A reader's shell, in a new virtual environment that also sees this one's packages.

    pip gets no index and so doesn't isolate its builds. The backend's tests cover isolation.
    """

    def __init__(self, project, directory):
        self.project = project
        venv.create(directory, symlinks=True)
        (self.site,) = directory.glob("lib/python*/site-packages")
        outer = sysconfig.get_path("purelib")
        (self.site / "outer.pth").write_text(f"import site; site.addsitedir({outer!r})\n")
        for name in ("pip", "pytest", "cuda-build-ext"):
            script = directory / "bin" / name
            module = name.replace("-", "_")
            script.write_text(f'#!/bin/sh\nexec "{directory}/bin/python" -m {module} "$@"\n')
            script.chmod(0o755)
        path = [directory / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        self.variables = {
            "PATH": os.pathsep.join(map(str, path)),
            "VIRTUAL_ENV": directory,
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as the value of "build isolation"
            "CUDA_BUILD_EXT_VERBOSE": None,
        }

    def run(self, script, **variables):
        environment = self.project.environment(**{**self.variables, **variables})
        # Without this, a failure before `&&` wouldn't end the script.
        script = script.replace(" && ", "\n")
        return run(["sh", "-ec", script], cwd=self.project.root, env=environment)

    def python(self, code, **variables):
        self.project.write("example.py", code)
        return self.run("python example.py", **variables)


@pytest.fixture
def shell(project, tmp_path):
    return Shell(project, tmp_path / "venv")


def write_ops(project):
    """Write the `ops.cpp` and `ops.cu` that examples name. They avoid torch's slow headers."""
    project.write("ops.cu", kernel(host=7))
    project.write(
        "ops.cpp",
        """\
#include <Python.h>
extern "C" int value();
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ops"};
#define INIT(name) PASTE(PyInit_, name)
#define PASTE(a, b) a##b
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "value", value());
  return module;
}
""",
    )


def test_the_readme_shows_the_install_page_s_example():
    (command,) = examples("install.md", "sh")
    assert f"$ {command}" in (REPOSITORY / "README.md").read_text(encoding="utf-8")


@pytest.mark.integration
def test_install_on_a_local_project(project, shell):
    (command,) = examples("install.md", "sh")
    project.copy_in("torch_builder")
    shell.run(command.replace("rotary-emb", "."))
    (library,) = shell.site.glob("ext.*.so")
    assert architectures_in(library) == {"sm_90"}
    assert call(library) == 7


@pytest.mark.integration
@pytest.mark.slow
def test_install_on_the_public_project(shell):
    (command,) = examples("install.md", "sh")
    shell.run(command, PIP_NO_INDEX=None, PIP_NO_BUILD_ISOLATION=None)
    (library,) = shell.site.glob("rotary_emb.*.so")
    assert architectures_in(library) == {"sm_90"}
    shell.python("import torch, rotary_emb; rotary_emb.apply_rotary")


@pytest.mark.integration
def test_moving_a_setup_py(project, shell):
    (diff,) = examples("migrating.md", "diff")
    (command,) = examples("migrating.md", "sh")
    after = [line[1:] for line in diff.splitlines() if not line.startswith("-")]
    project.write("setup.py", "\n".join(after))
    write_ops(project)
    shell.run(command)
    (library,) = shell.site.glob("ops.*.so")
    assert call(library) == 7


@pytest.mark.integration
def test_starting_a_project(shell, shared_cache):
    (commands,) = examples("new-project.md", "sh")
    # The tests of `init` run the project's other tests, which take much longer.
    output = shell.run(
        commands, PYTEST_ADDOPTS="-k values_and_gradients", CUDA_BUILD_EXT_CACHE_DIR=shared_cache
    )
    assert "1 passed" in output


def test_the_recipe_for_several_architectures_is_the_project_that_the_tests_build():
    heading = "Build for several architectures"
    (extensions,) = examples("new-project.md", "toml", heading)
    names = ("pyproject.toml", "setup.py", "attention/__init__.py")
    declared, setup, dispatcher = ((PACKAGES / "attention" / name).read_text() for name in names)
    assert declared.endswith(extensions)
    assert examples("new-project.md", "python", heading) == [setup, dispatcher]
    assert max(declared.count("\n"), setup.count("\n")) < 40


@pytest.mark.integration
def test_one_extension_for_several_architectures(project, shell):
    (whole,) = examples("new-project.md", "toml", "Declare an extension")
    (extension,) = examples("new-project.md", "toml", "Keep several architectures in one extension")
    project.write("pyproject.toml", whole.partition("[[tool")[0] + extension)
    project.write("csrc/module.cpp", function(7))
    for name in ("generic", "hopper/wgmma", "blackwell/tcgen"):
        project.write(f"csrc/{name}.cu", f"__global__ void {Path(name).name}() {{}}\n")
    shell.run("pip install .", TORCH_CUDA_ARCH_LIST="10.0")
    (library,) = shell.site.glob("demo/_C.*.so")
    assert call(library) == 7
    (record,) = shell.site.glob("demo-*.dist-info/cuda-build-ext.json")
    assert json.loads(record.read_text())["targets"] == {"demo._C": "10.0;10.0f"}


@pytest.mark.integration
@pytest.mark.slow  # the example includes torch/extension.h
def test_load_inline(shell, shared_cache):
    code, _ = examples("jit.md", "python")
    check = """
import pytest
with pytest.raises(RuntimeError, match="x must be on the GPU"):
    demo.add_one(torch.zeros(3))
"""
    shell.python(code + check, CUDA_BUILD_EXT_CACHE_DIR=shared_cache)


@pytest.mark.integration
def test_load(project, shell):
    _, code = examples("jit.md", "python")
    write_ops(project)
    shell.python(code + "assert ops.value == 7")


# One module that needs none of torch's headers, and one with a mistake.
PROGRAMS = f"""
sources = [{module(7)!r}, "int a;\\nint b = oops;"]
programs = [{{"name": "m", "cpp_sources": each, "no_implicit_headers": True}} for each in sources]
"""


@pytest.mark.integration
def test_building_without_loading(project, shell):
    (many,) = examples("jit.md", "python", "Many programs")
    (one,) = examples("jit.md", "python", "Build without loading")
    each = "".join(f"program = programs[{position}]\n{one}" for position in (0, 1))
    output = shell.python(f"{PROGRAMS}{many}{each}assert module.value == 7")
    assert "1 compiling main.cpp for m failed" in output and "main.cpp 2 9 error" in output
    assert [path.name for path in project.root.glob("*.kernel")] == ["0.kernel"]


@pytest.mark.integration
@pytest.mark.slow  # it downloads Ray
def test_a_cpu_pool_that_feeds_a_gpu_worker(shell, tmp_path):
    run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-compile",
            "-t",
            tmp_path / "ray",
            "ray==2.61.0",
        ]
    )
    # Without a cluster's configuration, Ray asks each cloud's metadata service where it runs, even
    # with its statistics off. Before raising the version, see that this still prevents that.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    (code,) = examples("jit.md", "python", "Move a result")
    start = """
import ray
ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=100 << 20)
def evaluate(module):
    return f"the value is {module.value}"
"""
    output = shell.python(
        PROGRAMS + start + code,
        PYTHONPATH=tmp_path / "ray",
        HOME=tmp_path,
        CUDA_VISIBLE_DEVICES=None,
        RAY_USAGE_STATS_ENABLED=0,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0,  # on Linux too, this keeps Ray on the loopback address
    )
    assert "the value is 7\n" in output and "compiling main.cpp for m failed\n" in output


@pytest.mark.integration
def test_shipping_a_wheel(project, shell):
    (commands,) = examples("wheels.md", "sh")
    (whole,) = examples("new-project.md", "toml", "Declare an extension")
    project.write("pyproject.toml", whole)
    project.write("csrc/demo.cu", (PACKAGES / "demo/csrc/demo.cu").read_text())
    project.write("csrc/detail/value.h", "#define VALUE 7\n")
    shell.run(commands)
    (wheel,) = project.root.glob("separate/*.whl")
    assert re.fullmatch(r"demo-1\.0\+cu\d+torch[\d.]+-.*manylinux.*", wheel.name)
    shell.run(f"pip install --no-deps {wheel}")
    shell.python("from demo import _C; assert _C.value == 7")
    (library,) = shell.site.glob("demo/_C.*.so")
    assert architectures_in(library) == {"sm_80", "sm_90", "ptx_90"}


@pytest.mark.integration
def test_doctor_prints_the_rows_that_the_page_shows(shell):
    (session,) = examples("troubleshooting.md", "console")
    command, _, shown = session.removeprefix("$ ").partition("\n")

    def labels(text):
        return re.findall(r"(?m)^\S+", text)

    assert labels(shell.run(command)) == labels(shown)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_FAST_PATH, reason="lazy runs the fast path's steps")
def test_a_lazy_install_is_warmed_from_a_list(project, shell):
    (command,) = examples("lazy.md", "sh")
    project.copy_in("torch_builder")
    shell.run(command.replace("flash-attn", "."))
    assert "1 deferred kernels; ready: 0 for 8.0" in shell.run("cuda-build-ext inspect ext")

    (dockerfile,) = examples("lazy.md", "dockerfile", "In a Docker image")
    project.write("kernels.txt", "9.0 _Z6kernelPi\n")
    commands = dockerfile.split("RUN ")[1].split("\nENV")[0].replace("\\\n", "")
    commands = commands.replace("flash-attn", "--force-reinstall .")
    shell.run(commands.replace("flash_attn_2_cuda", "ext"))
    assert "ready: 1 for 9.0" in shell.run("cuda-build-ext inspect ext")
