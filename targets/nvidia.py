"""NVIDIA GPUs. Each has mma.sync for f16, bf16 and int8, dense and 2:4."""

from kernmill.targets.target import Target

_ADA = ("fp8_conversions", "fp8_mma")
_SINCE_HOPPER = ("fp8_conversions", "pdl", "bulk_prefetch")
_SMALLER_CARDS = {"sm_90a": (114, 78)}  # H100 PCIe and H20


def _chip(arch: str, processors: int, shared_kib: int, *instructions: str) -> Target:
    """Code for an `arch` that ends in "a" runs on no other chip."""
    capability = arch.removesuffix("a")
    return Target(
        f"cuda-{capability.replace('_', '')}",
        "cuda",
        arch=arch,
        isa="cuda",
        weight_layout="mma16.v1",
        features=(capability,),
        processors=processors,
        smaller_cards=_SMALLER_CARDS.get(arch, ()),
        shared_bytes=shared_kib * 1024,
        instructions=instructions,
    )


# The newest first, since a card takes the first that it can run. The count of SMs is that of the
# card named, for which tiles are chosen. Grids follow the count that a call really has.
TARGETS = (
    _chip("sm_121a", 48, 99, *_SINCE_HOPPER, "fp8_mma", "fp4_mma"),  # GB10
    _chip("sm_120a", 170, 99, *_SINCE_HOPPER, "fp8_mma", "fp4_mma"),  # RTX 5090
    _chip("sm_110", 20, 227, *_SINCE_HOPPER),  # Jetson Thor
    _chip("sm_103", 148, 227, *_SINCE_HOPPER),  # B300
    _chip("sm_100", 148, 227, *_SINCE_HOPPER),  # B200
    _chip("sm_90a", 132, 227, *_SINCE_HOPPER, "fp8_mma", "wgmma"),  # H100 SXM
    _chip("sm_89", 128, 99, *_ADA),  # RTX 4090
    _chip("sm_87", 16, 163),  # Jetson AGX Orin
    _chip("sm_86", 84, 99),  # A40
    _chip("sm_80", 108, 163),  # A100
)
