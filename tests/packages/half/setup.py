from setuptools import setup

from cuda_build_ext import BuildExtension, CppExtension

setup(
    name="half",
    packages=[],
    ext_modules=[CppExtension("ext", ["half.cpp"])],
    cmdclass={"build_ext": BuildExtension},
)
