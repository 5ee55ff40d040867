"""Projects that change torch's builder or setuptools' compiler: each change works, or is named."""

import json
import re
import sys
import textwrap

import fakes
import pytest
from installers import Demo, read, unpacked
from projects import Output, architectures_in, function, kernel, run, toolkit

pytestmark = pytest.mark.integration

RUN = [sys.executable, "-m", "cuda_build_ext", "run", "--"]
TORCH = "from torch.utils import cpp_extension\n"
slow = pytest.mark.slow  # most of these import torch


def build(project, way, **variables):
    """Build with the changed import, or with torch's import under `run`."""
    if way == "import":
        return project.build(**variables)
    setup = project.root / "setup.py"
    setup.write_text(setup.read_text().replace("cuda_build_ext", "torch.utils.cpp_extension"))
    report = project.root / "report.jsonl"
    environment = project.environment(CUDA_BUILD_EXT_REPORT=report, **variables)
    text = run([*RUN, *project.command()], cwd=project.root, env=environment)
    return Output.from_report(text, report)


def is_delegated(output, change):
    """Return whether our pipeline linked nothing, and the notice names that change and no other."""
    return not output.binaries and f" {change}\n" in output and f", {change}\n" not in output


def subclass(body, method="build_extensions", arguments=""):
    """Return the code of a command whose method runs these lines, and then its base class's."""
    return (
        f"class Mine(BuildExtension):\n    def {method}(self, {arguments}):\n"
        f"{textwrap.indent(body, ' ' * 8)}\n        super().{method}({arguments})\n"
    )


def with_older_source(project):
    """Write a project whose patch compiles older.cu for an older architecture than a.cu."""
    project.copy_in("patched_builder").write("a.cu", kernel())
    project.write("older.cu", "__global__ void older() {}")
    return project


@pytest.mark.parametrize("way", [pytest.param("import", marks=slow), "run"])
def test_a_patched_ninja_file_gives_each_source_its_own_architecture(way, project):
    output = build(with_older_source(project), way)
    assert is_delegated(output, "torch.utils.cpp_extension._write_ninja_file")
    assert architectures_in(project.library()) == {"sm_86", "sm_90a"}
    assert project.value() == 1
    assert len(output.by("fast", "plain")) == 2


@slow
def test_torchs_builder_obeys_force_and_fails_without_a_traceback(project):
    with_older_source(project).build()
    assert len(project.build().cached) == 2
    assert len(project.build("--force").compiled) == 2
    project.write("older.cu", "broken")
    assert "error: torch's builder failed for ext" in project.build(ok=False)


@slow
def test_a_wheel_from_torchs_builder_has_its_record_and_import_check(tmp_path):
    demo = with_older_source(Demo(tmp_path / "demo", tmp_path / "cache"))
    demo.write("a.cu", kernel() + 'extern "C" void PyInit_ext() {}')
    wheel = demo.wheel(LDFLAGS="-Wl,-rpath,/conda/lib")
    assert json.loads(read(wheel, "cuda-build-ext.json"))["targets"] == {"ext": "8.6;9.0a"}
    assert read(wheel, "ext/__init__.py")
    (library,) = unpacked(wheel, tmp_path / "site").glob("*.so")
    assert "/conda/lib" not in run(["readelf", "-d", library])


@slow
@pytest.mark.parametrize("way", ["import", "run"])
def test_patched_architecture_flags_are_used(way, project):
    patch = "cpp_extension._get_cuda_arch_flags = lambda flags=None: ['-gencode=arch=compute_89,code=sm_89']"
    project.cuda().setup("CUDAExtension('ext', ['a.cu'])", preamble=TORCH + patch)
    assert is_delegated(build(project, way), "torch.utils.cpp_extension._get_cuda_arch_flags")
    assert architectures_in(project.library()) == {"sm_89"}


