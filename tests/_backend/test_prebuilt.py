"""A prebuilt wheel is taken for the project that it was built from, and after no edit to that."""

import contextlib
import functools
import hashlib
import http.server
import json
import shutil
import socket
import sys
import threading

import fakes
import pytest
from installers import Demo, hide_system_toolkits, read
from projects import kernel, run

pytestmark = pytest.mark.integration

PYPROJECT = """\
[project]
name = "demo"
version = "1"
readme = "README.md"
dependencies = []
scripts = {tool = "demo:main"}
[tool.setuptools]
packages = ["demo"]
package-data = {demo = ["*.json"]}
data-files = {share = ["notes.txt"]}
[tool.cuda-build-ext]
[[tool.cuda-build-ext.extensions]]
name = "demo._C"
sources = ["csrc/k.cu"]
include-dirs = ["../common"]
cxx-flags = []
nvcc-flags = ["-isystem", "third", "-Xcompiler=-include,forced.def", "-DTABLE=table.def"]
libraries = ["dep"]
library-dirs = ["libs"]
link-flags = ["-Wl,--version-script=exports.map", "-Lextra", "-lscript"]
"""
SOURCE = """\
#include <a.h>
#include <b.h>
#define QUOTE(name) #name
#define NAME(name) QUOTE(name)
#include NAME(TABLE)
"""
FILES = {
    "pyproject.toml": PYPROJECT,
    "csrc/k.cu": SOURCE + kernel(),
    "demo/tuning.json": "1",
    "exports.map": "{ global: *; };",
    "extra/libscript.so": "INPUT(inner.a)",
    **dict.fromkeys(["libs/libdep.a", "extra/inner.a"], "!<arch>\n"),
    **dict.fromkeys(["demo/__init__.py", "README.md", "LICENSE", "notes.txt"], "\n"),
    **dict.fromkeys(["../common/a.h", "third/b.h", "forced.def", "csrc/table.def"], "\n"),
    "setup.py": "import sys\nsys.path.insert(0, '.')\nimport helper, setuptools\nsetuptools.setup()\n",
    "helper.py": "",
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Return a directory with the project in `repository`, and its wheel in `wheels`."""
    top = tmp_path_factory.mktemp("published")
    demo = Demo(top / "repository/demo", top / "cache")
    for name, text in FILES.items():
        demo.write(name, text)
    wheel = demo.wheel(SOURCE_DATE_EPOCH=1_700_000_000)
    wheel = wheel.parent.rename(top / "wheels") / wheel.name
    (top / "wheels/SHA256SUMS").write_text(
        f"{hashlib.sha256(wheel.read_bytes()).hexdigest()}  {wheel.name}\n"
    )
    return top


@pytest.fixture
def demo(published, tmp_path):
    """Return a copy of the published project, in another directory."""
    shutil.copytree(published / "repository", tmp_path / "repository")
    return Demo(tmp_path / "repository/demo", tmp_path / "cache")


@pytest.fixture
def attempt(demo, published, tmp_path):
    """Build with no toolkit, so that only a prebuilt wheel can succeed."""

    def build(settings=None, *, ok=False, **variables):
        settings = {"prebuilt": str(published / "wheels"), **(settings or {})}
        arguments = "build_wheel", str(tmp_path), settings
        return demo.hook(*arguments, ok=ok, CUDA_HOME="/nowhere", **variables)

    return build


def test_what_does_not_change_the_wheel_keeps_it(demo, attempt, published, tmp_path):
    demo.write("notes/plans.md", "")
    attempt(ok=True, CC="gcc", LIBRARY_PATH="/usr/local/lib")
    (wheel,) = published.glob("wheels/*.whl")
    assert (tmp_path / wheel.name).read_bytes() == wheel.read_bytes()


@pytest.mark.parametrize(
    "name",
    [
        *FILES,
        "demo/new.json",
        "demo/new.py",
        "csrc/b.h",
        "libs/libdep.so",
    ],
)
def test_the_refusal_names_an_edited_or_new_file(name, demo, attempt):
    demo.write(name, FILES.get(name, "") + "\n")
    change = "differs" if name in FILES else "is new"
    assert f"other sources or options: {name} {change}" in attempt()


@pytest.mark.parametrize("name", ["CXXFLAGS", "LDFLAGS", "NVCC_APPEND_FLAGS", "CPATH"])
def test_the_refusal_names_a_variable(name, attempt):
    assert f"the variable {name} differs" in attempt(**{name: "-g"})


def test_the_refusal_names_a_setting_or_an_option(demo, attempt):
    assert "it has no manylinux tag" in attempt({"manylinux": "true"})
    assert "the setting lineinfo differs" in attempt({"lineinfo": "true"})
    demo.write("setup.cfg", "[build_ext]\ndefine = DEBUG\n")
    assert "the option define of build_ext differs" in attempt()


def test_a_command_of_the_projects_own_may_read_anything(demo, attempt):
    demo.write(
        "setup.py",
        "import setuptools.command.build_py as module, setuptools\n"
        "class Mine(module.build_py):\n    def run(self): super().run()\n"
        "setuptools.setup(cmdclass={'build_py': Mine})",
    )
    assert "the project has its own build_py command" in attempt()


def test_scikit_build_core_counts_only_if_it_runs_cmake(demo, attempt, published, tmp_path):
    plugin = tmp_path / "plugin"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", plugin]
    run([*pip, "scikit-build-core", "pathspec"])
    attempt(ok=True, PYTHONPATH=plugin)
    argv = [sys.executable, "-c", "import cuda_build_ext.backend as b; b.build_wheel('dist')"]
    environment = demo.environment(PYTHONPATH=plugin, CUDA_BUILD_EXT_PREBUILT=published / "wheels")
    always = "from setuptools.command.build import build\n"
    always += "build.sub_commands.append(('build_cmake', None))\n"
    for start in ("", always):
        demo.write("setup.py", f"{start}import setuptools\nsetuptools.setup(cmake_source_dir='.')")
        output = run(argv, ok=False, cwd=demo.root, env=environment)  # it has no CMakeLists.txt
        assert "runs CMake through scikit-build-core" in output


def test_nvcc_is_requested_only_if_the_build_will_compile(demo, published, tmp_path):
    version = json.loads(read(*published.glob("wheels/*.whl"), "cuda-build-ext.json"))["torch"]
    site = fakes.fake_torch(tmp_path / "site-packages", version.partition("+")[0], cuda="13.99")
    variables = {"PYTHONPATH": site, **hide_system_toolkits(tmp_path / "hidden")}
    settings = {"prebuilt": str(published / "wheels"), "strict": "1"}
    assert demo.hook("get_requires_for_build_wheel", settings, **variables).endswith("[]\n")
    demo.write("demo/tuning.json", "2")
    assert "cuda-toolkit[" in demo.hook("get_requires_for_build_wheel", settings, **variables)


def test_a_missing_package_is_setuptools_error_to_report(demo, attempt):
    demo.write("pyproject.toml", PYPROJECT.replace('["demo"]', '["demo", "gone"]'))
    assert "error: package directory 'gone' does not exist" in attempt()


def test_a_wheel_whose_source_changed_during_its_build_matches_nothing(tmp_path):
    demo = Demo(tmp_path / "demo", tmp_path / "cache").declare()
    edit = "sys.addaudithook(lambda event, _: event == 'shutil.copyfile' and open('csrc/detail/value.h', 'a').write(' '))"
    code = f"import sys, cuda_build_ext.backend as b; {edit}; b.build_wheel('../dist')"
    run([sys.executable, "-c", code], cwd=demo.root, env=demo.environment())
    (wheel,) = (tmp_path / "dist").iterdir()
    assert json.loads(read(wheel, "cuda-build-ext.json"))["sources"] == ""


def publish(wheel, directory):
    """Put a wheel and its hash into a directory, and return the settings that name that."""
    directory.mkdir(exist_ok=True)
    shutil.copy(wheel, directory)
    (directory / "SHA256SUMS").write_text(run(["sha256sum", wheel.name], cwd=directory))
    return {"prebuilt": str(directory)}


def cpp_project(directory, source, setup):
    demo = Demo(directory / "demo", directory / "cache")
    demo.write("a.cpp", source)
    return demo.setup(setup, preamble="import os")


def test_an_option_that_setup_py_computes_and_a_header_with_an_absolute_path(tmp_path):
    header = tmp_path / "outside/tile.h"
    header.parent.mkdir()
    header.write_text("")
    options = (
        f"include_dirs=[{str(header.parent)!r}], define_macros=[('N', os.getenv('DEMO_N', '1'))]"
    )
    demo = cpp_project(tmp_path, "#include <tile.h>", f"CppExtension('ext', ['a.cpp'], {options})")
    settings = publish(demo.wheel(), tmp_path / "wheels")
    demo.wheel(settings, CXX="/nowhere")
    demo.wheel(settings, DEMO_N=2)
    assert "the option define_macros of ext differs" in demo.output
    header.write_text("\n")
    demo.wheel(settings)
    assert "../outside/tile.h differs" in demo.output
    assert demo.output.compiled == ["a.cpp"]


@pytest.mark.parametrize(
    ("source", "link_flags"),
    [('asm(".section .rodata\\n.incbin \\"input\\"\\n.text");', []), ("", ["@input"])],
    ids=["incbin", "response file"],
)
def test_a_build_with_no_manifest_may_have_read_anything(source, link_flags, tmp_path):
    extension = f"CppExtension('ext', ['a.cpp'], extra_link_args={link_flags})"
    demo = cpp_project(tmp_path, source, extension)
    demo.write("input", "-lm")
    wheel = demo.wheel({"prebuilt": str(tmp_path / "wheels")})
    assert "can't serve as a prebuilt one" in demo.output
    demo.write("input", "-ldl")
    demo.wheel(publish(wheel, tmp_path / "wheels"))
    assert demo.output.linked == ["ext"]


LOCAL = {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}


@contextlib.contextmanager
def serving(directory):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_prebuilt_wheel_is_taken_only_when_everything_matches(tmp_path):
    demo = Demo(tmp_path / "demo", tmp_path / "cache").declare()
    made = demo.wheel(TORCH_CUDA_ARCH_LIST="8.0;8.6")
    name, data = made.name, made.read_bytes()
    release = tmp_path / "public/demo/v1.0"
    release.mkdir(parents=True)
    (release / name).write_bytes(data)
    index = (
        f"{'0' * 64}  demo-1.0-cp27-cp27m-win32.whl\n{hashlib.sha256(data).hexdigest()} *{name}\r\n"
    )
    (release / "SHA256SUMS").write_text(index)

    def refusal(place, **variables):
        # With no toolkit, a build that goes on to compile fails at once.
        arguments = "build_wheel", str(tmp_path), {"prebuilt": place}
        return demo.hook(*arguments, ok=False, CUDA_HOME="/nowhere", **LOCAL, **variables)

    with serving(tmp_path / "public") as server:
        url = server + "/{name}/v{version}"
        for place in (url, str(release)):
            assert (
                demo.wheel({"prebuilt": place}, CUDA_HOME="/nowhere", **LOCAL).read_bytes() == data
            )
        (release / name).unlink()  # it was downloaded once, and the cache has it
        assert demo.wheel({"prebuilt": url}, CUDA_HOME="/nowhere", **LOCAL).read_bytes() == data
        assert "built for 8.0;8.6, and not 9.0" in refusal(url, TORCH_CUDA_ARCH_LIST="9.0")
        assert "404" in refusal(url + "/{cuda}")
        assert "{gpu} is not a placeholder" in refusal(url + "/{gpu}")
        demo.declare(value=2)
        assert "csrc/detail/value.h differs" in refusal(url)
        demo.declare(value=1)
        for copy in (release / name, *demo.cache.glob("v1/prebuilt/*/*")):
            copy.write_bytes(data + b"x")
        assert demo.wheel({"prebuilt": url}, **LOCAL).read_bytes() != data + b"x"
        assert "its hash is not the one in SHA256SUMS" in demo.output


def test_the_build_compiles_if_the_server_never_answers(tmp_path):
    demo = Demo(tmp_path / "demo", tmp_path / "cache").declare()
    demo.write(
        "setup.py",
        "import setuptools, cuda_build_ext._backend.prebuilt as p\np.SILENCE_LIMIT = 0.2\nsetuptools.setup()",
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        demo.wheel({"prebuilt": f"http://127.0.0.1:{silent.getsockname()[1]}"}, **LOCAL)
    assert "timed out" in demo.output
    assert demo.output.compiled == ["csrc/demo.cu"]
