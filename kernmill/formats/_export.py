"""A `Weight` as the tensors and the scheme of a layer of compressed-tensors."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from kernmill.runtime.call import arrays
from kernmill.runtime.dtypes import WeightType
from kernmill.runtime.weight import Weight, _slabs

_BLOCKS = {"nvfp4": "nvfp4-pack", "mxfp4": "mxfp4-pack", "mxfp8": "mxfp8"}


def scheme_of(weight: Weight, act_quant: str | None) -> dict[str, Any] | None:
    """None if the library has no form for it."""
    kind = weight._type
    if kind.sparse or kind.permuted or kind.zero_bias or kind.shape[-1] % kind.group_size:
        return None
    if kind.format in _BLOCKS:
        return _block_scheme(kind, act_quant) if _has_one_row_scale(weight) else None
    if kind.spec.group or not _zeros_fit(weight):
        return None
    is_float = kind.format == "fp8"
    form = "float" if is_float else "int" if kind.bits == 8 and act_quant else "pack"
    weights = {"num_bits": kind.bits, "type": "float" if is_float else "int"}
    weights |= {"symmetric": kind.symmetric} | _strategy(kind, "channel")
    inputs = _inputs(kind, act_quant) if act_quant else None
    return {"format": f"{form}-quantized", "weights": weights, "input_activations": inputs}


def _strategy(kind: WeightType, whole: str) -> dict[str, Any]:
    return (
        {"strategy": "group", "group_size": kind.group} if kind.groups > 1 else {"strategy": whole}
    )


def _inputs(kind: WeightType, act_quant: str) -> dict[str, Any]:
    found: dict[str, Any] = {"num_bits": 8, "type": "float" if act_quant == "fp8" else "int"}
    found |= {"symmetric": not kind.asymmetric_inputs, "dynamic": not kind.static_inputs}
    if kind.static_inputs or "tensor" in (kind.inputs or ""):
        return found | {"strategy": "tensor"}
    return found | ({"strategy": "token"} if kind.ungrouped_inputs else _strategy(kind, "token"))


def _block_scheme(kind: WeightType, act_quant: str | None) -> dict[str, Any]:
    """Other roundings of activations than the format's own have no form, and are left out."""
    is_nv = kind.format == "nvfp4"
    weights = {"num_bits": kind.bits, "type": "float", "symmetric": True, "group_size": kind.group}
    weights["strategy"] = "tensor_group" if is_nv else "group"
    weights["scale_dtype"] = "torch.float8_e4m3fn" if is_nv else "torch.uint8"
    inputs = None
    if act_quant in kind.spec.block_inputs and is_nv == kind.static_inputs:
        inputs = weights | {"num_bits": int(act_quant[-1]), "dynamic": "local" if is_nv else True}
    form = f"{_BLOCKS[kind.format]}-quantized"
    return {"format": form, "weights": weights, "input_activations": inputs}


def _has_one_row_scale(weight: Weight) -> bool:
    return not weight._type.spec.row_scales or len(np.unique(_arrays(weight)["row_scales"])) == 1


def _zeros_fit(weight: Weight) -> bool:
    """GPTQ's reach one past the codes."""
    return weight.symmetric or not int(_arrays(weight)["zeros"].max()) >> weight._type.bits


def _arrays(weight: Weight) -> dict[str, Any]:
    """With a byte for each code, and the rows of all experts."""
    read = weight._rows()
    slabs = [read(*slab) for slab in _slabs(weight._type)]
    return {name: np.concatenate([slab[name] for slab in slabs]) for name in slabs[0]}


def tensors_of(weight: Weight, act_quant: str | None) -> dict[str, torch.Tensor]:
    """For a matrix that has a scheme."""
    kind, rows, extras = weight._type, _arrays(weight), weight._extras()
    scheme: Any = scheme_of(weight, act_quant)
    codes, zeros, found = rows["codes"], rows.get("zeros"), {"weight_scale": rows["scales"]}
    if kind.spec.power_of_two:
        exponents = rows["scales"].astype(np.float32).astype(ml_dtypes.float8_e8m0fnu)
        found["weight_scale"] = exponents.view(np.uint8)
    if kind.element.dtype == "fp8":
        found["weight"] = codes.view(ml_dtypes.float8_e4m3fn)
    elif kind.element.dtype == "fp4":
        found["weight_packed"] = codes[:, ::2] | codes[:, 1::2] << 4
    elif scheme["format"] == "int-quantized":
        found["weight"] = (codes ^ 0x80).view(np.int8)
        found |= {} if zeros is None else {"weight_zero_point": (zeros ^ 0x80).view(np.int8)}
    else:
        found |= {"weight_packed": _words(codes, kind.bits), "weight_shape": np.array(kind.shape)}
        found |= {} if zeros is None else {"weight_zero_point": _words(zeros.T, kind.bits).T}
    if kind.spec.row_scales:  # A negative one divides, as the library's does.
        factor = rows["row_scales"][0]
        found["weight_global_scale"] = -factor if factor < 0 else 1 / factor
    if scheme["input_activations"] and kind.static_inputs:
        scale = extras["input_scale"]
        found |= (
            {"input_global_scale": 1 / scale} if kind.spec.row_scales else {"input_scale": scale}
        )
        if "input_zero" in extras:
            found["input_zero_point"] = extras["input_zero"].astype(np.int8)
    as_tensor = arrays.torch_family().from_numpy
    return {name: as_tensor(np.ascontiguousarray(each), "cpu") for name, each in found.items()}


def _words(fields: Any, bits: int) -> Any:
    """Each row as a stream of fields in int32, the lowest bits first."""
    padded = np.pad(fields, ((0, 0), (0, -fields.shape[1] % 32))).reshape(len(fields), -1, 8)
    eights = np.zeros(padded.shape[:2], "<u8")
    for i in range(8):
        eights |= padded[..., i].astype(np.uint64) << np.uint64(i * bits)
    stream = eights[..., None].view(np.uint8)[..., :bits].reshape(len(fields), -1)
    return np.ascontiguousarray(stream).view(np.int32)[:, : -(-fields.shape[1] * bits // 32)]
