"""BuildExtension as a drop-in for torch's."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from projects import architectures_in, function, kernel, run, toolkit

pytestmark = pytest.mark.integration


REPORT_TORCH_IMPORT = (
    "import atexit, sys; atexit.register(lambda: print('imported:', 'torch' in sys.modules))"
)


@pytest.mark.quick
def test_a_cuda_extension_is_built_without_importing_torch_and_then_loads(project, either_way):
    project.write("a.cu", kernel(host=7))
    project.setup("CUDAExtension('ext', ['a.cu'])", preamble=REPORT_TORCH_IMPORT)
    output = project.build(**either_way)
    is_fast = either_way["CUDA_BUILD_EXT_FAST"] == "1"
    assert output.of("a.cu").strategy == ("fast" if is_fast else "plain")
    assert "imported: False" in output
    assert (project.value(), architectures_in(project.library())) == (7, {"sm_80"})


def test_with_options_takes_torchs_options_and_our_settings(project):
    command = "BuildExtension.with_options(no_python_abi_suffix=True, use_ninja=False, fast=False, strct=1)"
    output = project.cuda().setup("CUDAExtension('ext', ['a.cu'])", command=command).build()
    assert project.library().name == "ext.so"
    assert output.by("plain") == ["a.cu"]
    assert "did you mean strict?" in output


def test_with_options_debug_is_the_setting(project):
    project.write("a.cpp", f"#ifdef __OPTIMIZE__\n{function(1)}#else\n{function(0)}#endif\n")
    command = "BuildExtension.with_options(debug=True)"
    project.setup("CppExtension('ext', ['a.cpp'])", command=command).build()
    assert project.value() == 0
    assert ".debug_info" in run(["readelf", "-S", project.library()])


def test_a_subclass_can_change_flags_and_use_the_result(project):
    subclass = (
        "import os\n"
        "class Mine(BuildExtension):\n"
        "    def build_extensions(self):\n"
        "        self.compiler.compiler_so.append('-DA=1')\n"
        "        super().build_extensions()\n"
        "    def build_extension(self, ext):\n"
        "        ext.extra_compile_args.append('-DB=20')\n"
        "        super().build_extension(ext)\n"
        "        print('exists:', os.path.exists(self.get_ext_fullpath(ext.name)))\n"
    )
    project.write("a.cpp", function("A + B"))
    output = project.setup(
        "CppExtension('ext', ['a.cpp'])", command="Mine", preamble=subclass
    ).build()
    assert "exists: True" in output
    assert project.value() == 21


def test_c_cython_and_cuda_extensions_share_one_graph(project, tmp_path):
    # Cython is not in the test extra: setuptools would import it in every test's build.
    site = tmp_path / "site"
    run([sys.executable, "-m", "pip", "install", "--no-compile", "--target", site, "cython"])
    project.copy_in("c_and_cython")
    report = project.root / "report.jsonl"
    environment = project.environment(CUDA_BUILD_EXT_REPORT=report, PYTHONPATH=site)
    run(project.command(), cwd=project.root, env=environment)
    (build,) = map(json.loads, report.read_text().splitlines())
    assert len(build["binaries"]) == 3
    assert (
        run([sys.executable, "-c", "import plain, cy; print(cy.answer())"], cwd=project.root)
        == "42\n"
    )
    assert project.value() == 1
    # Without its sources, Cython isn't asked.
    project.write("b.cpp", function(2))
    project.setup("CppExtension('ext', ['b.cpp'])")
    imports = run(
        project.command(), cwd=project.root, env=environment | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert "Cython.Distutils" in imports and "Cython.Build" not in imports


def test_torchs_own_extension_objects_lose_torchs_guess_at_the_toolkit(project):
    project.copy_in("torch_extension_objects")
    project.write("guess/include/cuda_runtime.h", "#error this is torch's guess")
    project.build()
    assert architectures_in(project.library()) == {"sm_80"}


def test_the_limited_api_gets_its_macro_and_an_abi3_name(project):
    project.cpp(function("Py_LIMITED_API >> 24"), py_limited_api=True).build()
    assert ".abi3" in project.library().name
    assert project.value() == 3


@pytest.mark.parametrize(
    "arguments",
    [
        "dlink=True, extra_compile_args={'nvcc': ['-rdc=true']}",
        "extra_compile_args={'nvcc': ['--relocatable-device-code', 'true']}",
    ],
)
def test_relocatable_device_code_gets_a_device_link(arguments, project):
    project.write("a.cu", "extern __device__ int far();\n" + kernel(device="far()"))
    project.write("b.cu", "__device__ int far() { return 7; }\n")
    project.setup(f"CUDAExtension('ext', ['a.cu', 'b.cu'], {arguments})").build()
    assert "sm_80" in architectures_in(project.library())
    assert project.value() == 1  # it would not load without the device link's symbols


def test_device_linking_against_a_library_follows_its_edits(project):
    def archive(number):
        project.write("far.cu", f"__device__ int far() {{ return {number}; }}\n")
        nvcc = [toolkit().nvcc, "-arch=sm_80", "-rdc=true", "-Xcompiler=-fPIC"]
        run([*nvcc, "-lib", "far.cu", "-o", "libfar.a"], cwd=project.root)

    project.cuda(
        "extern __device__ int far();\n" + kernel(device="far()"),
        dlink_libraries=["far"],
        libraries=["far"],
        library_dirs=["."],
        extra_compile_args=["-rdc=true"],
    )
    built = []
    for number in (7, 8):
        archive(number)
        project.build()
        built.append(project.library().read_bytes())
    assert project.value() == 1
    assert built[0] != built[1]


def test_a_failed_optional_extension_is_reported_and_leaves_no_old_binary(project):
    project.write("a.cpp", function(1))
    project.write("b.cpp", function(2))
    project.setup(
        "CppExtension('maybe', ['b.cpp'], optional=True)", "CppExtension('ext', ['a.cpp'])"
    )
    project.build()
    assert project.value("maybe") == 2
    project.write("a.cpp", function(3))
    project.write("b.cpp", "broken")
    assert "optional extension maybe" in project.build(MAX_JOBS=1)
    assert not list(project.root.rglob("maybe.*so"))
    assert project.value() == 3


def test_an_optional_extension_survives_a_missing_toolkit(project):
    output = project.cuda(optional=True).build(CUDA_HOME="/nowhere")
    assert re.search("optional extension ext .*CUDA_HOME=/nowhere", output)


def test_a_missing_source_is_named(project):
    output = project.setup("CUDAExtension('e', ['gone.cu'])").build(ok=False)
    assert re.search(r"error: .*gone\.cu", output)


def test_a_rebuild_leaves_a_loaded_library_intact(project):
    project.cpp(function(1)).build()
    with project.library().open("rb") as loaded:
        before = os.fstat(loaded.fileno())
        project.cpp(function(2)).build()
        assert os.fstat(loaded.fileno()).st_mtime_ns == before.st_mtime_ns
    assert project.value() == 2


DEPFILE_SPELLINGS = {"--generate-dependencies-with-compile", "--dependency-output"}


def test_our_command_lines_differ_from_torchs_only_as_intended(project):
    project.write("a.cu", kernel())
    project.write("b.cpp", function(2, "other"))
    project.setup(
        "CUDAExtension('pkg_ext', ['a.cu', 'b.cpp'], include_dirs=['/inc'], libraries=['m'],"
        " define_macros=[('A', '1')], undef_macros=['B'], extra_link_args=['-Wl,-z,now'],"
        " extra_compile_args={'cxx': ['-O2'], 'nvcc': ['--use_fast_math']})"
    )
    cuda = toolkit()
    ours = project.build(CUDA_BUILD_EXT_FAST="0", TORCH_CUDA_ARCH_LIST="8.0+PTX")
    setup = project.root / "setup.py"
    setup.write_text(setup.read_text().replace("cuda_build_ext", "torch.utils.cpp_extension"))
    # Without these, torch's builder finds neither ninja nor the runtime of NVIDIA's wheels.
    runtime = next(path for each in cuda.library_dirs for path in Path(each).glob("libcudart.so*"))
    (project.root / "libcudart.so").symlink_to(runtime)
    theirs = project.build(
        CUDA_HOME=cuda.root,
        LIBRARY_PATH=project.root,
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        TORCH_CUDA_ARCH_LIST="8.0+PTX",
        TORCH_NO_COMPILER_WRAPPER="1",
    )

    def flags(output, marker):
        (line,) = (each for each in output.splitlines() if marker in each and " -o " in each)
        arguments = (each.strip("'") for each in shlex.split(line))
        return {
            flag[:2] + os.path.realpath(flag[2:]) if flag[:3] in ("-I/", "-L/") else flag
            for flag in arguments
            if flag.startswith("-")
        }

    def differences(marker):
        """Return the flags that only torch has, and those that only we have."""
        mine, torchs = flags(ours, marker), flags(theirs, marker)
        return torchs - mine, mine - torchs

    # Ours lists system headers too, adds CCCL and the math headers, and leaves out -g.
    assert differences("b.cpp") == ({"-MMD", "-g"}, {"-MD", "-isystem"})
    # Ours spells the depfile and -fPIC differently, names the host compiler, limits the threads,
    # and keeps the intermediate files to check them.
    assert differences("a.cu") == (
        {"--compiler-options", "-fPIC", *(flags(theirs, "a.cu") & DEPFILE_SPELLINGS)},
        {
            "-Xcompiler=-fPIC",
            "-isystem",
            "-ccbin",
            "--threads",
            "--keep",
            "--keep-dir",
            *({"-MD", "-MF"} - flags(theirs, "a.cu")),
        },
    )
    # Ours lists the linker's inputs, and also searches NVIDIA's wheels and the stubs.
    dropped, added = differences("-shared")
    compile_only = {each for each in dropped if re.match(r"-(W[^l]|D|g$|f|O)", each)}
    assert dropped - compile_only <= {"-lcudart"}
    assert {
        each for each in added if not each.startswith(("-L", "-l:libcudart", "-Wl,-rpath"))
    } == {"-Wl,-t"}
