"""Every case against the float64 reference, on every kind of kernel."""

import backends
import numpy as np
import pytest
import reference
import torch
from cases import CASES, awkward

from kernmill.compiler.specs import OPS
from kernmill.targets import TARGETS, host

# The targets with tuned kernels that this processor can run, besides its best.
LOWER_TIERS = [
    target.name
    for target in TARGETS.values()
    if host.cpu_features().issuperset(target.features)
    and target.isa != "generic"
    and target != host.cpu_target()
]


def _runs():
    for case in CASES:
        op, names = OPS[case.op], ["host", *LOWER_TIERS, "emulated", "cuda", "definition"]
        if case.portable:
            names += ["x86-generic", *["host:plain"] * op.heavy]
            names += ["host:generated"] * op.generated
        for name in names:
            marks = [pytest.mark.gpu] * (name == "cuda")
            yield pytest.param(case, name, id=f"{name}-{case}", marks=marks)


def tolerance(case, args):
    if args.get("act_quant") == "fp8":
        return reference.FP8_ACTIVATIONS * (2 if case.op == "fused_experts" else 1)
    if args.get("act_quant"):
        return reference.INT8_ACTIVATIONS
    return reference.TOLERANCE[case.args[0]] * (2 if case.op == "fused_experts" else 1)


def as_tuple(results):
    return results if isinstance(results, tuple) else () if results is None else (results,)


@pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")
@pytest.mark.parametrize(("case", "backend"), list(_runs()), indirect=["backend"])
def test_matches_reference(case, backend):
    op = OPS[case.op]
    for args in case.calls():
        exact = {name: reference.exact(value) for name, value in args.items()}
        expected = as_tuple(getattr(reference, case.op)(**exact))
        if case.strided and list(op.results) == ["out"]:
            args["out"] = awkward(torch.zeros(expected[0].shape, dtype=case.args[0]))

        results = as_tuple(backend(case.op, args))

        for name, result, wanted in zip(op.results, results, expected, strict=False):
            if name == "ids":
                assert np.array_equal(result, wanted)
            else:
                assert result.dtype == (case.args[0] if name == "out" else torch.float32)
                assert reference.error(result, wanted) < tolerance(case, args), name
        assert len(results) == len(expected)
        for name in op.writes:
            limit = 0 if case.op == "write_kv" else tolerance(case, args)
            assert reference.error(args[name], exact[name]) <= limit, name
        if case.strided:
            for name in (*op.writes, *["out"] * ("out" in args)):
                storage = torch.empty(0, dtype=args[name].dtype).set_(args[name].untyped_storage())
                assert storage.isnan().sum() == storage.numel() - args[name].numel(), name


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_emulator_agrees_with_the_gpu(case, gpu):
    """Far closer than either is to the reference: they differ only in the last bits of f32 sums."""
    backends.without_wgmma(case.op, next(case.calls()))
    gpu.compiled()
    torch.manual_seed(0)
    first = list(case.calls())
    torch.manual_seed(0)
    for args, twin in zip(first, list(case.calls()), strict=True):
        written = OPS[case.op].writes
        real = *as_tuple(backends.cuda(case.op, args, True)), *(args[name] for name in written)
        emulated = *as_tuple(backends.emulated(case.op, twin)), *(twin[name] for name in written)
        for a, b in zip(real, emulated, strict=True):
            assert reference.error(a, b) < reference.TOLERANCE[case.args[0]] / 10
