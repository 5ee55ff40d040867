"""Loads that run at the same time as other loads, as a prune, or as a kill."""

import random
import shutil

import fakes
import pytest
from loads import KERNEL, module

pytestmark = pytest.mark.integration

# Makes each process note that it starts to wait for another one's build.
NOTE_WAITS = """
tries = []
def note_wait(event, arguments):
    if event == "fcntl.lockf":
        tries.append(event)
        if len(tries) == 2:
            with open("waits", "a") as file:
                file.write(".")
sys.addaudithook(note_wait)
"""


def holding_compiler(script, waiters):
    """Return a g++ that compiles a.cpp only once this many processes wait for the result.

    It adds a line to the file `compiles` each time. It gives up waiting after two minutes.
    """
    script.preamble += NOTE_WAITS
    waits, compiles = script.write("waits", ""), script.write("compiles", "")
    body = f"""
        case "$*" in *" -c a.cpp"*)
            echo a.cpp >> {compiles}
            for _ in $(seq 1200); do
                [ $(wc -c < {waits}) -ge {waiters} ] && break
                sleep 0.1
            done
        esac
        exec {shutil.which("g++")} "$@"
    """
    return fakes.script(script.root.parent / "g++", body)


def compile_count(script):
    return len((script.root / "compiles").read_text().splitlines())


def test_32_processes_compile_once(script):
    script.write("a.cpp", module(7))
    compiler = holding_compiler(script, waiters=31)
    output = script.run(
        'assert all(succeeded([fork(lambda: say(load("m", "a.cpp").value)) for _ in range(32)]))',
        CXX=compiler,
    )
    assert output.splitlines().count("7") == 32
    assert "waiting for process" in output
    assert compile_count(script) == 1


def test_every_rank_sees_the_compilers_error(script):
    script.write("a.cpp", module("oops"))
    compiler = holding_compiler(script, waiters=3)
    output = script.run(
        """
        def rank():
            try:
                load("m", "a.cpp")
            except RuntimeError as error:
                say("rank sees", "a.cpp:10" in str(error) and "oops" in str(error))
        succeeded([fork(rank) for _ in range(4)])
        open("a.cpp", "w").write(MODULE % {"top": "", "value": 1})
        assert load("m", "a.cpp").value == 1
        """,
        CXX=compiler,
    )
    assert output.count("rank sees True") == 4
    assert compile_count(script) == 2


def test_threads_that_outlive_the_main_one_compile_once(script):
    script.write("a.cu", module(4, KERNEL))
    output = script.build(
        """
        import threading
        def work():
            threading.main_thread().join()
            say("value", load("m", "a.cu").value)
        for _ in range(2):
            threading.Thread(target=work).start()
        """
    )
    assert output.count("value 4") == 2
    assert (output.compiled, output.cached) == (["a.cu"], [])


@pytest.mark.parametrize("locks", ["", "fcntl.lockf = no_locks"], ids=["locks", "no locks"])
@pytest.mark.slow
def test_one_name_with_different_sources_at_once_while_pruning(locks, script):
    script.run(
        f"""
        import errno, fcntl, time
        from cuda_build_ext._cache.store import Store
        def no_locks(*_):
            raise OSError(errno.ENOLCK, "no locks available")
        {locks}
        def check(n):
            for _ in range(2):
                text = MODULE % {{"top": "", "value": n}}
                assert load_inline("m", text, no_implicit_headers=True).value == n
        def prune():
            for _ in range(2000):
                Store(os.environ["CUDA_BUILD_EXT_CACHE_DIR"]).prune(0)
                time.sleep(0.02)
        pruner = fork(prune)
        results = succeeded([fork(lambda: check(n)) for n in (1, 2, 3, 4, 4, 4)])
        os.kill(pruner, 9)
        assert all(results)
        """
    )