@slow
@pytest.mark.parametrize("way", ["import", "run"])
def test_changes_that_leave_the_build_with_us(way, project):
    preamble = TORCH + (
        "import os\n"
        "cpp_extension.COMMON_NVCC_FLAGS.append('-DA=3')\n"
        "cpp_extension.COMMON_MSVC_FLAGS.append('/O2')\n"
        "cpp_extension.CUDNN_HOME = os.path.abspath('cudnn')\n"
    )
    project.write("cudnn/include/b.h", "#define B 40\n")
    project.write("a.cu", "#include <b.h>\n" + kernel(host="A + B"))
    project.setup("CUDAExtension('ext', ['a.cu'])", preamble=preamble)
    output = build(project, way, TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES=1)
    assert output.compiled == ["a.cu"]
    assert re.findall(r"(\w+) has no effect", output) == [
        "TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES"
    ]
    assert project.value() == 43


@slow
@pytest.mark.parametrize("way", ["import", "run"])
@pytest.mark.parametrize("variable", ["cpp_extension.CUDA_HOME", "os.environ['CUDA_HOME']"])
def test_the_toolkit_that_setup_py_names_last_is_used(way, variable, project):
    fakes.script(project.root / "other/bin/nvcc", "echo this is the other nvcc; exit 1")
    preamble = f"{TORCH}import os\n{variable} = os.path.abspath('other')"
    project.cuda().setup("CUDAExtension('ext', ['a.cu'], optional=True)", preamble=preamble)
    assert "this is the other nvcc" in build(project, way, CUDA_HOME=toolkit().root)


@slow
def test_an_override_of_a_private_method_of_torchs_command_is_called(project):
    body = "self._add_compile_flag(extension, '-DN=8')"
    preamble = subclass(body, "_define_torch_extension_name", "extension")
    project.write("a.cpp", function("N"))
    project.setup("CppExtension('ext', ['a.cpp'])", command="Mine", preamble=preamble)
    for way in ("import", "run"):
        assert is_delegated(build(project, way), "_define_torch_extension_name")
        assert project.value() == 8


WRAPPERS = {
    "_compile": """\
inner = self.compiler._compile
self.compiler._compile = lambda o, s, e, c, flags, p: inner(o, s, e, c, [*flags, '-DN=5'], p)""",
    "compile": """\
inner = self.compiler.compile
self.compiler.compile = lambda sources, macros, **k: inner(sources, macros=[('N', '5')], **k)""",
    "spawn": """\
inner = self.compiler.spawn
self.compiler.spawn = lambda command, **k: inner([*command, '-DN=5'], **k)""",
}
DEFAULT = "#ifndef N\n#define N 0\n#endif\n"


@slow
@pytest.mark.parametrize("method", WRAPPERS)
@pytest.mark.parametrize(
    ("way", "where"),
    [("import", ("build_extensions",)), ("run", ("build_extension", "ext"))],
    ids=["all", "each"],
)
def test_a_wrapped_method_of_the_compiler_sees_every_source(method, way, where, project):
    project.write("a.cu", f'{DEFAULT}extern "C" int b();\n' + kernel(host="N + b()"))
    project.write("b.cpp", DEFAULT + function("N * 10", "b"))
    preamble = subclass(WRAPPERS[method], *where)
    project.setup("CUDAExtension('ext', ['a.cu', 'b.cpp'])", command="Mine", preamble=preamble)
    assert is_delegated(build(project, way), f"compiler.{method}")
    assert (project.value(), architectures_in(project.library())) == (55, {"sm_80"})


@slow
def test_a_wrapper_in_build_extension_gets_the_flags_by_compiler_as_under_torch(project):
    body = WRAPPERS["_compile"].replace("[*flags, '-DN=5']", "{'nvcc': [*flags['nvcc'], '-DN=5']}")
    project.write("a.cu", kernel(host="N"))
    project.setup(
        "CUDAExtension('ext', ['a.cu'], extra_compile_args={'nvcc': ['-O2']})",
        command="Mine",
        preamble=subclass(body, "build_extension", "ext"),
    ).build()
    assert project.value() == 5


