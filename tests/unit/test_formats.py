"""`km.formats.from_*` against other people's decoders, and joining and splitting weights."""

import pickle
import tracemalloc
import warnings

import gguf
import pytest
import torch
from gguf import GGML_QUANT_SIZES

import kernmill as km
from kernmill import formats, ops
from kernmill._conformance import packers, reference
from kernmill._conformance.random_weights import ENCODINGS, random_weight
from kernmill._tune import inputs
from kernmill.compiler.frontend.type_syntax import weight_type
from kernmill.runtime.weight import pack
from kernmill.templates.operands import Packed

E4M3 = torch.float8_e4m3fn
LAYOUTS = ("panel16.v1", "mma16.v1", "plain")


def check(weight, expected, *on_disk):
    for layout in LAYOUTS:
        assert torch.equal(pack(weight, layout).dequantize(), expected), layout
        assert not on_disk or weight.nbytes <= 1.1 * sum(t.nbytes for t in on_disk), layout


@pytest.mark.parametrize(("n", "k", "group"), [(64, 256, 32), (24, 200, 128), (8, 50, 50)])
def test_awq(n, k, group):
    tensors, expected = packers.awq(n, k, group)
    weight = formats.from_awq(**tensors, group=group if k % group else None)
    check(weight, expected, *tensors.values() if n == 64 else ())


@pytest.mark.parametrize("order", ["in order", "act-order", "uneven", "partial"])
@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(bits, v2, order):
    n, k = (21, 160) if order == "partial" else (32, 256)
    g_idx = torch.arange(k) // 64
    g_idx = {"in order": g_idx, "uneven": torch.randint(4, (k,))}.get(
        order, g_idx[torch.randperm(k)]
    )
    for symmetric in (False, True):
        tensors, expected = packers.gptq(n, k, g_idx, bits, v2, symmetric)
        weight = formats.from_gptq(**tensors, bits=bits, v2=v2)
        assert weight.symmetric == symmetric and weight.group % 16 == 0
        check(weight, expected, *tensors.values() if order in ("in order", "act-order") else ())
    if order == "in order":
        del tensors["g_idx"]
        assert formats.from_gptq(**tensors, bits=bits, v2=v2).descriptor == weight.descriptor


