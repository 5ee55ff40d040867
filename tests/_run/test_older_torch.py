"""Projects that call torch's private functions, or call its functions in an older form."""

import json
import sys

import pytest
from projects import Output, function, run

pytestmark = pytest.mark.integration

CALLER = """
import ctypes, json, os
import torch.utils.cpp_extension as builder

def value(library):
    return ctypes.CDLL(library).value()

directory = builder._get_build_directory("one", False)
sources, includes = [os.path.abspath("a.cpp")], [os.path.abspath("include")]
kind = dict(with_cuda=None, is_python_module=False, is_standalone=False)
old = builder._jit_compile("one", sources, ["-DA=1"], None, ["-lm"], includes, directory, False, **kind)
new = builder._jit_compile(
    "two", sources, ["-DA=2"], None, None, ["-lm"], includes, directory, False, with_sycl=None, **kind
)
print(json.dumps({
    "values": [value(old), value(new)],
    "can write": os.access(directory, os.W_OK),
    "cpu": [builder.include_paths(), builder.include_paths(False), builder.include_paths(cuda=False)],
    "cuda": [builder.include_paths("cuda"), builder.include_paths(True), builder.include_paths(cuda=True)],
    "libraries": [builder.library_paths(device_type="cuda"), builder.library_paths(cuda=True)],
    "ldflags": builder._prepare_ldflags(["-lm"], True, False, False),
    "abi": [builder.check_compiler_abi_compatibility("g++"), *builder._get_glibcxx_abi_build_flags()],
}))
"""


def test_older_calls_work_and_reach_our_loader_even_with_a_read_only_home(project, tmp_path):
    project.write("include/b.h", "#define B 20\n")
    project.write("a.cpp", "#include <b.h>\n" + function("A + B"))
    project.write("use.py", CALLER)
    report = tmp_path / "report.jsonl"
    # Not even root can make a directory below /dev/null.
    variables = project.environment(
        HOME="/dev/null/home", XDG_CACHE_HOME=None, CUDA_BUILD_EXT_REPORT=report
    )
    command = [sys.executable, "-m", "cuda_build_ext", "run", "--", sys.executable, "use.py"]
    text = run(command, cwd=project.root, env=variables)
    found = json.loads(next(line for line in text.splitlines() if line.startswith("{")))

    assert found["values"] == [21, 22]
    assert len(Output.from_report(text, report).compiled) == 2
    assert found["can write"]
    assert "set TORCH_EXTENSIONS_DIR" in text
    cpu, cuda = found["cpu"][0], found["cuda"][0]
    assert set(cpu) < set(cuda)
    assert (found["cpu"], found["cuda"]) == ([cpu] * 3, [cuda] * 3)
    assert found["libraries"][0] == found["libraries"][1]
    assert {"-lm", "-ltorch_cuda"} <= set(found["ldflags"])
    assert found["abi"] == [True, "-D_GLIBCXX_USE_CXX11_ABI=1"]
