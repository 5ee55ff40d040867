"""Run functions of a library with deferred kernels, in a new process with a fake CUDA runtime."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from projects import clean_environment, cuobjdump, run

from cuda_build_ext._binary.elf import read_elf

# With -I and -S, neither the program nor first use can import an installed cuda_build_ext.
_PROGRAM = """
import ctypes, sys, threading
library = ctypes.CDLL(sys.argv[1])
for names in sys.argv[2:]:
    functions = [getattr(library, name) for name in names.split("&")]
    if len(functions) == 1:
        library.call_and_catch(functions[0])
        continue
    threads = [threading.Thread(target=library.call_and_catch, args=[f]) for f in functions]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
"""


def build_fake_runtime(directory):
    path = directory / "fake_cudart.so"
    run(["gcc", "-shared", "-fPIC", Path(__file__).with_name("fake_cudart.c"), "-ldl", "-o", path])
    return path


class Program:
    """Calls a library's functions by name. `a&b` calls two at once, in threads."""

    def __init__(self, library, fake_runtime, directory):
        self.library, self.fake_runtime, self.directory = library, fake_runtime, directory
        self.cache = directory / "cache"
        self.prefix = []  # a command that runs it, such as bwrap

    def environment(self, **variables):
        # With one job, no kernel is compiled on a guess.
        usual = {"CUDA_BUILD_EXT_CACHE_DIR": self.cache, "MAX_JOBS": 1, "FAKE_CUDA_GPUS": "90"}
        return clean_environment(**usual | variables)

    def start(self, *functions, **variables):
        output = tempfile.mkdtemp(dir=self.directory)
        argv = [*self.prefix, "env", f"LD_PRELOAD={self.fake_runtime}", sys.executable, "-I", "-S"]
        return subprocess.Popen(
            [*map(str, argv), "-c", _PROGRAM, self.library, *functions],
            env=self.environment(FAKE_CUDA_OUTPUT=output, **variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, process):
        """Return what a process printed, what reached CUDA, and what it said that it compiled."""
        text, _ = process.communicate(timeout=600)
        assert process.returncode == 0, text
        uses = re.findall(r"(?m)^CUDA (\w+) (\S+) (.*)", text)
        return SimpleNamespace(
            text=text,
            names=[name for _, name, _ in uses],
            modules=[Path(path) for _, _, path in uses],
            compiled=re.findall(r"compiling (.*), on first use", text),
        )

    def call(self, *functions, **variables):
        return self.finish(self.start(*functions, **variables))

    def command(self, *arguments, ok=True, **variables):
        """Run cuda-build-ext, and return its output."""
        argv = [*self.prefix, sys.executable, "-m", "cuda_build_ext", *arguments]
        return run(argv, ok=ok, env=self.environment(**variables))


def machine_code(binary, architecture):
    """Return the instructions of each kernel in a fatbin or a library, by its name."""
    code = {}
    with tempfile.TemporaryDirectory() as directory:
        listing = cuobjdump("--list-elf", binary)
        assert f"sm_{architecture}" in listing
        cuobjdump("--extract-elf", "all", Path(binary).absolute(), directory=directory)
        for cubin in Path(directory).glob(f"*.sm_{architecture}.cubin"):
            file = read_elf(cubin)
            for section in file.sections:
                if section.name.startswith(".text."):
                    code.setdefault(section.name[6:], set()).add(file.data(section))
    return code