@pytest.mark.parametrize("bits", [2, 3])
def test_gptq_in_groups_of_16_stays_small(bits):
    tensors, expected = packers.gptq(32, 256, torch.arange(256) // 16, bits, False, False)
    del tensors["g_idx"]
    check(formats.from_gptq(**tensors, bits=bits), expected, *tensors.values())


@pytest.mark.parametrize("act_quant", [None, "int8"])
def test_a_desc_act_layer_that_is_cut_along_k(act_quant):
    g_idx = torch.randperm(1024) // 128
    tensors, values = packers.gptq(32, 1024, g_idx)
    halves = [
        formats.from_gptq(**tensors | {"qweight": words, "g_idx": groups})
        for words, groups in zip(tensors["qweight"].chunk(2), g_idx.chunk(2), strict=True)
    ]
    assert halves[0].nbytes < 0.75 * formats.from_gptq(**tensors).nbytes
    check(formats.stack(halves), torch.stack(values.chunk(2, 1)))
    x = torch.randn(3, 512)
    with warnings.catch_warnings(action="error"):
        product = ops.linear(x, halves[0], act_quant=act_quant)
    assert reference.error(product, x @ values[:, :512].T) < (0.02 if act_quant else 1e-5)
    w2, routing = (
        random_weight((2, 512, 16), "w8"),
        (torch.ones(3, 1), torch.tensor([[1], [0], [1]])),
    )
    mixed = ops.fused_experts(x, formats.stack(halves), w2, *routing, act_quant=act_quant)
    expected = ops.fused_experts(x, torch.stack(values.chunk(2, 1)), w2.dequantize(), *routing)
    assert reference.error(mixed, expected) < (0.05 if act_quant else 1e-5)


def _decodes(kind):
    try:
        gguf.quants.dequantize(torch.zeros(GGML_QUANT_SIZES[kind][1]).byte().numpy(), kind)
    except NotImplementedError:
        return False
    return GGML_QUANT_SIZES[kind][0] > 1


@pytest.mark.parametrize("name", [kind.name for kind in GGML_QUANT_SIZES if _decodes(kind)])
def test_gguf(name):
    data, expected = packers.ggml(name, 32, 512)
    is_widened = name.startswith(("IQ1", "IQ2", "IQ3", "TQ1"))
    check(formats.from_gguf(data.flatten(), name, (32, 512)), expected, *[data] * (not is_widened))
    assert torch.equal(formats.from_gguf(data[0], name, (512,)), expected[0])
    data, expected = packers.ggml(name, 3, 19, 256)
    check(formats.from_gguf(data, name, shape=(3, 19, 256)), expected)
    assert (
        formats.from_gguf(data.numpy(), name, (3, 19, 256)).dequantize() == expected.numpy()
    ).all()


@pytest.mark.parametrize(
    ("name", "dtype"), [("F32", "float"), ("F16", "half"), ("BF16", "bfloat16")]
)
def test_dense_gguf_types_are_tensors(name, dtype):
    dense = torch.randn(3, 5).to(getattr(torch, dtype))
    assert torch.equal(formats.from_gguf(dense.view(torch.uint8), name, (3, 5)), dense)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_compressed_tensors(bits):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    n, k, half = 21, 150, 2 ** (bits - 1)
    codes, zeros = (torch.randint(-half, half, (n, size), dtype=torch.int8) for size in (k, 5))
    scales, of = torch.rand(n, 5).bfloat16(), (torch.arange(k) // 32)[torch.randperm(k)]
    weight = formats.from_compressed_tensors(
        helpers.pack_to_int32(codes, bits),
        scales,
        torch.tensor([n, k]),
        weight_zero_point=helpers.pack_to_int32(zeros, bits, packed_dim=0),
        weight_g_idx=of,
        bits=bits,
    )
    check(weight, (codes.float() - zeros[:, of]) * scales[:, of])


@pytest.mark.parametrize("bits", [4, 8])
def test_mx_against_torchao(bits):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    element = E4M3 if bits == 8 else torch.float4_e2m1fn_x2
    dense = (torch.randn(2, 32, 256) * torch.logspace(-20, 20, 32)[:, None]).bfloat16()
    dense[0, 0] = 0
    scales, codes = mx.to_mx(dense, element, 32)
    expected = mx.to_dtype(codes, scales, element, 32, torch.float32)
    scales = scales.view(2, 32, 8)
    check(getattr(formats, f"from_mxfp{bits}")(codes, scales), expected, codes, scales)
    check(km.quantize(dense, f"mxfp{bits}"), expected)


def test_the_ends_of_the_mx_exponents():
    exponents = torch.tensor([[0, 1, 254, 255]], dtype=torch.uint8)
    ones = torch.full((1, 4, 16), 0x22, dtype=torch.uint8)
    values = formats.from_mxfp4(ones, exponents).dequantize()[0, ::32]
    assert values[:3].tolist() == [2.0**-127, 2.0**-126, 2.0**127] and values[3].isnan()


def test_nvfp4_against_torchao():
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    dense = torch.randn(32, 256) * torch.logspace(-6, 0, 32)[:, None]
    overall = nv.per_tensor_amax_to_scale(dense.abs().max())
    expected = nv.NVFP4Tensor.to_nvfp4(dense, per_tensor_scale=overall).dequantize(torch.float32)
    scales, codes = nv.nvfp4_quantize(dense, 16, overall)
    check(formats.from_nvfp4(codes, scales, weight_scale_2=overall), expected, codes, scales)
    check(km.quantize(dense, "nvfp4"), expected)
    check(km.quantize(torch.zeros(3, 20), "nvfp4"), torch.zeros(3, 20))


def test_nf4_against_torchao():
    """torchao rounds the scales again, and its table to four places."""
    nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
    dense = torch.randn(64, 256)
    table, groups = nf4.to_nf4(dense).nf4, dense.view(-1, 64)
    scales = groups.abs().amax(1, keepdim=True)
    steps = km.quantize(dense, "nf4").dequantize().view(-1, 64) / scales
    torch.testing.assert_close(steps.round(decimals=4).unique(), table, atol=1e-4, rtol=0)
    nearest = (groups / scales - table[:, None, None]).abs().amin(0)
    torch.testing.assert_close((groups / scales - steps).abs(), nearest, atol=1e-4, rtol=0)


def test_iq4_nl_gives_its_longer_side_to_a_groups_peak():
    data, values = packers.ggml("IQ4_NL", 8, 256)
    data.view(-1, 18)[:, 2] = 0xF0  # Both ends of the table, so that no smaller scale serves.
    values = formats.from_gguf(data, "IQ4_NL", values.shape).dequantize()
    check(km.quantize(values, "iq4_nl"), values)
    check(km.quantize(torch.zeros(3, 40), "iq4_nl"), torch.zeros(3, 40))
    with pytest.raises(km.ArgumentError, match="weight: expected values whose scales fit f16"):
        km.quantize(torch.full((1, 32), 1e8), "iq4_nl")


@pytest.mark.parametrize("shape", [(), (1,), (19,), (19, 1)])
def test_a_scale_for_the_tensor_or_each_row(shape):
    dense, scale = torch.randn(19, 50) * 30, torch.rand(shape)
    for convert, codes in (formats.from_int8, dense.char()), (formats.from_fp8, dense.to(E4M3)):
        check(convert(codes, scale), codes.float() * scale.view(-1, 1))
        both = convert(torch.stack([codes, codes]), torch.stack([scale, 2 * scale]))
        check(both[1], codes.float() * 2 * scale.view(-1, 1))


def test_block_fp8_with_partial_blocks():
    codes, scales = torch.randn(144, 320).to(E4M3), torch.rand(2, 3)
    expected = codes.float() * torch.kron(scales, torch.ones(128, 128))[:144, :320]
    check(formats.from_fp8(codes, scales, block=(128, 128)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8, E4M3])
def test_sparse(dtype):
    dense, scales = packers.two_of_four(32, 256, dtype), torch.rand(32, 1)
    halves, positions = dense[:, :128], torch.empty(32, 32, dtype=torch.uint8)
    check(formats.from_sparse(dense, scales), dense.float() * scales, halves, positions)
    check(formats.from_sparse(dense[:19, :101]), dense[:19, :101].float())


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_storing_joining_and_splitting(encoding):
    experts = random_weight((3, 21, 300), encoding).to("cpu")
    values, rows = experts.dequantize(), torch.tensor([20, 3, 3, 17])
    for twin in pickle.loads(pickle.dumps(experts)), formats.stack([experts[i] for i in range(3)]):
        assert twin.descriptor == experts.descriptor
        assert torch.equal(twin.dequantize(), values)
    assert torch.equal(experts[1:].dequantize(), values[1:])
    joined = formats.cat([experts[1][5:], experts[1][rows], experts[1]])
    check(joined, torch.cat([values[1, 5:], values[1, rows], values[1]]))
    check(formats.cat([experts, experts]), torch.cat([values, values], 1))
    check(experts[1:, 3:9, 256:], values[1:, 3:9, 256:])
    check(experts[2][:, :256], values[2, :, :256])
    assert experts.to("meta")[0][:4].shape == (4, 300)
    assert weight_type({"shape": [3, 21, 300], **ENCODINGS[encoding]}) == experts._type


@pytest.mark.parametrize(
    "index", [(..., slice(4)), torch.tensor([[0, 1], [2, 3]]), 0, slice(0), slice(0.5), [9]]
)
def test_an_index_that_picks_no_rows_is_refused(index):
    with pytest.raises(km.ArgumentError, match="index: expected"):
        km.quantize(torch.ones(8, 8), "int8")[index]


def test_each_expert_may_bring_its_weight_shape():
    words, scales = torch.randint(1 << 30, (2, 4, 8), dtype=torch.int32), torch.rand(2, 4, 1)
    expected = formats.from_compressed_tensors(words, scales, (4, 64)).dequantize()
    check(formats.from_compressed_tensors(words, scales, torch.tensor([[4, 64]] * 2)), expected)
    with pytest.raises(km.ArgumentError, match="weight_shape: expected"):
        formats.from_compressed_tensors(words, scales, torch.tensor([[4, 64], [4, 63]]))


def test_zero_points_as_plain_numbers():
    codes = torch.ones(4, 8, dtype=torch.int8)
    check(formats.from_int8(codes, 0.5, weight_zero_point=-3), torch.full((4, 8), 2.0))
    for name, value in ("weight_zero_point", 128), ("input_zero_point", 1.5):
        with pytest.raises(km.ArgumentError, match=f"{name}: expected an integer .* got {value}"):
            formats.from_int8(codes, 0.5, input_scale=1.0, **{name: value})


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_tuning_makes_finite_weights(encoding):
    kind = weight_type({"shape": [20, 300], **ENCODINGS[encoding]})
    for layout in LAYOUTS:
        assert inputs._weight(Packed(kind, layout, ()), "cpu").dequantize().isfinite().all()


def test_a_library_and_a_jitted_function_take_any_encoding(tmp_path):
    x, first = torch.randn(3, 64), random_weight((32, 64), "nvfp4", inputs="static")
    second = random_weight((8, 32), "act_order")
    (tmp_path / "spec.toml").write_text(
        '[kernels.up]\nop = "linear"\nx = "f32[tokens, 64]"\n'
        'weight = { format = "nvfp4", shape = [32, 64], inputs = "static" }'
    )
    km.compile(tmp_path / "spec.toml", targets=["host"], out=tmp_path / "dist")
    middle = x @ first.dequantize().T
    torch.testing.assert_close(km.load(tmp_path / "dist").up(x, first), middle)
    both = km.jit(lambda x, weight: km.ops.linear(km.ops.linear(x, weight), second))
    torch.testing.assert_close(both(x, first), middle @ second.dequantize().T)


def test_joining_what_differs_only_by_its_data():
    g_idx = torch.arange(64) // 32
    made = [packers.gptq(8, 64, g_idx, 8, symmetric=True), packers.gptq(8, 64, g_idx.flip(0), 8)]
    weights = [formats.from_gptq(**tensors, bits=8) for tensors, _ in made]
    check(formats.stack(weights), torch.stack([values for _, values in made]))
    with pytest.raises(km.ArgumentError, match="one order of columns"):
        formats.cat(weights)


@pytest.mark.parametrize(
    "encodings",
    [("q4_0", "q8_0"), ("int2_fine", "awq", "gptq8", "w8"), ("q4_k", "q5_k"), ("q3_k", "q6_k")],
)
def test_joining_weights_of_mixed_encodings(encodings):
    weights = [random_weight((5, 512), encoding) for encoding in encodings]
    values = [weight.dequantize() for weight in weights]
    check(formats.cat(weights), torch.cat(values))
    check(formats.stack(weights), torch.stack(values))


def test_joined_static_scales_cover_every_range():
    codes = torch.ones(4, 8, dtype=torch.int8)
    schemes = [
        {"input_scale": 1.0, "input_zero_point": -128},
        {"input_scale": 2.0, "input_zero_point": 127},
    ]
    *_, scale, zero = formats.cat([formats.from_int8(codes, 1.0, **s) for s in schemes]).buffers
    assert (scale.item(), zero.item()) == (3.0, 42)  # From -510 to 255.
    both = formats.cat([formats.from_int8(codes, 1.0, input_scale=s) for s in (1.0, 2.0)])
    assert both.buffers[-1].item() == 2.0


def test_repacking_needs_less_than_one_more_tensor(monkeypatch):
    monkeypatch.setattr("kernmill.runtime.weight.usable_cores", lambda: 64)
    data = torch.zeros(4096, 16 * 144, dtype=torch.uint8)
    formats.from_gguf(data, "Q4_K", (4096, 4096)).to("cpu")  # Compiles what packs it.
    tracemalloc.start()  # It sees NumPy's arrays, such as the result's, and none of torch's.
    packed = formats.from_gguf(data, "Q4_K", (4096, 4096)).to("cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < peak - packed.nbytes < data.nbytes


def _mistakes():
    awq, gptq = packers.awq(16, 64, 32)[0], packers.gptq(16, 64, torch.arange(64) // 32)[0]
    nibbles, fp8 = torch.zeros(4, 32, dtype=torch.uint8), torch.zeros(4, 4).to(E4M3)
    nvfp4 = {"weight": nibbles, "weight_scale": fp8}
    gguf = {"data": torch.zeros(288, dtype=torch.uint8), "type": "Q4_K", "shape": (2, 256)}
    packed = {"weight_packed": gptq["qweight"], "weight_scale": torch.ones(8, 1)}
    small = km.quantize(torch.ones(4, 8), "int8")
    return [
        ("from_awq", awq | {"scales": torch.ones(2, 8)}, r"scales: expected shape \[any, 16\]"),
        ("from_awq", awq | {"scales": torch.ones(3, 16)}, "scales: .* divides K = 64, got 3"),
        ("from_awq", awq | {"qzeros": awq["qzeros"][:1]}, r"qzeros: expected shape \[2, 2\]"),
        ("from_awq", awq | {"qweight": awq["qweight"].long()}, "qweight: expected dtype i32"),
        ("from_awq", awq | {"qweight": None}, "qweight: expected a tensor"),
        ("from_awq", awq | {"group": 16}, "scales: expected 4 groups of 16"),
        ("from_gptq", gptq | {"bits": 7}, "bits: expected one of 2, 3, 4, 5, 6, 8, got 7"),
        ("from_gptq", gptq | {"bits": 8}, r"qzeros: expected shape \[2, 4\]"),
        (
            "from_gptq",
            gptq | {"g_idx": gptq["g_idx"] + 1},
            "g_idx: .* 0 to 1, as scales has, got 2",
        ),
        ("from_gptq", gptq | {"g_idx": gptq["g_idx"][1:]}, r"g_idx: expected shape \[64\]"),
        ("from_compressed_tensors", packed | {"weight_shape": (8, 64)}, "weight_shape: expected"),
        ("from_gguf", gguf | {"type": "Q8_K"}, "no decoder for the GGUF type 'Q8_K'"),
        ("from_gguf", gguf | {"shape": (3, 256)}, "data: expected 432 bytes .* got 288"),
        ("from_gguf", gguf | {"shape": (4, 128)}, "rows that are a multiple of 256"),
        ("from_nvfp4", nvfp4, "either it or weight_scale_2"),
        ("from_nvfp4", nvfp4 | {"weight_global_scale": 0.0}, "expected a positive number, got 0"),
        ("from_mxfp4", {"weight": nibbles, "weight_scale": nibbles}, r"expected shape \[4, 2\]"),
        ("from_fp8", {"weight": fp8, "weight_scale": torch.ones(2, 2)}, r"shape \[4, 1\]"),
        ("from_fp8", {"weight": fp8, "weight_scale": 1.0, "block": 128}, "block: expected two"),
        ("from_fp8", {"weight": fp8, "weight_scale": 1.0, "block": [1, [2]]}, "block: expected"),
        ("from_sparse", {"weight": torch.ones(4, 8).half()}, "got 4 in row 0, from column 0"),
        ("stack", {"weights": []}, "weights: expected a list of one or more"),
        ("stack", {"weights": [small, small[:2]]}, r"expected ones like .*int8\[4, 8\]"),
        ("cat", {"weights": [small, km.quantize(torch.ones(4, 8), "fp8")]}, "expected ones like"),
    ]


@pytest.mark.parametrize(("function", "args", "message"), _mistakes())
def test_a_mistake_is_named(function, args, message):
    with pytest.raises(km.Error, match=message):
        getattr(formats, function)(**args)
