"""An extension that can't be imported until torch has loaded libc10."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

extension = CUDAExtension("_C", ["a.cu"])
extension.libraries = []
extension.extra_link_args = ["-Wl,--no-as-needed", "-lc10"]
setup(name="needs-libc10", ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
