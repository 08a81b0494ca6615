"""x86-64 processors, the better ones first."""

from kernmill.targets.target import Target

_X86_V3 = ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "popcnt", "sse4_2", "ssse3")
_X86_V4 = (*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_AMX = ("amx_tile", "amx_bf16", "amx_int8")

TARGETS = (
    Target(
        "x86-amx",
        "cpu",
        arch="cooperlake",  # Tiles are in assembly. A later name would bring other extensions too.
        isa="avx512",
        weight_layout="panel16.v1",
        features=("x86_64", *_X86_V4, "avx512_vnni", "avx512_bf16", *_AMX),
        lanes=16,
        vector_registers=32,
        dot_products=("i8", "bf16"),
        matrix_products=("i8", "bf16"),
    ),
    Target(
        "x86-avx512",
        "cpu",
        arch="cooperlake",  # The first with exactly these extensions.
        isa="avx512",
        weight_layout="panel16.v1",
        features=("x86_64", *_X86_V4, "avx512_vnni", "avx512_bf16"),
        lanes=16,
        vector_registers=32,
        dot_products=("i8", "bf16"),
    ),
    Target(
        "x86-avx512vnni",
        "cpu",
        arch="cascadelake",
        isa="avx512",
        weight_layout="panel16.v1",
        features=("x86_64", *_X86_V4, "avx512_vnni"),
        lanes=16,
        vector_registers=32,
        dot_products=("i8",),
    ),
    Target(
        "x86-avx512f",
        "cpu",
        arch="skylake-avx512",
        isa="avx512",
        weight_layout="panel16.v1",
        features=("x86_64", *_X86_V4),
        lanes=16,
        vector_registers=32,
    ),
    Target(
        "x86-avx2",
        "cpu",
        arch="x86-64-v3",
        isa="avx2",
        weight_layout="panel16.v1",
        features=("x86_64", *_X86_V3),
        lanes=8,
        vector_registers=16,
    ),
    Target(
        "x86-generic",
        "cpu",
        arch="x86-64",
        isa="generic",
        weight_layout="panel16.v1",
        features=("x86_64",),
        lanes=8,
        vector_registers=8,
    ),
)
