"""The work that contenders share: inputs, an f32 reference, and what the work must cost."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cpu.case import Case
from benchmarks.cpu.weights import shared_grid

# Limits on the relative L2 error. A wrong layout gives about 1, and each rounding of activations
# to int8 about 0.01.
FLOAT_TOLERANCE = 0.02
QUANTIZED_TOLERANCE = 0.05


class Workload(ABC):
    operations = 0  # Two per multiply-add.
    nbytes = 0  # The least that one call moves through memory.
    tolerance = FLOAT_TOLERANCE
    calls_per_sample = 1

    @abstractmethod
    def reference(self) -> Tensor: ...

    def advance(self) -> None:  # noqa: B027
        """Change, in place, any input that selects which weights are read."""

    def between_calls(self) -> None:  # noqa: B027
        """Other work of the program, which is not timed."""


class DenseGemm(Workload):
    def __init__(self, m: int, n: int, k: int, dtype: torch.dtype) -> None:
        self.x = torch.randn(m, k).to(dtype)
        self.weight = (torch.randn(n, k) / math.sqrt(k)).to(dtype)
        self.operations, self.nbytes = 2 * m * n * k, self.weight.nbytes

    def reference(self) -> Tensor:
        return self.x.float() @ self.weight.float().T


class QuantizedGemm(Workload):
    """Activations and results are f32, as in most of the peers."""

    tolerance = QUANTIZED_TOLERANCE

    def __init__(self, m: int, n: int, k: int, bits: int) -> None:
        self.m, self.n, self.k = m, n, k
        self.x, self.weight = torch.randn(m, k), shared_grid(bits, n, k)
        self.operations, self.nbytes = 2 * m * n * k, self.weight.nbytes

    def reference(self) -> Tensor:
        return self.x @ self.weight.dense.T


class GemmAmidTorchOps(QuantizedGemm):
    """An eager op on all of torch's threads runs before each call, and leaves them spinning."""

    def __init__(self, m: int, n: int, k: int, bits: int) -> None:
        super().__init__(m, n, k, bits)
        self._residual = torch.zeros(torch.get_num_threads() << 16)

    def between_calls(self) -> None:
        self._residual.add_(1)


class Pages(NamedTuple):
    k: Tensor  # [blocks, block_size, kv_heads, head_size]
    v: Tensor
    table: Tensor  # [seqs, pages], padded with -1.


class Attention(Workload):
    """Decode, or causal prefill of whole sequences. The result is [seqs, queries, heads, size].

    q, k and v are [seqs, heads, tokens, size], with k and v padded to the longest sequence.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        *,
        prefill: bool = False,
        heads: int = 32,
        kv_heads: int = 8,
        head_size: int = 128,
        dtype: torch.dtype = torch.float16,
    ) -> None:
        self.lengths, self.prefill = list(lengths), prefill
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.queries, self.scale = max(lengths) if prefill else 1, head_size**-0.5
        self.q = torch.randn(len(lengths), heads, self.queries, head_size).to(dtype)
        self.k, self.v = torch.randn(2, len(lengths), kv_heads, max(lengths), head_size).to(dtype)
        pairs = sum(n * (n + 1) // 2 if prefill else n for n in lengths)
        self.operations, self.nbytes = 4 * heads * head_size * pairs, self.cache_bytes(dtype)

    def cache_bytes(self, dtype: torch.dtype) -> int:
        return 2 * sum(self.lengths) * self.kv_heads * self.head_size * dtype.itemsize

    def folded_q(self) -> Tensor:
        """Each group's query heads as the rows of one head, so that decode reads K and V once."""
        return self.q.view(len(self.lengths), self.kv_heads, -1, self.head_size)

    def new_tokens(self) -> list[Tensor]:
        """This step's q, k and v as [seqs, queries, heads * size], for peers that append them."""
        k, v = (
            torch.stack([t[seq, :, n - self.queries : n] for seq, n in enumerate(self.lengths)])
            for t in (self.k, self.v)
        )
        return [t.transpose(1, 2).flatten(2).contiguous() for t in (self.q, k, v)]

    def paged(self, block_size: int, blocks: int | None = None) -> Pages:
        """A new cache with the pages in random blocks. By default it has no spare ones."""
        counts = torch.tensor([math.ceil(n / block_size) for n in self.lengths])
        used = torch.arange(int(counts.max())) < counts[:, None]
        blocks = blocks or int(counts.sum())
        table = torch.full(used.shape, -1)
        table[used] = torch.randperm(blocks)[: int(counts.sum())]

        def scatter(t: Tensor) -> Tensor:
            tokens = functional.pad(t, (0, 0, 0, -t.shape[2] % block_size)).transpose(1, 2)
            cache = t.new_zeros(blocks, block_size, self.kv_heads, self.head_size)
            cache[table[used]] = tokens.unflatten(1, (-1, block_size))[used]
            return cache

        return Pages(scatter(self.k), scatter(self.v), table.int())

    def sequence(self, seq: int) -> Self:
        part, length = copy.copy(self), self.lengths[seq]
        part.lengths, part.q = [length], self.q[seq : seq + 1]
        part.k, part.v = (t[seq : seq + 1, :, :length].contiguous() for t in (self.k, self.v))
        return part

    def reference(self) -> Tensor:
        results = []
        for seq, length in enumerate(self.lengths):
            q = self.q[seq].float().unflatten(0, (self.kv_heads, -1))
            k, v = (t[seq, :, :length].float() for t in (self.k, self.v))
            scores = torch.einsum("hgqd,hkd->hgqk", q, k) * self.scale
            if self.prefill:
                scores += torch.full(scores.shape[-2:], -math.inf).triu(1)
            results.append(torch.einsum("hgqk,hkd->qhgd", scores.softmax(-1), v))
        return torch.stack(results)


