"""Ask g++ whether tree-shaken text means what the whole text does."""

import os
import pickle
import re
import subprocess
import sysconfig
from pathlib import Path

import programs

from cuda_build_ext._environment import Environment
from cuda_build_ext._fastpath import machine_code, stubs
from cuda_build_ext._fastpath.header_owners import find_directories
from cuda_build_ext._fastpath.tree_shake import (
    TreeShakeResult,
    UnreadableError,
    parser,
    regions,
    syntax,
    tree_shake,
)
from cuda_build_ext._toolchain import compilers

_TRAITS = (
    "trivially_copyable standard_layout polymorphic abstract empty aggregate final destructible "
    "default_constructible copy_constructible move_constructible nothrow_move_constructible "
    "copy_assignable move_assignable trivially_destructible"
).split()
_FACTS = f"""
template <class T, class = void> struct facts_of {{ static constexpr long size = -1, traits = 0; }};
template <class T> struct facts_of<T, std::void_t<decltype(sizeof(T))>> {{
  static constexpr long size = sizeof(T) * 1000 + alignof(T);
  static constexpr long traits = {" | ".join(f"std::is_{t}_v<T> << {n}" for n, t in enumerate(_TRAITS))};
}};
"""
_IN_TORCH = re.compile(r"(?:at|c10|c10d|torch|caffe2|pybind11|ska\w*)::")
# These gather the initialisers of every program in a file.
_OF_THE_FILE = re.compile(r"\.init_array|_GLOBAL__sub_I|.*__static_initialization")


