"""Real builds that leave architectures out, or add them to the project's own."""

import json
import sys
import tarfile
import zipfile
from dataclasses import replace

import fakes
import pytest
from installers import Demo, install_toolkit, unpacked
from loads import KERNEL, Script, module
from projects import architectures_in, clean_environment, function, kernel, run

from cuda_build_ext import _pipeline as pipeline
from cuda_build_ext._build.context import current_context
from cuda_build_ext._request import BuildRequest, ExtensionSpec

pytestmark = pytest.mark.integration

SM_80 = "-gencode=arch=compute_80,code=sm_80"
BINARIES = {
    "8.6": {"_sm80": {"sm_86"}},
    "9.0": {"_sm80": {"sm_90"}, "_sm89": {"sm_90"}, "_sm90": {"sm_90a"}},
    "12.0": {"_sm80": {"sm_120"}, "_sm89": {"sm_120"}},
    "7.5;8.6;9.0;12.0": {
        "_sm80": {"sm_86", "sm_90", "sm_120"},
        "_sm89": {"sm_90", "sm_120"},
        "_sm90": {"sm_90a"},
    },
}
PATCH = """\
import torch.utils.cpp_extension as theirs
write = theirs._write_ninja_file
theirs._write_ninja_file = lambda *args, **kwargs: write(*args, **kwargs)
"""
DISPATCH = """
import json, attention
def name(gpu):
    try:
        return attention.kernels(gpu).__spec__.name.rpartition(".")[2]
    except RuntimeError:
        return None
print(json.dumps([name(gpu) for gpu in [(7, 5), (8, 6), (8, 9), (9, 0), (12, 0)]]))
try:
    import attention._sm90
except ImportError as error:
    print(error)
"""


def attention(tmp_path, form):
    """Copy the library, with only one of its two descriptions."""
    project = Demo(tmp_path / "attention", tmp_path / "cache").copy_in("attention")
    (project.root / {"setup.py": "pyproject.toml", "pyproject.toml": "setup.py"}[form]).unlink()
    return project


def binaries(directory):
    libraries = directory.glob("attention/*.so")
    return {path.name.partition(".")[0]: architectures_in(path) for path in libraries}


def dispatch(directory):
    """Return the extension that each of five GPUs gets, and the error of importing Hopper's."""
    output = run([sys.executable, "-c", DISPATCH], env=clean_environment(PYTHONPATH=directory))
    chosen, _, error = output[output.index("[") :].partition("\n")
    return json.loads(chosen), error


def test_builds_in_one_tree_for_one_gpu_after_another(tmp_path):
    project = attention(tmp_path, "setup.py")
    refused = project.build(ok=False, TORCH_CUDA_ARCH_LIST="7.5")
    assert "no kernel of this build would run on 7.5" in refused
    assert "attention._sm80: no code for 7.5, as it supports only >=8.0" in refused

    project.build(TORCH_CUDA_ARCH_LIST="9.0")
    assert binaries(project.root) == BINARIES["9.0"]
    output = project.build(TORCH_CUDA_ARCH_LIST="8.6")
    assert binaries(project.root) == binaries(*project.root.glob("build/lib*")) == BINARIES["8.6"]
    (line,) = (
        line for line in output.splitlines() if "_sm90" in line and "cuda-build-ext:" in line
    )
    assert "leaving out attention._sm90: no code for 8.6, as it supports only 9.0a" in line
    chosen, error = dispatch(project.root)
    assert chosen == [None, "_sm80", "_sm80", None, None]
    assert "attention._sm90 was left out of this build: no code for 8.6" in error

    assert project.build(TORCH_CUDA_ARCH_LIST="9.0").compiled == []
    assert sorted(path.name for path in project.root.glob("attention/*.py")) == [
        "__init__.py",
        "_built_archs.py",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["setup.py", "pyproject.toml"])
def test_the_wheel_for_each_list_and_the_sdist(form, tmp_path, shared_cache):
    project = attention(tmp_path, form)
    project.cache = shared_cache
    refused = project.hook("build_wheel", str(tmp_path), ok=False, TORCH_CUDA_ARCH_LIST="7.5")
    assert "no kernel of this build would run on 7.5" in refused
    for number, (wanted, expected) in enumerate(BINARIES.items()):
        site = unpacked(project.wheel(TORCH_CUDA_ARCH_LIST=wanted), tmp_path / f"site{number}")
        assert binaries(site) == expected
    assert dispatch(site) == ([None, "_sm80", "_sm80", "_sm90", "_sm89"], "")
    chosen, error = dispatch(tmp_path / "site2")
    assert chosen == [None, None, None, None, "_sm89"] and "supports only 9.0a" in error

    project.hook("build_sdist", str(tmp_path), TORCH_CUDA_ARCH_LIST="8.6")
    with tarfile.open(tmp_path / "attention-1.0.tar.gz") as sdist:
        shipped = {name.partition("/csrc/")[2] for name in sdist.getnames()}
    assert shipped == {"", "module.h", "sm80.cu", "sm89.cu", "sm90.cu"}


