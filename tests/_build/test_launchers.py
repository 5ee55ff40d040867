"""Compiling through a launcher, with real sccache, Redis and ccache."""

import os
import re
import signal

import fakes
import pytest
from projects import HAS_FAST_PATH, architectures_in, function, kernel, section
from servers import Servers, free_port, kill, wait_until

from cuda_build_ext._build.launcher import LauncherSession
from cuda_build_ext._environment import Environment
from cuda_build_ext._plan.commands import CompileCommand
from cuda_build_ext._settings import Settings
from cuda_build_ext._toolchain.compilers import Compiler
from cuda_build_ext._toolchain.launchers import Launcher
from cuda_build_ext._version import Version

LOCALLY = "warning: compiling locally"


@pytest.fixture
def servers(tmp_path):
    started = Servers(tmp_path / "servers")
    yield started
    started.stop()


@pytest.fixture
def mixed(project):
    """A project with one CUDA source and one C++ source."""
    project.write("csrc/a.cu", '#include "value.h"\n' + kernel("VALUE", "VALUE"))
    project.write("csrc/value.h", "#define VALUE 4\n")
    project.write("b.cpp", function(2, "other"))
    return project.setup("CUDAExtension('ext', ['csrc/a.cu', 'b.cpp'])")


@pytest.mark.integration
@pytest.mark.skipif(not HAS_FAST_PATH, reason="only the fast path hides directories from a key")
def test_another_user_in_another_directory_misses_nothing(mixed, servers, tmp_path):
    _, url = servers.redis()
    architectures = {"TORCH_CUDA_ARCH_LIST": "8.0;9.0+PTX"}
    first = servers.client("first", SCCACHE_REDIS_ENDPOINT=url)
    mixed.build(**first.variables, **architectures)
    steps = first.count("cache_misses")
    assert steps == 7  # cudafe++, cicc and ptxas per architecture, and two host compiles
    other = mixed.copy_to(tmp_path / "elsewhere/checkout")
    other.cache = tmp_path / "empty"
    second = servers.client("second", SCCACHE_REDIS_ENDPOINT=url)
    assert "warning" not in other.build(**second.variables, **architectures)
    assert (second.count("cache_hits"), second.count("cache_misses")) == (steps, 0)
    assert other.library().read_bytes() == mixed.library().read_bytes()
    device_code = section(other.library(), ".nv_fatbin")
    other.build(**architectures)
    assert section(other.library(), ".nv_fatbin") == device_code
    other.write("csrc/value.h", "#define VALUE 5\n")
    other.build(**second.variables, **architectures)
    assert other.value() == 5


@pytest.mark.integration
def test_file_local_kernels_of_two_sources_with_the_same_text_stay_apart(project, servers):
    for directory in "ab":
        project.write(
            f"{directory}/x.cu", "namespace { __global__ void k() {} }\nstatic auto keep = k;\n"
        )
    project.setup("CUDAExtension('ext', ['a/x.cu', 'b/x.cu'])").build(
        **servers.client("user").variables
    )
    names = re.findall(rb"_GLOBAL__N__\w+?_x_cu_\w{8}", section(project.library(), ".rodata"))
    assert len(set(names)) == 2


@pytest.mark.integration
def test_line_information_names_this_checkout(project, servers, tmp_path):
    client = servers.client("user")
    project.cuda(extra_compile_args={"nvcc": ["-lineinfo", "-Xfatbin=-compress=false"]})
    for each in (project, project.copy_to(tmp_path / "other")):
        each.build(**client.variables, TORCH_CUDA_ARCH_LIST="8.0+PTX")
        assert f"{each.root}/a.cu".encode() in section(each.library(), ".nv_fatbin")


@pytest.mark.integration
def test_plain_nvcc_goes_to_sccache_whole_and_an_error_is_the_compilers(mixed, servers):
    client = servers.client("user")
    variables = {**client.variables, "CUDA_BUILD_EXT_FAST": 0}
    nvcc_commands = [line for line in mixed.build(**variables).splitlines() if "/nvcc " in line]
    assert "sccache" in nvcc_commands[0]
    assert mixed.value() == 4
    mixed.write("b.cpp", function("typo"))
    output = mixed.build(ok=False, **variables)
    assert "b.cpp:1:" in output
    assert LOCALLY not in output


