"""`cuda-build-ext doctor`: check each thing that a build needs, and report every problem."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .. import _pipeline as pipeline
from .._binary.hints import diagnose
from .._build.context import BuildContext, installed_torch
from .._build.scheduler.step import SHORT_PASS_MEMORY
from .._cache import permissions
from .._cache.store import Store
from .._environment import read_environment
from .._errors import BuildError
from .._log import Reporter
from .._process import run_capture
from .._request import BuildRequest, ExtensionSpec, rpath_flags
from .._settings import Settings, read_settings
from .._toolchain import launchers
from .._toolchain.architectures import Arch, can_run, format_list
from .._toolchain.compilers import Unusable
from .._toolchain.mixed_toolkit import mixed_releases
from .._toolchain.msvc import Msvc, find_msvc
from .._toolchain.rocm import find_rocm
from .._toolchain.toolkit_choice import reinstall_with_cuda
from .._toolchain.toolkits import Toolkit
from . import doctor_windows, layout

_TEST_SOURCE = """
extern "C" int puts(const char*);
__global__ void answer(int* out) { *out = 42; }
int main() {
  int *device, host = 0;
  cudaError_t status = cudaMalloc(&device, sizeof host);
  if (!status) answer<<<1, 1>>>(device), status = cudaGetLastError();
  if (!status) status = cudaMemcpy(&host, device, sizeof host, cudaMemcpyDeviceToHost);
  puts(status ? cudaGetErrorString(status) : "the kernel gave a wrong value");
  return status || host != 42;
}
"""
_IS_WINDOWS = sys.platform == "win32"
# The keys of the JSON report, in their order.
_FACTS = """
    python torch toolkits toolkit compiler driver gpus targets jobs cache launcher kernel
