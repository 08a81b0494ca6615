"""Streams, graphs, IREE's driver and errors on a real GPU."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from functions import FUNCTIONS, mlp_block

import kernmill as km
from kernmill import ops
from kernmill._conformance import cases, reference
from kernmill._conformance.cases import BF16, randn
from kernmill.runtime.drivers import devices

pytestmark = pytest.mark.gpu
SPEC = {
    "kernels": {
        "mlp": {
            "op": mlp_block,
            "x": "bf16[tokens, 128]",
            "norm": "bf16[128]",
            "gate_up": {"format": "int4", "shape": [192, 128], "group": 64},
            "down": "bf16[128, 96]",
        },
        "write": {
            "op": "write_kv",
            **dict.fromkeys(("k", "v"), "f16[tokens, 2, 64]"),
            **dict.fromkeys(("k_cache", "v_cache"), "f16[blocks, 16, 2, 64]"),
            "slots": "i32[tokens]",
        },
    }
}


@pytest.fixture
def library(gpu):
    folder = Path(os.environ["KERNMILL_CACHE"], "test-library")
    if gpu.device == "meta" or not folder.exists():
        km.compile(SPEC, targets=["cuda-sm90"], out=folder)
    gpu.compiled()
    return folder


def mlp_arguments(tokens):
    gate_up = cases.weight(BF16, (192, 128), ("int4", 64, True))
    args = randn(BF16, tokens, 128), randn(BF16, 128), gate_up, cases.weight(BF16, (128, 96), None)
    x, norm, gate_up, down = map(reference.exact, args)
    hidden = reference.silu_and_mul(reference.rms_norm(x, norm, 1e-5) @ gate_up.T)
    return args, x + hidden @ down.T


@pytest.mark.parametrize("driver", [None, "iree"])
def test_both_drivers_run_microkernels_and_generated_code(library, gpu, driver):
    lib = km.load(library, device="cuda", driver=driver)
    for tokens in (1, 20, 100, 300, 0):
        args, expected = mlp_arguments(tokens)
        assert reference.error(lib.mlp(*map(gpu, args)), expected) < 1e-2


def test_the_drivers_agree_bit_for_bit(library, gpu):
    args = [gpu(value) for value in mlp_arguments(37)[0]]
    results = [km.load(library, device="cuda", driver=d).mlp(*args) for d in (None, "iree")]
    assert torch.equal(*results)


@pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")
def test_many_tiles_pass_through_each_block(gpu):
    """Hopper's product keeps its blocks, so their rings and barriers go on from tile to tile."""
    x = randn(BF16, 2100, 448)
    calls = [
        {"x": x, "weight": cases.weight(BF16, (4100, 448), kind), "act_quant": mode}
        for kind, mode in ((None, None), (cases.INT4, None), (cases.INT8, "int8"))
    ]
    calls.append({**calls[0], "x": cases.awkward(x)})
    calls.append({**calls[0], "x": torch.cat((x[0, :1], x.flatten()))[1:].view(x.shape)})
    calls.append({**calls[0], "x": x[:1].expand(x.shape)})
    results = [ops.linear(**{name: gpu(v) for name, v in args.items()}) for args in calls]
    gpu.compiled()
    for args, result in zip(calls, results, strict=True):
        expected = reference.exact(args["x"]) @ reference.exact(args["weight"]).T
        assert reference.error(result, expected) < (2e-2 if args["act_quant"] else 1e-2)


def test_a_large_misaligned_tensor_is_a_slow_path(gpu, monkeypatch):
    x, gain = gpu(randn(BF16, 600, 1032)), gpu(randn(BF16, 1024))
    monkeypatch.setenv("KERNMILL_STRICT", "1")
    ops.rms_norm(x[:, 8:], gain)
    gpu.compiled()
    with pytest.raises(km.UnsupportedError, match="x is read slowly"):
        ops.rms_norm(x[1:, 1:1025], gain)


def test_prefill_blocks_claim_many_units(gpu):
    batch = [(1, 5), (0, 0), *[(1, 140)] * 60, (200, 500), *[(2, 2)] * 60]
    args = next(cases.paged_attention(BF16, 4, 2, 64, 16, [batch]))
    result = ops.paged_attention(**{name: gpu(value) for name, value in args.items()})
    gpu.compiled()
    expected = reference.paged_attention(**{n: reference.exact(v) for n, v in args.items()})
    assert reference.error(result, expected) < 1e-2