def test_a_library_that_is_pruned_and_put_back_while_it_loads(script):
    script.run(
        """
        import importlib.util, pathlib
        create = importlib.util.module_from_spec
        def while_it_is_away(spec):
            if spec.name != "m":
                return create(spec)
            importlib.util.module_from_spec = create
            library = pathlib.Path(spec.origin)
            content = library.read_bytes()
            library.unlink()
            try:
                return create(spec)
            finally:
                library.write_bytes(content)
        importlib.util.module_from_spec = while_it_is_away
        text = MODULE % {"top": "", "value": 7}
        assert load_inline("m", text, no_implicit_headers=True).value == 7
        assert importlib.util.module_from_spec is create
        """
    )


@pytest.mark.parametrize("kills", [5, pytest.param(50, marks=pytest.mark.slow)])
def test_a_kill_at_any_moment_leaves_a_good_cache_and_no_orphan(kills, script, tmp_path):
    fractions = [random.Random(seed).uniform(0.05, 1.0) for seed in range(kills)]
    (tmp_path / "tmp").mkdir()
    script.run(
        f"""
        import psutil, time
        def check(n):
            assert load("m", "a.cpp").value == n
        def write(n):
            open("a.cpp", "w").write(MODULE % {{"top": "", "value": n}})
        for n in (-1, -2):
            write(n); started = time.monotonic(); succeeded([fork(lambda: check(n))])
        whole = time.monotonic() - started
        for n, fraction in enumerate({fractions}):
            write(n)
            victim = fork(lambda: check(n))
            time.sleep(whole * fraction)
            descendants = psutil.Process(victim).children(recursive=True)
            os.kill(victim, 9 if n % 2 else 15)
            succeeded([victim])
            assert succeeded([fork(lambda: check(n))]) == [True]
            alive = psutil.wait_procs(descendants, timeout=0)[1]
            assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
        """,
        TMPDIR=tmp_path / "tmp",
    )


def test_a_killed_builder_leaves_no_lock_with_its_fork_and_no_directory(script, tmp_path):
    (tmp_path / "tmp").mkdir()
    script.write("a.cpp", module(6))
    body = 'case "$*" in *"-c a.cpp"*) mkdir started 2>/dev/null && sleep 600;; esac\nexec g++ "$@"'
    script.run(
        """
        import glob, psutil, signal, threading, time
        def wait_until(condition):
            while not condition():
                time.sleep(0.02)
        def builder(forks):
            threading.Thread(target=load, args=("m", "a.cpp")).start()
            wait_until(lambda: os.path.exists("started"))
            if forks:
                fork(lambda: (os.close(writer), os.read(reader, 1)))  # lives as long as this script
            os.kill(os.getpid(), signal.SIGKILL)
        def nothing_is_left():
            return not glob.glob(os.environ["TMPDIR"] + "/cuda-build-ext*")
        signal.alarm(300)
        reader, writer = os.pipe()
        succeeded([fork(lambda: builder(True))])
        check(6, "a.cpp", before=lambda: signal.alarm(200))
        wait_until(nothing_is_left)

        os.environ["CUDA_BUILD_EXT_CACHE"] = "0"  # so that each process has a cache of its own
        os.rmdir("started")
        succeeded([fork(lambda: builder(False))])
        succeeded([fork(lambda: (load("m", "a.cpp"), os.kill(os.getpid(), signal.SIGKILL)))])
        wait_until(nothing_is_left)

        def killed_with_its_helper():  # as when a whole cgroup is killed
            load("m", "a.cpp")
            (directory,) = glob.glob(os.environ["TMPDIR"] + "/cuda-build-ext*")
            for process in psutil.process_iter(["cmdline"]):
                if directory in (process.info["cmdline"] or ()):
                    process.kill()
                    wait_until(lambda: not process.is_running() or process.status() == "zombie")
        assert succeeded([fork(killed_with_its_helper)]) == [True] and not nothing_is_left()
        check(6, "a.cpp")
        wait_until(nothing_is_left)
        """,
        CXX=fakes.script(tmp_path / "g++", body),
        TMPDIR=tmp_path / "tmp",
    )
