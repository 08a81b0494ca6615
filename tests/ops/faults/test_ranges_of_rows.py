"""Experts whose ranges of rows overlap would race, and rows without room would stray."""

import pytest
import torch
from harness import for_cases, on

import kernmill as km


@on("host", "emulated")
@for_cases("_ranged_linear")
def test_rows_of_a_product(case, backend):
    args = next(case.calls())  # Its experts have 2, 0 and 1 rows.
    backend(case.op, args)
    first = args["y"][:2].clone()
    args["x"][2:], args["starts"] = args["x"][:2], torch.tensor([2, 3, 0])
    backend(case.op, args)
    assert torch.equal(args["y"][2:], first)
    for starts in ([0, 2, 1], [2, 0, 2]):
        with pytest.raises(km.ArgumentError, match="do not overlap"):
            backend(case.op, args | {"starts": torch.tensor(starts)})


@on("host", "emulated")
@for_cases("_quantize_swizzled-float16-320-experts")
def test_rows_of_scales(case, backend):
    args = next(args for args in case.calls() if len(args["x"]) == 131)  # With 1, 0 and 129 rows.
    backend(case.op, args)
    codes = args["out"].clone()
    args["out"][:130] = 0
    backend(case.op, args | {"scale_starts": torch.tensor([129, 0, 0, 384]).int()})
    assert torch.equal(args["out"], codes)
    for starts in ([0, 128, 0, 384], [128, 0, 0, 384]):
        with pytest.raises(km.ArgumentError, match="separate rows"):
            backend(case.op, args | {"scale_starts": torch.tensor(starts).int()})


@on("host", "emulated")
@for_cases("_quantize_swizzled-bfloat16-80")
def test_scales_without_room_for_the_last_tile_get_no_padding(case, backend):
    args = next(args for args in case.calls() if len(args["x"]) == 131)
    memory = torch.ones(2048, dtype=torch.uint8)
    with pytest.raises(km.ArgumentError, match="has room for"):
        backend(case.op, args | {"scales": memory[:1536]})
    assert memory.eq(1).all()


@on("host")
@for_cases("_quantize_static")
@pytest.mark.parametrize("row_blocks", [0, 4])
def test_blocks_of_scales_must_cover_the_rows(case, backend, row_blocks):
    args = next(case.calls())
    backend(case.op, args)
    args |= {name: args[name][:1].repeat(6, 1) for name in ("x", "out")}
    with pytest.raises(km.ArgumentError, match="equal blocks that cover 6 rows"):
        backend(case.op, args | {"scale": args["scale"][:1].repeat(row_blocks, 1)})
