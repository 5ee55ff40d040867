"""The backend's hooks, called directly."""

import json
import re
import shutil
import sys
import tarfile

import fakes
import pytest
from installers import MODULE, Demo, hide_system_toolkits, read, source_copy, unpacked
from projects import (
    REPOSITORY,
    Project,
    architectures_in,
    clean_environment,
    cuobjdump,
    function,
    kernel,
    run,
)

from cuda_build_ext._toolchain.torch_install import torch_directory

pytestmark = pytest.mark.integration

TORCH_VERSION, TORCH_MINOR = re.search(
    r"__version__ = '((\d+\.\d+)[^']*)", (torch_directory() / "version.py").read_text()
).groups()


@pytest.fixture
def demo(tmp_path):
    return Demo(tmp_path / "demo", tmp_path / "cache").declare()


def python(code, *path, ok=True):
    """Run code in a new Python that has these directories on its path."""
    variables = clean_environment(PYTHONPATH=":".join(map(str, path)))
    return run([sys.executable, "-c", code], env=variables, cwd="/", ok=ok)


@pytest.mark.quick
def test_a_wheel_records_its_build_and_imports_only_under_its_torch(demo, tmp_path):
    before = demo.tree()
    wheel = demo.wheel(
        {"local-version": "true"}, LDFLAGS="-Wl,-rpath,/conda/lib,-z,now -Wl,-rpath -Wl,/x"
    )
    assert demo.tree() == before
    assert re.match(rf"demo-1\.0\+cu13\d+torch{TORCH_MINOR}-cp3\d+-cp3", wheel.name)
    assert f"Requires-Dist: torch=={TORCH_MINOR}.*" in read(wheel, "METADATA").decode()
    record = json.loads(read(wheel, "cuda-build-ext.json"))
    assert record.items() >= {"format": 1, "torch": TORCH_VERSION, "cxx11_abi": True}.items()
    assert (record["targets"], record["toolkit"][:3]) == ({"demo._C": "8.0"}, "13.")
    site = unpacked(wheel, tmp_path / "site")
    dynamic = run(["readelf", "-d", *site.glob("demo/*.so")])
    assert "NOW" in dynamic
    assert not re.search("RPATH|RUNPATH", dynamic)
    without_us = "import sys; sys.modules['cuda_build_ext'] = None\n"
    assert (
        python(f"{without_us}import demo._C; print(demo._C.value, demo._C.__file__[-3:])", site)
        == "1 .so\n"
    )

    other = tmp_path / "other/torch"
    other.mkdir(parents=True)
    (other / "__init__.py").write_text(
        "__version__ = '3.1.0'\nclass version: cuda = '13.0'\n_C = None"
    )
    error = python("import demo._C", site, other.parent, ok=False)
    assert "ImportError: demo._C can't be imported" in error
    assert f"it was built for torch {TORCH_VERSION}, and this is torch 3.1.0" in error
    assert "pip install --force-reinstall --no-deps --no-cache-dir" in error


@pytest.mark.parametrize("extension", ["", "rdc = true"], ids=["fast", "plain"])
@pytest.mark.slow
def test_two_cold_builds_in_different_directories_give_the_same_bytes(extension, tmp_path):
    wheels = []
    for name in ("one", "another"):
        demo = Demo(tmp_path / name, tmp_path / f"{name}-cache").declare(extension=extension)
        demo.write(
            "csrc/local.cu",
            "namespace { __global__ void k() {} }\nstatic int n = (k<<<1, 1>>>(), 1);",
        )
        wheels.append(demo.wheel(SOURCE_DATE_EPOCH=1_700_000_000).read_bytes())
    assert wheels[0] == wheels[1]


def test_an_sdist_is_complete_and_needs_no_toolkit(demo, tmp_path):
    demo.declare(extension='include-dirs = "include"\ncpu = { sources = "cpu/*.cpp" }')
    demo.write("csrc/demo.cu", '#include "../shared/table.def"\n#include <lib/a.h>\n' + MODULE)
    for name in (
        "shared/table.def",
        "include/lib/a.h",
        "cpu/a.cpp",
        "demo/__init__.py",
        "unrelated/b.h",
    ):
        demo.write(name, "")
    output = demo.hook("build_sdist", str(tmp_path), CUDA_HOME="/nowhere")
    with tarfile.open(tmp_path / "demo-1.0.tar.gz") as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
        about = archive.extractfile("demo-1.0/PKG-INFO").read().decode()
    assert {"csrc/detail/value.h", "shared/table.def", "include/lib/a.h", "cpu/a.cpp"} <= names
    assert "unrelated/b.h" not in names
    assert "Requires-Dist: torch\n" in about
    assert re.search(r"only on this machine, as it requires \S+ @ file:.*\n.*init --vendor", output)
    assert "dynamic: requires-dist" in about.lower()
    run(["tar", "xf", "demo-1.0.tar.gz"], cwd=tmp_path)
    from_sdist = Demo(tmp_path / "demo-1.0", demo.cache).wheel()
    record = read(demo.wheel(), "cuda-build-ext.json")
    assert json.loads(record)["sources"]
    assert read(from_sdist, "cuda-build-ext.json") == record


