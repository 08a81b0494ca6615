"""Weights of every encoding, whose arrays are random."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from kernmill.runtime.call import arrays
from kernmill.runtime.dtypes import DTYPES, Part, WeightType
from kernmill.runtime.weight import Weight, assemble
from kernmill.runtime.weights import layouts
from kernmill.runtime.weights.formats import FORMATS

# Each way of decoding: the fields of a `WeightType`, but for its shape.
ENCODINGS: dict[str, dict[str, Any]] = {
    "int2": {"format": "int2", "group": 64, "symmetric": False, "scale": "f16"},
    "int2_fine": {"format": "int2", "group": 16, "symmetric": False, "scale": "f16"},
    "int3": {"format": "int3", "group": 32, "symmetric": False, "scale": "f16"},
    "awq": {"format": "int4", "group": 128, "symmetric": False, "scale": "f16"},
    "act_order": {"format": "int4", "group": 32, "scale": "f16", "permuted": True},
    "act_order_shard": {"format": "int4", "group": 16, "permuted": True, "padded_k": 784},
    "w4a8": {"format": "int4", "group": 32, "inputs": "token"},
    "gptq8": {"format": "int8", "group": 64, "symmetric": False, "scale": "f16", "zero_bias": 1},
    "w8": {"format": "int8", "scale": "f32"},
    "block_fp8": {"format": "fp8", "group": 128, "scale": "f32"},
    "q4_0": {"format": "int4", "group": 32, "scale": "f16"},
    "q8_0": {"format": "int8", "group": 32, "scale": "f16"},
    **{name: {"format": name} for name, spec in FORMATS.items() if spec.group},
    **{
        f"sparse_{name}": {"format": name, "sparse": True, "scale": "f32"}
        for name in ("f16", "bf16", "int8", "fp8")
    },
}


def random_weight(shape: Sequence[int], encoding: str, **changes: Any) -> Weight:
    """`encoding` is a key of ENCODINGS. The values are about as large as K ** -0.5."""
    kind = WeightType(shape=tuple(shape), **ENCODINGS[encoding] | changes)
    rng = np.random.default_rng(int(torch.randint(1 << 30, ())))
    experts, (n, k) = int(np.prod(shape[:-2])), shape[-2:]
    element, typical = kind.element, 2.0  # Of the size of the elements that are drawn.
    if element.is_integer or element.table:
        typical = element.largest / 3 if element.table else 2 ** (kind.bits - 2)
    size = k**-0.5 / typical

    def entries(part: Part) -> Any:
        count = experts, n, kind.entries(part)
        if part.name == "codes" and element.dtype and not element.table:
            floats = rng.normal(0, 2, count).astype(element.numpy)
            return floats.view(f"u{floats.itemsize}")
        if part.name in ("codes", "zeros"):
            top = min(256, 2**kind.bits + (part.name == "zeros"))
            return rng.integers(0, top, count, np.uint8)
        if part.name == "positions":
            return rng.choice(np.array([0x4, 0x8, 0xC, 0x9, 0xD, 0xE], np.uint8), count)
        if part.dtype in ("i8", "u8"):
            return rng.integers(*((-32, 32) if part.dtype == "i8" else (0, 64)), count) >> 2 * (
                part.bits == 4
            )
        if part.dtype == "fp8":
            return rng.uniform(0, 448, count).astype(ml_dtypes.float8_e4m3fn)
        if kind.spec.power_of_two:
            return 2.0 ** (rng.integers(-1, 2, count) + round(np.log2(size)))
        scales = rng.uniform(0.5, 1.5, count) * size
        if part.name == "row_scales":
            return np.where(rng.random(count) < 0.5, scales / 256, -256 / scales)
        factors = {
            "super_scales": 1 / 32,
            "super_mins": 2**kind.bits / 64,
            "mins": 2**kind.bits / 2,
        }
        return (scales * factors.get(part.name, 1)).astype(DTYPES[part.dtype].long_name)

    made = {p.name: entries(p) for p in kind.parts.values() if p.name not in ("high", "row_sums")}
    extras = {
        "permutation": [
            rng.permutation(np.arange(k - kind.stored_k, k).clip(-1)) for _ in range(experts)
        ],
        "input_scale": rng.uniform(4, 5, experts)
        / {"fp8": 448, "fp4": 2688}.get(element.dtype or "", 127),
        "input_zero": rng.integers(-9, 9, experts),
    }
    return assemble(
        kind,
        layouts.PLAIN,
        lambda expert, rows: {name: array[expert, rows] for name, array in made.items()},
        arrays.torch_family(),
        "cpu",
        {name: extras[name] for name in kind.extras},
    )
