"""How `install` and `run` drive the real pip and uv. torch is a fake, and nvcc never runs."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import psutil
import pytest
import uv
from frontends import link_pip, pip_release, serving
from index import Index, small_torch, write_wheel
from installers import SITE, unpacked
from projects import REPOSITORY, clean_environment, run
from servers import wait_until

pytestmark = pytest.mark.integration

UV = uv.find_uv_bin()
slow = pytest.mark.slow
# A setup.py that installs one module, whose text is the value of the expression `value`.
SETUP = """\
import os, setuptools
{code}
open("{name}.py", "w").write(str({value}))
setuptools.setup(name="{name}", version="1", py_modules=["{name}"])
"""


class User:
    """A venv with this package and a torch that no index has, and with pip or else uv."""

    def __init__(self, directory, tool, tmp_path_factory):
        self.directory, self.name, self.python = directory, tool, directory / "venv/bin/python"
        self.index = Index(directory / "index")
        run([sys.executable, "-m", "venv", "--without-pip", directory / "venv"])
        (self.site,) = directory.glob("venv/lib/*/site-packages")
        setuptools = ("setuptools", "setuptools-*", "_distutils_hack")  # with no plugin
        for pattern in (*setuptools, "packaging", "psutil", "tomli"):
            for path in SITE.glob(pattern):
                (self.site / path.name).symlink_to(path)
        (self.site / "cuda_build_ext").symlink_to(REPOSITORY / "cuda_build_ext")
        if tool != "uv":
            link_pip(pip_release(tool, tmp_path_factory), self.site)
        self.add_torch("2.14.1")

    def add_torch(self, version):
        unpacked(small_torch(self.directory / "own", version, cuda=None), self.site)
        (self.site / "torch/include/stand_in.h").write_text("the user's own")

    def has_own_torch(self):
        return (self.site / "torch/include/stand_in.h").read_text() == "the user's own"

    def environment(self, **variables):
        own = {
            "PATH": f"{Path(UV).parent}:{os.environ['PATH']}",
            "CUDA_BUILD_EXT_CACHE_DIR": self.directory / "cache",
        }
        return clean_environment(**{**self.index.variables, **own, **variables})

    def tool(self, *arguments, ok=True, stdin=None, **variables):
        """Run cuda-build-ext in the venv, and return its output."""
        argv = [self.python, "-m", "cuda_build_ext", *arguments]
        return run(argv, ok=ok, cwd=self.directory, env=self.environment(**variables), input=stdin)

    def write(self, name, text, encoding="utf-8"):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(text, encoding=encoding)

    def wheel(self, name, version="1", requires=(), where="files"):
        return write_wheel(self.directory / where, name, version, {f"{name}.py": version}, requires)

    def project(self, name, code="", value="'from source'", requires=()):
        self.write(f"{name}/setup.py", SETUP.format(name=name, code=code, value=value))
        self.write(f"{name}/pyproject.toml", f"[build-system]\nrequires = {list(requires)}")
        return self.directory / name

    def sdist(self, name, **keywords):
        path = self.directory / f"{name}-1.tar.gz"
        with tarfile.open(path, "w:gz") as archive:
            archive.add(self.project(name, **keywords), f"{name}-1")
        return path

    def text(self, module):
        """Return an installed module's text, which tells where that module came from."""
        return (self.site / f"{module}.py").read_text()


@pytest.fixture(params=["pip", "uv", pytest.param("pip23", marks=slow)])
def user(request, tmp_path, tmp_path_factory):
    return User(tmp_path, request.param, tmp_path_factory)


def only(*tools):
    """Run a test with these installers, in place of all three."""
    return pytest.mark.parametrize("user", tools, indirect=True)


def test_upgrading_and_reinstalling_apply_to_what_is_named_but_never_to_torch(user):
    torches = (small_torch(user.directory / "files", one) for one in ("2.14.1", "2.14.1+cu128"))
    user.index.add(*torches, user.wheel("top", requires=["torch", "low"]), user.wheel("low"))
    user.write("requirements.txt", "torch\ntop\n")
    user.tool("install", "-U", "-r", "requirements.txt")
    assert user.has_own_torch()
    spellings = [["--reinstall"], ["--force-reinstall", "--no-deps", "-U"]]
    if user.name != "uv":
        spellings = [["--force"], ["-IU", "--upgrade-strategy=eager"], ["--force-r", "--no-deps"]]
    for flags in spellings:
        for module in ("top", "low"):
            (user.site / f"{module}.py").write_text("edited")
        user.tool("install", *flags, "-r", "requirements.txt")
        assert (user.has_own_torch(), user.text("top"), user.text("low")) == (True, "1", "edited")