def test_an_sdist_keeps_the_data_that_only_its_file_list_names(tmp_path):
    demo = Demo(tmp_path / "demo", tmp_path / "cache")
    demo.write("pyproject.toml", '[project]\nname = "demo"\nversion = "1"')
    for name in ("demo/__init__.py", "demo/table.json", "PKG-INFO"):
        demo.write(name, "")
    demo.write("demo.egg-info/SOURCES.txt", "demo/table.json\n")
    assert read(demo.wheel(), "demo/table.json") == b""


def test_architectures_per_extension_and_per_source(demo, tmp_path):
    demo.declare(
        settings="archs = 7.5",
        extension='source-archs = { "csrc/hopper*" = "9.0a" }\n'
        '[[tool.cuda-build-ext.extensions]]\nname = "demo.own"\nsources = "own.cu"\narchs = [8.9, 12.0]',
    )
    demo.write(
        "csrc/hopper.cu", '__global__ void h() { asm volatile("wgmma.fence.sync.aligned;"); }'
    )
    demo.write("own.cu", kernel())

    def built(settings, variable):
        site = unpacked(demo.wheel(settings, TORCH_CUDA_ARCH_LIST=variable), tmp_path / "site")
        assert architectures_in(*site.glob("demo/own*.so")) == {"sm_89", "sm_120"}
        assert not (site / "demo/own").exists()  # it holds no module, so it gets no import check
        return architectures_in(*site.glob("demo/_C*.so"))

    assert built({}, None) == {"sm_75", "sm_90a"}
    assert built({"archs": "8.6"}, None) == {"sm_86", "sm_90a"}
    assert built({"archs": "8.6"}, "8.0") == {"sm_80", "sm_90a"}


def test_defines_flags_and_libraries(demo, tmp_path):
    demo.declare(
        value="(A + B + C)",
        extension='defines = { A = 1, B = true }\nnvcc-flags = "-DC=40 -maxrregcount 32"\n'
        'libraries = "cublas"\nlink-flags = ["-Wl,--no-as-needed", "-lm"]',
    )
    site = unpacked(demo.wheel(), tmp_path / "site")
    assert python("import demo._C; print(demo._C.value)", site) == "42\n"
    assert "libcublas" in demo.output
    assert "_Z6kernelPi" in cuobjdump("-res-usage", *site.glob("demo/*.so"))


def test_the_limited_api_and_the_stable_abi(demo):
    demo.declare(extension="limited-api = 3.10\nstable-abi = 2.10")
    demo.write(
        "csrc/stable.cu",
        "#include <torch/csrc/stable/version.h>\nstatic_assert(TORCH_FEATURE_VERSION >> 48 == 0x20a);",
    )
    wheel = demo.wheel()
    assert "-cp310-abi3-" in wheel.name
    assert "Requires-Dist: torch>=2.10.0.dev0\n" in read(wheel, "METADATA").decode()
    assert json.loads(read(wheel, "cuda-build-ext.json"))["stable_abi"] == "2.10"


def test_the_cpu_variant_is_built_only_where_declared_and_never_silently(demo, tmp_path):
    assert "has no CPU-only variant" in demo.hook(
        "build_wheel", str(tmp_path), {"cpu-only": "1"}, ok=False
    )
    demo.declare(extension='cpu = { sources = "cpu.cpp", defines = "N=3" }')
    demo.write("cpu.cpp", function("N"))
    site = fakes.fake_torch(tmp_path / "site", with_libraries=True)
    wheel = demo.wheel(PYTHONPATH=site, CUDA_HOME="/nowhere")
    assert (
        "warning: building the CPU-only variant of demo._C: torch 2.14.1+cpu has no CUDA"
        in demo.output
    )
    assert json.loads(read(wheel, "cuda-build-ext.json"))["torch_cuda"] is None
    assert "is a CPU-only build" in demo.hook(
        "build_wheel", str(tmp_path), ok=False, PYTHONPATH=site, FORCE_CUDA=1
    )


def test_skip_builds_nothing_and_an_optional_extension_may_fail(demo):
    demo.write("demo/__init__.py", "")
    assert demo.wheel({"skip": "true"}, CUDA_HOME="/nowhere").name == "demo-1.0-py3-none-any.whl"
    assert "warning: skip is set" in demo.output
    demo.declare(extension="optional = true", value="broken")
    assert read(demo.wheel(), "demo/__init__.py") == b""
    assert "the optional extension demo._C was not built" in demo.output


def test_the_compiler_wheels_are_requested_only_when_no_toolkit_fits(demo, tmp_path):
    def requires(hook="wheel", settings=None, **variables):
        return demo.hook(f"get_requires_for_build_{hook}", settings, **variables).splitlines()[-1]

    hidden = hide_system_toolkits(tmp_path / "hidden")
    site = fakes.fake_torch(tmp_path / "site", "2.16.0", cuda="13.99")
    assert requires() == requires("sdist", **hidden) == "[]"
    wanted = "['cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==13.99.*']"
    assert requires("editable", {"strict": "1"}, PYTHONPATH=site, **hidden) == wanted
    assert requires(settings={"strict": "1", "skip": "1"}, PYTHONPATH=site, **hidden) == "[]"


