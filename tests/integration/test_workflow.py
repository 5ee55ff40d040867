"""The workflow that `init` writes. conda-forge's sysroot stands in for the manylinux container."""

import os
import re
import shutil
import sys

import pytest
import yaml
from installers import conda_create, install_toolkit, kept_folder
from projects import clean_environment, run

TOOL = [sys.executable, "-m", "cuda_build_ext"]


def run_steps(job, checkout, scratch, variables):
    """Run a job's named shell steps as GitHub does, with `scratch` in place of /tmp."""
    added_to_path = scratch / "github-path"
    added_to_path.write_text("")
    for step in job["steps"]:
        if "run" in step and "name" in step:
            path = os.pathsep.join([*added_to_path.read_text().split(), variables["PATH"]])
            script = step["run"].replace("/tmp/", f"{scratch}/")
            env = clean_environment(**{**variables, "PATH": path}, GITHUB_PATH=added_to_path)
            run(["bash", "-e", "-c", script], cwd=checkout, env=env)


@pytest.mark.matrix
@pytest.mark.needs("conda")
def test_its_steps_make_a_release_for_glibc_2_28(tmp_path, tmp_path_factory):
    project = tmp_path / "demo"
    run([*TOOL, "init", "--vendor", project])
    jobs = yaml.safe_load((project / ".github/workflows/wheels.yml").read_text())["jobs"]
    matrix = jobs["wheel"]["strategy"]["matrix"]
    (python,) = matrix["python"]
    packages = f"python={python}", "gxx=13", "sysroot_linux-64=2.28"
    image = kept_folder("glibc-2.28", tmp_path_factory, lambda to: conda_create(to, *packages))
    path = f"{image}/bin{os.pathsep}{os.defpath}"
    (separate := tmp_path / "separate").mkdir()

    for build in matrix["build"]:
        scratch = tmp_path / build["torch"]
        checkout = shutil.copytree(project, scratch / "checkout")
        variables = {
            "PATH": path,
            "PYTHONPATH": None,
            "PYTHON": f"python{python}",
            "TORCH": build["torch"],
            "CUDA_BUILD_EXT_CACHE_DIR": scratch / "cache",
            "CUDA_BUILD_EXT_SYSTEM_TOOLKITS": "0",
        }
        if build["cuda"].startswith("12."):
            variables["CUDA_HOME"] = install_toolkit(build["cuda"], tmp_path_factory)
        run_steps(jobs["wheel"], checkout, scratch, variables)
        shutil.copytree(checkout / "separate", separate, dirs_exist_ok=True)
        shutil.rmtree(scratch / "venv")  # several GB

    run([image / "bin/python", "-m", "venv", tmp_path / "venv"])
    shutil.copytree(separate, project / "separate")
    variables = {"PATH": f"{tmp_path}/venv/bin{os.pathsep}{os.defpath}", "PYTHONPATH": None}
    run_steps(jobs["merge"], project, tmp_path, variables)

    wheel, sdist = sorted(path.name for path in project.glob("dist/*"))
    assert sdist == "demo-0.1.0.tar.gz" and wheel.startswith("demo-0.1.0-cp310-abi3-manylinux")
    assert min(map(int, re.findall(r"manylinux_2_(\d+)", wheel))) <= 28
    checked = run(["sha256sum", "--check", "SHA256SUMS"], cwd=project / "separate")
    assert checked.count(": OK") == len(matrix["build"])
