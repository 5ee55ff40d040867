"""Reading Windows' libraries. tests/platforms/test_windows.py reads those of real linkers."""

import struct
import zipfile

import fakes
import pytest
from fuzzing import fuzz, survives
from hypothesis import given
from hypothesis import strategies as st

from cuda_build_ext import BuildError
from cuda_build_ext._backend.wheel_files import replace_header_lines
from cuda_build_ext._binary import empty_module, verdict
from cuda_build_ext._binary.artifact import Library, find_artifact
from cuda_build_ext._binary.build_record import unstable_symbols
from cuda_build_ext._binary.loader import Loader
from cuda_build_ext._binary.pe import Pe
from cuda_build_ext._binary.windows_loader import dll_problem
from cuda_build_ext._environment import Environment
from cuda_build_ext._errors import for_command_prompt
from cuda_build_ext._toolchain.torch_install import Framework

LIBRARY_CONSTRUCTOR = "??0Library@torch@@QEAA@W4Kind@01@@Z"


def dll(imports=None, exports=()):
    """Return a library with one section, which is at 0x200 both in the file and in memory."""
    section = bytearray(8)

    def add(data):
        section.extend(data)
        return 0x200 + len(section) - len(data)

    def table(layout, rows):
        packed = b"".join(struct.pack(layout, *row) for row in rows)
        return add(packed + bytes(struct.calcsize(layout)))

    libraries = []
    for library, names in (imports or {}).items():
        lookups = table("<Q", [(add(f"\0\0{name}\0".encode()),) for name in names])
        libraries.append((lookups, add(f"{library}\0".encode()), lookups))
    names = table("<I", [(add(f"{name}\0".encode()),) for name in exports])
    tables = add(struct.pack("<24xI4xI4x", len(exports), names)), table("<I8xII", libraries)
    header = struct.pack(
        "<2s58xI4sHH12xH2xH110xI4xI116x", b"MZ", 64, b"PE", 0x8664, 1, 240, 0x20B, *tables
    )
    header += struct.pack("<8sIIII", b".rdata", len(section), 0x200, len(section), 0x200)
    return header.ljust(0x200, b"\0") + bytes(section)


OPERATORS = dll({"torch_cpu.dll": ["aoti_torch_dim", LIBRARY_CONSTRUCTOR], "user32.dll": ["Beep"]})


def test_a_library_of_operators_wants_a_module_and_leaves_the_stable_abi(tmp_path):
    (tmp_path / "_C.pyd").write_bytes(OPERATORS)
    symbols = empty_module.dynamic_symbols(tmp_path / "_C.pyd")
    assert empty_module.is_wanted_by(symbols)
    assert not empty_module.is_wanted_by([*symbols, "PyInit__C"])
    assert unstable_symbols(Pe(OPERATORS)) == [LIBRARY_CONSTRUCTOR]


def test_on_linux_a_library_for_windows_is_read_and_does_not_load(tmp_path):
    wheel, library = tmp_path / "demo-1-cp311-abi3-win_amd64.whl", tmp_path / "_C.pyd"
    library.write_bytes(OPERATORS)
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write(library, "demo/_C.pyd")
    for path, says in ((wheel, "is for cp311-abi3-win_amd64"), (library, "is for Windows")):
        artifact = find_artifact(str(path))
        assert [each.uses_torch for each in artifact.libraries.values()] == [True]
        (problem,) = verdict.load_problems(artifact, fakes.torch(), Loader(Environment({}), None))
        assert says in problem.summary


@pytest.mark.parametrize(
    ("imports", "says"),
    [
        ({"c10.dll": ["present"], "python3.dll": ["any"], "mine.dll": [], "other.dll": []}, None),
        ({"c10.dll": ["present", "absent"]}, "needs absent, which this torch's c10.dll lacks"),
        ({"c10_cuda.dll": []}, "needs c10_cuda.dll, which this torch lacks"),
        ({"python38.dll": []}, "is for another Python"),
        ({"cudart64_11.dll": []}, "needs cudart64_11.dll"),
    ],
)
def test_what_stops_a_library_from_loading(imports, says, tmp_path):
    (tmp_path / "c10.dll").write_bytes(dll(exports=["present"]))
    torch = Framework("torch", "2.14.1", "", None, 20, library_dirs=(str(tmp_path),))
    problem = dll_problem("_C.pyd", imports, {"mine.dll"}, torch, Environment({}))
    assert says in problem.summary if says else problem is None


@fuzz
@given(st.dictionaries(st.integers(60, len(OPERATORS) - 1), st.integers(0, 255), max_size=30))
def test_damage_gives_only_our_error(changes):
    data = bytes(changes.get(offset, byte) for offset, byte in enumerate(OPERATORS))
    with survives(BuildError):
        file = Pe(data)
        assert len(Library(file).needed) + len(file.exports()) < len(data)


@pytest.mark.parametrize(
    ("fix", "respelled"),
    [
        ("unset CUDA_HOME; pip install x", 'set "CUDA_HOME=" & pip install x'),
        ("unset AB CD", 'set "AB=" & set "CD="'),
        ("unset AB, or export AB=C:\\a (x86)\\b", 'set "AB=", or set "AB=C:\\a (x86)\\b"'),
        ("export MAX_JOBS=1, or wait", 'set "MAX_JOBS=1", or wait'),
    ],
)
def test_advice_is_respelled_for_windows(fix, respelled):
    assert for_command_prompt(fix) == respelled


def test_a_pin_is_replaced_in_metadata_with_windows_line_ends():
    metadata = b"Requires-Dist: torch\r\n\r\nRequires-Dist: torch\r\n"
    replaced = replace_header_lines(metadata, {"Requires-Dist: torch": "Requires-Dist: other"})
    assert replaced == b"Requires-Dist: other\n\nRequires-Dist: torch\n"