@pytest.mark.slow
def test_a_cluster_runs_the_steps_and_its_death_costs_one_warning(mixed, servers):
    server, client = servers.cluster()
    # After the timeout, a build probes the servers with a compile, which would be counted below.
    output = mixed.build(**client.variables, MAX_JOBS=None, CUDA_BUILD_EXT_LAUNCHER_TIMEOUT=600)
    assert f"and {os.cpu_count()} on the cluster" in output
    assert "warning" not in output
    assert (client.count("dist_compiles"), client.count("dist_errors")) == (5, 0)
    assert mixed.value() == 4

    mixed.write("csrc/value.h", "#define VALUE 6\n")
    jobs_before = servers.log("server").count("Performing build")
    build = mixed.start(**client.variables, TORCH_CUDA_ARCH_LIST="8.0;8.6;9.0")
    wait_until(lambda: servers.log("server").count("Performing build") > jobs_before)
    kill(server)
    output = build.communicate()[0]
    assert (build.returncode, output.count("warning")) == (0, 1), output
    assert (mixed.value(), architectures_in(mixed.library())) == (6, {"sm_80", "sm_86", "sm_90"})


@pytest.mark.integration
@pytest.mark.parametrize("fault", ["no redis", "frozen redis", "frozen sccache", "no scheduler"])
@pytest.mark.slow
def test_a_dead_or_slow_server_means_a_local_build_and_one_warning(fault, mixed, servers):
    if fault == "no redis":
        variables = {
            "CUDA_BUILD_EXT_LAUNCHER": "sccache",
            "SCCACHE_SERVER_PORT": free_port(),
            "SCCACHE_REDIS_ENDPOINT": f"redis://127.0.0.1:{free_port()}",
            "SCCACHE_IDLE_TIMEOUT": 1,
        }
    elif fault == "no scheduler":
        settings = (
            "[dist]\n"
            f'scheduler_url = "http://127.0.0.1:{free_port()}"\n'
            f'cache_dir = "{servers.directory}/packed"\n'
        )
        variables = servers.client("user", settings).variables
    else:
        redis, url = servers.redis()
        client = servers.client("user", SCCACHE_REDIS_ENDPOINT=url)
        frozen = redis if fault == "frozen redis" else client.process
        frozen.send_signal(signal.SIGSTOP)
        variables = client.variables
    output = mixed.build(**variables, CUDA_BUILD_EXT_LAUNCHER_TIMEOUT=2)
    assert output.count("warning") == output.count(LOCALLY) == 1
    assert mixed.value() == 4


@pytest.mark.integration
@pytest.mark.needs("ccache")
def test_ccache_gives_no_stale_result(project, tmp_path, either_way):
    variables = {
        "CUDA_BUILD_EXT_LAUNCHER": "ccache",
        "CUDA_BUILD_EXT_CACHE": 0,
        "CCACHE_DIR": tmp_path / "ccache",
        "CCACHE_DIRECT": 1,
        "CCACHE_SLOPPINESS": "file_stat_matches,include_file_mtime,include_file_ctime",
        **either_way,
    }
    project.write("second/b.h", "#define B 1\n")
    project.write("b.cpp", "#include <b.h>\nint b() { return B; }\n")
    project.setup("CUDAExtension('ext', ['a.cu', 'b.cpp'], include_dirs=['first', 'second'])")
    for host in (10, 20):
        only_host = (
            f"#ifndef __CUDA_ARCH__\n#define A {host}\n#else\n#define A 0\n#endif\nint b();\n"
        )
        project.write("a.cu", only_host + kernel(host="A + b()"))
        assert "/ccache " in project.build(**variables)
        assert project.value() == host + host // 10
        project.write("first/b.h", "#define B 2\n")


@pytest.mark.integration
def test_a_missing_launcher_is_an_error_and_a_broken_one_a_warning(project, tmp_path):
    project.cpp(function(1))
    assert "'nope' is not" in project.build(ok=False, CUDA_BUILD_EXT_LAUNCHER="nope")
    broken = fakes.script(tmp_path / "a b/launch", "echo no route; exit 3")
    assert "launch: no route" in project.build(CUDA_BUILD_EXT_LAUNCHER=broken)
    assert project.value() == 1


@pytest.mark.parametrize(
    ("sccache", "cuda", "flag", "gets_steps", "gets_nvcc"),
    [
        ("0.16", "13.0", "-O3", True, True),
        ("0.16", "13.5", "-O3", True, False),
        ("0.18", "13.0", "-O3", True, False),
        ("0.16", "13.0", "-Xcompiler=-march=native", False, False),
        ("0.16", "13.0", "-Xcompiler=-fprofile-use", False, False),
    ],
)
def test_sccache_gets_only_the_commands_that_it_handles_correctly(
    sccache, cuda, flag, gets_steps, gets_nvcc
):
    session = LauncherSession(Settings(), Environment({}), fakes.Transcript())
    session.launcher = Launcher(("sccache",), "sccache", Version.parse(sccache), 1)
    compiler = Compiler("g++", "gcc", Version(12), "")
    command = CompileCommand("a.cu", (flag,), compiler, fakes.toolkit(cuda))
    assert bool(session.for_steps(command)) == gets_steps
    assert bool(session.for_plain(command)) == gets_nvcc