def test_a_command_that_cannot_leave_torch_alone_changes_nothing(user):
    torch = small_torch(user.directory / "files", "2.14.1")
    user.index.add(torch, small_torch(user.directory / "files", "1.4.0"), user.wheel("plain"))
    with serving(user.directory) as url:
        by_url = user.wheel("top", requires=[f"torch @ {url}/files/{torch.name}"])
        assert "would change torch" in user.tool("install", "--force-reinstall", by_url, ok=False)
    assert "add --no-deps" in user.tool("install", user.wheel("top", "2", ["torch<2"]), ok=False)
    if user.name == "uv":
        for arguments in (["--exact", "plain"], ["--reinstall-package=torch", "plain", "torch"]):
            assert "would change torch" in user.tool("install", *arguments, ok=False)
    assert user.has_own_torch() and not list(user.site.glob("top*"))


@slow
@pytest.mark.parametrize("version", ["2.14.1+cu128", "2.5.0a0+872d972e41.nv24.08"])
def test_a_torch_that_no_index_has_stays(version, user):
    shutil.rmtree(user.site / "torch-2.14.1.dist-info")
    user.add_torch(version)
    user.index.add(
        small_torch(user.directory / "files", "2.15.0"), user.wheel("top", "1", ["torch"])
    )
    user.tool("install", "-U", "--force-reinstall", "top", "torch")
    assert user.has_own_torch() and user.text("top") == "1"


@only("pip", "uv")
def test_a_lock_file_is_installed_unless_it_has_another_torch(user):
    torches = (small_torch(user.directory / "files", one) for one in ("2.14.1", "2.15.0"))
    user.index.add(*torches, user.wheel("top", requires=["torch"]))
    lock = [UV, "pip", "compile", "-U", "-p", user.python, "-", "-o", "pylock.toml"]
    run(lock, input="top\ntorch==2.15.0", cwd=user.directory, env=user.environment())
    user.tool("install", "-r", "pylock.toml", ok=False)
    assert user.has_own_torch() and not (user.site / "top.py").exists()
    run(lock, input="top\ntorch==2.14.1", cwd=user.directory, env=user.environment())
    output = user.tool("install", "--force-reinstall", "-r", "pylock.toml")
    assert user.has_own_torch() and "top 1 has no compiled extension" in output


@only("uv")
def test_uvs_options_for_output_do_not_hide_its_plan(user):
    user.index.add(
        small_torch(user.directory / "files", "2.14.1"), user.wheel("top", "1", ["torch"])
    )
    quiet = "-qq", "--no-color", "--output-format=json"
    output = user.tool("install", *quiet, "--reinstall-package=torch", "top", ok=False)
    assert "would change torch" in output and "--no-deps" not in output
    assert "Would install 1 package" in user.tool("install", "--check", "top", ok=False)
    user.tool("install", *quiet, "top")
    assert user.has_own_torch() and user.text("top") == "1"


@only("uv")
def test_uv_installs_nothing_after_a_plan_that_cannot_be_read(user):
    # No release of uv words its plan in another way, so a script does that.
    user.write("venv/bin/uv", f'#!/bin/sh\n{UV} "$@" 2>&1 | sed "s/^ + /add /"\n')
    (user.directory / "venv/bin/uv").chmod(0o755)
    output = user.tool("install", user.wheel("top"), ok=False)
    assert "doesn't say whether this command would change torch" in output
    assert not (user.site / "top.py").exists()


@only("uv")
def test_a_wheel_that_uv_builds_for_its_plan_gets_the_users_variables(user):
    user.project("top", value="os.environ.get('NVCC_APPEND_FLAGS')")
    user.write("top/backend.py", "from setuptools.build_meta import build_wheel")
    system = "requires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    user.write("top/pyproject.toml", f"[build-system]\n{system}")
    user.tool("install", "./top", NVCC_APPEND_FLAGS="-DMINE")
    assert user.text("top") == "-DMINE"


@only("pip")
@pytest.mark.parametrize("options", [[], ["--prefix", "elsewhere"]])
def test_a_setup_py_cannot_have_pip_replace_torch(options, user):
    user.index.add(small_torch(user.directory / "files", "1.4.0"))
    pip = f"[sys.executable, '-m', 'pip', 'install', 'torch==1.4.0', *{options}]"
    project = user.project("pushy", f"import subprocess, sys; subprocess.check_call({pip})")
    output = user.tool("install", project, ok=False)
    assert "would change torch" in output and user.has_own_torch()


def test_a_failed_build_is_not_blamed_on_a_conflict(user):
    output = user.tool("install", user.project("bad", "raise SystemExit('no good')"), ok=False)
    assert "no good" in output and "--no-deps" not in output