def test_under_pdl_a_kernel_still_sees_what_came_before(gpu):
    """Each product's weight is the result of the one before it."""
    order = torch.randperm(512)
    shuffle, start = torch.eye(512, dtype=BF16)[order], randn(BF16, 512, 512)
    x, y = gpu(shuffle), gpu(start)
    few = [ops.linear(x[:8], ops.linear(x, y))]
    gpu.compiled()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(20):
            few.append(ops.linear(x[:8], y := ops.linear(x, y)))
    graph.replay()
    for result in few[1:]:
        start = start.T[order]
        assert torch.equal(result.cpu(), start.T[order[:8]])


@pytest.mark.parametrize("sms", [8, 80, 120])
def test_calls_stay_in_a_green_context_and_fit_its_sms(sms, gpu):
    weight = cases.weight(BF16, (4096, 1024), cases.INT4)
    calls = [("linear", {"x": randn(BF16, m, 1024), "weight": weight}) for m in (1, 16, 200, 900)]
    for batch in ([900, 40, 300], [(1, 140), (300, 500)]):
        calls.append(("paged_attention", next(cases.paged_attention(BF16, 8, 2, 64, 16, [batch]))))
    placed = [(getattr(ops, op), {n: gpu(v) for n, v in args.items()}) for op, args in calls]
    for op, args in placed:
        op(**args)
    gpu.compiled()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=sms, device_id=0)
    context.set_context()
    try:
        assert devices.gpu("cuda").sms_of(torch.cuda.current_stream().cuda_stream) == sms
        results = []
        for op, args in placed:
            name, x = next(iter(args.items()))
            late = torch.zeros_like(x)
            torch.cuda._sleep(50_000_000)  # A launch in any other context would overtake the copy.
            results.append(op(**args | {name: late.copy_(x)}).cpu())
    finally:
        context.pop_context()
    for (op, args), result in zip(calls, results, strict=True):
        expected = getattr(reference, op)(**{n: reference.exact(v) for n, v in args.items()})
        assert reference.error(result, expected) < 1e-2


