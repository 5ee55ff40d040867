"""A Windows machine under Wine, with the real Python, pip, torch, ninja and nvcc for Windows.

Visual Studio and the Windows SDK can't be downloaded, so the directory `msvc` stands in for them.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath

import fakes
from installers import source_copy
from needs import program
from projects import REPOSITORY, run

NEEDS = ("wine", "wineserver", "x86_64-w64-mingw32-g++", "conda")
MSVC = Path(__file__).with_name("msvc")
_DEPENDENCIES = ("ninja", "packaging", "psutil", "setuptools")
# An isolated build looks for these in the directory of its torch, whichever torch that is.
_BESIDE_TORCH = "filelock fsspec jinja2 markupsafe mpmath networkx nvidia sympy torchgen typing_extensions.py".split()
_VCVARSALL = r"""@echo off
set VCToolsVersion={default}
if not "%3"=="" set VCToolsVersion=%3
set VSCMD_ARG_TGT_ARCH=x64
set "PATH={tools}\%VCToolsVersion%\bin\Hostx64\x64;%PATH%"
set "INCLUDE={tools}\%VCToolsVersion%\include;C:\sdk"
set "LIB=C:\sdk"
"""
_SDK_FILES = "corecrt.h ctype.h limits.h stddef.h stdlib.h windows.h kernel32.lib".split()


def download(directory):
    """Put Python and its packages into `python`, and this package's dependencies into `wheels`."""
    python, channel = directory / "python", ["--override-channels", "-c", "conda-forge"]
    create = [program("conda"), "create", "--yes", "--prefix", python, "--platform=win-64"]
    run([*create, *channel, "python=3.11"])
    # On Linux, conda puts pip into `lib`, which Wine would confuse with `Lib`.
    shutil.rmtree(python / "lib", ignore_errors=True)
    site = python / "Lib/site-packages"
    # pip would take torch's requirements for Linux. nvJPEG is a small library that MSVC built.
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python-platform=windows"]
    wanted = ["torch==2.14.*", "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart,nvjpeg]==13.0.*", "pip"]
    options = ["--python-version=3.11", "--only-binary=:all:"]
    run([*uv, *options, "--link-mode=copy", "--target", site, *wanted, *_DEPENDENCIES])
    pip = [sys.executable, "-m", "pip", "download", "--platform=win_amd64", *options]
    run([*pip, "--dest", directory / "wheels", *_DEPENDENCIES])


