"""Every case against the float64 reference, on every kind of kernel."""

import backends
import pytest
import torch

from kernmill._conformance import measure, prepare, reference
from kernmill._conformance.cases import CASES, gap, weight_formats
from kernmill._conformance.slice import SLICE
from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.compiler.specs import OPS
from kernmill.targets import TARGETS

# The targets with tuned kernels that this processor can run, besides its best.
LOWER_TIERS = [name for name in backends.TIERS[1:] if TARGETS[name].isa != "generic"]
# Each is another tier, but for its products of one type.
TWINS = {"x86-avx512f": "int8", "x86-avxvnni": "int8", "x86-avx512vnni": "bfloat16"}


def _runs():
    formats = set(map(str, weight_formats.CASES))
    quick = {*{case.op: str(case) for case in reversed(CASES)}.values(), *SLICE.values()}
    for case in CASES:
        op, names = OPS[case.op], ["host", "emulated", "cuda", "definition"]
        if op.heavy or case.portable:  # The other ops' templates are the same on every tier.
            names += [n for n in LOWER_TIERS if TWINS.get(n, "") in str(case)]
        if case.portable:
            names += ["x86-generic", *["host:plain"] * op.heavy]
            names += ["host:generated"] * op.generated
        if str(case) in formats:  # The decoders' own tests cover the emulator and the tiers.
            names = ["host", "cuda", "definition"]
        if not hasattr(reference, case.op):  # The definition gives the answers itself.
            names.remove("definition")
        for name in names:
            marks = [pytest.mark.gpu] * (name == "cuda")
            marks += [pytest.mark.targets] * (name == "host" and str(case) in formats)
            is_quick = str(case) in (quick if name == "host" else SLICE.values())
            marks += [pytest.mark.thorough] * (not is_quick)
            yield pytest.param(case, name, id=f"{name}-{case}", marks=marks)


def as_tuple(results):
    return results if isinstance(results, tuple) else () if results is None else (results,)


def _untouched_gaps(tensor):
    """Whether all of an awkward tensor's storage but its elements is as it was made."""
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone())
    gaps = torch.full(storage.shape, gap(tensor.dtype), dtype=tensor.dtype)
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    storage.as_strided(*view).copy_(gaps.as_strided(*view))
    return torch.equal(storage.view(torch.uint8), gaps.view(torch.uint8))


@pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")
@pytest.mark.parametrize(("case", "backend"), list(_runs()), indirect=["backend"])
def test_matches_reference(case, backend):
    op = OPS[case.op]
    for args in case.calls():
        expected, types = prepare.answers(case, args), prepare.result_types(case.op, args)
        args |= prepare.awkward_outputs(case, args)

        results = as_tuple(backend(case.op, args))

        for (name, kind), result in zip(types.items(), results, strict=True):
            assert result.dtype == torch_dtype(kind.dtype), name
            measure.compare(name, result, expected[name], case.bound)
        for name in (name for name in (*op.writes, *op.outputs) if args.get(name) is not None):
            measure.compare(name, args[name], expected[name], case.bound)
            assert not case.strided or _untouched_gaps(args[name]), name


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
        written = [name for name in OPS[case.op].writes if args.get(name) is not None]
        real = *as_tuple(backends.cuda(case.op, args, True)), *(args[name] for name in written)
        emulated = *as_tuple(backends.emulated(case.op, twin)), *(twin[name] for name in written)
        for a, b in zip(real, emulated, strict=True):
            assert reference.error(a, b) < reference.TOLERANCE[case.args[0]] / 10
