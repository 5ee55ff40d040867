from setuptools import Extension, setup

from cuda_build_ext import BuildExtension

setup(
    name="deferred",
    version="1",
    packages=[],
    ext_modules=[Extension("ext", ["op_fwd.cu", "op_bwd.cu", "calls.cpp"])],
    cmdclass={"build_ext": BuildExtension},
)
