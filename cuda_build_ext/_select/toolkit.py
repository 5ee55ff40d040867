"""Pick the CUDA toolkit, and check it against the framework's CUDA."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._config.settings import Settings
from .._console.reporter import Reporter
from .._model.errors import BuildError
from .._model.release import Release
from .._model.toolchain import Framework, Toolkit, Unusable

Found = Sequence[Toolkit | Unusable]


def choose_toolkit(
    users: Toolkit | Unusable | None,
    installed: Callable[[], Found],
    framework: Framework | None,
    settings: Settings,
) -> Toolkit | Unusable | None:
    """Pick the toolkit that the user names, or else the closest to the framework's CUDA.

    Among equally close ones the first found wins. The result may not fit: see `check_toolkit`.
    """
    wanted, minimum = framework.cuda if framework else None, settings.min_cuda

    def distance(toolkit: Toolkit) -> tuple[int, ...]:
        too_old = minimum is not None and toolkit.release < minimum
        if wanted is None:
            return (too_old,)
        gap = toolkit.release.minor - wanted.minor
        return toolkit.release.major != wanted.major, too_old, abs(gap), gap < 0

    if users:
        return users
    working = (found for found in installed() if isinstance(found, Toolkit))
    return min(working, key=distance, default=None)


def check_toolkit(
    users: Toolkit | Unusable | None,
    installed: Callable[[], Found],
    framework: Framework | None,
    settings: Settings,
    reporter: Reporter,
) -> Toolkit:
    """Return and report what `choose_toolkit` picks. Raises `BuildError` if that doesn't fit."""
    wanted = require_cuda(framework) if framework else None
    toolkit = choose_toolkit(users, installed, framework, settings)
    if isinstance(toolkit, Unusable):
        raise BuildError(
            f"the nvcc chosen by {toolkit.origin} doesn't work",
            f"nvcc: {toolkit.path}: {toolkit.why}",
            fix=f"unset {toolkit.origin}",
        )
    if toolkit is None:
        raise no_toolkit(installed(), wanted)

    def fix(release: Release, is_enough: Callable[[Release], bool]) -> str:
        other = choose_toolkit(None, installed, framework, settings)
        if users and isinstance(other, Toolkit) and is_enough(other.release):
            return f"unset {users.origin} to use the CUDA {other.release} found in {other.root}"
        return (f"unset {users.origin}; " if users else "") + install_command(release)

    minimum = settings.min_cuda
    if minimum is not None and toolkit.release < minimum:
        advice = fix(max(minimum, wanted or minimum), lambda release: release >= minimum)
        if framework and wanted and wanted.major < minimum.major:
            advice = f"install a {framework.name} built with CUDA {minimum.major}, then {advice}"
        summary = f"this project needs CUDA {minimum} or newer, and nvcc is {toolkit.release}"
        raise BuildError(summary, _provenance(toolkit), fix=advice)
    if framework and wanted and toolkit.release != wanted and not framework.takes_any_cuda:
        same_major = toolkit.release.major == wanted.major
        advice = fix(wanted, lambda it: it == wanted if same_major else it.major == wanted.major)
        check_match(toolkit, framework, advice, reporter, strict=settings.strict)
    against = f" for {framework}" if framework else ""
    reporter.info(f"CUDA {toolkit.release} in {toolkit.root} ({toolkit.origin}){against}")
    return toolkit


def check_match(
    toolkit: Toolkit, framework: Framework, fix: str, reporter: Reporter, *, strict: bool
) -> None:
    wanted = require_cuda(framework)
    this = f"this {framework.name} ({framework.version}, built with CUDA {wanted})"
    if toolkit.release.major != wanted.major:
        summary = f"nvcc {toolkit.release} cannot build for {this}"
        raise BuildError(summary, _provenance(toolkit), fix=fix)
    if toolkit.release != wanted:
        summary = f"nvcc {toolkit.release} is another minor release than {this}"
        reporter.concern(BuildError(summary, _provenance(toolkit), fix=fix), strict=strict)


def require_cuda(framework: Framework) -> Release:
    if framework.cuda is None:
        kind = "a ROCm build" if framework.is_rocm else "a CPU-only build"
        raise BuildError(
            f"{framework} is {kind}, so CUDA extensions can't be built against it",
            f"{framework.name}: {framework.root}",
            fix=f"pip install --force-reinstall {framework.name}  (PyPI's has CUDA on Linux)",
        )
    return framework.cuda


def no_toolkit(found: Found, wanted: Release | None, needed_by: str = "") -> BuildError:
    broken = [f"{each.path}: {each.why}" for each in found if isinstance(each, Unusable)]
    return BuildError(
        f"{needed_by or 'this build'} needs nvcc, the CUDA compiler, and none was found",
        "looked in: CUDA_HOME, PATH, NVIDIA's wheels, conda, /usr/local/cuda*, /opt, Debian, NVHPC",
        *broken,
        fix=install_command(wanted or Release(13, 0)),
    )


def compiler_wheels(release: Release) -> str:
    # With fewer extras, pip can mix releases whose ptxas and cicc don't agree.
    return f"cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]=={release}.*"


def install_command(release: Release) -> str:
    if release.major >= 13:
        return f'pip install "{compiler_wheels(release)}"'
    if release.major == 12:  # PyPI's nvcc wheels before 13 hold only ptxas
        return f"conda install -c conda-forge cuda-nvcc={release} cuda-version={release}"
    return f"install CUDA {release} from https://developer.nvidia.com/cuda-toolkit-archive"


def _provenance(toolkit: Toolkit) -> str:
    how = "chosen by" if toolkit.origin.startswith("CUDA") else "found through"
    return f"nvcc: {toolkit.nvcc}, {how} {toolkit.origin}"
