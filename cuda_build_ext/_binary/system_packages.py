"""The packages that hold the headers which projects expect the system to have."""

from __future__ import annotations

from typing import NamedTuple


class SystemPackage(NamedTuple):
    """A library, with its packages' names."""

    name: str
    headers: str  # a pattern for what an `#include` names
    debian: str
    conda: str  # on conda-forge
    subdirectory: str = ""  # of `include`, if compilers must be told to search there

    @property
    def install_command(self) -> str:
        """The commands after which a compiler finds the headers."""
        below = f"/{self.subdirectory}" if self.subdirectory else ""
        command = f"apt install {self.debian}"
        if below:
            command += f" && export CPATH=/usr/include{below}"
        return (
            f"{command}  (or: conda install -c conda-forge {self.conda}"
            f" && export CPATH=$CONDA_PREFIX/include{below})"
        )


SYSTEM_PACKAGES = (
    SystemPackage(
        "sparsehash",
        r"(?:google|sparsehash)/(?:dense|sparse)_hash_(?:map|set)",
        "libsparsehash-dev",
        "sparsehash",
    ),
    SystemPackage("Eigen", r"(?:unsupported/)?Eigen/\w+", "libeigen3-dev", "eigen", "eigen3"),
    SystemPackage("Eigen", r"eigen3/[\w/]+", "libeigen3-dev", "eigen"),
    SystemPackage("Boost", r"boost/[\w/]+\.hpp", "libboost-dev", "libboost-headers"),
    SystemPackage("GLM", r"glm/[\w/]+\.hpp", "libglm-dev", "glm"),
    SystemPackage("CGAL", r"CGAL/[\w/]+\.h", "libcgal-dev", "cgal-cpp"),
    SystemPackage("OpenCV", r"opencv2/[\w/]+\.h(?:pp)?", "libopencv-dev", "libopencv=4", "opencv4"),
    SystemPackage("OpenBLAS", r"cblas\.h", "libopenblas-dev", "openblas"),
    SystemPackage("TBB", r"tbb/\w+\.h", "libtbb-dev", "tbb-devel"),
    SystemPackage("glog", r"glog/logging\.h", "libgoogle-glog-dev", "glog"),
    SystemPackage("OpenGL", r"GL/gl(?:ext|x)?\.h", "libgl-dev", "libgl-devel"),
    SystemPackage("EGL", r"EGL/egl\w*\.h", "libegl-dev", "libegl-devel"),
    SystemPackage("libaio", r"libaio\.h", "libaio-dev", "libaio"),
    SystemPackage("libnuma", r"numa(?:if)?\.h", "libnuma-dev", "libnuma"),
    SystemPackage("RDMA Core", r"infiniband/\w+\.h", "libibverbs-dev", "rdma-core"),
    SystemPackage("zlib", r"zlib\.h", "zlib1g-dev", "zlib"),
    SystemPackage("libpng", r"png\.h", "libpng-dev", "libpng"),
    SystemPackage("libjpeg", r"jpeglib\.h", "libjpeg-dev", "libjpeg-turbo"),
)
