"""Arrays whose address, shape and strides do not tell the whole story.

Each is tried after an ordinary call of the same shapes, whose checks a repeated call skips.
"""

import pickle

import numpy as np
import pytest
import torch
from guards import Guards, fenced
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import kernmill as km
from kernmill import ops
from kernmill._conformance import cases, reference
from kernmill.runtime.weight import restore

ROWS, HIDDEN = 7, 576
WEIGHT = torch.linspace(-1, 2, HIDDEN)


def norm(x, **options):
    return ops.rms_norm(x, WEIGHT, **options)


def negative_bit(x):
    return torch.complex(x, -x).conj().imag


def between_elements(x):
    memory = fenced(x.nbytes + 1).numpy()[-x.nbytes - 1 : -1]
    return torch.frombuffer(memory, dtype=x.dtype).view(x.shape).copy_(x)


def read_only(x):
    return np.broadcast_to(x.numpy(), x.shape)


def backwards(x):
    return Guards()(x.flip(0, 1)).numpy()[::-1, ::-1]


class Exporter:
    def __init__(self, x):
        self.__dlpack__ = x.__dlpack__

    __dlpack__ = None


def shrunk(size, rows_before=0):
    def make(x):
        (x := torch.cat([x[:rows_before], x])[rows_before:]).untyped_storage().resize_(size)
        return x

    return make


READABLE = {
    "negative bit": negative_bit,
    "negative bit and padded rows": lambda x: torch._neg_view(cases.awkward(-x)),
    "read-only": read_only,
    "negative strides": backwards,
    "requires grad": lambda x: x.clone().requires_grad_() * 1,
    "parameter": torch.nn.Parameter,
    "between elements": between_elements,
    "DLPack": lambda x: Exporter(cases.awkward(x)),
    "DLPack by columns": lambda x: Exporter(x.T.contiguous().T),
}
HOLLOW = {
    "freed": shrunk(0),
    "shrunk": shrunk(4 * ROWS * HIDDEN - 1),
    "a freed view": shrunk(0, rows_before=1),
    "a shrunk view": shrunk(4 * ROWS * HIDDEN, rows_before=1),
    "sparse": torch.Tensor.to_sparse,
    "mkldnn": torch.Tensor.to_mkldnn,
    "nested": lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    "meta": lambda x: x.to("meta"),
    "fake": lambda x: FakeTensorMode().from_tensor(x),
    "lazy zeros": lambda x: torch._efficientzerotensor(x.shape),
    "big-endian": lambda x: x.numpy().astype(">f4"),
    "objects": lambda x: x.numpy().astype(object),
}


@pytest.mark.parametrize("kind", READABLE)
def test_an_odd_input_gives_the_same_result(kind):
    x = torch.randn(ROWS, HIDDEN)
    expected = norm(x)
    norm(cases.awkward(x))
    assert torch.equal(norm(READABLE[kind](x)), expected)


def test_an_expanded_input_gives_the_same_result():
    x = Guards()(torch.randn(HIDDEN)).expand(ROWS, -1)
    assert torch.equal(norm(x), norm(x.contiguous()))


@pytest.mark.parametrize("name", ["x", "out"])
@pytest.mark.parametrize("kind", HOLLOW)
def test_a_tensor_without_its_elements_is_refused(kind, name):
    args = {"x": torch.randn(ROWS, HIDDEN), "out": torch.ones(ROWS, HIDDEN)}
    norm(**args), norm(args["x"][0].expand(ROWS, -1), out=args["out"])
    with pytest.raises(km.ArgumentError, match="expected"):
        norm(**args | {name: HOLLOW[kind](args[name])})


def test_a_shrunk_storage_is_refused_when_a_call_is_checked():
    x = shrunk(64)(torch.ones(211, HIDDEN))
    for use in (norm, lambda x: km.quantize(x, "int8")):
        with pytest.raises(km.ArgumentError, match="storage was freed or shrunk"):
            use(x)


@pytest.mark.parametrize("size", [0, 4 * HIDDEN])
def test_a_captured_tensor_is_refused_for_as_long_as_its_storage_is_shrunk(size):
    flat, x = torch.ones(2 * HIDDEN), torch.randn(ROWS, HIDDEN)
    gain = flat[HIDDEN:]
    compiled = km.jit(lambda x: ops.rms_norm(x, gain))
    expected = compiled(x)
    flat.untyped_storage().resize_(size)
    with pytest.raises(km.ArgumentError, match="storage was freed or shrunk"):
        compiled(x)
    flat.untyped_storage().resize_(8 * HIDDEN)
    flat.fill_(2)
    assert torch.equal(compiled(x), 2 * expected)


