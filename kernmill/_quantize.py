"""`km.quantize`, and the packing of weights, on kernels.

NumPy gives the same bits. It serves what is too small to pay for a kernel's first build, arrays
that are not torch's, and machines that cannot compile.
"""

import math
import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np

import kernmill
from kernmill.errors import CompileError
from kernmill.runtime import weight as weights
from kernmill.runtime.call import arrays
from kernmill.runtime.drivers import devices
from kernmill.runtime.dtypes import DTYPES, WeightType, viewed
from kernmill.runtime.weight import Weight, describe
from kernmill.runtime.weights import layouts
from kernmill.runtime.weights.quantize import SAFE_PEAK, in_numpy, row_scale, type_for
from kernmill.targets import toolchain

LEAST_VALUES = 1 << 18
_CACHE_LINE = 64


def quantize(
    weight: Any,
    format: str,
    *,
    group: int | None = None,
    symmetric: bool = True,
    reduce_range: bool = False,
) -> Weight:
    """Quantize a tensor [N, K] or [E, N, K], on its device.

    In "int2" to "int6", "int8" and "fp8" (e4m3), each `group` of columns in a row shares a scale;
    None makes the row one group, and the last group may be partial. With `symmetric=False` a group
    of integers also has a zero point. Other formats, such as "nvfp4" and "mxfp4", fix their groups.
    `reduce_range` keeps "int8" to 7 bits, which AVX2 multiplies faster by int8 activations.
    """
    kind = type_for(weight, format, group, symmetric, reduce_range)
    device = arrays.describe("weight", weight)[1].device
    in_bytes = all(part.bits >= 8 or part.per == "column" for part in kind.parts.values())
    if in_bytes and not (kind.shape[-1] | kind.group_size) % 8 and _suits(weight, kind, device):
        matrices = weight.detach().reshape(-1, *kind.shape[-2:]).contiguous()
        ends = [[end.item() for end in matrix.aminmax()] for matrix in matrices]
        if ((peaks := np.abs(np.array(ends, np.float32)).max(1)) <= SAFE_PEAK).all():
            return _on_kernel(matrices, kind, device, peaks)
    return in_numpy(weight, kind)


def _on_kernel(matrices: Any, kind: WeightType, device: str, peaks: Any) -> Weight:
    buffers = _allocated(kind, layouts.PLAIN, device)
    if kind.spec.row_scales:
        overall = arrays.torch_family().from_numpy(row_scale(kind, peaks), device)
        buffers["row_scales"][:] = overall[:, None, None]
    x = matrices.view(-1, kind.shape[-1] // 8, 8)
    rows = {name: buffer.flatten(0, 1) for name, buffer in buffers.items()}
    rows |= {name: rows[name].view(*x.shape[:2], -1) for name in ("codes", "high") if name in rows}
    any_shape = replace(kind, shape=(1, 8), group=kind.group if kind.groups > 1 else None)
    kernmill.ops._quantize_weight(x, describe(any_shape, layouts.PLAIN), **rows)
    return Weight(kind, layouts.PLAIN, [*buffers.values()])


def _packed(weight: Weight, layout: str, device: str) -> Weight | None:
    kind = weight._type
    is_plain = weight.layout == layouts.PLAIN != layout and not weight._flaw
    if not is_plain or kind.sparse or not _suits(weight.buffers[0], kind, device):
        return None
    buffers = _allocated(kind, layout, device)
    for (name, buffer), plain in zip(buffers.items(), weight.buffers, strict=True):
        if name in kind.extras:
            buffer.copy_(plain)
            continue
        tiling, bits = layouts.tiling(kind, layout, name), kind.parts[name].bits
        source = viewed(plain.to(device), "u8")
        kernmill.ops._lay_out(source, viewed(buffer, "i32"), str(tiling), bits)
    return Weight(kind, layout, [*buffers.values()])


def _allocated(kind: WeightType, layout: str, device: str) -> dict[str, Any]:
    types: dict[str, Any] = layouts.buffer_types(kind, layout)
    return {name: _empty(each.shape, each.dtype, device) for name, each in types.items()}


def _empty(shape: tuple[int, ...], dtype: str, device: str) -> Any:
    """NumPy asks for huge pages. Faulting small ones in takes as long as the kernels do."""
    if device != "cpu":
        return arrays.torch_family().allocator(shape, dtype, device)()
    size = math.prod(shape) * DTYPES[dtype].size
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % _CACHE_LINE :][:size]
    return viewed(sys.modules["torch"].from_numpy(aligned), dtype).view(shape)


def _suits(array: Any, kind: WeightType, device: str) -> bool:
    torch = sys.modules.get("torch")
    if not torch or not isinstance(array, torch.Tensor) or math.prod(kind.shape) < LEAST_VALUES:
        return False
    from kernmill.compiler.frontend.opaque import is_tracing

    return device != "meta" and not is_tracing() and can_compile(device)


def can_compile(device: str) -> bool:
    try:
        toolchain.require(devices.target_of(devices.canonical(device)))
    except CompileError:
        return False
    return os.environ.get("KERNMILL_JIT") != "0"


weights.PACKERS.append(_packed)
