"""AMD GPUs: CDNA, with 64 lanes and MFMA, and RDNA, with 32 lanes and WMMA."""

from kernmill.targets.target import Target

_FP8 = ("fp8_mma", "fp8_conversions")


def _chip(name: str, processors: int, shared_kib: int, *instructions: str) -> Target:
    return Target(
        f"hip-{name}",
        "hip",
        arch=name,
        isa="hip",
        weight_layout="mma16.v1",
        features=(name,),
        processors=processors,
        shared_bytes=shared_kib * 1024,
        warp=64 if "mfma" in instructions else 32,
        instructions=instructions,
    )


TARGETS = (
    _chip("gfx90a", 104, 64, "mfma", "mfma_flushes_subnormals", "clock_of_25_mhz"),
    _chip("gfx942", 304, 64, "mfma", "mfma_32_bytes", "fp8_mma", "fnuz"),
    _chip("gfx950", 256, 160, "mfma", "mfma_32_bytes", *_FP8),
    _chip("gfx1100", 96, 64, "wmma", "wmma_whole_rows"),
    _chip("gfx1101", 60, 64, "wmma", "wmma_whole_rows"),
    _chip("gfx1103", 12, 64, "wmma", "wmma_whole_rows"),
    _chip("gfx1150", 16, 64, "wmma", "wmma_whole_rows"),
    _chip("gfx1151", 40, 64, "wmma", "wmma_whole_rows"),
    _chip("gfx1200", 32, 64, "wmma", *_FP8),
    _chip("gfx1201", 64, 64, "wmma", *_FP8),
)
