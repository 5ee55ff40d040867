"""`cuda-build-ext run`, on projects that import torch's builder."""

import hashlib
import os
import re
import signal
import socket
import subprocess
import sys

import fakes
import pytest
import uv
from installers import Venv, hide_system_toolkits
from projects import Output, architectures_in, clean_environment, function, run, toolkit

from cuda_build_ext._toolchain.torch_install import torch_directory

pytestmark = pytest.mark.integration

RUN = [sys.executable, "-m", "cuda_build_ext", "run"]


def python(code, *options, **arguments):
    """Run Python code under `run` with these options, and return the output."""
    return run([*RUN, *options, "--", sys.executable, "-c", code], **arguments)


def test_pip_builds_an_unedited_project_and_each_repair_is_shown(project, tmp_path):
    project.copy_in("torch_builder")
    watched = [*project.root.iterdir(), torch_directory() / "utils/cpp_extension.py"]
    before = [hashlib.sha256(each.read_bytes()).digest() for each in watched]
    install = ["pip", "install", "-q", "--no-build-isolation", "--target", tmp_path / "site", "."]
    variables = project.environment(TORCH_CUDA_ARCH_LIST=None, CUDA_BUILD_EXT_VERBOSE=None)
    output = run([*RUN, "--", sys.executable, "-m", *install], cwd=project.root, env=variables)
    for repair in ("setting FORCE_CUDA=1", "dropping 7.0", "raising -std=c++14"):
        assert output.count(repair) == 1, output
    assert [hashlib.sha256(each.read_bytes()).digest() for each in watched] == before
    project.root = tmp_path / "site"
    assert project.value() == 7
    assert architectures_in(project.library()) == {"sm_80", "ptx_80"}


def test_jit_in_a_grandchild_with_its_own_pythonpath_and_a_forced_architecture(project):
    project.copy_in("torch_loader")
    parent = (
        "import os, subprocess, sys\n"
        "subprocess.run([sys.executable, 'train.py'], env={**os.environ, 'PYTHONPATH': '.'}, check=True)"
    )
    variables = project.environment(CUDA_BUILD_EXT_VERBOSE=None)
    output = python(parent, "--arch", "sm_86", cwd=project.root, env=variables)
    value, library = output.split()[-2:]
    assert (value, architectures_in(library)) == ("5", {"sm_86"})


@pytest.mark.slow
def test_a_python_that_lacks_this_package_and_an_extension_imported_before_torch(project, tmp_path):
    venv = Venv(tmp_path / "venv")
    venv.run("-m", "pip", "install", "setuptools>=70.1", "filelock")
    project.copy_in("needs_libc10")
    report = tmp_path / "report.jsonl"
    build = [*RUN, "--", venv.python, "setup.py", "build_ext", "--inplace"]
    text = run(build, cwd=project.root, env=project.environment(CUDA_BUILD_EXT_REPORT=report))
    assert Output.from_report(text, report).compiled == ["a.cu"]
    load = [venv.python, "-c", "import _C; print(_C.value)"]
    assert "cannot open shared object" in run(load, cwd=project.root, ok=False)
    assert run([*RUN, "--", *load], cwd=project.root).endswith("5\n")


def test_a_project_that_leaves_its_kernels_out_gets_a_warning(project):
    project.copy_in("unbuilt_kernels")
    output = run([*RUN, "--", *project.command()], cwd=project.root, env=project.environment())
    assert "no CUDA code, although the project has cuda/a.cu" in output


