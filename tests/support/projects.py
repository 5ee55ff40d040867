"""Small projects that really get built. Most avoid torch's headers, and so take seconds."""

import ctypes
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import cuda_build_ext
from cuda_build_ext._toolchain.torch_install import torch_directory

REPOSITORY = Path(__file__).resolve().parents[2]
PACKAGES = REPOSITORY / "tests/packages"
# The seam's test deletes the fast path's directory. Every other test must then still pass.
HAS_FAST_PATH = (Path(cuda_build_ext.__file__).parent / "_fastpath/strategy.py").exists()
_BUILD_VARIABLE = re.compile(
    r"CUDA|NVCC|TORCH_|MAX_JOBS|C(XX|PP)?FLAGS$|CC$|CXX$|LDFLAGS$|SOURCE_DATE_EPOCH"
)
KERNEL = """\
__global__ void kernel(int* out) {{ *out = {device}; }}
extern "C" int value() {{ return {host}; }}
"""


def kernel(host=1, device=1):
    """Return a CUDA source whose `value()` returns `host`, and whose kernel stores `device`."""
    return KERNEL.format(host=host, device=device)


def function(result, name="value"):
    """Return a C++ source with one function, which `call` can call."""
    return f'extern "C" int {name}() {{ return {result}; }}\n'


