"""Specs drawn at random: a conformance case's types, with other sizes, dtypes and formats."""

import dataclasses
import random
import re

from kernmill._conformance import prepare
from kernmill._conformance.cases import CASES
from kernmill._conformance.random_weights import ENCODINGS
from kernmill._jit import eager
from kernmill.compiler.specs import OPS
from kernmill.runtime.dtypes import FLOATS, TensorType, WeightType
from kernmill.runtime.weights.formats import FORMATS
from kernmill.targets import TARGETS

SIZES = (1, 2, 7, 8, 24, 64, 100, 128, 256, 520, 1024, 4096, 14336, 32768)
COUNTS = (1, 2, 8, 16, 17, 300, 70000)


def _arguments(case):
    """As types, of which those of tensors have their dynamic sizes named."""
    args = prepare.in_order(case.op, next(case.calls()))
    function = eager.specialize(OPS[case.op], list(args.values()))[0](TARGETS["x86-generic"])
    typed = {p.name: p.type for p in function.parameters if hasattr(p, "type")}
    given = {name: value for name, value in args.items() if value is not None}
    return {n: v if isinstance(typed.get(n, ""), str) else typed[n] for n, v in given.items()}


def _shaped(args):
    return {n: v for n, v in args.items() if isinstance(v, TensorType | WeightType)}


def _reshaped(args, change):
    shaped = _shaped(args).items()
    return {name: dataclasses.replace(v, shape=tuple(map(change, v.shape))) for name, v in shaped}


def _resize(rng, op, args):
    sizes = [n for v in _shaped(args).values() for n in v.shape if isinstance(n, int) and n > 1]
    old, new = rng.choice(sizes or [0]), rng.choice(SIZES)
    return _reshaped(args, lambda n: {old: new, 2 * old: 2 * new}.get(n, n))


def _fix_a_size(rng, op, args):
    names = [n for v in _shaped(args).values() for n in v.shape if isinstance(n, str)]
    old, new = re.sub(r"\+.*", "", rng.choice(names or [""])), rng.choice(COUNTS)
    return _reshaped(args, lambda n: {old: new, f"{old}+1": new + 1}.get(n, n))


def _add_axes(rng, op, args):
    axes = tuple(f"axis{n}" for n in range(rng.randrange(1, 6)))
    free = (name for name in _shaped(args) if "[..." in op.types[name])
    return {n: dataclasses.replace(args[n], shape=axes + args[n].shape) for n in free}


def _change_dtype(rng, op, args):
    floats = {n: v for n, v in args.items() if getattr(v, "dtype", None) in FLOATS}
    old, new = next((v.dtype for v in floats.values()), None), rng.choice(FLOATS)
    return {name: TensorType(new, v.shape) for name, v in floats.items() if v.dtype == old}


def _change_format(rng, op, args):
    encoding = rng.choice(list(ENCODINGS.values()))
    weights = {name: WeightType(shape=args[name].shape, **encoding) for name in op.quantizable}
    if "act_quant" not in op.signature.parameters:
        return weights
    return weights | {"act_quant": rng.choice([None, *FORMATS[encoding["format"]].act_quants])}


def _written(value):
    if isinstance(value, WeightType):
        return dataclasses.asdict(value)
    return str(value) if isinstance(value, TensorType) else value


def draw(seed):
    """A target's name, and a spec of one entry, which need not be valid."""
    rng = random.Random(seed)
    target, case = rng.choice(list(TARGETS)), rng.choice(CASES)
    args = _arguments(case)
    changes = {_resize: 0.6, _fix_a_size: 0.3, _add_axes: 0.2, _change_dtype: 0.5}
    for change, chance in (changes | {_change_format: 0.6}).items():
        if rng.random() < chance:
            args |= change(rng, OPS[case.op], args)
    table = {name: _written(value) for name, value in args.items() if value is not None}
    return target, {"kernels": {"entry": {"op": case.op, **table}}}
