from setuptools import Extension, setup

from cuda_build_ext import BuildExtension, CUDAExtension

setup(
    name="mixed",
    packages=[],
    ext_modules=[
        Extension("plain", ["plain.c"]),
        Extension("cy", ["cy.pyx"]),
        CUDAExtension("ext", ["a.cu"]),
    ],
    cmdclass={"build_ext": BuildExtension},
)