def test_dlpack_arrays_need_no_torch(library):
    pytest.importorskip("cupy")
    program = f"""
import sys, cupy, kernmill as km
lib = km.load({str(library)!r}, device="cuda")
kv = cupy.random.rand(3, 4, 64).astype("float16")
caches = cupy.zeros((2, 5, 16, 2, 64), "float16")
lib.write(kv[:, :2], kv[:, 2:], caches[0], caches[1], cupy.array([17, -1, 79], "int32"))
assert (caches[0, 1, 1] == kv[0, :2]).all() and (caches[1, 4, 15] == kv[2, 2:]).all()
assert int(cupy.count_nonzero(caches.sum((3, 4)))) == 4
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_results_of_dlpack_calls_are_dlpack_arrays(library, gpu):
    class Foreign:
        def __init__(self, tensor):
            self.tensor = tensor

        def __dlpack__(self, **options):
            return self.tensor.__dlpack__(**options)

    args, expected = mlp_arguments(5)
    foreign = [Foreign(gpu(a)) if isinstance(a, torch.Tensor) else gpu(a) for a in args]
    result = km.load(library, device="cuda").mlp(*foreign)
    assert reference.error(torch.from_dlpack(result), expected) < 1e-2


def test_calls_are_ordered_on_the_current_stream(library, gpu):
    lib, (args, expected) = km.load(library, device="cuda"), mlp_arguments(3)
    x, *rest = map(gpu, args)
    late = torch.zeros_like(x)
    lib.mlp(late, *rest)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A launch on any other stream would overtake the copy.
        late.copy_(x)
        result = lib.mlp(late, *rest)
        assert not stream.query(), "the call waited for the device"
        assert reference.error(result, expected) < 1e-2


def test_a_thread_that_never_used_cuda_can_call(library, gpu):
    lib, (args, expected), results = km.load(library, device="cuda"), mlp_arguments(3), []
    placed = [gpu(value) for value in args]
    thread = threading.Thread(target=lambda: results.append(lib.mlp(*placed)))
    thread.start()
    thread.join()
    assert reference.error(results[0], expected) < 1e-2


def test_a_graph_replays_with_new_lengths_and_routing(gpu):
    attention = next(cases.paged_attention(BF16, 8, 2, 128, 16, [[700, 300, 90]]))
    experts = next(cases.fused_experts(BF16, 136, 64, tokens=[9]))
    placed = [{n: gpu(value) for n, value in args.items()} for args in (attention, experts)]

    def step():
        return ops.paged_attention(**placed[0]), ops.fused_experts(**placed[1])

    if gpu.device == "meta":
        step()
    gpu.compiled()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # Even a first call can be captured.
        results = step()
    for lengths in ([700, 300, 90], [5, 0, 77]):
        attention["seq_lens"] = torch.tensor(lengths, dtype=torch.int32)
        attention["q"], experts["topk_ids"] = attention["q"].flip(1), experts["topk_ids"].roll(3)
        for args, on_gpu in zip((attention, experts), placed, strict=True):
            for name, value in args.items():
                on_gpu[name].copy_(value)
        graph.replay()
        exact = [{n: reference.exact(v) for n, v in args.items()} for args in (attention, experts)]
        assert reference.error(results[0], reference.paged_attention(**exact[0])) < 1e-2
        assert reference.error(results[1], reference.fused_experts(**exact[1])) < 2e-2


def test_what_a_graph_cannot_hold_is_refused(library, gpu):
    x, norm, gate_up, down = mlp_arguments(3)[0]
    unpacked = km.quantize(gpu(gate_up.dequantize()), "int4", group=64)
    x, norm, packed, down = map(gpu, (x, norm, gate_up, down))
    lib, through_iree = (km.load(library, device="cuda", driver=d) for d in (None, "iree"))
    through_iree.mlp(x, norm, packed, down)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        lib.mlp(x, norm, packed, down)
        with pytest.raises(km.ArgumentError, match="cannot be packed while a CUDA graph"):
            lib.mlp(x, norm, unpacked, down)
        with pytest.raises(km.UnsupportedError, match="cannot be captured"):
            through_iree.mlp(x, norm, packed, down)
    assert torch.equal(lib.mlp(x, norm, unpacked, down), lib.mlp(x, norm, packed, down))


@pytest.mark.parametrize("driver", [None, "iree"])
def test_a_bad_index_sticks_until_it_is_checked(library, gpu, driver):
    lib = km.load(library, device="cuda", driver=driver)
    k, caches = gpu(randn(torch.float16, 1, 2, 64)), gpu(torch.zeros(2, 2, 16, 2, 64).half())
    lib.write(k, k, *caches, gpu(torch.tensor([32], dtype=torch.int32)))
    assert not caches.any()
    lib.write(k, k, *caches, gpu(torch.tensor([31], dtype=torch.int32)))
    with pytest.raises(km.ArgumentError, match="write_kv: slots"):
        km.check_errors()
    km.check_errors()


def test_tensors_on_the_wrong_device_are_refused(library, gpu):
    x, *rest = mlp_arguments(3)[0]
    with pytest.raises(km.ArgumentError, match="x: expected device cuda, got cpu"):
        km.load(library, device="cuda").mlp(x, *map(gpu, rest))
    with pytest.raises(km.ArgumentError, match="weight: expected device cuda:0, like x, got cpu"):
        ops.rms_norm(gpu(x), rest[0])


def test_offsets_beyond_32_bits_and_grids_beyond_16(gpu):
    k, v, q = (gpu(randn(BF16, 1, 8, 128)) for _ in range(3))
    caches = torch.empty(2, 131_073, 16, 8, 128, dtype=BF16, device=gpu.device)
    ops.write_kv(k, v, *caches, gpu(torch.tensor([131_072 * 16])))
    out = ops.paged_attention(q, *caches, gpu(torch.tensor([[131_072]])), gpu(torch.tensor([1])))
    x, gain = randn(BF16, 1, 65_536, 8), randn(BF16, 8)
    normed = ops.rms_norm(gpu(x), gpu(gain))
    gpu.compiled()
    assert torch.equal(out, v)
    assert reference.error(normed, reference.rms_norm(*map(reference.exact, (x, gain)))) < 1e-2


@pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")
@pytest.mark.parametrize("example", FUNCTIONS, ids=lambda example: example.function.__name__)
def test_jit_matches_torch(example, gpu):
    compiled = km.jit(example.function, dynamic=example.dynamic)
    for tokens in (5, 1):
        args = example.arguments(tokens)
        placed = [gpu(value) for value in args]
        actual = compiled(*placed)
        gpu.compiled()
        expected = example.function(*args)
        torch.testing.assert_close(
            (actual, placed), (expected, args), check_device=False, atol=1e-4, rtol=1e-4
        )
    km.check_errors()
