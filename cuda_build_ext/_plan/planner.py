"""Make the compile and link commands of one extension."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from .._binary.build_record import BuildRecord
from .._environment import Environment
from .._errors import BuildError
from .._log import Reporter
from .._request import ExtensionSpec, is_cuda_source, rpath_flags
from .._toolchain.architecture_flags import ARCH_OPTIONS, as_lto
from .._toolchain.architectures import Arch, Architectures, canonical
from .._toolchain.compiler_choice import user_nvcc_options
from .._toolchain.compilers import Compiler
from .._toolchain.flags import (
    Option,
    is_relocatable,
    nvcc_would_mangle,
    parse_nvcc_args,
    to_arguments,
    uses_device_lto,
)
from .._toolchain.toolkits import Toolkit
from .._toolchain.torch_install import Framework
from .commands import CompileCommand, ExtensionPlan, LinkCommand
from .project_flags import (
    for_source,
    local_flags,
    local_path,
    stable_abi_floor,
    with_default_standard,
    with_standard,
)

# Naming these would break the compiler's own #include_next.
_DEFAULT_INCLUDE_DIRS = ("/usr/include",)
_LTO_OPTIONS = ("-dlto", "--dlink-time-opt")
# GCC and nvcc each pass all options on in one string, even those from a response file, and Linux
# limits such a string to 128 KiB.
_MAX_OPTION_BYTES = 120 * 1024


@dataclass(frozen=True)
class Libraries:
    """Where an extension's libraries were found, beyond the toolkit and the framework."""

    include_dirs: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    run_paths: tuple[str, ...] = ()
    # The file name of each library that `-lNAME` would miss, such as libcudnn.so.9.
    versioned: Mapping[str, str] = field(default_factory=dict)
    # The file of each library that was named with its directory.
    by_path: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Choices:
    """The toolkit, compilers, architectures and libraries that were chosen for one extension."""

    cxx: Compiler
    cc: Compiler | None  # for the C sources of an extension that doesn't use the framework
    toolkit: Toolkit | None
    host: Compiler | None  # nvcc's host compiler
    architectures: Mapping[str, Architectures]  # by CUDA source
    libraries: Libraries