class Differential:
    """Compares programs for one set of the headers in `torch_include`."""

    def __init__(self, torch_include, standard, headers, directory):
        self._directory, system = Path(directory), Path(directory, "system")
        system.mkdir(parents=True)
        self._variables = {**os.environ, "CPLUS_INCLUDE_PATH": str(system), "LC_ALL": "C"}
        compiler = compilers.describe(Environment(self._variables), list, ["g++"], "test", "c++")
        self._owners = find_directories(compiler, None, None, str(torch_include))
        searched = (
            torch_include,
            torch_include / "torch/csrc/api/include",
            sysconfig.get_path("include"),
        )
        self._compiler = [
            "g++",
            f"-std=c++{standard}",
            "-fPIC",
            "-w",
            *(f"-I{f}" for f in searched),
        ]
        self._compiler += ["-fnon-call-exceptions", "--param", "ggc-min-heapsize=1572864"]
        self._includes = programs.includes_of(headers, torch_include)
        self._write("prelude.h", programs.PRELUDE)
        unit = self._output("-E", self._write("headers.cpp", self._includes))
        self.generator = programs.Generator(headers, unit)
        self._indexes = {}
        self.wrong_guesses = 0
        self.unshaken = self.lines = self.classes = 0  # how much has been compared

    def programs_differ(self, chosen):
        """Return how each program's code differs. All are compiled whole in one file, for speed."""
        plain = self._compile_together(chosen)
        found = []
        for program in chosen:
            self.lines += sum(map(bool, program.lines))
            done = self._compile_shaken(program)
            if done.returncode:
                found.append(f"{program.name} doesn't compile: {_errors(done.stderr)}")
                continue
            changed = machine_code.assembly_differences(done.stdout, plain)
            others = re.compile(rf"(?!{program.name})program\d+_")
            found += [
                f"{program.name}: {s}"
                for s in changed
                if not others.search(s) and not _OF_THE_FILE.match(s)
            ]
        return found

    def _compile_shaken(self, program):
        """Compile as a build does: first without the bodies that seem not to be needed."""
        shaken = self._shaken(program, strip_bodies=True)[1]
        done = self._run("-S", self._write("shaken.ii", shaken.unit))
        try:
            stubs.require_bodies(stubs.undefined_in_assembly(done.stdout), shaken.declared_only, "")
        except stubs.WrongGuessError:
            self.wrong_guesses += 1
            return self._run("-S", self._write("shaken.ii", self._shaken(program)[1].unit))
        return done

    def classes_differ(self, program):
        """Return how the classes that survive in a program differ, by layout, completeness and traits."""
        whole, result = self._shaken(program, strip_bodies=True)
        shaken = result.unit
        outline = parser.outline(syntax.mask(shaken), regions.split(shaken, self._owners))
        declared = (
            d
            for d in outline.declarations
            if d.is_class and not d.template_header and not d.qualifiers
        )
        names = {"::".join((*d.scope[1:], d.names[0])) for d in declared}
        laid_out = self._compile_with_layouts(shaken)[1]
        names |= {name for name in laid_out if re.fullmatch(r"[\w:]+", name)}
        names = sorted(filter(_IN_TORCH.match, names))
        facts = _FACTS + "".join(
            f'extern "C" const long fact{n}[] asm("{name.replace("::", "$")}") = '
            f"{{facts_of<{name}>::size, facts_of<{name}>::traits}};\n"
            for n, name in enumerate(names)
        )
        (ours, our_layouts), (plain, layouts) = (
            self._compile_with_layouts(t + facts) for t in (shaken, whole)
        )
        shared = our_layouts.keys() & layouts.keys()  # GCC may spell an instance's name in two ways
        assert len(shared) > 0.9 * len(our_layouts)
        self.classes += len({*names, *filter(_IN_TORCH.match, shared)})
        changed = [f"the layout of {name}" for name in shared if our_layouts[name] != layouts[name]]
        return changed + [
            name.replace("$", "::") for name in machine_code.assembly_differences(ours, plain)
        ]

    def _compile_together(self, chosen):
        """Return the assembly of all the programs, compiled whole.

        Some random expressions are errors that SFINAE can't catch. Their lines are blanked.
        """
        together = self._write("all.cpp", "".join(f'#include "{self._save(p)}"\n' for p in chosen))
        for _ in range(8):
            # From a source with macros, GCC would keep some needless jumps for a debugger.
            done = self._run("-S", self._write("all.ii", self._output("-E", together)))
            if done.returncode == 0:
                return done.stdout
            blamed = set(
                re.findall(r"(program\d+_)\.cpp:(\d+):\d+: +(?:error|required from)", done.stderr)
            )
            assert blamed, done.stderr
            for program in chosen:
                first = program.text(self._includes).count("\n") - len(program.lines)
                for name, line in blamed:
                    if name == program.name:
                        program.lines[int(line) - first] = ""
                self._save(program)
        raise AssertionError(done.stderr)

    def _compile_with_layouts(self, unit):
        dump = self._directory / "classes"
        code = self._output(
            "-S", "-fno-access-control", f"-fdump-lang-class={dump}", self._write("unit.ii", unit)
        )
        layouts = {}
        for kind, name, body in re.findall(
            r"^(Class|Vtable for) (.*)\n((?:.+\n)*)", dump.read_text(), re.MULTILINE
        ):
            # Names are left out, as their spelling may differ.
            sizes = re.findall(r"(?:size|align)=\d+|\d+ entries|\) \d+", body)
            layouts.setdefault(name, set()).add((kind, *sizes))
        return code, layouts

    def _shaken(self, program, strip_bodies=False):
        whole = self._output("-E", self._save(program))
        try:
            result = tree_shake(whole, self._owners, strip_bodies=strip_bodies, memo=self._memo)
        except UnreadableError:
            self.unshaken += 1
            return whole, TreeShakeResult(whole)
        assert len(result.removed_names) > 1000
        return whole, result

    def _memo(self, key, make):
        """Cache the tree shaker's index, as a build does."""
        if repr(key) not in self._indexes:
            self._indexes[repr(key)] = pickle.dumps(make())
        return pickle.loads(self._indexes[repr(key)])

    def _save(self, program):
        self._write(f"system/{program.name}_library.h", program.library)
        return self._write(f"{program.name}.cpp", program.text(self._includes))

    def _write(self, name, text):
        (self._directory / name).write_text(text, encoding="latin-1")
        return self._directory / name

    def _run(self, *arguments):
        argv = [*self._compiler, *arguments, "-o", "-"]
        return subprocess.run(
            argv, env=self._variables, capture_output=True, encoding="latin-1", check=False
        )

    def _output(self, *arguments):
        done = self._run(*arguments)
        assert done.returncode == 0, _errors(done.stderr)
        return done.stdout


def _errors(output):
    return "\n".join(line[:500] for line in output.splitlines() if "error" in line)[:2000]
