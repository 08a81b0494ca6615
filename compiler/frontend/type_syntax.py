"""Types as spec files write them: "bf16[tokens, 4096]", "f32", or a table for a weight."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from kernmill.errors import SpecError, _unknown
from kernmill.runtime.call.check import MAX_SIZE
from kernmill.runtime.dtypes import DTYPES, TensorType, WeightType, short_name
from kernmill.runtime.weights.formats import FORMATS

MAX_AXES = 8
MAX_ELEMENTS = 2**40  # Of the static sizes. With dynamic ones, torch still counts them in 64 bits.
_TENSOR = re.compile(r"([\w.]+)\s*\[([^\[\]]*)\]")
_SIZE_NAME = re.compile(r"[A-Za-z_]\w{0,99}(\+\d{1,9})?", re.ASCII)
_SPELLINGS = {dtype.long_name: name for name, dtype in DTYPES.items()}
_SPELLINGS |= {"fp32": "f32", "float": "f32", "fp16": "f16", "half": "f16"}
_SPELLINGS |= {"long": "i64", "int": "i32"}
_WEIGHT_KEYS = tuple(field.name for field in fields(WeightType))


def dtype_name(spelling: object) -> str | None:
    """Our name for "BF16", "bfloat16", "torch.bfloat16" or torch.bfloat16 itself."""
    name = short_name(str(spelling).strip().lower())
    name = _SPELLINGS.get(name, name)
    return name if name in DTYPES else None


def known_dtype(spelling: object) -> str:
    if (name := dtype_name(spelling)) is None:
        raise SpecError(_unknown("dtype", spelling, DTYPES, _SPELLINGS))
    return name


def size_name(text: Any) -> str:
    """A dynamic size: a word, or a word plus a number, as in "seqs+1"."""
    name = "+".join(part.strip() for part in text.split("+")) if isinstance(text, str) else ""
    if not _SIZE_NAME.fullmatch(name):
        raise SpecError(
            f"expected a number or a word for a size, got {text!r}. A word has up to 100 ASCII"
            " letters, digits and underscores"
        )
    return name


def tensor_type(text: Any) -> TensorType:
    if not isinstance(text, str) or not (match := _TENSOR.fullmatch(text.strip())):
        raise SpecError(f'expected a tensor type such as "bf16[tokens, 4096]", got {text!r}')
    dtype = known_dtype(match[1])
    words = [word.strip() for word in match[2].split(",")] if match[2].strip() else []
    shape = tuple(int(w) if re.fullmatch("[0-9]{1,20}", w) else size_name(w) for w in words)
    _check_limits(shape, text)
    return TensorType(dtype, shape)


def weight_type(table: Mapping[str, Any]) -> WeightType:
    for key in table:
        if key not in _WEIGHT_KEYS:
            raise SpecError(_unknown("key", key, _WEIGHT_KEYS))
    if "format" not in table or not isinstance(table.get("shape"), list | tuple):
        raise SpecError(
            f'expected a weight such as {{ format = "int4", shape = [N, K] }}, got {table}'
        )
    found = {**table, "format": choice(table["format"], FORMATS), "shape": (*table["shape"],)}
    if "scale" in table:
        found["scale"] = choice(table["scale"], DTYPES)
    weight = WeightType(**found)
    _check_limits(weight.shape, list(weight.shape))
    return weight


def choice(spelling: Any, names: Iterable[str]) -> Any:
    """The name that it spells, be it in capitals or as torch does. Otherwise it is unchanged."""
    word, dtype = str(spelling).strip().lower(), dtype_name(spelling)
    return next((name for name in names if name in (word, dtype)), spelling)


def _check_limits(shape: Sequence[int | str], shown: object) -> None:
    static = [size for size in shape if isinstance(size, int)]
    if len(shape) > MAX_AXES or not all(0 < size <= MAX_SIZE for size in static):
        raise SpecError(f"expected at most {MAX_AXES} axes of sizes 1 to {MAX_SIZE}, got {shown!r}")
    if math.prod(static) > MAX_ELEMENTS:
        raise SpecError(f"expected at most {MAX_ELEMENTS:,} elements, got {shown!r}")