class Windows:
    """A Wine prefix, whose virtual environment C:\\venv sees the downloaded packages."""

    def __init__(self, prefix, downloads):
        self.prefix, self.downloads = prefix, downloads
        self.drive = prefix / "drive_c"
        self.site = self.drive / "venv/Lib/site-packages"
        self.base_site = downloads / "python/Lib/site-packages"
        self.project = self.drive / "my project"
        self._studio = self.drive / "Program Files (x86)/Microsoft Visual Studio"
        self._requests = self.drive / "requests"
        self._variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(prefix),
            "LC_ALL": "C.UTF-8",
            "WINEPREFIX": str(prefix),
            "WINEDEBUG": "-all",
            # No downloads or menu entries, and our own where.exe.
            "WINEDLLOVERRIDES": "mscoree,mshtml=;winemenubuilder.exe=d;where.exe=n",
            "KMP_AFFINITY": "disabled",  # Wine lacks a function that torch's OpenMP would call
            "PIP_NO_INDEX": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "CUDA_VISIBLE_DEVICES": "-1",
        }

    def start(self):
        # Wine's services are started now. Otherwise they would hold a command's output open.
        for command in (["wineserver", "--persistent=600"], ["wine", "wineboot", "--init"]):
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            subprocess.run(command, env=self._variables, check=True, **quiet)
        self.project.mkdir()
        tools = f'exec "{sys.executable}" -IS "{MSVC}/tools.py" "{self._requests}" "$1"'
        fakes.script(self._requests / "script", f"export PATH='{os.environ['PATH']}'\n{tools}")
        forward = self._requests / "forward.exe"
        run(["x86_64-w64-mingw32-gcc", "-municode", MSVC / "forward.c", "-o", forward])
        where = self.drive / "windows/system32/where.exe"
        where.unlink(missing_ok=True)
        shutil.copy(forward, where)
        venv = ["-m", "venv", "--system-site-packages", "--without-pip", r"C:\venv"]
        self.run(self.downloads / "python/python.exe", *venv)
        shutil.copy(self.base_site / "bin/ninja.exe", self.drive / "venv/Scripts")

    def stop(self):
        """End the processes of this prefix, and remove its 700 MB."""
        subprocess.run(["wineserver", "--kill"], env=self._variables, check=False)
        shutil.rmtree(self.prefix, ignore_errors=True)

    def reset(self):
        """Give the next test an empty project, this package, and Visual Studio 2022."""
        for directory in (self.project, self.site):
            shutil.rmtree(directory)
            directory.mkdir()
        (self.site / "cuda_build_ext").symlink_to(REPOSITORY / "cuda_build_ext")
        for name in _BESIDE_TORCH:
            (self.site / name).symlink_to(self.base_site / name)
        (self._requests / "log.jsonl").write_text("")
        self.install_visual_studio({"2022": ["14.44.35207"]})

    def install_visual_studio(self, toolsets, *, has_sdk=True):
        """Install only these releases of Visual Studio. The first toolset of each is its default."""
        for directory in (self._studio, self.drive / "sdk"):
            shutil.rmtree(directory, ignore_errors=True)
        programs = [self._studio / "Installer/vswhere.exe"]
        for release, versions in toolsets.items():
            top = self._studio / release / "BuildTools/VC"
            for version in versions:
                directory = top / f"Tools/MSVC/{version}/bin/Hostx64/x64"
                programs += [directory / "cl.exe", directory / "link.exe"]
            script = _VCVARSALL.format(default=versions[0], tools=self.name(top / "Tools/MSVC"))
            (top / "Auxiliary/Build").mkdir(parents=True)
            for name in ("vcvarsall.bat", "vcvars64.bat"):  # nvcc looks for both
                (top / "Auxiliary/Build" / name).write_text(script, newline="\r\n")
        for path in programs:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self._requests / "forward.exe", path)
        (self.drive / "sdk").mkdir()
        for name in _SDK_FILES if has_sdk else ():
            (self.drive / "sdk" / name).touch()

    def give_torch_cuda(self, cuda="13.0"):
        """Lay a torch that says it has CUDA over the real one. PyPI's for Windows has none."""
        real, torch = self.base_site / "torch", self.site / "torch"
        shutil.rmtree(torch, ignore_errors=True)
        (torch / "lib").mkdir(parents=True)
        text = (real / "version.py").read_text().replace("+cpu", f"+cu{cuda.replace('.', '')}")
        text = text.replace("cuda: Optional[str] = None", f"cuda: Optional[str] = {cuda!r}")
        (torch / "version.py").write_text(text)
        for name in ("c10_cuda.lib", "torch_cuda.lib"):
            (torch / "lib" / name).touch()
        for path in (*real.iterdir(), *real.glob("lib/*")):
            link = torch / path.relative_to(real)
            if path.name != "__pycache__" and not link.exists():
                link.symlink_to(path)

    def wheelhouse(self):
        """Return a directory from which pip can install this package into an isolated build."""
        wheels = self.drive / "wheels"
        if not wheels.exists():
            shutil.copytree(self.downloads / "wheels", wheels)
            pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
            run([*pip, "--wheel-dir", wheels, source_copy(self.drive / "source")])
        return self.name(wheels)

    def name(self, path):
        """Return Windows' name for a path."""
        if path.is_relative_to(self.drive):
            return str(PureWindowsPath("C:/", path.relative_to(self.drive)))
        return str(PureWindowsPath("Z:", path))

    def run(self, *argv, ok=True, cwd=None, **variables):
        """Run a Windows program in the project, and return its output."""
        argv = [self.name(item) if isinstance(item, Path) else item for item in argv]
        environment = {**self._variables, **variables}
        return run(["wine", *argv], ok=ok, cwd=cwd or self.project, env=environment, input="")

    def python(self, *arguments, **keywords):
        return self.run(r"C:\venv\Scripts\python.exe", *arguments, **keywords)

    def command(self, *arguments, **keywords):
        """Run a command of cuda-build-ext."""
        output = self.python("-m", "cuda_build_ext", *arguments, **keywords)
        assert "Traceback" not in output, output
        return output

    def calls(self, tool):
        """List the command lines with which cl.exe or link.exe was called."""
        lines = (self._requests / "log.jsonl").read_text().splitlines()
        return [argv for argv in map(json.loads, lines) if argv[0].endswith(f"\\{tool}.exe")]
