from setuptools import setup

from cuda_build_ext import BuildExtension, CUDAExtension

setup(
    name="sample-ext",
    version="1.0",
    long_description="Two sample extensions: rotary embedding and causal attention.",
    long_description_content_type="text/plain",
    packages=["sample_ext"],
    install_requires=["torch"],
    ext_modules=[
        CUDAExtension(
            "sample_ext.rotary_emb",
            ["csrc/rotary.cpp", "csrc/rotary_cuda.cu"],
        ),
        CUDAExtension("sample_ext.causal_attention", ["csrc/causal_attention.cu"]),
    ],
    cmdclass={"build_ext": BuildExtension},
)
