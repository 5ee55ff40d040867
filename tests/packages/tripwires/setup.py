from setuptools import setup

from cuda_build_ext import BuildExtension, CUDAExtension

setup(
    name="tripwires",
    packages=[],
    ext_modules=[CUDAExtension("tripwires", ["binding.cpp", "launch.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
