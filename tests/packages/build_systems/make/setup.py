"""Leave the whole build to a Makefile, which pins architectures of its own."""

import os
import subprocess
import sysconfig
from importlib import util

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class Make(build_ext):
    def build_extension(self, extension):
        library = self.get_ext_fullpath(extension.name)
        os.makedirs(os.path.dirname(library), exist_ok=True)
        variables = [
            f"LIBRARY={library}",
            f"TORCH={os.path.dirname(util.find_spec('torch').origin)}",
            f"PYTHON_INCLUDE={sysconfig.get_path('include')}",
        ]
        subprocess.check_call(["make", "-j", *variables])


setup(
    name="demo",
    version="1",
    packages=[],
    ext_modules=[Extension("demo", [])],
    cmdclass={"build_ext": Make},
)
