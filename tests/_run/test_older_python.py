"""A setup.py that reads its version with `exec` and `locals`, which Python 3.13 changed."""

import sys

import pytest
from installers import conda_create, kept_directory
from projects import run

from cuda_build_ext._run import older_python

# The body of a function, and what it returns in Python 3.12.
BODIES = {
    "exec('a = 1'); return locals()['a']": 1,
    "exec(compile('a = 1', 'version.py', 'exec')); exec('b = a + 1'); return locals()['b']": 2,
    "exec('a = 1', globals(), locals()); return locals()['a']": 1,
    "names = locals(); exec('a = 1'); return names['a']": 1,
    "a = 1; exec('a = 2'); return a, locals()['a']": (1, 1),
    "exec('a = 2'); a = 'a' in locals(); return a": False,
    "a = 3; exec('b = a'); return locals()['b']": 3,
    "names = {}; exec('a = 1', names); return names['a'], 'a' in locals()": (1, False),
    "exec('a: int = 1'); return locals()['__annotations__']": {"a": int},
}


@pytest.mark.parametrize("body", BODIES)
def test_the_functions_behave_as_in_python_3_12(body):
    script = f"def read(): {body}\nresult = read()"
    replaced = older_python.names_for(script)
    assert replaced.keys() == {"exec", "locals"}
    for names in [replaced] if sys.version_info >= (3, 13) else [replaced, {}]:
        exec(script, names)
        assert names["result"] == BODIES[body]


VERSION = "def version():\n    exec(\"__version__ = '1.5'\")\n    return locals()['__version__']\n"


@pytest.mark.slow
def test_under_python_3_13(project, tmp_path, tmp_path_factory):
    def create(directory):
        conda_create(directory, "python=3.13", "pip", "setuptools")

    python = kept_directory("python-3.13", tmp_path_factory, create) / "bin/python"
    under_run = [sys.executable, "-m", "cuda_build_ext", "run", "--", python]
    setup = "import setuptools\nsetuptools.setup(name='demo', version=version(), py_modules=[])\n"
    project.write("setup.py", VERSION + setup)
    assert "KeyError" in run([python, "setup.py", "--version"], ok=False, cwd=project.root)
    assert run([*under_run, "setup.py", "--version"], cwd=project.root).endswith("1.5\n")
    pip = ["-m", "pip", "install", "--no-build-isolation", "--target", tmp_path / "site", "."]
    run([*under_run, *pip], cwd=project.root)
    assert (tmp_path / "site/demo-1.5.dist-info").is_dir()

    # Any other file gets the edit.
    project.write("helper.py", VERSION + "print(version())")
    output = run([*under_run, "helper.py"], ok=False, cwd=project.root)
    assert "write names = {}; exec(code, names); and read names[…]" in output
    edited = VERSION.replace("exec(", "names = {}; exec(").replace('")', '", names)')
    project.write("helper.py", edited.replace("locals()", "names") + "print(version())")
    assert run([python, "helper.py"], cwd=project.root) == "1.5\n"