@dataclass(frozen=True)
class Planner:
    """Turns an extension's spec and choices into commands. It runs nothing and reads no file."""

    root: str
    spec: ExtensionSpec
    choices: Choices
    framework: Framework | None
    environment: Environment
    reporter: Reporter
    isolated_root: str | None = None  # the installer's temporary environment
    raises_standard: bool = True

    def plan(self) -> ExtensionPlan:
        """Return a compile command for each source, and the link command."""
        sources = {local_path(source, self.root): source for source in self.spec.sources}
        compiles = [self._compile_with_fallback(local, given) for local, given in sources.items()]
        for command in compiles:
            _check_length(command)
        archs: list[Arch] = []
        for chosen in self.choices.architectures.values():
            archs += chosen.archs
        return ExtensionPlan(
            name=self.spec.name,
            output=self.spec.output,
            compiles=tuple(compiles),
            link=self._link(),
            toolkit=self.choices.toolkit,
            archs=canonical(archs),
            optional=self.spec.optional,
            record=self._record(),
            is_module=self.spec.is_module,
            architectures={
                local_path(source, self.root): chosen
                for source, chosen in self.choices.architectures.items()
            },
        )

    def _record(self) -> BuildRecord | None:
        """Return the record of what the binary is built for, if it uses torch."""
        spec, torch, toolkit = self.spec, self.framework, self.choices.toolkit
        if torch is None or torch.name != "torch":
            return None
        cxx_flags, nvcc_flags = [*spec.macros, *spec.cxx_flags], [*spec.macros, *spec.nvcc_flags]
        floor = stable_abi_floor(spec.sources, cxx_flags, nvcc_flags, torch)
        return BuildRecord(
            torch=torch.version,
            torch_cuda=str(torch.cuda) if toolkit and torch.cuda else None,
            toolkit=str(toolkit.release) if toolkit else None,
            cxx11_abi=torch.has_cxx11_abi,
            stable_abi=str(floor) if floor else None,
        )

    def _local(self, paths: Iterable[str]) -> tuple[str, ...]:
        """Make the paths inside the project relative, and drop duplicates."""
        return tuple(dict.fromkeys(local_path(path, self.root) for path in paths))

    def _compile_with_fallback(self, source: str, as_given: str) -> CompileCommand:
        """Make the command for one source, with a second one if its C++ standard is raised."""
        planner = replace(self, spec=for_source(self.spec, as_given))
        command = planner._compile(source, as_given)
        fallback = replace(planner, raises_standard=False)._compile(source, as_given)
        if fallback == command:
            return command
        if fallback.toolkit is None:
            # torch's headers may refuse the standard with #error, after which GCC would go on.
            fallback = replace(fallback, flags=(*fallback.flags, "-Wfatal-errors"))
        return replace(command, at_own_standard=fallback)

    def _compile(self, source: str, as_given: str) -> CompileCommand:
        """Make the command for one source. `as_given` is its path as the spec has it."""
        if is_cuda_source(source):
            return self._compile_cuda(source, self.choices.architectures[as_given])
        return self._compile_host(source)

    def _compile_host(self, source: str) -> CompileCommand:
        """Make the command for a C or C++ source."""
        spec = self.spec
        user_flags: tuple[str, ...] = ()
        if source.endswith(".c") and self.choices.cc:
            compiler = self.choices.cc
            project_flags = list(spec.cxx_flags)
        else:
            compiler = self.choices.cxx
            project_flags = self._with_standard(list(spec.cxx_flags))
            user_flags = self.environment.arguments("CXXFLAGS")
        includes, system_includes = self._include_flags()
        flags = list(compiler.flags)
        if spec.system_includes:
            # conda's CFLAGS name its own directory with -isystem, and it may hold another pybind11.
            flags += system_includes
        flags += [*spec.base_flags, *user_flags, *spec.macros, *includes]
        if not spec.system_includes:
            flags += system_includes
        flags += [*project_flags, *self._late_macros()]
        flags += self._prefix_map(flags)
        return CompileCommand(
            source,
            tuple(local_flags(flags, self.root)),
            compiler,
            depends=self._local(spec.depends),
            directory=self.root,
        )

    def _compile_cuda(self, source: str, architectures: Architectures) -> CompileCommand:
        """Make nvcc's command, setting aside the flags that nvcc would mangle."""
        assert self.choices.host
        project_options, verbatim = [], []
        # A project may mean commas and backslashes in its nvcc flags as nvcc's own syntax, so those
        # stay. It can't mean a `$` to be expanded, so such a flag goes around nvcc.
        for option in parse_nvcc_args(self.spec.nvcc_flags):
            if _shell_would_expand(option):
                verbatim.append(option.name + option.value)
            else:
                project_options.append(option)
        leading = []
        for macro in self.spec.macros:
            if _is_mangled_macro(macro):
                verbatim.append(macro)
            else:
                leading.append(macro)
        includes, system_includes = self._include_flags()
        includes += system_includes
        prefix_map = self._prefix_map([*includes, *self.spec.nvcc_flags])
        if any(map(nvcc_would_mangle, includes + prefix_map)):
            verbatim += includes + prefix_map  # all of them, so that they stay in order
        else:
            leading += includes + [f"-Xcompiler={flag}" for flag in prefix_map]
        arch_flags = architectures.flags
        without_lto = [each for each in project_options if each.name not in _LTO_OPTIONS]
        has_gencode = any(option.name == "-gencode" for option in parse_nvcc_args(arch_flags))
        if has_gencode and without_lto != project_options:  # nvcc refuses the two together
            project_options, arch_flags = without_lto, as_lto(arch_flags)
        return CompileCommand(
            source,
            self._nvcc_flags(leading, project_options, arch_flags),
            self.choices.host,
            self.choices.toolkit,
            verbatim_flags=tuple(local_flags(verbatim, self.root)),
            architecture_count=len(architectures.archs),
            depends=self._local(self.spec.depends),
            directory=self.root,
        )

    def _nvcc_flags(
        self, leading: Iterable[str], project_options: Iterable[Option], arch_flags: Iterable[str]
    ) -> tuple[str, ...]:
        """Put the user's, the framework's and the project's flags in order, with one `-ccbin`."""
        assert self.choices.host
        before, after = user_nvcc_options(self.environment)
        flags = [*to_arguments(before), *leading]
        if self.framework:  # before the project's flags, so that its -U can undo them
            flags += self.framework.nvcc_flags
        flags += [
            "-Xcompiler=-fPIC",
            *to_arguments(option for option in project_options if option.name not in ARCH_OPTIONS),
            *self._late_macros(),
            *arch_flags,
            *to_arguments(after),
        ]
        options: list[Option] = []
        for option in parse_nvcc_args(self._with_standard(local_flags(flags, self.root))):
            if option.name == "-std":  # nvcc warns about a second -std, and takes the last
                options = [earlier for earlier in options if earlier.name != "-std"]
            if option.name != "-ccbin":
                options.append(option)
        return (*to_arguments(options), "-ccbin", self.choices.host.path)

    def _with_standard(self, flags: list[str]) -> list[str]:
        """Make these flags name a C++ standard, if the extension uses the framework."""
        if self.framework is None:
            return flags
        if self.raises_standard:
            return with_standard(flags, self.framework, self.reporter)
        return with_default_standard(flags, self.framework)

    def _late_macros(self) -> tuple[str, ...]:
        """Return the macros that come after the project's flags, and so override them."""
        defines = self.framework.defines if self.framework else ()
        return (*self.spec.late_macros, *defines)

    def _prefix_map(self, flags: Iterable[str]) -> list[str]:
        """Keep an isolated build's directory out of `__FILE__`, as it differs each time."""
        root = self.isolated_root
        is_used = root and any(f"{root}/" in flag for flag in flags)
        return [f"-fmacro-prefix-map={root}/=/build-env/"] if is_used else []

    def _include_flags(self) -> tuple[list[str], list[str]]:
        """Return the `-I` flags, and the `-isystem` flags."""
        spec, framework, toolkit = self.spec, self.framework, self.choices.toolkit
        installed = list(framework.include_dirs) if framework else []
        system: list[str] = []
        if toolkit:
            installed += toolkit.include_dirs
            # torch's builder reads these variables too.
            extra = self.environment.get("CUDA_INC_PATH")
            if extra:
                installed.append(extra)
            installed += self._cudnn_directories("include")
            system += toolkit.system_include_dirs
            if framework:
                system += framework.cuda_include_dirs
            system += self.choices.libraries.include_dirs
            system = [directory for directory in system if directory not in toolkit.include_dirs]
        if spec.system_includes:
            # nvcc names its own directory with -I. GCC ignores that once -isystem names it too.
            system = installed + system
            installed = []
        ordinary = self._local([*spec.include_dirs, *_without_default(installed)])
        system_flags = []
        for directory in self._local(_without_default([*system, *spec.system_include_dirs])):
            system_flags += ["-isystem", directory]
        return [f"-I{directory}" for directory in ordinary], system_flags

    def _cudnn_directories(self, *names: str) -> list[str]:
        """Return these subdirectories of `CUDNN_HOME` or `CUDNN_PATH`, if either is set."""
        cudnn = self.environment.get("CUDNN_HOME") or self.environment.get("CUDNN_PATH")
        return [f"{cudnn}/{name}" for name in names] if cudnn else []

    def _library_dir_flags(self) -> list[str]:
        """Return the `-L` flags."""
        framework, toolkit = self.framework, self.choices.toolkit
        directories = list(self.spec.library_dirs)
        if framework:
            directories += framework.library_dirs
        if toolkit:
            directories += [*toolkit.library_dirs, *self._cudnn_directories("lib64", "lib")]
        if toolkit and framework:
            directories += framework.cuda_library_dirs
        directories += self.choices.libraries.library_dirs
        return [f"-L{directory}" for directory in self._local(directories)]

    def _link(self) -> LinkCommand:
        """Make the link command, adding the CUDA runtime where the sources need it."""
        spec, choices = self.spec, self.choices
        device_link_flags = self._device_link_flags()
        libraries = list(spec.libraries)
        if spec.has_cuda_sources and not any(name.startswith("cudart") for name in libraries):
            libraries.append("cudart")
        if device_link_flags is not None:
            libraries.append("cudadevrt")
        versioned = {f"-l{name}": f"-l:{so}" for name, so in choices.libraries.versioned.items()}
        flags = [*self._library_arguments(libraries), *spec.link_flags]
        flags = [versioned.get(flag, flag) for flag in flags]

        is_c = spec.language != "c++" and all(source.endswith(".c") for source in spec.sources)
        linker = choices.cc if choices.cc and is_c else choices.cxx
        leading_flags = [*linker.flags, *spec.base_link_flags]
        if linker is choices.cxx:
            # Flags such as -fopenmp and -fsanitize also choose libraries, so the link needs them.
            leading_flags += local_flags(self.environment.arguments("CXXFLAGS"), self.root)
        return LinkCommand(
            linker,
            leading_flags=tuple(leading_flags),
            trailing_flags=(
                *self._local(spec.extra_objects),
                *self._library_dir_flags(),
                *local_flags(flags, self.root),
                *rpath_flags(choices.libraries.run_paths),
            ),
            device_link_flags=device_link_flags,
        )

    def _library_arguments(self, names: Iterable[str]) -> list[str]:
        """Name libraries to the linker. As in setuptools, a missing `directory/name` is skipped."""
        arguments = []
        for name in names:
            file = self.choices.libraries.by_path.get(name)
            if not os.path.dirname(name):
                arguments.append(f"-l{name}")
            elif file:
                arguments.append(local_path(file, self.root))
            else:
                self.reporter.warn(
                    f"{self.spec.name}: skipping the library {name}, which has no file"
                )
        return arguments

    def _device_link_flags(self) -> tuple[str, ...] | None:
        """Return nvcc's flags for linking relocatable device code, or None if there is none."""
        spec = self.spec
        own_flags = [flags for source, flags in spec.source_flags if is_cuda_source(source)]
        compile_options = [parse_nvcc_args(flags) for flags in (spec.nvcc_flags, *own_flags)]
        is_needed = spec.device_link_flags is not None or any(map(is_relocatable, compile_options))
        if not (spec.has_cuda_sources and is_needed):
            return None
        given = spec.device_link_flags or ()
        options = [option for option in parse_nvcc_args(given) if option.name != "-dlink"]
        if any(map(uses_device_lto, compile_options)) and "-dlto" not in given:
            options += parse_nvcc_args(["-dlto"])
        arch_options = []
        for chosen in self.choices.architectures.values():
            arch_options += parse_nvcc_args(chosen.flags)
        arch_flags = to_arguments(dict.fromkeys(arch_options))
        flags = self._nvcc_flags(["-dlink", *self._library_dir_flags()], options, arch_flags)
        # A device link makes machine code from what was compiled to LTO's intermediate form.
        return tuple(
            re.sub(r"\blto_(?=\d)", "sm_", flag) if "code=" in flag else flag for flag in flags
        )


def _check_length(command: CompileCommand) -> None:
    """Raise if the command has more options than a compiler can pass on to its tools."""
    # Each is passed on with two quotes and a blank.
    length = sum(len(flag) + 3 for flag in (*command.flags, *command.verbatim_flags))
    if length > _MAX_OPTION_BYTES:
        raise BuildError(
            f"{command.source} has more options than GCC and nvcc take: at most 120 KiB",
            fix="use fewer or shorter include directories, and move defines into a header",
        )


def _without_default(directories: Iterable[str]) -> list[str]:
    return [
        directory
        for directory in directories
        if os.path.normpath(directory) not in _DEFAULT_INCLUDE_DIRS
    ]


def _is_mangled_macro(flag: str) -> bool:
    """Return whether nvcc would change this `-D`. Paired quotes are all that it leaves intact."""
    return nvcc_would_mangle(re.sub(r'"([^"]*)"', r"\1", flag))


def _shell_would_expand(option: Option) -> bool:
    """Return whether the shell that nvcc starts would expand something in this option."""
    if option.name == "-D":
        return re.search(r"(?<!\\)[$`]", option.value) is not None
    return option.name in ("-I", "-isystem") and re.search(r"[$`'\"]", option.value) is not None
