"""The tile instructions, and their model: which is held to the processor, if that has tiles."""

import subprocess
import sys

import backends
import pytest

from kernmill._conformance.checks._cpu_code import functions
from kernmill._conformance.runners import simde
from kernmill.targets import TARGETS, toolchain
from kernmill.targets.toolchain import programs
from kernmill.templates.render import environment

pytestmark = pytest.mark.targets
AMX = TARGETS["x86-amx"]
# Each starts with `shapes`, for three tiles of 2 rows of 8 bytes, and `memory`.
FAULTS = {
    "unconfigured": "Tiles::zero<0>();",
    "released": "Tiles::configure(shapes), Tiles::release(), Tiles::load<0>(memory, 8);",
    "no_shape": "Tiles::configure(shapes), Tiles::store<3>(memory, 8);",
    "palette": "shapes.palette = 9, Tiles::configure(shapes);",
    "reserved": "shapes.reserved[5] = 1, Tiles::configure(shapes);",
    "too_high": "shapes.rows[0] = 17, Tiles::configure(shapes);",
    "too_wide": "shapes.bytes[0] = 68, Tiles::configure(shapes);",
    "rows": "shapes.rows[1] = 1, Tiles::configure(shapes), Tiles::dot_bytes<0, 1, 2>();",
    "depth": "shapes.rows[2] = 1, Tiles::configure(shapes), Tiles::dot_bf16<0, 1, 2>();",
    "columns": "shapes.bytes[2] = 4, Tiles::configure(shapes), Tiles::dot_bf16<0, 1, 2>();",
    "after_use": "{ const MatrixUnit<bf16, 32> in_use; } Tiles::zero<0>();",
}
SOUND = {
    "signs": """
        Tiles::configure(shapes), memory[0] = 0xff, memory[16] = 0xfe;
        Tiles::load<1>(memory, 8), Tiles::load<2>(memory + 16, 8);
        Tiles::dot_bytes<0, 1, 2>(), Tiles::store<0>(memory, 8);
        return read<i32>(memory) != -254;""",
    "others_shapes_return": """
        Tiles::configure(shapes);
        { const MatrixUnit<i8, 64> in_use; }
        Tiles::describe(shapes);
        return shapes.palette != 1 || shapes.rows[0] != 2 || shapes.rows[7] != 0;""",
}
CALL = """
import ctypes, sys
from kernmill.targets import host
host.cpu_features()  # Asks for the tiles.
sys.exit(ctypes.CDLL(sys.argv[1])[sys.argv[2]]())
"""


def source(bodies):
    text = environment().get_template("isa/cpu/common.h.j2").render(target=AMX) + "}\n"
    return text + "".join(
        f'extern "C" __attribute__((visibility("default"))) int {name}() {{ {body} return 0; }}\n'
        for name, body in bodies.items()
    )


@pytest.fixture(scope="module", params=["model", "processor"])
def status_of(request, tmp_path_factory):
    start = "TileShapes shapes = {1, 0, {}, {8, 8, 8}, {2, 2, 2}}; u8 memory[32] = {};"
    text, target = source({name: start + body for name, body in (FAULTS | SOUND).items()}), AMX
    if request.param == "model":
        if isinstance(reason := simde.runner(AMX), str):
            pytest.skip(reason)
        text, target = simde.for_avx2(text), TARGETS["x86-avx2"]
    elif AMX.name not in backends.TIERS:
        pytest.skip("this processor has no tiles")
    folder = tmp_path_factory.mktemp("tiles")
    (folder / "tiles.o").write_bytes(toolchain.compile_kernel(text, target))
    programs.zig("ld.lld", "-shared", folder / "tiles.o", "-o", folder / "tiles.so")
    command = sys.executable, "-c", CALL, folder / "tiles.so"
    return lambda name: subprocess.run([*command, name], cwd=folder).returncode


@pytest.mark.parametrize("name", FAULTS)
def test_a_misuse_faults(status_of, name):
    assert status_of(name) < 0


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_use_gives_its_result(status_of, name):
    assert status_of(name) == 0


def test_the_assembly_is_what_clang_makes_of_intels_intrinsics():
    """The model replaces the assembly, so nothing that runs on it would show a swapped operand."""
    ours = source({"both": "Tiles::dot_bytes<0, 1, 2>(), Tiles::dot_bf16<3, 4, 5>();"})
    theirs = """
        #include <immintrin.h>
        __attribute__((target("amx-int8,amx-bf16"))) void both() {
          _tile_dpbsud(0, 1, 2), _tile_dpbf16ps(3, 4, 5);
        }"""

    def products(text):
        code = (i for part in functions(toolchain.compile_kernel(text, AMX)) for i in part.code)
        return [(i.mnemonic, i.operands) for i in code if i.mnemonic.startswith("tdp")]

    assert len(products(ours)) == 2 and products(ours) == products(theirs)
