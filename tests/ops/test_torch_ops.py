"""`torch.ops.kernmill.*`, and the ops under torch.compile and torch.export."""

import weakref

import pytest
import torch
from functions import mlp_block
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import kernmill as km
from kernmill import ops
from kernmill._conformance import cases
from kernmill._conformance.cases import F32
from kernmill.compiler.specs import OPS

CALLS = {  # The other ops take their first case.
    "paged_attention": lambda: cases.paged_attention(F32, 9, 3, 64, 16, [[20, 3]]),
    "indexer_scores": lambda: cases.indexer_scores(F32, 4, 16, 16),
    "linear": lambda: cases.linear(F32, 50, 576, cases.INT4, rows=[3]),
    "fused_experts": lambda: cases.fused_experts(F32, 96, 32, ("int8", 32, False), tokens=[3]),
}
NEED_PEERS = {"_all_reduce", "_all_gather", "_broadcast"}  # See test_distributed.py.


def call_of(op):
    """Unused slots of a cache hold no NaN here, since torch's checks compare whole tensors."""
    args = next(CALLS.get(op, next(case for case in cases.CASES if case.op == op).calls)())
    return args | {n: v.nan_to_num() for n, v in tensors(args).items() if v.element_size() > 1}


def flattened(args):
    """A Weight is passed as its buffers and its descriptor."""
    flat = dict(args)
    for name, weight in args.items():
        if isinstance(weight, km.Weight):
            flat[name], *flat[f"{name}_buffers"] = weight.to("cpu").buffers
            flat[f"{name}_descriptor"] = weight.descriptor
    return flat


def tensors(args):
    return {name: value for name, value in args.items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("op", [op for op in OPS if op not in NEED_PEERS])
def test_each_op_passes_opcheck_and_equals_its_function(op):
    args = call_of(op)
    twin = args | {name: value.clone() for name, value in tensors(args).items()}
    registered = getattr(torch.ops.kernmill, op)
    torch.library.opcheck(registered.default, (), flattened(args))
    actual, expected = registered(**flattened(args)), getattr(ops, op)(**twin)
    assert_close((actual, tensors(args)), (expected, tensors(twin)), rtol=0, atol=0)


RELEASED = {
    "fused_experts": "x w13 w2 topk_weights topk_ids activation act_quant w13_bias w2_bias"
    " expert_map gate",
    "linear": "x weight bias act_quant weight_buffers weight_descriptor",
    "batched_linear": "x weight bias act_quant weight_buffers weight_descriptor",
    "grouped_linear": "x weight ids bias act_quant weight_buffers weight_descriptor",
    "paged_attention": "q k_cache v_cache block_table seq_lens query_start scale causal window"
    " softcap alibi_slopes sinks k_scale v_scale k_scales v_scales first_key value_size",
    "rms_norm": "x weight eps gate unit_offset stepwise",
    "rotary_embedding": "positions q k cos_sin_cache neox q_weight k_weight eps stepwise",
    "write_kv": "k v k_cache v_cache slots k_scale v_scale k_scales v_scales",
}


@pytest.mark.parametrize("op", RELEASED)
def test_arguments_keep_their_positions(op):
    names = [
        argument.name for argument in getattr(torch.ops.kernmill, op).default._schema.arguments
    ]
    assert names[: len(RELEASED[op].split())] == RELEASED[op].split()


def test_out_and_return_lse_are_overloads():
    args, attention = call_of("paged_attention"), torch.ops.kernmill.paged_attention
    expected, lse = ops.paged_attention(**args, return_lse=True)
    assert_close(attention(**args, return_lse=True), (expected, lse))
    out = torch.zeros_like(expected)
    assert attention(**args, out=out) is None
    assert_close(out, expected)
    assert_close((attention(**args, return_lse=True, out=out.zero_()), out), (lse, expected))
    torch.library.opcheck(attention.return_lse_out, (), args | {"return_lse": True, "out": out})


def test_buffers_must_be_packed_and_match_their_descriptor():
    x, weight = torch.ones(1, 576), km.quantize(torch.ones(50, 576), "int4", group=128)

    def linear(codes, *rest, descriptor):
        return torch.ops.kernmill.linear(
            x, codes, weight_buffers=list(rest), weight_descriptor=descriptor
        )

    with pytest.raises(km.ArgumentError, match=r"weight: expected .*packed.*\.to\(device\)"):
        linear(*weight.buffers, descriptor=weight.descriptor)
    plain = weight.buffers
    with pytest.raises(km.ArgumentError, match=r"expected buffers u8.*got u8"):
        linear(*plain, descriptor=weight.to("cpu").descriptor)
    with pytest.raises(km.ArgumentError, match=r"expected buffers u8.*got u8"):
        linear(weight.buffers[0], descriptor=weight.descriptor)
    with pytest.raises(km.ArgumentError, match="expected a Weight's descriptor, got 'int4'"):
        linear(*weight.buffers, descriptor="int4")


def test_a_repeated_call_reads_its_own_buffers_and_keeps_none():
    x = torch.randn(1, 576)
    for _ in range(3):
        weight = km.quantize(torch.randn(50, 576), "int4", group=128).to("cpu")
        y = torch.ops.kernmill.linear(**flattened({"x": x, "weight": weight}))
        assert torch.equal(y, ops.linear(x, weight))
        codes, weight = weakref.ref(weight.buffers[0]), None
        assert codes() is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_whatever_watches_torchs_calls_sees_them():
    x, seen, packet = torch.randn(2, 576), [], torch.ops.kernmill.rms_norm
    expected = packet(x)

    def note(cls, function, types, args=(), kwargs=None):
        seen.append(function)
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs or {})

    def norm(x):
        return torch.ops.kernmill.rms_norm(x)

    for base, hook in (TorchFunctionMode, "function"), (TorchDispatchMode, "dispatch"):
        with type("Mode", (base,), {f"__torch_{hook}__": note})():
            y = packet.default(x)
        assert seen[0] is packet.default and torch.equal(y, expected)
        seen.clear()
    subclass = type("Subclass", (torch.Tensor,), {"__torch_function__": classmethod(note)})
    assert torch.equal(packet(x=x.as_subclass(subclass)), expected) and packet in seen
    for graph in torch.jit.trace(norm, x).graph, torch.jit.script(norm).graph:
        assert "kernmill::rms_norm" in str(graph)
    assert torch.equal(torch.func.functionalize(lambda x: norm(x[1:]))(x), expected[1:])


