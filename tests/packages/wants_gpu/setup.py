"""Asks the GPU what to build, and imports what it never declares, as old projects do."""

import torch
from pkg_resources import parse_version
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

assert parse_version(torch.__version__) > parse_version("1.0")
extensions = []
if torch.cuda.is_available():
    number = "{}{}".format(*torch.cuda.get_device_capability())
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}", f"-DVALUE={number}"]
    extensions = [CUDAExtension("ext", ["a.cu"], extra_compile_args={"nvcc": flags})]

setup(
    name="wants-gpu",
    version="1.0",
    packages=[],
    install_requires=["torch"],
    ext_modules=extensions,
    cmdclass={"build_ext": BuildExtension},
)
