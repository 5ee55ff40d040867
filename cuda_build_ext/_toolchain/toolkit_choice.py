"""Choose the CUDA toolkit, and check it against the framework's CUDA."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .._errors import BuildError
from .._log import Reporter
from .._settings import Settings
from .._version import Version
from .compilers import Unusable
from .toolkits import Toolkit
from .torch_install import Framework

Found = Sequence[Toolkit | Unusable]


@dataclass(frozen=True)
class ToolkitChooser:
    """Chooses the toolkit for builds, `CUDA_HOME`, `run` and the backend's build requirements."""

    named_by_user: Toolkit | Unusable | None  # through a variable such as CUDA_HOME
    installed: Callable[[], Found]
    framework: Framework | None
    settings: Settings
    reporter: Reporter

    def choose(self) -> Toolkit | Unusable | None:
        """Return the user's toolkit, or else the closest installed one. It may not fit."""
        return self.named_by_user or self._closest()

    def checked(self) -> Toolkit:
        """Return and report the choice. Raises `BuildError` if there is none that fits."""
        framework = self.framework
        wanted = require_cuda(framework) if framework else None
        toolkit = self.choose()
        if isinstance(toolkit, Unusable):
            raise BuildError(
                f"the nvcc chosen by {toolkit.origin} doesn't work",
                f"nvcc: {toolkit.path}: {toolkit.why}",
                fix=f"unset {toolkit.origin}",
            )
        if toolkit is None:
            raise no_toolkit(self.installed(), wanted)
        self._check_minimum(toolkit, wanted)
        if framework and wanted and toolkit.release != wanted and not framework.takes_any_cuda:
            fix = self._fix_for_mismatch(toolkit, wanted)
            check_match(toolkit, framework, fix, self.reporter, strict=self.settings.strict)
        against = f" for {framework}" if framework else ""
        self.reporter.info(f"CUDA {toolkit.release} in {toolkit.root} ({toolkit.origin}){against}")
        return toolkit

    def _check_minimum(self, toolkit: Toolkit, wanted: Version | None) -> None:
        """Raise if the toolkit is older than `min-cuda`. `wanted` is the framework's CUDA."""
        minimum = self.settings.min_cuda
        if minimum is None or toolkit.release >= minimum:
            return
        fix = self._fix(max(minimum, wanted or minimum), lambda other: other >= minimum)
        if self.framework and wanted and wanted.major < minimum.major:
            fix = f"install a {self.framework.name} built with CUDA {minimum.major}, then {fix}"
        summary = f"this project needs CUDA {minimum} or newer, and nvcc is {toolkit.release}"
        raise BuildError(summary, _provenance(toolkit), fix=fix)

    def _closest(self) -> Toolkit | None:
        """Return the installed toolkit nearest to the framework's CUDA. The first wins a tie."""
        wanted = self.framework.cuda if self.framework else None
        minimum = self.settings.min_cuda

        def distance(toolkit: Toolkit) -> tuple[int, ...]:
            too_old = minimum is not None and toolkit.release < minimum
            if wanted is None:
                return (too_old,)
            gap = toolkit.release.minor - wanted.minor
            is_other_major = toolkit.release.major != wanted.major
            return is_other_major, too_old, abs(gap), gap < 0

        working = (found for found in self.installed() if isinstance(found, Toolkit))
        return min(working, key=distance, default=None)

    def _fix_for_mismatch(self, toolkit: Toolkit, wanted: Version) -> str:
        """Say how to get `wanted`. Suggest an installed toolkit only if it is a better match."""
        if toolkit.release.major == wanted.major:
            return self._fix(wanted, lambda other: other == wanted)
        return self._fix(wanted, lambda other: other.major == wanted.major)

    def _fix(self, version: Version, is_enough: Callable[[Version], bool]) -> str:
        """Say how to install `version`, or how to use an installed toolkit that is enough."""
        if self.named_by_user is None:
            return install_command(version)
        variable, other = self.named_by_user.origin, self._closest()
        if other and is_enough(other.release):
            return f"unset {variable}  (to use the CUDA {other.release} found in {other.root})"
        return f"unset {variable}; {install_command(version)}"


def check_match(
    toolkit: Toolkit, framework: Framework, fix: str, reporter: Reporter, *, strict: bool
) -> None:
    """Raise if the toolkit's major version isn't the framework's. Warn if only the minor isn't."""
    wanted = require_cuda(framework)
    described = f"this {framework.name} ({framework.version}, built with CUDA {wanted})"
    if toolkit.release.major != wanted.major:
        summary = f"nvcc {toolkit.release} cannot build for {described}"
        raise BuildError(summary, _provenance(toolkit), fix=fix)
    if toolkit.release != wanted:
        summary = f"nvcc {toolkit.release} is another minor version than {described}"
        reporter.warn_or_raise(BuildError(summary, _provenance(toolkit), fix=fix), strict=strict)


def require_cuda(framework: Framework) -> Version:
    """Return the CUDA version that the framework was built with. Raises if it has none."""
    if framework.cuda is None:
        kind = "a ROCm build" if framework.is_rocm else "a CPU-only build"
        raise BuildError(
            f"{framework} is {kind}, so CUDA extensions can't be built against it",
            f"{framework.name}: {framework.root}",
            fix=reinstall_with_cuda(framework.name),
        )
    return framework.cuda


def reinstall_with_cuda(package: str) -> str:
    """Say how to replace a framework by a build of it that has CUDA."""
    command = f"pip install --force-reinstall {package}"
    if sys.platform == "win32":  # where PyPI's torch has none
        return f"{command} --index-url https://download.pytorch.org/whl/cu130"
    return f"{command}  (PyPI's has CUDA on Linux)"


def no_toolkit(found: Found, wanted: Version | None, needed_by: str = "") -> BuildError:
    """Make the error for a machine with no working nvcc."""
    broken = [f"{nvcc.path}: {nvcc.why}" for nvcc in found if isinstance(nvcc, Unusable)]
    system = "Program Files" if sys.platform == "win32" else "/usr/local/cuda*, /opt, Debian, NVHPC"
    return BuildError(
        f"{needed_by or 'this build'} needs nvcc, the CUDA compiler, and none was found",
        f"looked in: CUDA_HOME, PATH, NVIDIA's wheels, conda, {system}",
        *broken,
        fix=install_command(wanted or Version(13, 0)),
    )


def compiler_wheels(version: Version) -> str:
    """Return the requirement for NVIDIA's wheels that make up this version of the compiler."""
    # With fewer extras, pip can mix versions whose ptxas and cicc don't agree.
    return f"cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]=={version}.*"


def install_command(version: Version) -> str:
    """Say how to install this version of the toolkit."""
    if version.major >= 13:
        return f'pip install "{compiler_wheels(version)}"'
    # PyPI's nvcc wheels before 13 hold only ptxas. On Windows, conda's libraries aren't where
    # torch's builder looks.
    if version.major == 12 and sys.platform != "win32":
        return f"conda install -c conda-forge cuda-nvcc={version} cuda-version={version}"
    return f"install CUDA {version} from https://developer.nvidia.com/cuda-toolkit-archive"


def _provenance(toolkit: Toolkit) -> str:
    """Say where the toolkit is, and why it was taken."""
    how = "chosen by" if toolkit.origin.startswith("CUDA") else "found through"
    return f"nvcc: {toolkit.nvcc}, {how} {toolkit.origin}"
