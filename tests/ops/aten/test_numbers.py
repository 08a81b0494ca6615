"""What OpInfo's small samples lack: accuracy, long sums, large integers, NaN and zero divisors."""

import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import kernmill as km

ULPS = 5
HALVES = torch.float16, torch.bfloat16
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, math.inf, -math.inf, math.nan, -math.nan]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def compiled(request):
    """Runs a function through `km.jit`, with CPU tensors in and out."""
    if request.param == "cpu":
        return lambda function, *args: km.jit(function)(*args)
    gpu = request.getfixturevalue("gpu")

    def run(function, *args):
        results = km.jit(function)(*map(gpu, args))
        gpu.compiled()
        km.check_errors()
        return {name: result.cpu() for name, result in results.items()}

    return run


def floats(count=20_000):
    """Of every magnitude, subnormal ones too, near 1, and of ordinary size."""
    anywhere = torch.randint(-(2**31), 2**31, (count,)).int().view(torch.float32)
    parts = anywhere, 1 + torch.randn(count) / 100, torch.randn(count), 40 * torch.randn(count)
    return torch.cat([*parts, torch.tensor(SPECIAL)])


def pairs(values, dtype=torch.float32):
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T.contiguous()


def assert_within_ulps(actual, exact):
    for name, truth in exact.items():
        rounded = truth.float()
        above = rounded.abs().nextafter(torch.tensor(math.inf))
        unit = above - rounded.abs()
        same = (actual[name] == rounded) | (actual[name].isnan() & rounded.isnan())
        errors = ((actual[name] - truth).abs() / unit).nan_to_num(math.inf).where(~same, 0)
        assert errors.max() <= ULPS, (name, errors.argmax(), errors.max())


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def each(names):
    return lambda *args: {name: getattr(torch, name)(*args) for name in names.split()}


def test_elementary_functions_are_within_a_few_ulps(compiled):
    function = each(
        "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid erf erfc"
        " sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    )
    x = torch.cat([floats(), torch.arange(2.0**20 - 1024, 2.0**20), torch.arange(999.0) * math.pi])
    assert_within_ulps(compiled(function, x), function(x.double()))


def test_functions_of_two_floats_are_within_a_few_ulps(compiled):
    function, x = each("pow atan2 hypot fmod remainder div"), floats()
    a, b = torch.cat([torch.stack([x, x[torch.randperm(len(x))]]), pairs(SPECIAL)], 1)
    assert_within_ulps(compiled(function, a, b), function(a.double(), b.double()))


def test_exact_powers_and_logarithms_are_exact(compiled):
    def function(n):
        powers = {
            "2 ** n": 2.0**n,
            "10 ** n": 10.0 ** n.clamp(0, 10),
            "n ** 5": n.clamp(-20, 20) ** 5,
        }
        return powers | {"log2": (2.0**n).log2(), "log10": powers["10 ** n"].log10()}

    n = torch.arange(-100.0, 100)
    exact = {name: value.float() for name, value in function(n.double()).items()}
    assert_same(compiled(function, n), exact)


def test_long_sums_are_within_a_few_ulps(compiled):
    def function(x, factors):
        return {
            "sum": x.sum(),
            "rows": x.sum(1),
            "columns": x.view(-1, 4).sum(0),
            "mean": x.mean(1),
            "var": (x * 2).var(1),
            "norm": x.norm(dim=1),
            "cumsum": x.cumsum(1),
            "softmax": factors.softmax(0),
            "prod": factors.prod(),
            "cumprod": factors.cumprod(0),
        }

    x, factors = torch.rand(2, 500_000) + 100, 1 + torch.randn(50_000) / 1000
    assert_within_ulps(compiled(function, x, factors), function(x.double(), factors.double()))


@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_ops_compute_in_f32_and_round_once(compiled, dtype):
    def function(x, logits):
        return {
            "rms norm": x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
            "normalize": functional.normalize(x, dim=-1),
            "mass": logits.softmax(-1).cumsum(-1),
            "columns": x.abs().T.sum(0) / 8,
            "scalar": x / 1e5,
            "layer norm": functional.layer_norm(x, x.shape[-1:]),
        }

    args = (torch.randn(2, 4096) * 5).to(dtype), (torch.randn(2, 32000) * 2).to(dtype)
    step = torch.finfo(dtype).eps
    assert_close(compiled(function, *args), function(*args), rtol=2 * step, atol=1e-6)


@pytest.mark.parametrize("dtype", HALVES)
def test_no_rounding_between_two_ops_is_dropped(compiled, dtype):
    def function(x, narrow):
        return {"chain": (narrow / 3 * 7 + narrow).float(), "error": x / 3 - (x / 3).to(dtype)}

    x = torch.cat([floats(), torch.arange(257.0, 9000) * 3])  # The second part has ties.
    assert_same(compiled(function, x, x.to(dtype)), function(x, x.to(dtype)))


def test_every_conversion_rounds_and_wraps_as_in_torch(compiled):
    kinds = torch.float32, *HALVES, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8

    def function(x, n):
        found = {f"{kind}": x.to(kind).float() for kind in (*kinds, torch.bool)}
        return found | {f"n as {kind}": n.to(kind).float() for kind in (*kinds, torch.bool)}

    x = torch.cat([torch.rand(100) * 120, torch.tensor([0.0, 0.5, 1.001])])
    n = torch.tensor([0, 1, -1, 200, 256, -129, 70_000, 2**24 + 1, 2**40, -(2**63)])
    assert_same(compiled(function, x, n), function(x, n))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8])
