"""torch's real builder and hipify, in a torch that says it is for ROCm. g++ stands in for hipcc."""

import json
import sys
from types import SimpleNamespace

import fakes
import pytest
from installers import SITE, Demo, read, unpacked
from projects import clean_environment, run

from cuda_build_ext._resources.import_check import choose

TORCHS_HEADER = "// cudaStream_t\n"  # hipify would write a converted copy
DEVICE_CODE = """__attribute__((section(".hip_fatbin"), used))
static const char code[] = "hipv4-amdgcn-amd-amdhsa--gfx942";"""
HIPCC = """
[ "$1" = --version ] && echo "HIP version: 7.0.51831-a3e329ad8" && exit
echo "$@" >> "$0.log"
for argument; do
  shift
  case $argument in --offload-arch=* | -fno-gpu-rdc) ;; *) set -- "$@" "$argument" ;; esac
done
exec g++ -x c++ -D__global__= "$@"
"""


def rocm_torch(site):
    """Link the real torch's files into `site`, with another version.py and headers of its own."""
    torch = fakes.fake_torch(site, "2.14.1+rocm7.0", hip="7.0.51831-a3e329ad8") / "torch"
    (torch / "__init__.py").unlink()
    with open(torch / "version.py", "r+") as file:
        text = file.read().replace(": Optional[str]", "")
        file.seek(0)
        file.write(f"{text}rocm = '7.0.0'\nxpu = None\ndebug = False\ngit_version = ''\n")
    (torch / "include").mkdir()
    (torch / "include/of_torch.h").write_text(TORCHS_HEADER)
    for path in (SITE / "torch").iterdir():
        if path.name != "__pycache__" and not (torch / path.name).exists():
            (torch / path.name).symlink_to(path)
    (site / "nvidia").symlink_to(SITE / "nvidia")
    return torch


def rocm_home(root):
    """Write enough of ROCm for torch's builder, and return its hipcc."""
    (root / "lib").mkdir(parents=True)
    (root / "include/hip").mkdir(parents=True)
    (root / "include/hip/hip_runtime.h").touch()
    for name in ("amdhip64", "c10_hip", "torch_hip"):
        (root / f"lib/lib{name}.so").write_text("/* an empty linker script */")
    return fakes.script(root / "bin/hipcc", HIPCC)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A wheel of operators, built by the backend with the environment inside the project."""
    directory = tmp_path_factory.mktemp("rocm")
    demo = Demo(directory / "project", directory / "cache").copy_in("operators")
    kernel = demo.root / "csrc/kernel.cu"
    kernel.write_text(f"#include <of_torch.h>\n{DEVICE_CODE}\n{kernel.read_text()}")
    torch, hipcc = rocm_torch(demo.root / ".venv"), rocm_home(directory / "rocm")
    variables = {
        "PYTHONPATH": torch.parent,
        "ROCM_HOME": directory / "rocm",
        "PYTORCH_ROCM_ARCH": "gfx942",
    }
    wheel = demo.wheel({"local-version": "true"}, **variables)
    return SimpleNamespace(
        demo=demo,
        wheel=wheel,
        torch=torch,
        site=unpacked(wheel, directory / "site"),
        command=hipcc.with_suffix(".log").read_text(),
    )


@pytest.mark.integration
def test_a_wheel_of_operators_is_as_declared_and_imports_only_under_rocm(built):
    assert built.wheel.name.startswith("demo-1+rocm70torch2.14-cp311-abi3-")
    assert [flag for flag in built.command.split() if "Py_LIMITED_API" in flag] == [
        "-DPy_LIMITED_API=0x030B0000"
    ]
    record = json.loads(read(built.wheel, "cuda-build-ext.json"))
    assert (record["torch_hip"], record["torch_cuda"], record["toolkit"]) == ("7.0", None, None)
    assert read(built.wheel, "demo/_C.abi3.so")
    # hipify has converted the project's source, and has left torch's headers alone.
    assert (built.demo.root / "csrc/kernel.hip").exists()
    headers = {path.name: path.read_text() for path in (built.torch / "include").iterdir()}
    assert headers == {"of_torch.h": TORCHS_HEADER}

    code = [sys.executable, "-c", "import demo, torch; print(torch.ops.demo.twice)"]
    under_rocm = built.demo.environment(PYTHONPATH=built.torch.parent)
    assert "demo.twice" in run(code, cwd=built.site, env=under_rocm)
    refusal = run(code, cwd=built.site, ok=False)
    assert "with ROCm 7.0, and this is torch 2." in refusal


@pytest.mark.integration
def test_inspect_shows_the_code_for_rocm(built):
    inspect = [sys.executable, "-m", "cuda_build_ext", "inspect", built.wheel]
    output = run(inspect, env=built.demo.environment(PYTHONPATH=built.torch.parent))
    assert "2.14.1+rocm7.0 with ROCm 7.0" in output
    assert "code for ROCm gfx942" in output
    assert "runs       unknown" in output


@pytest.mark.parametrize(
    ("hip", "has_hipcc", "says"),
    [
        ("7.0.1", True, "No problem was found"),
        ("6.4.1", True, "ROCm 7.0 cannot build for torch 2.14.1+rocm, built with 6.4"),
        ("7.0.1", False, "install ROCm 7.0, and export ROCM_HOME"),
    ],
)
def test_doctor_checks_hipcc_and_asks_for_no_cuda(hip, has_hipcc, says, tmp_path):
    site = fakes.fake_torch(tmp_path / "site", "2.14.1+rocm", hip=hip)
    if has_hipcc:
        rocm_home(tmp_path / "rocm")
    environment = clean_environment(PYTHONPATH=site, ROCM_HOME=tmp_path / "rocm")
    doctor = [sys.executable, "-m", "cuda_build_ext", "doctor"]
    output = run(doctor, ok=says.startswith("No"), env=environment)
    assert says in output
    assert f"built with ROCm {hip[:3]}" in output
    assert "CUDA" not in output
    assert "reinstall" not in output


@pytest.mark.parametrize(
    ("cuda", "hip", "position"),
    [(None, None, 0), ("13.0", None, 1), (None, "7.2.1", 2), (None, "6.4.1", None)],
)
def test_a_merged_wheel_gives_each_torch_its_own_build(cuda, hip, position):
    cpu = {"torch": "2.14.1", "torch_cuda": None, "cxx11_abi": True, "stable_abi": None}
    builds = [cpu, cpu | {"torch_cuda": "13.0"}, cpu | {"torch_hip": "7.0"}]
    chosen, why = choose(builds, "2.14.1", cuda, True, hip)
    assert (None if why else chosen) == position