""".split()


def run(arguments: argparse.Namespace) -> int:
    """Run the checks and print the report. Return 1 if there is a problem."""
    checks = Checks()
    checks.run()
    if arguments.json:
        report = {
            "format": layout.JSON_FORMAT,
            **checks.facts,
            "warnings": layout.as_json(checks.warnings),
            "problems": layout.as_json(checks.problems),
        }
        print(json.dumps(report, indent=2))
    else:
        layout.print_rows(_rows(checks.facts))
        print()
        layout.print_rows(layout.problem_rows(checks.warnings, "warning"))
        layout.print_rows(layout.problem_rows(checks.problems))
        if not checks.problems:
            print("No problem was found.")
    return 1 if checks.problems else 0


def _rows(facts: dict[str, Any]) -> Iterator[layout.Row]:
    """Yield the lines of the report as text."""

    def describe(name: str, pattern: str, if_missing: str) -> str:
        return pattern.format(**facts[name]) if facts[name] else if_missing

    yield "Python", describe("python", "{version} ({path})", "")
    if facts["torch"] and "hip" in facts["torch"]:  # the other rows are about CUDA and our builder
        yield "torch", "{version}, built with ROCm {hip}".format(**facts["torch"])
        yield "ROCm", describe("toolkit", "{version} in {path} ({origin})", "none that works")
        yield "archs", describe("targets", "{list} ({reason})", "as torch's builder chooses")
        yield "builder", "torch's, with no cache or fast path"
        return
    if facts["torch"] and facts["torch"]["cuda"]:
        yield "torch", "{version}, built with CUDA {cuda}".format(**facts["torch"])
    else:
        yield "torch", describe("torch", "{version}, with no CUDA", "not found")
    toolkits = [_toolkit_text(toolkit) for toolkit in facts["toolkits"] or ()]
    first, *others = toolkits or ["none found"]
    yield "toolkits", first
    for text in others:
        yield "", text
    yield "chosen", describe("toolkit", "{version} in {path}: {reason}", "none")
    yield "compiler", describe("compiler", "{family} {version} ({path})", "none chosen")
    yield "driver", describe("driver", "runs CUDA up to {cuda}", "none that has a GPU")
    gpus = ["{name} ({capability})".format(**gpu) for gpu in facts["gpus"] or ()]
    yield "GPUs", ", ".join(gpus) or "none visible"
    yield "archs", describe("targets", "{list} ({reason})", "none chosen")

    jobs, cache, launcher = facts["jobs"], facts["cache"], facts["launcher"]
    if jobs:
        memory = layout.readable_size(jobs["memory"])
        yield "jobs", f"{jobs['jobs']}, with {jobs['cpus']} CPUs and {memory} of free memory"
    if cache:
        size, limit = layout.readable_size(cache["size"]), layout.readable_size(cache["limit"])
        yield "cache", f"{size} of {limit} in {cache['path']}"
    else:
        yield "cache", "off"
    if launcher and launcher["cluster_cpus"] is not None:
        yield "launcher", "{path}, with a cluster of {cluster_cpus} CPUs".format(**launcher)
    elif launcher:
        yield "launcher", launcher["path"]
    yield "kernel", facts["kernel"] or "not compiled"


def _toolkit_text(toolkit: dict[str, str]) -> str:
    if toolkit["fault"]:
        return "{path} ({origin}): {fault}".format(**toolkit)
    return "{version} in {path} ({origin})".format(**toolkit)


class _WarningCollector(Reporter):
    """A reporter that collects warnings for the report, and prints nothing."""

    def __init__(self) -> None:
        super().__init__(lambda text: None, quiet=True)
        self.warnings: dict[str, BuildError] = {}

    def warn(self, message: str) -> None:
        self.warnings[message] = BuildError(message)

    def warn_or_raise(self, problem: BuildError, *, strict: bool) -> None:
        if strict:
            super().warn_or_raise(problem, strict=strict)
        self.warnings[problem.summary] = problem


@dataclass
class Checks:
    """Runs the checks and holds their results. `facts` is the body of the JSON report."""

    facts: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(_FACTS))
    problems: list[BuildError] = field(default_factory=list)
    warnings: list[BuildError] = field(default_factory=list)

    def run(self) -> None:
        """Run every check. One that fails doesn't stop the others."""
        reporter = _WarningCollector()
        environment = read_environment()
        settings = Settings()
        torch = None
        with self._collecting_problems():
            settings = read_settings(environment, os.getcwd())
        settings, cache_warning = permissions.without_unsafe_cache(settings)
        if cache_warning is not None:
            reporter.warn(cache_warning)
        with self._collecting_problems():
            torch = installed_torch(environment, settings)
            if torch is None:
                fix = reinstall_with_cuda("torch") if _IS_WINDOWS else "pip install torch"
                raise BuildError(f"torch is not installed for {sys.executable}", fix=fix)
        context = BuildContext(environment, settings, reporter, torch)
        checks = [self._check_python, self._describe_torch, self._describe_jobs]
        if _IS_WINDOWS:
            checks += [doctor_windows.check_torch_paths, doctor_windows.check_project_paths]
        if torch and torch.is_rocm:
            checks.append(self._check_rocm)
        elif _IS_WINDOWS:
            checks += [self._check_driver, self._check_windows_toolchain]
        else:
            checks += [self._check_driver, self._check_cache, self._check_launcher]
            checks.append(self._check_toolchain)
        for check in checks:
            with self._collecting_problems():
                check(context)
        self.warnings = list(reporter.warnings.values())

    @contextlib.contextmanager
    def _collecting_problems(self) -> Iterator[None]:
        """Record a `BuildError` from this block as a problem, once, and carry on."""
        try:
            yield
        except BuildError as error:
            error.fix = error.fix or "correct that, then run cuda-build-ext doctor again"
            if all(error.summary != problem.summary for problem in self.problems):
                self.problems.append(error)

    def _check_python(self, context: BuildContext) -> None:
        """Check that Python's headers are installed."""
        self.facts["python"] = {"version": platform.python_version(), "path": sys.executable}
        if _IS_WINDOWS:
            doctor_windows.check_python()
        elif not Path(sysconfig.get_path("include"), "Python.h").is_file():
            fix = "apt install python{}.{}-dev".format(*sys.version_info)
            raise BuildError("Python's headers are not installed", fix=fix)

    def _describe_torch(self, context: BuildContext) -> None:
        torch = context.framework
        if torch:
            cuda = str(torch.cuda) if torch.cuda else None
            self.facts["torch"] = {"version": torch.version, "cuda": cuda, "path": torch.root}
            if torch.hip:
                self.facts["torch"]["hip"] = torch.hip

    def _check_driver(self, context: BuildContext) -> None:
        """List the GPUs, and check that the driver can run torch's CUDA."""
        gpus, torch = context.gpus, context.framework
        self.facts["gpus"] = [{"name": gpu.name, "capability": str(gpu.arch)} for gpu in gpus]
        driver = gpus[0].driver_cuda if gpus else None
        self.facts["driver"] = {"cuda": str(driver)} if driver else None
        if driver and torch and torch.cuda and driver.major < torch.cuda.major:
            raise BuildError(
                f"the driver runs CUDA up to {driver}, and {torch} needs {torch.cuda.major}",
                fix=f"update NVIDIA's driver, or install a torch built with CUDA {driver.major}",
            )

    def _describe_jobs(self, context: BuildContext) -> None:
        budget = context.budget()
        jobs = budget.jobs or budget.slots(SHORT_PASS_MEMORY)
        self.facts["jobs"] = {"jobs": jobs, **vars(budget.resources)}

    def _check_cache(self, context: BuildContext) -> None:
        """Measure the cache, and check that it can be written."""
        settings = context.settings
        if settings.cache and settings.cache_dir:
            store = Store(settings.cache_dir)
            size = sum(used.size for used in store.usage().values())
            self.facts["cache"] = {
                "path": str(store.top),
                "size": size,
                "limit": settings.cache_size,
            }
            is_made = store.prepare_directory(store.directory / "logs")
            if not (is_made and os.access(store.directory, os.W_OK)):
                fix = "export CUDA_BUILD_EXT_CACHE_DIR=$(mktemp -d)"
                problem = BuildError(f"the cache {store.top} can't be written", fix=fix)
                context.reporter.warn_or_raise(problem, strict=False)

    def _check_launcher(self, context: BuildContext) -> None:
        """Check that the launcher works, if one is set."""
        name = context.settings.launcher
        if name and name != "off":
            found = launchers.describe(name, 2, context.environment)
            if isinstance(found, Unusable):
                raise BuildError(f"{name} doesn't work: {found.why}", fix=f"{name} --start-server")
            self.facts["launcher"] = {"path": found.command[0], "cluster_cpus": found.cluster_cpus}

    def _check_toolchain(self, context: BuildContext) -> None:
        """Choose a toolkit, architectures and a host compiler, and build a kernel with them."""
        context = self._choose_toolkit(context)
        mixed = mixed_releases(context.toolkit, context.framework)
        if mixed is not None:  # the test kernel is too plain to show that
            self.problems.append(mixed)
        with self._collecting_problems():
            self._check_architectures(context)
        self._choose_host_compiler(context)
        self._build_kernel(context)

    def _check_rocm(self, context: BuildContext) -> None:
        """Check the ROCm with which torch's builder would compile."""
        archs = context.environment.get("PYTORCH_ROCM_ARCH")
        if archs:
            self.facts["targets"] = {"list": archs, "reason": "PYTORCH_ROCM_ARCH"}
        version, path, origin = find_rocm(context.environment, context.torch)
        found = {"version": version, "path": path, "origin": origin, "fault": None}
        self.facts["toolkits"] = [found]
        self.facts["toolkit"] = {**found, "reason": "as torch's builder chooses"}
        if _IS_WINDOWS:
            self._check_msvc(context, None)

    def _check_windows_toolchain(self, context: BuildContext) -> None:
        """Check the toolkit and MSVC, each even if the other is missing, and build a kernel."""
        toolkit = None
        with self._collecting_problems():
            context = self._choose_toolkit(context)
            toolkit = context.toolkit
            warning = doctor_windows.missing_math_headers(toolkit)
            if warning:
                context.reporter.warn_or_raise(warning, strict=False)
            self._check_architectures(context)
        compiler = self._check_msvc(context, toolkit)
        if toolkit:
            arch = "native" if context.gpus else f"sm_{_newest_architecture(toolkit).number}"
            with self._test_kernel(context) as source:
                doctor_windows.compile_kernel(source, arch, compiler, context)

    def _check_msvc(self, context: BuildContext, toolkit: Toolkit | None) -> Msvc:
        compiler = find_msvc(context.environment, toolkit)
        version = str(compiler.version or "unknown")
        self.facts["compiler"] = {"family": "msvc", "version": version, "path": compiler.cl}
        doctor_windows.check_compiler(compiler, toolkit, context.environment)
        doctor_windows.check_sdk(compiler, context.environment)
        return compiler

    def _choose_toolkit(self, context: BuildContext) -> BuildContext:
        """List the toolkits and choose one. Return the context in which to try that toolkit."""
        listed = [_toolkit_facts(toolkit) for toolkit in context.installed_toolkits]
        self.facts["toolkits"] = listed
        users = context.users_toolkit
        if users and all(entry["path"] != _toolkit_facts(users)["path"] for entry in listed):
            listed.insert(0, _toolkit_facts(users))
        wanted = context.framework.cuda if context.framework else None
        if context.framework and wanted is None:
            # Record the error about a CPU-only torch, and check the toolkit without that torch.
            with self._collecting_problems():
                _ = context.toolkit
            context = replace(context, framework=None, known_gpus=context.gpus)
        toolkit = context.toolkit
        if users:
            reason = f"named by {users.origin}"
        elif wanted:
            reason = f"the closest to torch's CUDA {wanted}"
        else:
            reason = "the first found"
        self.facts["toolkit"] = {**_toolkit_facts(toolkit), "reason": reason}
        return context

    def _check_architectures(self, context: BuildContext) -> None:
        """Check that the architectures of a build would cover each visible GPU."""
        chosen = context.architectures()
        self.facts["targets"] = {"list": format_list(chosen.archs), "reason": chosen.reason}
        for gpu in context.gpus:
            if not any(can_run(arch, gpu.arch, gpu.driver_cuda) for arch in chosen.archs):
                raise BuildError(
                    f"the architectures {chosen} don't cover {gpu.name} ({gpu.arch})",
                    fix="unset TORCH_CUDA_ARCH_LIST CUDA_BUILD_EXT_ARCHS",
                )

    def _choose_host_compiler(self, context: BuildContext) -> None:
        standard = context.framework.cxx_standard if context.framework else 11
        host = context.compiler_chooser.host((), context.toolkit, standard)
        self.facts["compiler"] = {
            "family": host.family,
            "version": str(host.version),
            "path": host.path,
        }

    def _build_kernel(self, context: BuildContext) -> None:
        """Build the test kernel into an executable, and run that if there is a GPU."""
        spec = ExtensionSpec(
            name="doctor",
            output="doctor",
            sources=("doctor.cu",),
            base_link_flags=(),
            link_flags=rpath_flags(context.toolkit.runtime_dirs),
            uses_framework=False,
        )
        # The kernel must really be compiled, on this machine, and must leave no file behind.
        settings = replace(
            context.settings,
            cache=False,
            verify=False,
            compile_commands=False,
            launcher=None,
            force_archs="native" if context.gpus else str(_newest_architecture(context.toolkit)),
            timeline=None,
            report=None,
        )
        context = replace(context, settings=settings, known_gpus=context.gpus)
        with self._test_kernel(context) as source:
            pipeline.build(BuildRequest(str(source.parent), (spec,)), context)

    @contextlib.contextmanager
    def _test_kernel(self, context: BuildContext) -> Iterator[Path]:
        """Yield a source to build into `doctor` beside it. Then run that, if there is a GPU."""
        with tempfile.TemporaryDirectory(prefix="cuda-build-ext-") as directory:
            source = Path(directory, "doctor.cu")
            source.write_text(_TEST_SOURCE)
            self.facts["kernel"] = "failed to compile"
            yield source
            self.facts["kernel"] = "compiled, and not run: no GPU is visible"
            if context.gpus:
                self._run_kernel(os.path.join(directory, "doctor"), context)

    def _run_kernel(self, executable: str, context: BuildContext) -> None:
        """Run the test kernel on the GPU."""
        result = run_capture([executable], context.environment)
        self.facts["kernel"] = "compiled and ran" if result.ok else "compiled, and failed to run"
        if not result.ok:
            found = diagnose(result.text)
            causes = [f"cause: {found.cause}"] if found else []
            fix = (
                "nvidia-smi  (it shows whether the driver works, and the newest CUDA that it runs)"
            )
            raise BuildError(f"the kernel failed: {result.last_line}", *causes, fix=fix)


def _newest_architecture(toolkit: Toolkit) -> Arch:
    """Return one architecture, which is enough to show that nvcc works."""
    return max(arch for arch in toolkit.archs if not arch.suffix and not arch.minor)


def _toolkit_facts(toolkit: Toolkit | Unusable) -> dict[str, str | None]:
    """Return a toolkit's entry in the JSON report."""
    if isinstance(toolkit, Unusable):
        version, path, fault = None, toolkit.path, toolkit.why
    else:
        version, path, fault = str(toolkit.release), toolkit.root, None
    return {"version": version, "path": path, "origin": toolkit.origin, "fault": fault}