# A backend that isn't setuptools, and that runs a tool which it asks for only at build time.
BACKEND = """\
import os, setuptools.build_meta, subprocess, sys

def get_requires_for_build_wheel(config_settings=None):
    print("looking for a tool")
    return [config_settings["tool"]]

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    subprocess.run([sys.executable, "-m", config_settings["tool"]], check=True)
    return setuptools.build_meta.build_wheel(wheel_directory)
"""
WARNINGS = "for line in range(500): print(f'a.cu({line}): warning #177-D: unused')"


def with_own_backend(user, tool):
    """Write a project whose backend needs a tool with this code, and return install's arguments."""
    user.index.add(write_wheel(user.directory / "files", "maker", "1", {"maker.py": tool}))
    user.project("top", value="os.environ.get('CUDA_BUILD_EXT_LAZY')")
    user.write("top/backend.py", BACKEND)
    system = "requires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    user.write("top/pyproject.toml", f"[build-system]\n{system}")
    return "install", "--config-settings=tool=maker", "./top"


def log_named_in(output):
    return Path(re.search(r"the build's output.* is in (.*)", output)[1]).read_text()


@only("pip", "uv")
def test_another_backend_gets_what_it_asks_for_and_its_warnings_go_to_a_log(user):
    output = user.tool(*with_own_backend(user, WARNINGS), "--lazy")
    assert user.text("top") == "1" and not list(user.site.glob("maker*"))
    assert "with 500 compiler warnings" in output and "unused" not in output
    assert "a.cu(499): warning" in log_named_in(output)


@only("pip", pytest.param("uv", marks=slow))
def test_a_failed_build_shows_its_first_error_and_the_log_has_the_rest(user):
    errors = "print('a.cu(7): error: first'); print('a.cu(8): error: second'); exit(1)"
    output = user.tool(*with_own_backend(user, f"{WARNINGS}\n{errors}"), ok=False)
    assert "error: first" in output and "error: second" not in output and "unused" not in output
    assert "error: second" in log_named_in(output) and "--no-deps" not in output


@slow
@only("pip")
def test_verbose_shows_all_of_a_builds_output(user):
    assert "a.cu(499): warning" in user.tool(*with_own_backend(user, WARNINGS), "-v")


@only("pip")
def test_a_package_that_compiles_at_import_is_told_how_to_run(user):
    code = "from torch.utils.cpp_extension import load\nkernels = load('k', ['k.cu'])"
    wheel = write_wheel(user.directory / "files", "late", "1", {"late.py": code})
    assert "cuda-build-ext run -- python" in user.tool("install", wheel)


# A torch that counts how often it is imported.
COUNTING_TORCH = """\
import types, low
print("imported", file=open({path!r}, "a"), flush=True)
names = "is_available device_count current_device get_device_capability get_device_name get_device_properties"
cuda = types.SimpleNamespace(**dict.fromkeys(names.split(), print))
patches = []
"""


def with_counting_torch(user):
    """Return a function that tells how many processes have imported torch."""
    path = user.directory / "imports"
    (user.site / "torch/__init__.py").write_text(COUNTING_TORCH.format(path=str(path)))
    unpacked(user.wheel("low"), user.site)
    return lambda: len(path.read_text().splitlines())


@only("pip", "uv")
def test_torch_is_imported_once_and_each_run_of_setup_py_gets_it_unchanged(user):
    imports = with_counting_torch(user)
    code = "import torch; torch.patches.append(os.environ['MINE'])"
    user.tool("install", user.project("top", code, "torch.patches"), MINE="mine")
    assert (imports(), user.text("top")) == (1, "['mine']")


@only("pip")
def test_a_failure_in_the_fork_that_has_torch_fails_the_build(user):
    with_counting_torch(user)
    code = "import torch; torch.patches; raise ValueError('no good')"
    assert "ValueError: no good" in user.tool("install", user.project("top", code), ok=False)


@slow
@only("pip")
def test_a_fork_that_is_killed_fails_the_build(user):
    with_counting_torch(user)
    code = "import torch; torch.patches; os.kill(os.getpid(), 9)"
    assert "was killed" in user.tool("install", user.project("top", code), ok=False)


@slow
@only("pip")
def test_a_build_requirement_wins_over_the_copy_that_torch_has_imported(user):
    with_counting_torch(user)
    user.index.add(user.wheel("low", "2"))
    code = "import torch, low; torch.patches"
    user.tool("install", user.project("top", code, "open(low.__file__).read()", ["low>=2"]))
    assert user.text("top") == "2"


@pytest.fixture(scope="module")
def unloadable(tmp_path_factory):
    """The bytes of a library that needs a missing library of torch."""
    directory = tmp_path_factory.mktemp("unloadable")
    link = ["g++", "-shared", "-xc++", os.devnull, "-Wl,--no-as-needed", "-L."]
    run([*link, "-o", "libc10_gone.so"], cwd=directory)
    run([*link, "-o", "ext.so", "-lc10_gone"], cwd=directory)
    return (directory / "ext.so").read_bytes()


