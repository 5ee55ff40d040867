from setuptools import setup

from cuda_build_ext import BuildExtension, CUDAExtension

setup(
    name="attention",
    version="1.0",
    packages=["attention"],
    ext_modules=[
        CUDAExtension("attention._sm80", ["csrc/sm80*.cu"], supported_archs=">=8.0"),
        CUDAExtension("attention._sm89", ["csrc/sm89*.cu"], supported_archs=">=8.9"),
        CUDAExtension("attention._sm90", ["csrc/sm90*.cu"], supported_archs="9.0a"),
    ],
    cmdclass={"build_ext": BuildExtension},
)
