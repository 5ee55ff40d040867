"""A project for torch's builder, with the habits that `run` must cope with."""

import os

import torch
from setuptools import setup
from torch.utils import cpp_extension
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension

assert torch.version.cuda
cpp_extension.COMMON_NVCC_FLAGS.remove("-D__CUDA_NO_HALF_OPERATORS__")


class Builder(BuildExtension):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, use_ninja=False, **kwargs)

    def build_extensions(self):
        self._add_compile_flag(self.extensions[0], "-DFROM_SUBCLASS=7")
        super().build_extensions()


assert os.environ["FORCE_CUDA"] == "1" and os.path.isfile(CUDA_HOME + "/bin/nvcc")
assert cpp_extension.get_default_build_root() and cpp_extension.include_paths()
flags = {"cxx": [], "nvcc": ["-std=c++14", "-gencode=arch=compute_70,code=sm_70", "-arch=sm_80"]}
setup(
    name="theirs",
    ext_modules=[CUDAExtension("ext", ["a.cu"], extra_compile_args=flags)],
    cmdclass={"build_ext": Builder},
)
