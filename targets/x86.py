"""x86-64 processors, the better ones first."""

from kernmill.targets.target import Target

_V3 = ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "popcnt", "sse4_2", "ssse3")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_DOTS = {"avx512_vnni": "i8", "avx_vnni": "i8", "avx512_bf16": "bf16"}
_AMX = ("amx_tile", "amx_bf16", "amx_int8")
_VECTORS = {"avx512": (16, 32), "avx2": (8, 16), "generic": (8, 8)}  # Lanes and registers.


def _tier(name: str, arch: str, isa: str, *features: str) -> Target:
    lanes, registers = _VECTORS[isa]
    dot_products = tuple(dtype for feature, dtype in _DOTS.items() if feature in features)
    return Target(
        f"x86-{name}",
        "cpu",
        arch=arch,
        isa=isa,
        weight_layout="panel16.v1",
        features=("x86_64", *features),
        lanes=lanes,
        vector_registers=registers,
        dot_products=dot_products,
        matrix_products=dot_products if "amx_tile" in features else (),
    )


# Cooper Lake is the first with exactly these extensions. A later name would bring others too, so
# AMX's tiles are in assembly.
TARGETS = (
    _tier("amx", "cooperlake", "avx512", *_V4, "avx512_vnni", "avx512_bf16", *_AMX),
    _tier("avx512", "cooperlake", "avx512", *_V4, "avx512_vnni", "avx512_bf16"),
    _tier("avx512vnni", "cascadelake", "avx512", *_V4, "avx512_vnni"),
    _tier("avx512f", "skylake-avx512", "avx512", *_V4),
    _tier("avxvnni", "x86-64-v3", "avx2", *_V3, "avx_vnni"),
    _tier("avx2", "x86-64-v3", "avx2", *_V3),
    _tier("generic", "x86-64", "generic"),
)
