"""Tensors that reach over more elements than 32 bits count. Few of their pages are touched."""

import mmap

import pytest
import torch
from harness import for_cases

import kernmill as km
from kernmill import ops
from kernmill._conformance import measure, prepare
from kernmill._conformance.cases import BF16, randn
from kernmill.compiler.specs import OPS

MAP_NORESERVE = 0x4000
pytestmark = pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, gpu):
    if request.param == "cpu":
        gpu.device = "cpu"
    return gpu


def untouched(count, dtype, device):
    if device != "cpu":
        return torch.empty(count, dtype=dtype, device=device)
    memory = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=dtype)


def spread(tensor, axis, device):
    """The same values, with the last third of an axis over 2^32 elements from the first."""
    rest = tensor.movedim(axis, 0)
    step = 3 * 2**31 // (len(rest) - 1) // 64 * 64
    memory = untouched(step * (len(rest) - 1) + rest[0].numel(), tensor.dtype, device)
    far = memory.as_strided(rest.shape, (step, *rest[0].contiguous().stride()))
    return far.copy_(rest).movedim(0, axis)


def outer_axes(args):
    for name, value in args.items():
        if isinstance(value, torch.Tensor) and value.itemsize <= 4:  # A GPU has room for those.
            yield from ((name, axis) for axis, size in enumerate(value.shape[:-1]) if size > 1)


def largest_call(case):
    return max(case.calls(), key=lambda args: len([*outer_axes(args)]))


@for_cases(
    *("write_kv", "_write_split", "_write_scaled_latent", "_copy_blocks"),
    "paged_attention-bfloat16-4-1-128-16-mixed",
    "_split_attention",
    "_attention-bfloat16-pooled",
    *("causal_conv1d", "selective_scan", "gated_delta_rule-bfloat16"),
    "fused_experts-bfloat16-136",
    "rms_norm",
)
def test_any_axis_of_any_tensor_may_reach_beyond_32_bits(case, place):
    args, op = largest_call(case), OPS[case.op]
    expected = prepare.answers(case, args)
    args |= prepare.awkward_outputs(case._replace(strided=True), args)
    assert [*outer_axes(args)]
    for name, axis in outer_axes(args):
        placed = {n: place(v.clone() if torch.is_tensor(v) else v) for n, v in args.items()}
        placed[name] = spread(args[name], axis, place.device)
        getattr(ops, case.op)(**placed)
        place.compiled()
        for written in (n for n in (*op.writes, *op.outputs) if placed.get(n) is not None):
            label = f"with axis {axis} of {name} spread, {written}"
            measure.compare(label, placed[written], expected[written], case.bound)


def test_a_token_in_the_last_of_131073_blocks(place):
    q, k, v = (place(randn(BF16, 1, 8, 128)) for _ in range(3))
    last = 2**17
    caches = untouched(2 * (last + 1) * 2**14, BF16, place.device).view(2, -1, 16, 8, 128)
    caches[:, 0] = 0
    ops.write_kv(k, v, *caches, place(torch.tensor([16 * last])))
    out = ops.paged_attention(q, *caches, place(torch.tensor([[last]])), place(torch.tensor([1])))
    place.compiled()
    assert torch.equal(out, v) and not caches[:, 0].any()


def test_torchs_indexing_takes_strides_and_positions_beyond_32_bits(place):
    @km.jit(dynamic={"cache": {1: "slots"}})
    def move(cache, layer, slot, position):
        row = cache[layer, slot]
        cache[layer, slot + 1] = row
        return row, cache.view(-1)[position]

    slots = 2**26 + 2
    cache = untouched(2 * slots * 64, BF16, place.device).view(2, slots, 64)
    cache[:, :4] = place(rows := randn(BF16, 2, 4, 64))
    row, element = move(cache, *(place(torch.tensor([i])) for i in (1, 0, slots * 64 + 5)))
    place.compiled()
    rows[1, 1] = rows[1, 0]
    assert torch.equal(cache[:, :4].cpu(), rows)
    assert torch.equal(row.cpu(), rows[1, :1]) and element.item() == rows[1, 0, 5]


def test_more_rows_than_a_launch_can_count_are_refused():
    x = torch.ones(8, dtype=BF16).expand(2**16, 2**16 + 1, 8)
    out = untouched(x.numel(), BF16, "cpu").view(x.shape)
    with pytest.raises(km.ArgumentError, match=r"at most 4294967295 .*, got 4295032832"):
        ops.rms_norm(x, x[0, 0], out=out)