@pytest.mark.slow
def test_an_editable_install_follows_an_edit_of_a_constraint(tmp_path, shared_cache):
    project = attention(tmp_path, "pyproject.toml")
    project.cache = shared_cache
    project.hook("build_editable", str(tmp_path), TORCH_CUDA_ARCH_LIST="12.0")
    chosen, error = dispatch(project.root)
    assert chosen[-1] == "_sm89" and "was left out" in error
    path = project.root / "pyproject.toml"
    path.write_text(path.read_text().replace('">=8.9"', '">=8.9,<10.0"'))
    assert dispatch(project.root)[0][-1] == "_sm80"
    assert list(binaries(project.root)) == ["_sm80"]


@pytest.mark.slow
def test_wheels_that_leave_out_different_extensions_are_merged(tmp_path, shared_cache):
    project = attention(tmp_path, "pyproject.toml")
    project.cache = shared_cache
    ours = project.wheel(TORCH_CUDA_ARCH_LIST="8.6").rename(tmp_path / "first.zip")
    made = project.wheel(TORCH_CUDA_ARCH_LIST="9.0")
    (tmp_path / "other").mkdir()
    torch = json.loads(zipfile.ZipFile(made).read("attention-1.0.dist-info/cuda-build-ext.json"))[
        "torch"
    ]
    with (
        zipfile.ZipFile(made) as source,
        zipfile.ZipFile(tmp_path / "other" / made.name, "w") as copy,
    ):
        for name in source.namelist():  # as if it were for an older torch
            is_record = name.endswith(("/__init__.py", "cuda-build-ext.json"))
            data = source.read(name)
            copy.writestr(name, data.replace(torch.encode(), b"2.4.0") if is_record else data)
    wheels = [ours.rename(tmp_path / made.name), tmp_path / "other" / made.name]
    run([sys.executable, "-m", "cuda_build_ext", "merge", *wheels, "-o", tmp_path / "merged"])
    chosen, error = dispatch(unpacked(tmp_path / "merged" / made.name, tmp_path / "site"))
    assert chosen == [None, "_sm80", "_sm80", None, None] and "no code for 8.6" in error


@pytest.mark.slow
def test_a_prebuilt_wheel_must_have_what_a_build_would(tmp_path, shared_cache):
    project = attention(tmp_path, "pyproject.toml")
    project.cache = shared_cache
    (tmp_path / "published").mkdir()
    made = project.wheel(TORCH_CUDA_ARCH_LIST="8.6")
    made.rename(tmp_path / "published" / made.name)
    (tmp_path / "published/SHA256SUMS").write_text(
        run(["sha256sum", made.name], cwd=tmp_path / "published")
    )
    settings = {"prebuilt": str(tmp_path / "published")}
    project.wheel(settings, TORCH_CUDA_ARCH_LIST="8.6")
    assert project.output.sources == []
    project.wheel(settings, TORCH_CUDA_ARCH_LIST="8.6;9.0")
    assert "built for 8.6, and not 9.0" in project.output


@pytest.mark.slow
def test_torchs_builder_gets_the_same_choice(tmp_path, shared_cache):
    project = attention(tmp_path, "setup.py")
    project.cache = shared_cache
    project.write("setup.py", PATCH + (project.root / "setup.py").read_text())
    assert "torch's builder compiles" in project.build(TORCH_CUDA_ARCH_LIST="12.0")
    assert binaries(project.root) == BINARIES["12.0"]
    assert dispatch(project.root)[0] == [None, None, None, None, "_sm89"]


@pytest.mark.slow
def test_cxx_dispatch_code_learns_which_sources_were_built(project):
    project.write("csrc/any.cu", "__global__ void any() {}")
    project.write("csrc/hopper/a.cu", kernel(host=90).replace("value", "hopper"))
    project.write(
        "csrc/main.cpp",
        'extern "C" int hopper();\n#if CUDA_BUILD_EXT_HAS_CSRC_HOPPER_CU && CUDA_BUILD_EXT_SM_90A\n'
        f"{function('hopper()')}#else\n{function('CUDA_BUILD_EXT_SM_80')}#endif\n",
    )
    project.setup(
        "CUDAExtension('ext', ['csrc/**/*.c*'], supported_archs={'csrc/hopper/*.cu': '9.0a'})"
    )
    project.build(TORCH_CUDA_ARCH_LIST="8.0")
    assert (project.value(), architectures_in(project.library())) == (1, {"sm_80"})
    project.build(TORCH_CUDA_ARCH_LIST="8.0;9.0")
    assert project.value() == 90
    assert architectures_in(project.library()) == {"sm_80", "sm_90", "sm_90a"}


