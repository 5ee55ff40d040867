"""The JIT functions in real processes. Most modules here avoid torch's headers, to save time."""

import pytest
from loads import FORKS, KERNEL, module
from projects import HAS_FAST_PATH, architectures_in

pytestmark = pytest.mark.integration


@pytest.mark.quick
def test_a_cuda_source_is_built_once_and_a_warm_load_imports_almost_nothing(script):
    script.write("a.cu", module(5, KERNEL))
    script.preamble = f"import torch\nfrom cuda_build_ext import load\n{FORKS}"
    output = script.run(
        """
        check(5, "a.cu", is_warm=False)
        no_process()
        module = load("m", "a.cu")
        assert module.value == 5 and load("m", "a.cu") is module
        ours = [name for name in sys.modules if name.startswith("cuda_build_ext.")]
        say(module.__file__, *{name.split(".")[1] for name in ours})
        """
    )
    library, *imported = output.split()
    assert architectures_in(library) == {"sm_80"}
    assert "_jit" in imported
    assert {"_pipeline", "_build", "_plan", "_binary", "_setuptools"}.isdisjoint(imported)


def test_torchs_arguments_and_results(script, tmp_path):
    script.write("main.cpp", '#include <cstdio>\nint main() { std::printf("%s %d", WORDS, N); }')
    script.write("a.cu", module(1, "extern __device__ int far(); __global__ void k() { far(); }"))
    script.write("b.cu", "__device__ int far() { return 1; }")
    script.write("ops.cpp", "int registered;")
    script.run(
        """
        import subprocess
        flags = ["-DN=2 -O1", "'-DWORDS=\\"a b\\"'"]
        program = load("tool", ["main.cpp"], flags, is_python_module=False, is_standalone=True)
        assert subprocess.check_output([program]) == b"a b 2"
        library = load("ops", "ops.cpp", is_python_module=False)
        assert library in torch.ops.loaded_libraries and library.startswith(os.environ["TORCH_EXTENSIONS_DIR"])
        linked = load("m", ["a.cu", "b.cu"], extra_cuda_cflags=["-rdc=true"], build_directory="out")
        assert linked.__file__.startswith(os.path.abspath("out")) and os.path.exists("out/m.so")
        """,
        TORCH_EXTENSIONS_DIR=tmp_path / "extensions",
    )


def test_get_plugin_and_get_cuda_info(script):
    script.write("ops/a.cpp", module("N", '#include "n.h"'))
    script.write("ops/inner/n.h", "#define N 4\n")
    script.write("bad.cpp", "oops")
    script.write("k.cu", KERNEL)
    output = script.run(
        """
        import cuda_build_ext, pytest, subprocess
        arguments = dict(sources=["a.cpp"], headers=["inner/n.h"], source_dir="ops", extra_cflags=["-O1"])
        plugin = get_plugin(module_name="brief_plugin", **arguments)
        import brief_plugin
        assert brief_plugin is plugin is get_plugin("brief_plugin", **arguments) and plugin.value == 4
        with pytest.raises(CompileError, match="oops") as caught:
            get_plugin("bad", ["bad.cpp"])
        assert "oops" in caught.value.output and "oops" in open(caught.value.log).read()
        cuda_build_ext.verbosity = "none"
        get_plugin("silent", **arguments)
        get_plugin("full", **arguments, verbosity="full")
        info = get_cuda_info()
        flags = info.pop("extra_cuda_cflags")
        assert info == {"cuda_available": False, "cuda_version": torch.version.cuda, "pytorch_version": torch.__version__}
        assert flags == ["-O3", "-gencode=arch=compute_80,code=sm_80"]
        subprocess.check_call([find_toolkit().nvcc, *flags, "-c", "k.cu"])
        """
    )
    lines = output.splitlines()
    assert lines[:3] == [
        'Setting up PyTorch plugin "brief_plugin"... Done.',
        'Setting up PyTorch plugin "bad"... Failed!',
        'Setting up PyTorch plugin "full"...',
    ]
    assert "compiled a.cpp" in output
    assert lines[-1] == 'Done setting up PyTorch plugin "full".'


def test_inline_sources_with_torchs_headers(script):
    output = script.build(
        """
        import pytest
        doc = 'say "hi"\\n\\\\ é ??/'
        def make(n):
            source = f"torch::Tensor add(torch::Tensor x) {{ TORCH_WARN(\\"careful\\"); return x + {n}; }}"
            return load_inline("m", source, functions={"add": doc})
        one, two = make(1), make(2)
        with pytest.warns(UserWarning, match="careful"):
            assert [each.add(torch.zeros(1)).item() for each in (one, two)] == [1, 2]
        assert doc in one.add.__doc__
        cuda = "__global__ void k() {}\\nint64_t size(torch::Tensor x) { return x.numel(); }"
        built = compile_inline("c", cuda, functions=["size"], verbose=True)
        assert built.size(torch.ones(3)) == 3 and compile_inline("c", cuda, functions=["size"]) is built
        """
    )
    assert "c is ready after" in output
    expected = ["cuda.cu", "main.cpp", "main.cpp"]
    assert output.by("fast" if HAS_FAST_PATH else "plain") == expected


def test_torchs_headers_are_system_headers(script):
    script.write("mine/fmt/format.h", "#define MINE 5\n")
    script.write(
        "a.cpp", module("MINE", "#include <fmt/format.h>\n#include <c10/util/Exception.h>")
    )
    flags = "-Imine -Werror -Wall -Wold-style-cast -Wpadded"
    script.run(f'check(5, "a.cpp", [{flags!r}])')


def test_rocm_and_windows_hand_the_source_and_the_architectures_to_torch(script):
    output = script.run(
        """
        from torch.utils import cpp_extension
        from cuda_build_ext._jit import api
        def torchs(name, cpp_sources, cuda_sources, extra_cuda_cflags, **_):
            return cuda_sources, " ".join(extra_cuda_cflags)
        cpp_extension.load_inline = torchs
        torch.version.hip = "6.0"
        source, flags = compile_inline("m", "int f() { return 1; }", functions="f")
        assert "int f() { return 1; }" in source and 'm.def("f"' in source and flags == "-O3"

        torch.version.hip = None
        api.needs_torchs_loader = lambda: True  # as on Windows
        gencode = "-gencode=arch=compute_90,code=sm_90"
        assert compile_inline("m", "int f();", functions="f")[1] == f"-O3 {gencode}"
        os.environ["TORCH_CUDA_ARCH_LIST"] = os.environ.pop("CUDA_BUILD_EXT_ARCHS")
        pin = "-gencode=arch=compute_80,code=sm_80"
        assert load_inline("m", "", "int f();", extra_cuda_cflags=[pin])[1] == f"{pin} {gencode}"
        os.environ["CUDA_BUILD_EXT_FORCE_ARCHS"] = "9.0"
        flags = load_inline("m", "", "int f();", extra_cuda_cflags=['-arch sm_80 -I"a  b"'])[1]
        assert flags == f'-I"a  b" {gencode}', flags
        """,
        TORCH_CUDA_ARCH_LIST=None,
        CUDA_BUILD_EXT_ARCHS="9.0",
    )
    assert "for ROCm, set PYTORCH_ROCM_ARCH" in output


def test_an_uncacheable_load_says_why_once(script):
    script.write("a.cpp", module("sizeof __TIME__"))
    (line,) = script.run('load("m", "a.cpp")').splitlines()
    assert "a.cpp" in line and "__TIME__" in line
