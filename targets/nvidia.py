"""NVIDIA GPUs."""

from kernmill.targets.target import Target

TARGETS = (
    Target(
        "cuda-sm90",
        "cuda",
        arch="sm_90a",
        isa="cuda",
        weight_layout="mma16.v1",
        features=("sm_90",),
        processors=132,
        shared_bytes=227 * 1024,
    ),
)