@slow
def test_a_device_link_needs_ninja_and_says_what_that_passes_over(project):
    project.write("a.cu", "extern __device__ int far();\n" + kernel(device="far()"))
    project.write("b.cu", "__device__ int far() { return 7; }\n")
    output = project.setup(
        "CUDAExtension('ext', ['a.cu', 'b.cu'], extra_compile_args={'nvcc': ['-rdc=true']})",
        command="Mine",
        preamble=subclass(WRAPPERS["_compile"]),
    ).build()
    assert "warning: the device link needs ninja" in output
    assert (project.value(), "sm_80" in architectures_in(project.library())) == (1, True)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("_compile", WRAPPERS["_compile"]),
        ("spawn", WRAPPERS["spawn"]),
        ("compiler_so", "self.compiler.compiler_so[0] = './wrapper'"),
        ("compiler_so_cxx", "self.compiler.compiler_so_cxx.append('-DN=5')"),
        (
            "link",
            "inner = type(self.compiler).link\n"
            "type(self.compiler).link = lambda s, kind, objects, *a, **k: "
            "inner(s, kind, ['-fPIC', '-DN=5', 'a.cpp'], *a, **k)",
        ),
    ],
)
def test_setuptools_alone_honours_a_changed_compiler_for_a_plain_extension(name, body, project):
    fakes.script(project.root / "wrapper", 'exec g++ -DN=5 "$@"')
    project.write("a.cpp", DEFAULT + function("N"))
    project.setup("Extension('ext', ['a.cpp'])", command="Mine", preamble=subclass(body))
    output = project.build()
    assert is_delegated(output, f"compiler.{name}")
    assert "setuptools compiles here" in output
    assert project.value() == 5


def test_edited_flags_of_the_compiler_leave_the_build_with_us(project):
    body = (
        "for name in 'compiler_so', 'compiler_so_cxx': getattr(self.compiler, name).append('-DN=5')"
    )
    project.write("a.cpp", function("N"))
    project.setup("CppExtension('ext', ['a.cpp'])", command="Mine", preamble=subclass(body))
    assert project.build().compiled == ["a.cpp"]
    assert project.value() == 5


@slow
@pytest.mark.parametrize("way", ["import", "run"])
def test_pytorch_nvcc_compiles_the_cuda_sources(way, project):
    wrapper = fakes.script(project.root / "wrapper", f'exec {toolkit().nvcc} -DN=6 "$@"')
    project.write("a.cu", kernel(host="N"))
    project.write("b.cpp", function(2))
    project.setup("CUDAExtension('ext', ['a.cu'])", "CppExtension('other', ['b.cpp'])")
    output = build(project, way, PYTORCH_NVCC=wrapper)
    assert "PYTORCH_NVCC" in output
    assert output.compiled == ["b.cpp"]
    assert (project.value(), project.value("other")) == (6, 2)


@pytest.mark.needs("ccache")
def test_a_compiler_cache_in_pytorch_nvcc_becomes_the_launcher(project, tmp_path):
    project.write("a.cu", kernel())
    project.write("b.cpp", function(2, "other"))  # ccache never gets a plain nvcc command
    project.setup("CUDAExtension('ext', ['a.cu', 'b.cpp'])")
    output = project.build(PYTORCH_NVCC=f"ccache {toolkit().nvcc}", CCACHE_DIR=tmp_path / "ccache")
    assert output.compiled == ["a.cu", "b.cpp"]
    assert any(path.is_file() for path in (tmp_path / "ccache").rglob("*"))


@slow
def test_a_patched_loader_compiles_under_run(project, tmp_path):
    project.write("a.cu", kernel())
    code = TORCH + (
        "cpp_extension._get_cuda_arch_flags = lambda flags=None: ['-gencode=arch=compute_89,code=sm_89']\n"
        "print(cpp_extension.load('k', ['a.cu'], is_python_module=False))"
    )
    variables = project.environment(TORCH_EXTENSIONS_DIR=tmp_path / "jit")
    output = run([*RUN, sys.executable, "-c", code], cwd=project.root, env=variables)
    assert "torch's loader compiles here" in output
    assert architectures_in(output.split()[-1]) == {"sm_89"}