def test_a_setup_py_works_under_the_backend(tmp_path):
    demo = Demo(tmp_path / "demo", tmp_path / "cache").declare()
    demo.write(
        "pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "cuda_build_ext.backend"'
    )
    demo.setup(
        "CUDAExtension('demo._C', ['csrc/demo.cu'])",
        command="BuildExtension.with_options(fast=False, archs='8.0')",
    )
    wheel = demo.wheel()
    assert demo.output.by("plain") == ["csrc/demo.cu"]
    assert read(wheel, "demo/_C/__init__.py")
    # A setting of `-C` reaches the command that setup.py made, and wins over its option.
    wheel = demo.wheel({"archs": "8.6"}, TORCH_CUDA_ARCH_LIST=None)
    assert json.loads(read(wheel, "cuda-build-ext.json"))["targets"] == {"demo._C": "8.6"}


def test_the_backend_leaves_setuptools_as_it_found_it(demo, tmp_path):
    other = Project(tmp_path / "other", demo.cache)
    other.write("pyproject.toml", '[project]\nname = "other"\nversion = "1"')
    other.write("other.py", "")
    code = (
        "import os, cuda_build_ext.backend as ours, setuptools.build_meta as theirs\n"
        f"ours.prepare_metadata_for_build_wheel({str(tmp_path)!r}); os.chdir({str(other.root)!r})\n"
        "print(theirs.build_wheel('dist'))"
    )
    assert run([sys.executable, "-c", code], cwd=demo.root).endswith("other-1-py3-none-any.whl\n")
    assert b"torch" not in read(other.root / "dist/other-1-py3-none-any.whl", "METADATA")


def test_the_manylinux_repair_bundles_neither_torch_nor_cuda(demo, tmp_path):
    wheel = demo.wheel({"manylinux": "true"})
    assert "manylinux_2_" in wheel.name
    site = unpacked(wheel, tmp_path / "site")
    assert len(list(site.rglob("*.so*"))) == 1
    assert python("import demo._C; print(demo._C.value)", site) == "1\n"


def test_compile_commands_are_written_even_when_the_compile_fails(demo, tmp_path):
    demo.declare(value="broken", extension='defines = "A=1"')
    demo.hook("build_wheel", str(tmp_path), {"compile-commands": "1"}, ok=False)
    (entry,) = json.loads((demo.root / "compile_commands.json").read_text())
    assert (entry["directory"], entry["file"]) == (str(demo.root), "csrc/demo.cu")
    assert {"-xcuda", "A=1", "--cuda-gpu-arch=sm_80"} <= set(entry["arguments"])
    assert not [flag for flag in entry["arguments"] if flag.startswith(("-gencode", "-Xcompiler"))]


@pytest.mark.parametrize(
    ("extension", "settings", "says"),
    [
        (
            'include_dir = "x"',
            {},
            r"extensions\[0\].include_dir is not a setting\n.*did you mean include-dirs",
        ),
        ("rdc = 3", {}, r"extensions\[0\].rdc: 3 is not true or false"),
        ('archs = "8,6"', {}, r"extensions\[0\].archs: '8,6' is ambiguous"),
        ('depends = "csrc"', {}, r"no file matches 'csrc'\n.*csrc/\*"),
        ('include-dirs = "gone"', {}, "'gone' is not a directory"),
        ("stable-abi = 2.1", {}, "stable-abi is 2.1, and must lie between"),
        ("cpu = { source = 'a' }", {}, r"extensions\[0\].cpu: this must be a table with sources"),
        (
            "[[tool.cuda-build-ext.extensions]]\nname = 'a-b'\nsources = 'a'",
            {},
            r"\[1\].name: 'a-b' is not",
        ),
        (
            "",
            {"cache_dri": "x"},
            r"the option cache-dri is not a setting\n.*did you mean cache-dir",
        ),
        ("", {"torch-python": "/nowhere"}, "/nowhere is not a Python"),
    ],
)
def test_a_mistake_names_its_place(extension, settings, says, demo, tmp_path):
    demo.declare(extension=extension)
    assert re.search(says, demo.hook("build_wheel", str(tmp_path), settings, ok=False))


def test_the_directory_of_a_killed_hook_goes_with_the_next_one(demo, tmp_path):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    demo.write("setup.py", "import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    demo.hook("build_wheel", str(tmp_path), ok=False, TMPDIR=temporary)
    assert list(temporary.iterdir())
    (demo.root / "setup.py").unlink()
    demo.hook("prepare_metadata_for_build_wheel", str(tmp_path), TMPDIR=temporary)
    assert not list(temporary.iterdir())


def test_the_samples_sdist_holds_the_backend_that_it_links_to(tmp_path):
    root = source_copy(tmp_path / "source") / "sample_ext"
    shutil.copytree(REPOSITORY / "sample_ext", root, symlinks=True)
    Demo(root, tmp_path / "cache").hook("build_sdist", str(tmp_path))
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"cuda_build_ext/_backend/hooks.py", "csrc/rotary.h"} <= names