def test_torch_converts_and_refuses_arguments_as_for_any_op():
    x, packet = torch.randn(2, 576), torch.ops.kernmill.rms_norm
    assert torch.equal(packet(x, stepwise=1), ops.rms_norm(x, stepwise=True))
    for mistake in {"epsilon": 1.0}, {"weight": 1.0}:
        with pytest.raises(RuntimeError, match="kernmill::rms_norm"):
            packet(x, **mistake)
    with pytest.raises(km.ArgumentError, match="leave out out"):
        packet(x, out=None)


def test_a_call_with_a_bad_index_runs_once():
    q, table = torch.ones(2, 1, 2), torch.tensor([[0.0, 1.0]])  # A quarter turn.
    with pytest.raises(km.ArgumentError, match="positions"):
        torch.ops.kernmill.rotary_embedding(torch.tensor([0, 5]), q, q.clone(), table)
    assert q[0, 0].tolist() == [-1, 1]


@pytest.mark.parametrize("function", [ops.rms_norm, torch.ops.kernmill.rms_norm])
def test_the_profiler_names_a_call_that_was_checked_before(function):
    function(x := torch.randn(2, 576))
    with torch.profiler.profile(record_shapes=True) as profile:
        function(x)
    [event] = (event for event in profile.events() if event.name.startswith("kernmill"))
    assert (event.name, event.input_shapes[0]) == ("kernmill::rms_norm", [2, 576])


@pytest.mark.parametrize(("quantized", "dynamic"), [(False, True), (True, None)])
def test_torch_compile_takes_the_ops_in_one_graph(quantized, dynamic):
    torch.compiler.reset()
    norm, gate_up, down = torch.randn(64), torch.randn(96, 64) / 8, torch.randn(64, 48) / 7
    gate_up = km.quantize(gate_up, "int4", group=32).to("cpu") if quantized else gate_up
    compiled = torch.compile(mlp_block, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for tokens in (3, 9):
        x = torch.randn(tokens, 64)
        assert torch.equal(compiled(x, norm, gate_up, down), mlp_block(x, norm, gate_up, down))


def test_torch_export_keeps_the_ops_opaque():
    class Norm(torch.nn.Module):
        def forward(self, x, weight):
            return ops.rms_norm(x, weight, eps=0.5)

    args = torch.randn(2, 576), torch.randn(576)
    program = torch.export.export(Norm(), args)
    assert "torch.ops.kernmill.rms_norm" in program.graph_module.code
    assert torch.equal(program.module()(*args), Norm()(*args))