def test_integers_are_exact_at_every_size(compiled, dtype):
    def function(a, b):
        divisor = b.masked_fill(b == 0, 7)
        found = each("add sub mul maximum minimum lt bitwise_xor")(a, b)
        found |= each("floor_divide remainder fmod")(a, divisor) | each("abs neg sign")(a)
        found |= {"trunc": a.div(divisor, rounding_mode="trunc"), "// 16": a // 16, "% 7": a % 7}
        found |= {"<<": a << b, ">>": a >> b, "**": a ** (b & 63), "sum": a.sum(), "amax": a.amax()}
        return found | {"cumsum": a.cumsum(0), "argmax": a.argmax(), "sort": a.sort().values}

    kind = torch.iinfo(dtype)
    edges = [kind.min + 1, kind.max, kind.max // 3, 0, 1, 2, 7, 33, 64, -1, -7]
    edges = pairs([n for n in edges if n >= kind.min], dtype)
    a, b = torch.cat([edges, torch.randint(kind.min + 1, kind.max, (2, 201), dtype=dtype)], 1)
    assert_same(compiled(function, a, b), function(a, b))


def test_constants_fold_as_they_would_run(compiled):
    def function(x):
        large = x.new_full((), 2**60 + 1)
        nan = torch.full((2,), math.nan, device=x.device)
        found = {"+": large + 1, "*": large * 7, "//": large // -3, "<": large < 2**60 + 2}
        found |= {
            "float": large.float(),
            "int8": large.to(torch.int8),
            "sum": large.expand(3).sum(),
        }
        found |= {"==": nan == nan, "!=": nan != 1, "<=": nan <= nan, "bool": nan.bool()}
        half = torch.full((), 2.5, device=x.device)
        return found | {
            "round": half.round(),
            "long": (-half).long(),
            "bf16": (half / 3).bfloat16(),
        }

    x = torch.zeros(1, dtype=torch.int64)
    assert_same(compiled(function, x), function(x))


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((3, 5), lambda x: (~x.isnan()).sum(1)),
        ((4, 4), lambda x: (x * 0 + 2).float().prod(0)),
        ((4, 4, 4), lambda x: (x * 0 + 1).sum((0, 2))),
        ((2, 64), lambda x: (x - x + 1).float().mean(1)),
    ],
)
def test_a_term_that_folds_to_a_constant_counts_each_time(compiled, shape, function):
    x = torch.randint(9, shape)
    assert_same(compiled(lambda x: {"total": function(x)}, x), {"total": function(x)})


def test_the_least_integer_by_minus_one_wraps(compiled):
    a, b = torch.tensor([-(2**63), 5]), torch.tensor([-1, -1])
    found = compiled(each("floor_divide remainder"), a, b)
    assert_same(found, {"floor_divide": torch.tensor([-(2**63), -5]), "remainder": a * 0})


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod"])
def test_an_integer_divisor_of_zero_is_an_error(compiled, name):
    with pytest.raises(km.ArgumentError, match="divisor other than 0"):
        compiled(each(name), torch.arange(37), torch.arange(37) - 30)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_infinity_and_zero_go_where_they_do_in_torch(compiled, dtype):
    def function(a, b):
        found = each("isfinite isnan isinf sign relu nan_to_num floor ceil round trunc")(a)
        found |= each("maximum minimum fmax fmin eq ne lt ge floor_divide logical_and")(a, b)
        found |= {"signbit": a.float().signbit(), "copysign": torch.ones_like(a).copysign(b)}
        found |= {"clamp": a.clamp(-1, 1), "bounds": a.clamp(b, b + 1), "signs": 1 / (a * -b)}
        rows = torch.stack([a, b, a.flip(0)], 1)
        found |= {name: getattr(rows, name)(1) for name in ("amax", "amin", "argmax", "argmin")}
        found |= {name: getattr(rows, name)(1) for name in ("sum", "nansum", "any", "cumsum")}
        found |= {"sort": rows.sort(dim=1, stable=True).indices, "top": rows.topk(2).values}
        found |= {"median": rows.median(1).values, "cummax": rows.cummax(1).values}
        return found | {"pool": functional.max_pool1d(rows[None], 2, 1), "max": rows.max(1).indices}

    a, b = pairs(SPECIAL, dtype)
    assert_same(compiled(function, a, b), function(a, b))


def test_long_rows_are_sorted_stably(compiled):
    def function(x, distinct):
        values, order = x.sort(stable=True)
        found = {"values": values, "order": order, "down": x.argsort(stable=True, descending=True)}
        found |= {f"top {k}": distinct.topk(k).indices for k in (1, 50, 3000)}
        return found | {"kth": distinct.kthvalue(77).indices, "median": distinct.median(0).indices}

    x, distinct = torch.randint(100, (3, 10_007)).float(), torch.randperm(151_936).float()
    assert_same(compiled(function, x, distinct), function(x, distinct))


def test_microkernels_read_strided_views(compiled):
    def function(x):
        found = {"sort": x.T.sort().values, "top": x[:, ::2].topk(3).indices}
        return found | {"cumsum": x.T.cumsum(1), "sum": x[::2, 1::3].sum(1)}

    x = torch.randperm(7 * 120).view(7, 120).float()
    assert_same(compiled(function, x), function(x))


@pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")
def test_scatters_that_collide_add_up_in_order(compiled):
    def function(table, index, rows):
        spread = index[:, None].expand_as(rows)
        return {
            "index_add": table.index_add(0, index, rows),
            "accumulate": table.index_put([index - 7], rows, accumulate=True),
            "amax": table.scatter_reduce(0, spread, rows, "amax", include_self=False),
        }

    args = torch.randn(7, 300), torch.randint(7, (50,)), torch.randn(50, 300)
    assert_close(compiled(function, *args), function(*args))


@pytest.mark.parametrize("target", [10, -1, 10**9])
def test_an_index_inside_an_op_is_checked(compiled, target):
    with pytest.raises(km.ArgumentError, match="expected a position on its axis"):
        loss = lambda x, targets: {"loss": functional.cross_entropy(x, targets)}  # noqa: E731
        compiled(loss, torch.randn(3, 10), torch.tensor([1, target, -100]))


@pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")
def test_a_gpt2_block(compiled):
    def block(x, y, gain, up, down):
        z = x + y
        hidden = functional.layer_norm(z, z.shape[-1:], gain, gain).flatten(0, 1)
        hidden = functional.gelu(torch.addmm(up[0], hidden, up), approximate="tanh")
        return {"residual": z, "out": z + (hidden @ down).view_as(z)}

    x, y = torch.randn(2, 1, 128, 768)
    args = x, y, torch.randn(768), torch.randn(768, 96) / 28, torch.randn(96, 768) / 10
    assert_close(compiled(block, *args), block(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fill", [-math.inf, math.inf, math.nan, torch.finfo().min])
def test_a_float_argument_may_be_any_f32(compiled, fill):
    def function(x, fill):
        return {"masked": x.masked_fill(x < 0, fill), "clamped": x.clamp(min=fill)}

    x = torch.randn(9)
    assert_same(compiled(function, x, fill), function(x, torch.tensor(fill)))


@pytest.mark.parametrize("function", [torch.clone, lambda x: torch.full_like(x, -1.5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_function_of_one_copy_or_fill(compiled, function, dtype):
    x = torch.randn(3, 5).to(dtype)
    assert_same(compiled(lambda x: {"y": function(x)}, x), {"y": function(x)})


def test_a_float_argument_promotes_as_a_float(compiled):
    def function(x, scale):
        return {"rows": x * scale, "sum": x.sum() * (1 - scale), "count": (x > 0).sum() * scale}

    x = torch.arange(9).bfloat16()
    assert_same(compiled(function, x, 0.25), function(x, 0.25))


def test_an_assertion_is_checked(compiled):
    def function(x):
        torch._assert_async((x > 0).all(), "x is positive")
        return {"log": x.log()}

    with pytest.raises(km.ArgumentError, match="x is positive"):
        compiled(function, torch.arange(5.0))


def test_distances_treat_nan_as_torchs_do(compiled):
    def function(a, b):
        return {str(order): torch.cdist(a, b, order) for order in (0, math.inf)}

    a, b = torch.tensor([[1.0, math.nan], [3, 5]]), torch.tensor([[1.0, 2], [0, 0]])
    assert_same(compiled(function, a, b), function(a, b))


def test_a_logspace_rounds_its_bounds_and_steps_as_torchs_does(compiled):
    def function(start):
        like = {"dtype": torch.bfloat16, "device": start.device}
        return {str(count): torch.logspace(start, -3, count, **like) for count in (1, 2)}

    for start in torch.tensor([4.3, math.inf]):
        assert_same(compiled(function, start), function(start))