def each_sequence(contender: Callable[[Attention], Case], work: Attention) -> Case:
    """Run a ragged batch, with no padding, on a library that takes only equal lengths."""
    if len(set(work.lengths)) == 1:
        return contender(work)
    cases = [contender(work.sequence(seq)) for seq in range(len(work.lengths))]
    return Case(
        lambda: [case.run() for case in cases],
        sum(case.nbytes for case in cases),
        lambda parts: torch.cat([c.result(p).flatten() for c, p in zip(cases, parts, strict=True)]),
    )


class WriteKv(Workload):
    """The result is the keys, then the values, as read back from the cache."""

    tolerance = 0.0

    def __init__(self, tokens: int, kv_heads: int = 8, head_size: int = 128) -> None:
        self.k, self.v = torch.randn(2, tokens, kv_heads, head_size).half()

    def reference(self) -> Tensor:
        return torch.stack([self.k, self.v]).float()


class Moe(Workload):
    """Top-k routing from given logits, then 4-bit SwiGLU experts. Rows of w13 are [gate; up]."""

    experts, top_k, hidden, inner = 32, 4, 2048, 768
    tolerance = 2 * QUANTIZED_TOLERANCE  # Two quantized products in a row.

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.x, self.logits = torch.randn(tokens, self.hidden), torch.randn(tokens, self.experts)
        self.logits[0, : self.top_k] += 10  # So that `advance` visits disjoint sets of experts.
        self.w13 = shared_grid(4, self.experts, 2 * self.inner, self.hidden)
        self.w2 = shared_grid(4, self.experts, self.hidden, self.inner)
        active = len(self.logits.topk(self.top_k).indices.unique())
        self.operations = 6 * tokens * self.top_k * self.hidden * self.inner
        self.nbytes = (self.w13.nbytes + self.w2.nbytes) * active // self.experts

    def advance(self) -> None:
        self.logits.copy_(self.logits.roll(self.top_k, 1))

    def reference(self) -> Tensor:
        top, ids = self.logits.topk(self.top_k)
        shares, out = top.softmax(-1), torch.zeros_like(self.x)
        for expert in ids.unique().tolist():
            rows, ranks = torch.where(ids == expert)
            y = silu_and_mul(self.x[rows] @ self.w13.dense[expert].T) @ self.w2.dense[expert].T
            out.index_add_(0, rows, y * shares[rows, ranks, None])
        return out


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


class RowOp(Workload):
    """An op on bf16 rows. Its bytes count both what it reads and what it writes."""

    def __init__(self, definition: Callable[..., Tensor], *shapes: tuple[int, ...]) -> None:
        self.definition = definition
        self.args = [torch.randn(shape).bfloat16() for shape in shapes]
        self.nbytes = sum(t.nbytes for t in (*self.args, definition(*self.args)))

    def case(self, function: Callable[..., Tensor]) -> Case:
        args = [t.clone() for t in self.args]
        return Case(lambda: function(*args), sum(t.nbytes for t in args))

    def reference(self) -> Tensor:
        return self.definition(*(t.float() for t in self.args))


class TinyOp(Workload):
    """So little work that the time is that of the call itself."""

    calls_per_sample = 100

    def __init__(self) -> None:
        self.x = torch.randn(1, 128)

    def reference(self) -> Tensor:
        return silu_and_mul(self.x)