@pytest.mark.parametrize(
    "how",
    ["UTF-16", *(pytest.param(each, marks=slow) for each in ("group", "URL", "pipe", "script"))],
)
def test_a_broken_binary_is_built_again_however_it_is_named(how, user, unloadable):
    if user.name == "pip23" and how in ("group", "script"):
        pytest.skip("pip 23 has no such option")
    wheel = write_wheel(user.directory / "files", "broken", "1", {"ext.so": unloadable})
    user.index.add(wheel, user.sdist("broken"))
    if how != "URL":  # an installer doesn't report a package that is there already
        unpacked(wheel, user.site)
    user.write("wide.txt", "broken\r\n", "utf-16")
    user.write("plain.txt", "broken\n")
    user.write("pyproject.toml", "[dependency-groups]\ngpu = ['broken']")
    user.write("script.py", "# /// script\n# dependencies = ['broken']\n# ///\n")
    with serving(user.directory) as url:
        arguments = {
            "UTF-16": ["-r", "wide.txt"],
            "group": ["--group", "gpu"],
            "URL": ["-r", f"{url}/plain.txt"],
            "pipe": ["-r", "/dev/stdin"],
            "script": ["-r" if user.name == "uv" else "--requirements-from-script", "script.py"],
        }
        user.tool("install", *arguments[how], stdin="broken\n")
    assert user.text("broken") == "from source" and not (user.site / "ext.so").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=slow)])
def test_a_signal_ends_the_installer_and_its_build(number, user):
    started = user.directory / "started"
    code = f"import time; open({str(started)!r}, 'w').close(); time.sleep(600)"
    argv = [user.python, "-m", "cuda_build_ext", "install", user.project("endless", code)]
    with subprocess.Popen(
        argv,
        env=user.environment(),
        cwd=user.directory,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until(started.exists)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
    running = [one for one in descendants if one.is_running() and one.status() != "zombie"]
    for one in running:
        one.kill()
    assert len(descendants) >= 2 and not running
    assert process.returncode == 128 + number


def test_build_requirements_come_from_where_a_requirement_file_says(user):
    Index(user.directory / "private").add(user.wheel("first"))
    user.wheel("second", where="lists/wheels")
    user.project("top", "import first, second", requires=["first", "second"])
    with serving(user.directory) as url:
        index = url.replace("secret", "${TOKEN}")
        user.write("lists/all.txt", f"--extra-index-url {index}/private\n-f wheels\n./top\n")
        arguments = "-Clineinfo=true", "--no-cache-dir", "-r", "lists/all.txt"
        if user.name == "pip23":
            arguments = arguments[1:]
        output = user.tool("install", *arguments, TOKEN="secret")
    assert user.text("top") == "from source" and "secret" not in output


@only("pip", "uv")
@pytest.mark.parametrize("has_newer_helper", [False, True])
def test_the_variables_for_constraints_are_honoured(has_newer_helper, user):
    user.index.add(*(user.wheel(name, one) for name in ("low", "helper") for one in "12"))
    if has_newer_helper:
        unpacked(user.directory / "files/helper-2-py3-none-any.whl", user.site)
    user.write("low.txt", "low<2")
    user.write("helper.txt", "helper<2")
    project = user.project("top", "import helper", "open(helper.__file__).read()", ["helper"])
    tool = user.name.upper()
    variables = {f"{tool}_CONSTRAINT": "low.txt", f"{tool}_BUILD_CONSTRAINT": "helper.txt"}
    user.tool("install", "low", project, **variables)
    assert (user.text("low"), user.text("top")) == ("1", "1")


@only("uv")
def test_uvs_working_directory_is_where_paths_start(user):
    user.wheel("helper", where="top/wheels")
    user.project("top", "import helper", requires=["helper"])
    output = user.tool("install", "-f", "wheels", "--target", "site", ".", UV_WORKING_DIR="top")
    assert (user.directory / "top/site/top.py").exists() and "top 1 has no compiled" in output


@only("uv")
def test_run_keeps_uv_from_reusing_a_wheel_that_it_built(user):
    user.index.add(user.sdist("top", value="os.environ['TORCH_CUDA_ARCH_LIST']"))
    install = f"uv pip install -p {user.python} --no-build-isolation --reinstall top"
    run(["sh", "-c", install], env=user.environment(TORCH_CUDA_ARCH_LIST="8.0"), cwd=user.directory)
    assert user.text("top") == "8.0"
    user.tool("run", "--arch", "9.0", "--", "sh", "-c", install, UV_LINK_MODE="symlink")
    assert user.text("top") == "9.0"
