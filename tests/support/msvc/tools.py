"""Stand-ins for Visual Studio's cl.exe, link.exe and vswhere.exe, which forward.c calls from Wine.

MinGW does the work, so the libraries really load. It can't compile torch's C++ headers, or the
host code that nvcc writes: the object of a CUDA source holds only its device code.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path, PureWindowsPath

GXX = "x86_64-w64-mingw32-g++"
HERE = Path(__file__).parent


class Call:
    """One call of a tool. `drive` is the Linux directory of C:."""

    def __init__(self, drive, program, directory, include, lib, *arguments):
        self.drive, self.program, self.directory = drive, program, directory
        self.include, self.lib = include, lib
        self.arguments = []
        for argument in arguments:
            if argument.startswith("@"):
                text = self.path(argument[1:]).read_text("utf-8-sig")
                words = re.findall(r'(?:"[^"]*"|\S)+', text)
                self.arguments += [word.replace('"', "") for word in words]
            else:
                self.arguments.append(argument)

    def path(self, name):
        """Return the Linux path of a file that Windows names."""
        full = PureWindowsPath(self.directory, name)
        return Path(self.drive if full.drive.upper() == "C:" else "/", *full.parts[1:])

    def values(self, *options):
        """Return the values of options such as /I, each of which may be joined to its value."""
        found = []
        for argument, following in zip(self.arguments, [*self.arguments[1:], ""], strict=True):
            for option in options:
                if argument.startswith((f"/{option}", f"-{option}")):
                    found.append(argument[len(option) + 1 :] or following)
        return found

    def files(self, *suffixes):
        names = (re.sub("^/T[cp]", "", argument) for argument in self.arguments)
        return [name for name in names if name.endswith(suffixes) and name[0] not in "/-"]


def run(*argv, text=None):
    argv = [GXX, *map(str, argv)]
    return subprocess.check_output(argv, input=text, stderr=subprocess.STDOUT, text=True)


def cl(call):
    minor = re.search(r"MSVC\\14\.(\d+)", call.program)[1]
    if not call.arguments:
        return f"Microsoft (R) C/C++ Optimizing Compiler Version 19.{minor}.35207 for x64\n"
    if not call.include:
        raise FileNotFoundError("fatal error C1034: no include path set")
    if "-link" in call.arguments:  # nvcc links a program, which no test can run
        call.path(call.values("Fe")[0]).touch()
        return ""
    flags = [f"-D{macro}" for macro in call.values("D")]
    flags += [f"-I{call.path(directory)}" for directory in call.values("I")]
    source = call.path(call.files(".c", ".cpp", ".cu", ".stub")[0])
    if "-E" in call.arguments:  # for nvcc
        flags += ["-E", "-w", "-undef", "-nostdinc", "-xc++"]
        flags += [f"-I{call.path(directory)}" for directory in call.include.split(";") if directory]
        flags += [
            f"-D_MSC_VER=19{minor}",
            f"-D_MSC_FULL_VER=19{minor}35207",
            "-D_MSVC_LANG=201703L",
        ]
        flags += ["-D_WIN32", "-D_WIN64", "-D_M_X64", "-D_M_AMD64"]
        if call.values("FI"):
            flags += ["-include", HERE / "small_cuda_runtime.h"]
        text = re.sub(r'(?m)^# (\d+) (".*").*', r"#line \1 \2", run(*flags, source))
        text = re.sub(r"(?m)^#line 0 .*", "", text)
        for name in call.values("Fi"):
            call.path(name).write_text(text)
        return text
    output = call.path(call.values("Fo")[0])
    if ".cudafe1." in source.name:
        return run("-c", "-xc++", "-", "-o", output, text=_device_code_beside(source))
    if source.suffix == ".stub":
        return run("-c", "-xc++", os.devnull, "-o", output)
    flags = [flag for flag in flags if flag != f"-I{call.drive}/sdk"]  # MinGW has real headers
    return run("-c", "-w", "-fno-exceptions", "-DMS_WIN64", *flags, source, "-o", output)


def _device_code_beside(source):
    """Return a source with nvcc's fatbin, in the section that MSVC's linker gives it."""
    start = source.name.partition("-")[0]
    (listing,) = source.parent.glob(f"{start}*.fatbin.c")
    data = ",".join(re.findall(r"0x[0-9a-f]{16}", listing.read_text()))
    return (
        f'__attribute__((section(".nv_fatb"), used)) static unsigned long long code[] = {{{data}}};'
    )


def link(call):
    directories = [*call.values("LIBPATH:"), *call.lib.split(";")]
    inputs = [call.path(name) for name in call.files(".obj", ".o")]
    # Python's headers name its library to MSVC with a pragma.
    for name in (*call.files(".lib"), "python3.lib"):
        paths = (call.path(directory) / name for directory in filter(None, directories))
        found = next(filter(Path.exists, paths), None)
        if found is None:
            raise FileNotFoundError(f"fatal error LNK1181: cannot open input file '{name}'")
        if name in ("torch_cpu.lib", "python3.lib"):  # all that the tests' sources use
            inputs.append(found)
    required = [f"-Wl,--require-defined={name}" for name in call.values("EXPORT:")]
    output = call.path(call.values("OUT:", "out:")[0])
    return run("-shared", "-static", "-Wl,--exclude-all-symbols", *required, *inputs, "-o", output)


def vswhere(call):
    base = PureWindowsPath(call.program).parents[1]
    found = sorted(call.path(base).glob("*/BuildTools"))  # the newer "18" comes before "2022"
    names = [str(base / path.parent.name / path.name) for path in found]
    return "".join(f"{name}\n" for name in (names[:1] if "-latest" in call.arguments else names))


def where(call):
    """Answer `where cl`, which torch's loader asks. Wine's own where.exe prints nothing."""
    toolset = PureWindowsPath(call.include.split(";")[0]).parent
    return f"{toolset / 'bin/Hostx64/x64/cl.exe'}\n"


def main(directory, name):
    request = Path(directory, name)
    call = Call(Path(directory).parent, *request.read_text("utf-16-le").split("\0")[:-1])
    with open(request.with_name("log.jsonl"), "a") as log:
        log.write(json.dumps([call.program, *call.arguments]) + "\n")
    tool = {"cl": cl, "link": link, "vswhere": vswhere, "where": where}[
        PureWindowsPath(call.program).stem.lower()
    ]
    try:
        answer = b"\0" + tool(call).encode()
    except Exception as error:
        answer = b"\2" + f"{error!r}\n{getattr(error, 'output', '')}".encode()
    Path(f"{request}.part").write_bytes(answer)
    os.replace(f"{request}.part", f"{request}.answer")


if __name__ == "__main__":
    main(*sys.argv[1:])