@pytest.mark.quick
def test_an_existing_sitecustomize_runs_and_nothing_heavy_is_loaded(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'theirs'")
    code = (
        "import sitecustomize, sys\n"
        "print(sitecustomize.mark, [m for m in sys.modules if m.startswith(('torch', 'cuda_build_ext'))])"
    )
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert python(code, env=clean_environment(PYTHONPATH=path)).endswith("theirs []\n")


def test_the_exit_status_signals_and_arguments_pass_through():
    def status(*command):
        return subprocess.run([*RUN, "--", *command], capture_output=True, check=False).returncode

    assert status("sh", "-c", "exit 42") == 42
    assert status("sh", "-c", "kill -PIPE $$") == -signal.SIGPIPE
    assert (status("no-such-program"), status(os.devnull)) == (127, 126)
    assert run([*RUN, "--", "echo", "--arch", "$x y", "--"]).endswith("--arch $x y --\n")
    trap = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen([*RUN, "--", "sh", "-c", trap], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 7


def test_the_process_that_forwards_stderr_ends_with_the_command(tmp_path):
    # That process holds our pipe, so `run` returns only after it has exited.
    run([*RUN, "--", "true"], env=clean_environment(TMPDIR=tmp_path))
    assert not list(tmp_path.glob("cuda-build-ext-*"))


def test_a_builds_messages_reach_a_stderr_that_is_a_log_file_or_a_socket(tmp_path):
    """Opening /proc/PID/fd/2 would lose the message in both cases."""
    build = (
        "from cuda_build_ext._build.context import current_context\n"
        "current_context(for_a_build=True).reporter.notice('from the build')"
    )
    like_pip = '"$0" -c "$1" 2>/dev/null; echo from the installer >&2'
    command = [*RUN, "--", "sh", "-c", like_pip, sys.executable, build]
    expected = "from the build\nfrom the installer\n"

    with open(tmp_path / "log", "w") as log:
        subprocess.run(command, stderr=log, check=True)
    assert (tmp_path / "log").read_text().endswith(expected)

    reader, writer = socket.socketpair()
    with writer:
        subprocess.run(command, stderr=writer, check=True)
    with reader, reader.makefile() as stream:
        assert stream.read().endswith(expected)


def test_force_cuda_and_nvcc_on_the_path_only_where_they_are_missing(tmp_path):
    code = "import os, shutil; print(os.environ.get('FORCE_CUDA'), shutil.which('nvcc'))"
    assert python(code, env=clean_environment(FORCE_CUDA=0)).split()[-2] == "0"
    hidden = {**hide_system_toolkits(tmp_path), "CUDA_HOME": toolkit().root}
    forced, nvcc = python(code, env=clean_environment(**hidden)).split()[-2:]
    assert forced == "1"
    assert run([nvcc, "--version"]) == run([toolkit().nvcc, "--version"])  # it is our proxy
    path = f"{fakes.fake_torch(tmp_path / 'cpu')}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    output = python(code, env=clean_environment(PYTHONPATH=path))
    assert "CPU-only" in output
    assert output.split()[-2] == "None"


def test_an_uncaught_error_is_explained():
    output = python("raise RuntimeError('CUDA error: no kernel image is available')", ok=False)
    assert "Traceback" in output
    assert "don't cover this GPU" in output.partition("cause:")[2]
    assert "about that error" not in python("raise RuntimeError('mine')", ok=False)


def test_the_hook_reaches_an_isolated_build_and_says_why_torch_is_missing(project, tmp_path):
    project.write("setup.py", "import torch")
    install = ["pip", "install", "--use-pep517", "--target", tmp_path / "site", "."]
    output = run([*RUN, "--", sys.executable, "-m", *install], ok=False, cwd=project.root)
    assert "fix:  add --no-build-isolation" in output


@pytest.mark.parametrize("variables", ["os.environb", "{**os.environb, b'PYTHONPATH': b'.'}"])
def test_a_child_whose_environment_is_bytes_keeps_the_hook(variables):
    child = "import sys; print('hook:', 'AfterImport' in repr(sys.meta_path))"
    code = (
        "import os, subprocess, sys\n"
        f"subprocess.run([sys.executable, '-c', {child!r}], env={variables}, check=True)"
    )
    assert python(code).endswith("hook: True\n")


LOADERS_BEFORE_SYCL = """
def load(name, sources, extra_cflags=None, extra_cuda_cflags=None, extra_ldflags=None,
         extra_include_paths=None, build_directory=None, verbose=False, with_cuda=None,
         is_python_module=True, is_standalone=False, keep_intermediates=True): ...
def load_inline(name, cpp_sources, cuda_sources=None, functions=None, extra_cflags=None,
                extra_cuda_cflags=None, extra_ldflags=None, extra_include_paths=None,
                build_directory=None, verbose=False, with_cuda=None, is_python_module=True): ...
"""


def test_positional_arguments_bind_in_the_order_of_an_older_torch(project):
    project.write("include/b.h", "#define B 20\n")
    source = "#include <b.h>\n" + function("A + B")
    project.write("a.cpp", source)
    code = (
        "import ctypes, types\n"
        "from cuda_build_ext._run import shims\n"
        "old = types.ModuleType('old')\n"
        "old.BuildExtension = old.CppExtension = old.CUDAExtension = object\n"
        f"exec({LOADERS_BEFORE_SYCL!r}, vars(old))\n"
        "shims.install(old)\n"
        "rest = None, ['-lm'], ['include'], None, False, None, False\n"
        "one = old.load('one', 'a.cpp', ['-DA=1'], *rest)\n"
        f"two = old.load_inline('two', {source!r}, None, None, ['-DA=2'], *rest, no_implicit_headers=True)\n"
        "print(ctypes.CDLL(one).value(), ctypes.CDLL(two).value())"
    )
    output = run([sys.executable, "-c", code], cwd=project.root, env=project.environment())
    assert output.endswith("21 22\n")


SETUP_THAT_ASKS_FOR_A_GPU = """
import torch
from setuptools import Command, setup

def ask():
    print("sees", torch.cuda.is_available(), torch.cuda.device_count())

class Test(Command):
    user_options = []
    initialize_options = finalize_options = lambda self: None
    run = lambda self: ask()

ask()
print([torch.cuda.get_device_capability(f"cuda:{i}") for i in range(torch.cuda.device_count())])
print("inside torch:", torch.accelerator.is_available())
setup(name="demo", packages=[], cmdclass={"test": Test})
"""


def test_only_a_setup_py_that_is_configuring_is_told_of_a_gpu(project):
    project.write("setup.py", SETUP_THAT_ASKS_FOR_A_GPU)
    project.write("train.py", SETUP_THAT_ASKS_FOR_A_GPU)
    under_run = [*RUN, "--arch", "9.0a;8.0+PTX", "--", sys.executable]
    output = run([*under_run, "setup.py", "test"], cwd=project.root)
    assert re.findall("sees (.*)", output) == ["True 2", "False 0"]
    assert "[(8, 0), (9, 0)]\ninside torch: False" in output
    assert "sees True" not in run([*under_run, "train.py", "test"], cwd=project.root)


@pytest.mark.slow
def test_uv_gets_advice_for_an_isolated_build(project, tmp_path):
    project.write("setup.py", "import torch")
    install = [uv.find_uv_bin(), "pip", "install", "-p", sys.executable, "--target", tmp_path, "."]
    output = run([*RUN, "--", *install], ok=False, cwd=project.root)
    assert "fix:  add --no-build-isolation" in output
