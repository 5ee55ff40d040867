"""Leaves its kernels out, as many projects do when they see no GPU."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    name="unbuilt-kernels",
    packages=[],
    ext_modules=[CppExtension("ext", ["a.cpp"])],
    cmdclass={"build_ext": BuildExtension},
)
