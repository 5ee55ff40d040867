"""Give each extension a directory for its objects, by a wrapper around `compiler.compile`."""

import os

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension


class OwnDirectories(BuildExtension):
    def build_extension(self, extension):
        compile_sources = self.compiler.compile

        def compile_apart(sources, output_dir, **arguments):
            directory = os.path.join(output_dir, extension.name)
            return compile_sources(sources, output_dir=directory, **arguments)

        self.compiler.compile = compile_apart
        super().build_extension(extension)


flags = {"cxx": [], "nvcc": ["-gencode=arch=compute_75,code=sm_75", "-std=c++17"]}
setup(
    name="demo",
    version="1",
    packages=[],
    ext_modules=[
        CUDAExtension("demo", ["module.cpp", "add.cu", "scale.cu"], extra_compile_args=flags)
    ],
    cmdclass={"build_ext": OwnDirectories},
)
