"""The attention ops that only move memory, for both devices. Bytes count reads and writes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.kv_layouts import (
    HEADS,
    KV_HEADS,
    LATENT,
    PAGE,
    ROTARY,
    SIZE,
    Run,
    Work,
    giving,
    randn,
)
from kernmill.compat import vllm

_SCALE = 0.3


def _rows(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    keys.flatten(0, 1)[slots], values.flatten(0, 1)[slots] = k, v


def _codes(x: Tensor, scale: Tensor | float) -> Tensor:
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def _fp8_rows(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    _rows(_codes(k, _SCALE), _codes(v, _SCALE), keys, values, slots)


def _split(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    keys[slots // PAGE, :, :, slots % PAGE] = k.unflatten(2, (-1, keys.shape[4]))
    values[slots // PAGE, :, :, slots % PAGE] = v


def _latent(latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor) -> None:
    cache.flatten(0, 1)[slots] = torch.cat([latent, rotary], 1)


def _scaled_latent(latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor) -> None:
    runs = latent.float().unflatten(1, (-1, 128))
    scales = runs.abs().amax(2, keepdim=True) / runs.new_full((), 448)
    parts = _codes(runs, scales), scales, rotary
    cache.flatten(0, 1)[slots] = torch.cat([x.flatten(1).view(torch.uint8) for x in parts], 1)


class _Layout(NamedTuple):
    adapter: Callable[..., None]
    in_torch: Callable[..., None]
    kv_cache_dtype: str
    rows: list[tuple[int, ...]]
    blocks: list[tuple[int, ...]]


_HEADS, _MLA = [(KV_HEADS, SIZE)] * 2, [(LATENT,), (ROTARY,)]
_FLASH, _X_SPLIT = (
    [(PAGE, KV_HEADS, SIZE)] * 2,
    [(KV_HEADS, SIZE // 8, PAGE, 8), (KV_HEADS, SIZE, PAGE)],
)
LAYOUTS = {
    "flash": _Layout(vllm.reshape_and_cache_flash, _rows, "auto", _HEADS, _FLASH),
    "flash fp8": _Layout(vllm.reshape_and_cache_flash, _fp8_rows, "fp8", _HEADS, _FLASH),
    "x-split": _Layout(vllm.reshape_and_cache, _split, "auto", _HEADS, _X_SPLIT),
    "mla": _Layout(vllm.concat_and_cache_mla, _latent, "auto", _MLA, [(PAGE, LATENT + ROTARY)]),
    "mla fp8": _Layout(
        vllm.concat_and_cache_mla, _scaled_latent, "fp8_ds_mla", _MLA, [(PAGE, 656)]
    ),
}


def _work(
    ours: Callable[[], Run], make: Callable[[Any], Run], in_torch: Any, moved: int, device: str
) -> Work:
    contenders = {"kernmill": ours, "torch eager": partial(make, in_torch)}
    if device == "cpu":
        contenders["torch.compile"] = partial(make, torch.compile(in_torch, dynamic=False))
    return Work(lambda: make(in_torch)().float(), contenders, moved, 0)


def write(name: str, tokens: int, device: str) -> Work:
    """A prompt's keys and values go to shuffled pages. The result is the last cache."""
    layout, pages = LAYOUTS[name], torch.randperm(tokens // PAGE, device=device)
    slots = (pages[:, None] * PAGE + torch.arange(PAGE, device=device)).flatten()
    rows = [randn(device, tokens, *shape) for shape in layout.rows]
    dtype = torch.bfloat16 if layout.kv_cache_dtype == "auto" else torch.uint8

    def make(function: Any, *options: Any) -> Run:
        caches = [slots.new_zeros(len(pages), *block, dtype=dtype) for block in layout.blocks]
        return giving(caches[-1], function, *(x.clone() for x in rows), *caches, slots, *options)

    scales = [torch.full((1,), _SCALE, device=device) for _ in layout.blocks]
    ours = partial(make, layout.adapter, layout.kv_cache_dtype, *scales)
    written = len(pages) * sum(map(math.prod, layout.blocks)) * dtype.itemsize
    return _work(ours, make, layout.in_torch, sum(x.nbytes for x in rows) + written, device)


def _merge(out: Tensor, lse: Tensor, x: Tensor, x_lse: Tensor, y: Tensor, y_lse: Tensor) -> None:
    lse.copy_(torch.logaddexp(x_lse, y_lse))
    share = torch.sigmoid(x_lse - y_lse).T[..., None]
    out.copy_(x * share + y * (1 - share))


def merge(tokens: int, device: str) -> Work:
    x, y = randn(device, 2, tokens, HEADS, SIZE)
    lses = torch.randn(3, HEADS, tokens, device=device)

    def make(function: Any) -> Run:
        out, (lse, x_lse, y_lse) = torch.empty_like(x), (each.clone() for each in lses)
        return giving(out, function, out, lse, x.clone(), x_lse, y.clone(), y_lse)

    ours = partial(make, vllm.merge_attn_states)
    return _work(ours, make, _merge, 3 * x.nbytes + lses.nbytes, device)