def test_an_added_architecture_may_fail_unless_a_visible_gpu_needs_it(project, tmp_path):
    project.write("a.cu", f"#if __CUDA_ARCH__ == 900\n#error not for Hopper\n#endif\n{kernel()}")
    project.write("b.cu", "__global__ void other() {}")
    project.setup(f"CUDAExtension('ext', ['a.cu', 'b.cu'], nvcc_flags=[{SM_80!r}], rdc=True)")
    output = project.build(TORCH_CUDA_ARCH_LIST="8.0;9.0;12.0")
    assert architectures_in(project.library()) == {"sm_80", "sm_120"}
    (warning,) = (line for line in output.splitlines() if "no code in" in line)
    assert "ext for 9.0" in warning and "not for Hopper" in warning

    hopper = fakes.fake_driver(tmp_path / "driver", 90)
    failed = project.build(ok=False, TORCH_CUDA_ARCH_LIST="8.0;9.0", **hopper)
    assert "compiling a.cu for ext failed" in failed and "9.0 was added to the project's" in failed


@pytest.mark.slow
def test_an_added_architecture_may_fail_under_torchs_builder_too(project):
    project.write("a.cu", f"#if __CUDA_ARCH__ == 900\n#error not for Hopper\n#endif\n{kernel()}")
    project.setup(f"CUDAExtension('ext', ['a.cu'], nvcc_flags=[{SM_80!r}])", preamble=PATCH)
    assert "not for Hopper" in project.build(TORCH_CUDA_ARCH_LIST="8.0;9.0;12.0")
    assert architectures_in(project.library()) == {"sm_80", "sm_120"}


@pytest.mark.slow
def test_a_mistake_in_the_source_is_not_blamed_on_an_added_architecture(project):
    project.cuda("oops", nvcc_flags=[SM_80])
    failed = project.build(ok=False, TORCH_CUDA_ARCH_LIST="8.0;9.0")
    assert "compiling a.cu for ext failed" in failed and "no code in" not in failed


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [["-dlto", "-arch=sm_80"], ["-gencode=arch=compute_80,code=lto_80"]]
)
def test_an_architecture_is_added_to_link_time_optimisation(
    flags, project, tmp_path_factory, monkeypatch
):
    monkeypatch.setenv("CUDA_HOME", str(install_toolkit("12.8", tmp_path_factory)))  # with libnvvm
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
    project.write("a.cu", "extern __device__ int far();\n" + kernel(device="far()"))
    project.write("b.cu", "__device__ int far() { return 7; }\n")
    spec = ExtensionSpec(
        "ext", "ext.so", ("a.cu", "b.cu"), nvcc_flags=("-rdc=true", *flags), uses_framework=False
    )
    for settings in ({}, {"force-archs": "8.0;9.0"}):
        context = replace(current_context(settings), reporter=fakes.Transcript(), framework=None)
        pipeline.build(BuildRequest(str(project.root), (spec,)), context)
        assert architectures_in(project.library()) >= {"sm_80", "sm_90"}


def test_a_load_that_pins_older_architectures_gets_the_gpus(tmp_path):
    script = Script(tmp_path / "script", tmp_path / "cache")
    script.write("a.cu", module(1, KERNEL))
    output = script.run(
        f"""
        os.environ["TORCH_CUDA_ARCH_LIST"] = ""  # as BigVGAN's loader does
        flags = ["-gencode", "arch=compute_70,code=sm_70", {SM_80!r}]
        print(load("m", "a.cu", extra_cuda_cflags=flags).__file__)
        """,
        TORCH_CUDA_ARCH_LIST="9.0",
    )
    assert architectures_in(output.splitlines()[-1]) == {"sm_80", "sm_90"}


@pytest.mark.slow
def test_a_manylinux_wheel_is_not_for_the_gpu_of_the_machine_that_builds_it(tmp_path):
    demo = Demo(tmp_path / "demo", tmp_path / "cache").declare()
    hopper = fakes.fake_driver(tmp_path / "driver", 90)
    wheel = demo.wheel({"manylinux": "true"}, TORCH_CUDA_ARCH_LIST=None, **hopper)
    (library,) = unpacked(wheel, tmp_path / "site").glob("demo/_C*.so")
    assert {"sm_75", "sm_80", "sm_90", "sm_120", "ptx_120"} <= architectures_in(library)