def clean_environment(**variables):
    """Return our environment without what affects a build. A value of None unsets a variable."""
    inherited = {
        name: value for name, value in os.environ.items() if not _BUILD_VARIABLE.match(name)
    }
    if not HAS_FAST_PATH:
        inherited["CUDA_BUILD_EXT_FAST"] = "0"
    # As on a machine with no GPU, wherever the tests run.
    merged = {**inherited, "CUDA_VISIBLE_DEVICES": "", **variables}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(argv, *, ok=True, **arguments):
    """Run a command, assert that it succeeds (or fails, without `ok`), and return its output."""
    arguments.setdefault("env", clean_environment())
    done = subprocess.run(
        list(map(str, argv)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
        **arguments,
    )
    assert (done.returncode == 0) == ok, done.stdout
    return done.stdout


@functools.cache
def toolkit():
    """Return the CUDA toolkit that builds on this machine use."""
    return cuda_build_ext.find_toolkit()


def cuobjdump(*arguments, directory=None):
    """Run cuobjdump, and return its output."""
    beside_torch = torch_directory().parent / "nvidia" / "cu13" / "bin"
    program = shutil.which("cuobjdump", path=f"{beside_torch}{os.pathsep}{os.environ['PATH']}")
    assert program, "cuobjdump is missing: install the test extra"
    return run([program, *arguments], cwd=directory)


def architectures_in(library):
    """Return the device code that a library holds, such as {"sm_80", "ptx_80"}."""
    listing = cuobjdump("--list-elf", "--list-ptx", library)
    found = re.findall(r"\.sm_(\w+)\.(cubin|ptx)", listing)
    return {f"{'sm' if kind == 'cubin' else 'ptx'}_{number}" for number, kind in found}


def section(library, name):
    """Return the bytes of one of a library's ELF sections."""
    with tempfile.NamedTemporaryFile() as file:
        run(["objcopy", "-O", "binary", f"--only-section={name}", library, file.name])
        return Path(file.name).read_bytes()


@functools.cache
def _load_dependencies():
    import torch  # noqa: F401


def load_copy(library):
    """Load a private copy: the loader would answer from a file that it has seen before."""
    _load_dependencies()
    with tempfile.NamedTemporaryFile(suffix=".so") as copy:
        shutil.copyfile(library, copy.name)
        return ctypes.CDLL(copy.name)


def call(library, name="value", returns=ctypes.c_int):
    """Load a library, and return the result of one of its functions."""
    loaded = getattr(load_copy(library), name)
    loaded.restype = returns
    return loaded()


class Output(str):
    """What a build printed, with its facts. Assert on the facts, unless a message is the subject.

    `sources` and `binaries` hold the fields of `SourceResult` and `BinaryResult`.
    """

    def __new__(cls, text, sources, binaries):
        output = super().__new__(cls, text)
        output.sources, output.binaries = sources, binaries
        return output

    @classmethod
    def from_report(cls, text, path):
        """Take the facts from the file of the `report` setting, and remove that file."""
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        builds = [json.loads(line, object_hook=lambda d: SimpleNamespace(**d)) for line in lines]
        sources = [source for build in builds for source in build.sources]
        binaries = [binary for build in builds for binary in build.binaries]
        return cls(text, sources, binaries)

    def of(self, name):
        """Return the facts about the one source with this path."""
        (found,) = (result for result in self.sources if result.source == name)
        return found

    def by(self, *strategies):
        """Return the paths of the sources that got their objects in one of these ways."""
        return sorted(result.source for result in self.sources if result.strategy in strategies)

    @property
    def compiled(self):
        return self.by("fast", "plain")

    @property
    def cached(self):
        return self.by("cache")

    @property
    def linked(self):
        """The names of the extensions whose binaries didn't come from the cache."""
        return sorted(result.extension for result in self.binaries if not result.is_cached)

    @property
    def events(self):
        return [event for result in self.sources for event in result.events]


class Project:
    """A directory with a setup.py, and the cache that its builds use."""

    def __init__(self, root, cache):
        self.root = Path(root)
        self.cache = Path(cache)
        self.root.mkdir(parents=True, exist_ok=True)

    def write(self, name, text):
        """Write one of the project's files, and return its path."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def copy_in(self, package):
        """Add the files of a directory in tests/packages, as if they had just been written."""
        ignored = shutil.ignore_patterns("build", "*.so", "*.egg-info", "__pycache__")
        shutil.copytree(
            PACKAGES / package,
            self.root,
            ignore=ignored,
            copy_function=shutil.copyfile,
            dirs_exist_ok=True,
        )
        return self

    def setup(self, *extensions, command="BuildExtension", preamble=""):
        """Write setup.py. Each extension is given as a Python expression."""
        self.write(
            "setup.py",
            "from setuptools import Extension, setup\n"
            "from cuda_build_ext import BuildExtension, CppExtension, CUDAExtension\n"
            f"{preamble}\n"
            f"setup(name='demo', version='1', packages=[], ext_modules=[{', '.join(extensions)}],\n"
            f"      cmdclass={{'build_ext': {command}}})\n",
        )
        return self

    def cuda(self, source=None, **arguments):
        """Declare one extension, `ext`, with the source a.cu."""
        self.write("a.cu", source or kernel())
        return self.setup(f"CUDAExtension('ext', ['a.cu'], **{arguments!r})")

    def cpp(self, source, **arguments):
        """Declare one extension, `ext`, with the source a.cpp."""
        self.write("a.cpp", source)
        return self.setup(f"CppExtension('ext', ['a.cpp'], **{arguments!r})")

    def environment(self, **variables):
        """Return the environment for a build of this project, with these variables on top."""
        defaults = {
            "CUDA_BUILD_EXT_CACHE_DIR": self.cache,
            "CUDA_BUILD_EXT_VERBOSE": "1",
            "TORCH_CUDA_ARCH_LIST": "8.0",
        }
        return clean_environment(**{**defaults, **variables})

    def command(self, *arguments):
        """Return the command that builds the project in place."""
        return [sys.executable, "setup.py", "build_ext", "--inplace", *arguments]

    def build(self, *arguments, ok=True, **variables):
        """Run setup.py, and return its `Output`. A build that fails has no facts."""
        with tempfile.TemporaryDirectory() as directory:
            report = Path(directory, "report.jsonl")
            environment = self.environment(CUDA_BUILD_EXT_REPORT=report, **variables)
            text = run(self.command(*arguments), ok=ok, cwd=self.root, env=environment)
            assert "Traceback" not in text, text
            return Output.from_report(text, report)

    def start(self, **variables):
        """Start a build, and return its process without waiting for it."""
        return subprocess.Popen(
            self.command(),
            cwd=self.root,
            env=self.environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def library(self, name="ext"):
        """Return the path of a built extension."""
        (found,) = self.root.glob(f"{name}.*so")
        return found

    def value(self, name="ext"):
        """Return the result of a built extension's `value()`."""
        return call(self.library(name))

    def copy_to(self, root):
        """Copy the sources into another project, which shares this one's cache."""
        shutil.copytree(self.root, root, ignore=shutil.ignore_patterns("build", "*.so"))
        return Project(root, self.cache)
