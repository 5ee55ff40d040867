"""Builds with many sources, long command lines, and little memory."""

import contextlib
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from fakes import script
from needs import lacks_privilege
from projects import REPOSITORY, architectures_in, function, kernel, run, toolkit

from cuda_build_ext._build import link
from cuda_build_ext._cache.store import Store

pytestmark = pytest.mark.integration


@pytest.mark.slow
def test_a_link_beyond_the_systems_limit_for_a_command_line(project):
    run(["g++", "-c", "-xc++", os.devnull, "-o", project.root / "empty.o"])
    project.cpp(function(9))
    path = "./" * 1700 + "empty.o"
    count = os.sysconf("SC_ARG_MAX") // len(path) + 1
    # Each path is spelled differently, so that none is dropped as a duplicate.
    objects = f"[{path!r}.replace('./', './/', n % 600).replace('./', '././', n // 600) for n in range({count})]"
    project.setup(f"CppExtension('ext', ['a.cpp'], extra_objects={objects})")
    project.build(CUDA_BUILD_EXT_VERBOSE=None)
    assert project.value() == 9


def test_more_options_than_gcc_takes_are_named_as_the_cause(project):
    project.cuda(include_dirs=[f"{'x' * 240}{number}" for number in range(800)])
    assert "take: at most 120 KiB" in project.build(ok=False, CUDA_BUILD_EXT_VERBOSE=None)


def test_a_long_device_link_passes_its_objects_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "MAX_COMMAND", 0)
    objects = []
    for name, source in (
        ("a", "extern __device__ int far();\n" + kernel(device="far()")),
        ("b", "__device__ int far() { return 7; }"),
    ):
        (tmp_path / name).mkdir()
        (tmp_path / f"{name}.cu").write_text(source)
        objects.append(str(tmp_path / name / "unit.o"))
        run([toolkit().nvcc, "-dc", "-arch=sm_80", tmp_path / f"{name}.cu", "-o", objects[-1]])
    directories = [f"-L{each}" for each in toolkit().library_dirs]
    flags = ["-dlink", "-arch=sm_80", *directories]
    short = link.device_link_argv(toolkit().nvcc, objects, flags, str(tmp_path / "linked.o"))
    assert objects[1] not in short
    run(short)
    assert architectures_in(tmp_path / "linked.o") == {"sm_80"}


def test_sources_with_the_same_installed_headers_share_one_record_of_them(project):
    for number in range(6):
        project.write(f"{number}.h", f"#define VALUE {number}\n")
        project.write(
            f"{number}.cpp",
            f'#include <cstddef>\n#include "{number}.h"\n' + function("VALUE", f"f{number}"),
        )
    project.setup(f"CppExtension('ext', {[f'{number}.cpp' for number in range(6)]})").build()
    store = Store(project.cache)
    assert (store.usage()["objects"].entries, store.usage()["headers"].entries) == (6, 1)
    shutil.rmtree(store.directory / "headers")  # as pruning may
    assert len(project.build().compiled) == 6


@contextlib.contextmanager
def memory_limit(size):
    """Make a cgroup with this limit below our own, and yield its directory."""
    own = dict(
        line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()
    )
    is_v1 = "memory" in own
    mount, path = ("/sys/fs/cgroup/memory", own["memory"]) if is_v1 else ("/sys/fs/cgroup", own[""])
    group = Path(mount + path, f"test{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        lacks_privilege(f"the right to make a cgroup: {error}")
    try:
        limit = group / ("memory.limit_in_bytes" if is_v1 else "memory.max")
        if not limit.exists():
            lacks_privilege("a cgroup to which the memory controller is delegated")
        limit.write_text(str(size))
        yield group
    finally:
        group.rmdir()


def counter(group, *places):
    """Read the first (file, name) that this version of cgroups has."""
    for file, name in places:
        if (group / file).exists():
            counters = dict(map(str.split, (group / file).read_text().splitlines()))
            if name in counters:
                return int(counters[name])
    raise AssertionError(f"{group} has none of {places}")


def build_within(size, project, **variables):
    """Build with no OOM kill. Return the output, and the most memory that its processes held.

    The cgroup's own peak says nothing: it counts cached files, and can never pass the limit.
    """
    with memory_limit(size) as group, ThreadPoolExecutor() as pool:
        join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
        environment = project.environment(**variables)
        build = pool.submit(run, [*join, *project.command()], cwd=project.root, env=environment)
        peak = 0
        while not wait([build], timeout=0.02).done:
            peak = max(peak, counter(group, ("memory.stat", "rss"), ("memory.stat", "anon")))
        kills = counter(group, ("memory.events", "oom_kill"), ("memory.oom_control", "oom_kill"))
        assert kills == 0, build.result()
        return build.result(), peak


@pytest.mark.slow
def test_steps_that_outgrow_the_memory_are_slowed_down_before_any_is_killed(project, tmp_path):
    grows = (
        "import time; kept = [(b'x' * 10**7, time.sleep(0.03)) for _ in range(60)]; time.sleep(1)"
    )
    body = f'case "$*" in *.cpp*) {sys.executable} -c "{grows}" || exit;; esac\nexec g++ "$@"'
    project.write("a.cpp", function(1))
    project.write("b.cpp", function(2, "other"))
    project.setup("CppExtension('ext', ['a.cpp', 'b.cpp'])")
    compiler = script(tmp_path / "hungry", body)
    output, _ = build_within(10**9, project, CXX=compiler, MAX_JOBS=2, CUDA_BUILD_EXT_FAST=0)
    assert "memory is running out; going on with 1 job" in output
    assert "killed" not in output
    assert project.value() == 1


@pytest.mark.slow
def test_six_architectures_of_the_samples_within_6_gb(project):
    shutil.copytree(REPOSITORY / "sample_ext", project.root, dirs_exist_ok=True)
    # With 64 CPUs in sight, memory alone sets the number of jobs.
    many_cpus = "import os\nos.sched_getaffinity = lambda process: range(64)\n"
    project.write("setup.py", many_cpus + (project.root / "setup.py").read_text())
    output, used = build_within(
        6 * 10**9, project, TORCH_CUDA_ARCH_LIST="7.5;8.0;8.6;9.0;10.0;12.0"
    )
    print(
        f"peak {used / 1e9:.2f} GB;",
        *(line for line in output.splitlines() if "at a time" in line or "from the cache" in line),
    )
    assert "killed" not in output
    assert 0.5 * 10**9 < used < 0.9 * 6 * 10**9  # the compilers were counted, and left a margin
    assert [len(architectures_in(each)) for each in project.root.glob("sample_ext/*.so")] == [6, 6]
