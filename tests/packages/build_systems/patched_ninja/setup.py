"""Give one file an older architecture than the others, by a patch of torch's ninja writer."""

from pathlib import Path

from setuptools import setup
from torch.utils import cpp_extension

NEWER, OLDER = "arch=compute_89,code=sm_89", "arch=compute_75,code=sm_75"
write = cpp_extension._write_ninja_file


def write_with_own_flags(path, **arguments):
    write(path, **arguments)
    flags = list(arguments["cuda_post_cflags"])
    flags[flags.index(NEWER)] = OLDER
    own = f"scale.cu\n  cuda_post_cflags = {' '.join(flags)}\n"
    Path(path).write_text(Path(path).read_text().replace("scale.cu\n", own))


cpp_extension._write_ninja_file = write_with_own_flags
extension = cpp_extension.CUDAExtension(
    "demo", ["module.cpp", "add.cu", "scale.cu"], extra_compile_args={"nvcc": ["-gencode", NEWER]}
)
setup(
    name="demo",
    version="1",
    packages=[],
    ext_modules=[extension],
    cmdclass={"build_ext": cpp_extension.BuildExtension},
)
