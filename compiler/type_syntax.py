"""Types as spec files write them: "bf16[tokens, 4096]", "f32", or a table for a weight."""

import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from kernmill.errors import SpecError, _unknown
from kernmill.runtime.call import MAX_SIZE
from kernmill.runtime.dtypes import DTYPES, TensorType, WeightType, short_name

MAX_AXES = 8
_TENSOR = re.compile(r"([\w.]+)\s*\[([^\[\]]*)\]")
_SIZE_NAME = re.compile(r"[A-Za-z_]\w*(\+\d{1,9})?", re.ASCII)
_ALIASES = {
    "fp32": "f32",
    "float": "f32",
    "fp16": "f16",
    "half": "f16",
    "long": "i64",
    "int": "i32",
}
_WEIGHT_KEYS = tuple(field.name for field in fields(WeightType))


def dtype_name(text: str) -> str | None:
    name = short_name(text.strip().lower())
    name = _ALIASES.get(name, name)
    return name if name in DTYPES else None


def size_name(text: Any) -> str:
    """A dynamic size: a word, or a word plus a number, as in "seqs+1"."""
    name = re.sub(r"\s*\+\s*", "+", text.strip()) if isinstance(text, str) else ""
    if not _SIZE_NAME.fullmatch(name):
        raise SpecError(f"expected a number or a word for a size, got {text!r}")
    return name


def tensor_type(text: Any) -> TensorType:
    if not isinstance(text, str) or not (match := _TENSOR.fullmatch(text.strip())):
        raise SpecError(f'expected a tensor type such as "bf16[tokens, 4096]", got {text!r}')
    if (dtype := dtype_name(match[1])) is None:
        raise SpecError(_unknown("dtype", match[1], DTYPES))
    words = [word.strip() for word in match[2].split(",")] if match[2].strip() else []
    shape = tuple(int(w) if re.fullmatch("[0-9]{1,20}", w) else size_name(w) for w in words)
    if len(shape) > MAX_AXES or any(isinstance(n, int) and not 0 < n <= MAX_SIZE for n in shape):
        raise SpecError(f"expected at most {MAX_AXES} axes of sizes 1 to {MAX_SIZE}, got {text!r}")
    return TensorType(dtype, shape)


def weight_type(table: Mapping[str, Any]) -> WeightType:
    for key in table:
        if key not in _WEIGHT_KEYS:
            raise SpecError(_unknown("key", key, _WEIGHT_KEYS))
    if "format" not in table or not isinstance(table.get("shape"), list | tuple):
        raise SpecError(
            f'expected a weight such as {{ format = "int4", shape = [N, K] }}, got {table}'
        )
    found = {**table, "format": str(table["format"]).strip().lower(), "shape": (*table["shape"],)}
    if isinstance(scale := table.get("scale"), str):
        found["scale"] = dtype_name(scale) or scale
    return WeightType(**found)