def test_a_tensor_of_vmap_is_refused():
    x = torch.randn(2, ROWS, HIDDEN)
    norm(x[0])
    for batch in (x, x[:, 1:]):
        with pytest.raises(km.ArgumentError, match="x: expected a tensor with memory"):
            torch.vmap(norm)(batch)


def test_the_negative_bit_is_never_lost():
    x = torch.randn(ROWS, HIDDEN)
    assert_close(*(km.quantize(t, "int8").dequantize() for t in (negative_bit(x), x)))
    with pytest.raises(km.ArgumentError, match="out: expected a tensor whose negative bit"):
        norm(x, out=torch._neg_view(cases.awkward(x)))


def test_an_input_that_is_copied_may_not_overlap_an_output():
    memory = np.ones((2 * ROWS, HIDDEN), np.float32)
    before, after = memory[ROWS - 1 :: -1], memory[: ROWS - 1 : -1]
    norm(before, out=memory[ROWS:]), norm(after, out=memory[:ROWS])
    for x in (after, memory[1:].reshape(-1)[: ROWS * HIDDEN].reshape(HIDDEN, ROWS).T):
        with pytest.raises(km.ArgumentError, match=r"out: expected memory of its own.*overlaps x"):
            norm(x, out=memory[ROWS - 1 : -1])


def test_one_row_may_be_its_own_output_after_a_call_with_other_strides():
    x = torch.randn(1, HIDDEN)
    expected = norm(x, out=torch.empty(1, 2 * HIDDEN)[:, :HIDDEN])
    assert torch.equal(norm(x, out=x), expected)


@pytest.fixture
def product():
    args = next(cases.linear(cases.F32, 50, 576, cases.INT4))
    return args["x"], args["weight"], ops.linear(**args)


def test_a_weight_at_any_address_serves_a_cpu(product):
    x, weight, expected = product
    moved = restore(weight.descriptor, list(map(between_elements, weight.buffers)))
    assert torch.equal(ops.linear(x, moved), expected)
    assert torch.equal(ops.linear(x, pickle.loads(pickle.dumps(moved))), expected)
    assert reference.error(expected, x @ weight.dequantize().T) < reference.TOLERANCE[cases.F32]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (HOLLOW["fake"], "got FakeTensor"),
        (shrunk(8), "freed or shrunk"),
        (lambda buffer: buffer[:, 1:], "expected buffers"),
        (lambda buffer: buffer.mT.contiguous().mT, "expected contiguous"),
        (lambda buffer: buffer.view(torch.uint8).numpy(), "expected buffers"),
    ],
)
def test_a_weight_with_a_bad_buffer_is_refused(product, change, message):
    x, weight, _ = product
    codes, scales = weight.buffers
    bad = km.Weight(weight._type, weight.layout, [codes, change(scales)])
    for use in (lambda: ops.linear(x, bad), bad.dequantize):
        with pytest.raises(km.ArgumentError, match=message):
            use()


@pytest.mark.parametrize("size", [0, 64])
def test_a_weight_whose_storage_was_shrunk_is_refused(product, size):
    x, weight, _ = product
    weight.buffers[0].untyped_storage().resize_(size)
    for use in (lambda: ops.linear(x, weight), weight.dequantize):
        with pytest.raises(km.ArgumentError, match="freed or shrunk"):
            use()


@pytest.mark.gpu
def test_a_misaligned_weight_is_refused_on_a_gpu(gpu):
    args = next(cases.linear(cases.BF16, 144, 2304, cases.INT4))
    x, weight = gpu(args["x"]), gpu(args["weight"])
    ops.linear(x, weight)
    gpu.compiled()
    codes, *others = weight.buffers
    shifted = codes.new_empty(codes.numel() + 4)[4:].view(codes.shape).copy_(codes)
    with pytest.raises(km.ArgumentError, match="multiples of 16 bytes"):
        ops.linear(x, restore(weight.descriptor, [shifted, *others]))


def test_one_is_not_taken_for_a_remembered_true():
    x, cache = torch.randn(1, 1, 8), torch.randn(1, 4, 1, 8)
    args = x, cache, cache, torch.zeros(1, 1).int(), torch.ones(1).int()
    km.ops.paged_attention(*args, causal=True)
    with pytest.raises(km.ArgumentError, match="causal"):
        km.ops.paged_attention(*args, causal=1)
