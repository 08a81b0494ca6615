"""Causal attention and MLA, in bf16, on shuffled pages."""

import itertools
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from benchmarks.cuda.problems.problem import BF16, FP8, Contenders, Problem
from benchmarks.cuda.timing import Run
from kernmill import ops

MLA_SIZE, MLA_VALUE_SIZE = 576, 512
_REFERENCE_ROWS = 256  # The queries whose scores are held at once.


@dataclass
class Attention(Problem):
    """The default heads are those of Llama-70B and Qwen3-32B."""

    label: str
    batch: list[tuple[int, int]]  # Each sequence's counts of queries and of keys.
    heads: int = 64
    kv_heads: int = 8
    size: int = 128
    value_size: int = 0  # If it differs.
    page: int = 16
    fp8: bool = False  # The cache's dtype.
    rounds_q: bool = False  # To fp8 too. Only such rows admit the peers that compute in fp8.
    window: int | None = None
    has_sinks: bool = False
    shared: int = 0  # So many leading keys are common to all sequences.
    table_keys: int = 0  # The block table has room for so many, as an engine's has.
    with_starts: bool = False  # kernmill is given `query_start` even for decode.

    def __post_init__(self) -> None:
        self.value_size = self.value_size or self.size
        self.queries, self.lengths = map(list, zip(*self.batch, strict=True))
        self.is_mla, self.is_decode = self.size == MLA_SIZE, max(self.queries) == 1
        self.scale = (192 if self.is_mla else self.size) ** -0.5

    @property
    def name(self) -> str:
        return f"attention {self.label}"

    @property
    def family(self) -> str:
        if self.fp8:
            return "Attention, fp8 cache" if self.rounds_q else "Attention, fp8 cache, exact"
        return "MLA" if self.is_mla else "Attention, shared prefix" if self.shared else "Attention"

    @property
    def _cache_bytes_read(self) -> int:
        seen = sum(min(n, self.window + m - 1) if self.window else n for m, n in self.batch)
        columns = self.size + (0 if self.is_mla else self.value_size)
        keys = seen - self.shared * (len(self.batch) - 1)
        return keys * self.kv_heads * columns * (1 if self.fp8 else 2)

    @property
    def bytes(self) -> int:
        rows = sum(self.queries) * self.heads
        return self._cache_bytes_read + 2 * rows * (self.size + self.value_size)

    @property
    def rotated(self) -> int:
        """A window reads little of a large cache, of which only so many copies fit."""
        whole = sum(map(len, self.pages)) * self.page * self.kv_heads * self.size
        return max(self._cache_bytes_read, whole // 6 if self.window else 0, 3 << 20)

    @property
    def flops(self) -> int:
        seen = (at for m, n in self.batch for at in range(n - m + 1, n + 1))
        pairs = sum(min(keys, self.window or keys) for keys in seen)
        return 2 * pairs * self.heads * (self.size + self.value_size)

    @cached_property
    def pages(self) -> list[Tensor]:
        """Each sequence's, on the CPU."""
        common = self.shared // self.page
        own = [-(-length // self.page) - common for length in self.lengths]
        first, *rest = torch.randperm(common + sum(own)).int().split([common, *own])
        return [torch.cat([first, pages]) for pages in rest]

    @cached_property
    def table(self) -> Tensor:
        table = pad_sequence(self.pages, batch_first=True)
        spare = max(0, self.table_keys // self.page - table.shape[1])
        return functional.pad(table, (0, spare)).to(self.device)

    @cached_property
    def q(self) -> Tensor:
        return self.randn(sum(self.queries), self.heads, self.size)

    @cached_property
    def starts(self) -> Tensor:
        return self.ints([0, *itertools.accumulate(self.queries)])

    @cached_property
    def seq_lens(self) -> Tensor:
        return self.ints(self.lengths)

    @cached_property
    def sinks(self) -> Tensor | None:
        return self.randn(self.heads) if self.has_sinks else None

    def caches(self, copy: int) -> tuple[Tensor, Tensor]:
        """Keys and values. MLA's values are the first columns of its keys."""

        def cache(columns: int) -> Tensor:
            count = 1 + max(int(pages.max()) for pages in self.pages)
            return self.randn(count, self.page, self.kv_heads, columns).to(
                FP8 if self.fp8 else BF16
            )

        keys = self.copy_of("keys", copy, partial(cache, self.size))
        if self.is_mla:
            return keys, keys[..., : self.value_size]
        return keys, self.copy_of("values", copy, partial(cache, self.value_size))

    def unpaged(self, cache: Tensor, seq: int) -> Tensor:
        pages = cache.view(torch.uint8)[self.pages[seq]].view(cache.dtype)
        return pages.flatten(0, 1)[: self.lengths[seq]]

    def reference(self) -> Tensor:
        results = []
        for seq, queries in enumerate(self.q.split(self.queries)):
            keys, values = (self.unpaged(cache, seq).float() for cache in self.caches(0))
            positions = torch.arange(len(keys), device=self.device)
            own = positions[len(keys) - len(queries) :].split(_REFERENCE_ROWS)
            for q, at in zip(queries.split(_REFERENCE_ROWS), own, strict=True):
                results.append(self._attend(q.float(), keys, values, at[:, None] - positions))
        return torch.cat(results)

    def _attend(self, q: Tensor, keys: Tensor, values: Tensor, distance: Tensor) -> Tensor:
        scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (self.kv_heads, -1)), keys)
        hidden = (distance < 0) | (distance >= (self.window or len(keys)))
        scores = (scores * self.scale).masked_fill_(hidden, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks.float().view(self.kv_heads, -1, 1, 1))
        return torch.einsum("hgqk,khd->qhgd", (scores - total).exp(), values).flatten(1, 2)

    def ours(self) -> Contenders:
        options: dict[str, object] = {"shared_prefix": self.shared} if self.shared else {}
        options |= {"act_quant": "fp8"} if self.rounds_q else {}
        return {"kernmill": partial(self._call, **options)}

    def _call(self, copy: int, **options: object) -> Run:
        keys, values = self.caches(copy)
        return partial(
            ops.paged_attention,
            self.q,
            keys,
            None if self.is_mla else values,
            self.table,
            self.seq_lens,
            None if self.is_decode and not self.with_starts else self.starts,
            scale=self.scale,
            window=self.window,
            sinks=self.sinks,
            value_size=self.value_size if self.is_mla else None,
            **options,
        )
