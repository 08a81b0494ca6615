# Written by tools/write_stub.py from the ops' definitions.

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, overload

from numpy.typing import NDArray
from torch import Tensor

from kernmill.runtime.weight import Weight

class _Array(Protocol):
    """A torch tensor, a NumPy array, or anything else that exports DLPack."""
    def __dlpack_device__(self) -> Any: ...

_A = TypeVar("_A", Tensor, NDArray[Any], _Array)

__all__ = [
    "activation",
    "add_lora",
    "batched_linear",
    "causal_conv1d",
    "fused_experts",
    "gated_activation",
    "gated_delta_rule",
    "grouped_linear",
    "hadamard_transform",
    "indexer_scores",
    "layer_norm",
    "linear",
    "log_probs",
    "merge_attention",
    "paged_attention",
    "quantize_rows",
    "rms_norm",
    "rotary_embedding",
    "sample",
    "select_experts",
    "selective_scan",
    "silu_and_mul",
    "sum_experts",
    "topk_softmax",
    "verify_drafts",
    "write_kv",
]

def activation(x: _A, activation: str, *, out: _Array | None = None) -> _A:
    """Apply silu, gelu, gelu_tanh, gelu_quick, gelu_new, gelu_fast, relu or relu2 elementwise.

    x: T[..., hidden]; out: T[..., hidden]
    """

def add_lora(
    y: _Array, x: _Array, down: _Array, up: _Array, ids: _Array, *, scale: float = 1.0
) -> None:
    """Adds scale * up[id] @ down[id] @ x to each row of y, for its own adapter. -1 adds nothing.

    The scaled product with `down` is rounded to x's dtype.

    y: T[tokens, n]; x: T[tokens, k]; down: T[adapters, rank, k]; up: T[adapters, n, rank];
    ids: index[tokens]
    """

def batched_linear(
    x: _A,
    weight: _Array | Weight,
    bias: _Array | None = None,
    *,
    act_quant: str | None = None,
    out: _Array | None = None,
) -> _A:
    """`linear` of x[b], weight[b] and bias[b], for each b.

    x: T[batch, rows, k]; weight: T[batch, n, k]; bias: float[batch, n]; out: T[batch, rows, n]
    """

def causal_conv1d(
    x: _A,
    weight: _Array,
    bias: _Array | None = None,
    states: _Array | None = None,
    *,
    activation: str | None = None,
    query_start: _Array | None = None,
    slots: _Array | None = None,
    has_state: _Array | None = None,
    accepted: _Array | None = None,
    out: _Array | None = None,
) -> _A:
    """Convolves each channel with its own weights, of which the last meets the present token.

    A state is the inputs before the sequence, oldest first. `activation` is None or "silu".

    x: T[batch, tokens, dim]; weight: float[dim, history+1]; bias: float[dim];
    states: float[all_slots, dim, history]; query_start: index[seqs+1]; slots: index[seqs, drafts?];
    has_state: bool[seqs]; accepted: index[seqs]; out: T[batch, tokens, dim]
    """

def fused_experts(
    x: _A,
    w13: _Array | Weight,
    w2: _Array | Weight,
    topk_weights: _Array,
    topk_ids: _Array,
    *,
    activation: str = "silu",
    act_quant: str | None = None,
    w13_bias: _Array | None = None,
    w2_bias: _Array | None = None,
    expert_map: _Array | None = None,
    gate: str | None = "first",
    alpha: float = 1.702,
    limit: float = 7.0,
    weights_on_input: bool = False,
    out: _Array | None = None,
) -> _A:
    """The weighted sum of each token's experts, each a gated MLP with w13 = [gate; up].

    `expert_map` turns an id into an index of w13 and w2. An id or index of -1 adds nothing.
    `activation`, `alpha`, `limit` and `gate`, which may give w13's rows another order, are
    `gated_activation`'s. With `gate=None`, w13 is the up projection alone. `weights_on_input`
    scales what each expert is given, and not what it gives.

    x: T[tokens, hidden]; w13: T[experts, projected, hidden]; w2: T[experts, hidden, inner];
    topk_weights: float[tokens, k]; topk_ids: index[tokens, k]; w13_bias: float[experts, projected];
    w2_bias: float[experts, hidden]; expert_map: index[all_experts]; out: T[tokens, hidden]
    """

def gated_activation(
    x: _A,
    activation: str = "silu",
    *,
    gate: str = "first",
    alpha: float = 1.702,
    limit: float = 7.0,
    threshold: float = 0.0,
    stepwise: bool = False,
    out: _Array | None = None,
) -> _A:
    """An activation of each row's gates, times its other half.

    The gates are the "first" or "second" half, or the "even" columns. "relu" is zero up to
    `threshold`. "swigluoai" gives g * sigmoid(alpha * g) * (u + 1), where the gate g is at most
    `limit` and u is within it, and "silu_clamped" gives silu(g) * u with the same bounds. "situ"
    gives 4 tanh(g / 4) * sigmoid(g) * 25 tanh(u / 25). `stepwise` rounds the activation to x's
    dtype before the product.

    x: T[..., 2*inner]; out: T[..., inner]
    """

def gated_delta_rule(
    q: _A,
    k: _Array,
    v: _Array,
    g: _Array,
    beta: _Array,
    states: _Array | None = None,
    *,
    scale: float | None = None,
    normalize: bool = False,
    eps: float = 1e-06,
    query_start: _Array | None = None,
    slots: _Array | None = None,
    has_state: _Array | None = None,
    accepted: _Array | None = None,
    erase: bool = True,
    D: _Array | None = None,
    transposed_states: bool = False,
    out: _Array | None = None,
) -> _A:
    """Linear attention: S = exp(g) S, then S += k (beta (v - k S)), which gives scale q S + D v.

    g is a number for each head, or for each row of its state. `normalize` divides q and k by the
    root of their sum of squares plus `eps`. Without `erase`, k S is left out, as in Mamba-2.
    A state is [key_size, value_size], or with `transposed_states` the other way round.

    q: T[batch, tokens, key_heads, key_size]; k: T[batch, tokens, key_heads, key_size];
    v: T[batch, tokens, heads, value_size]; g: float[batch, tokens, heads, key_size?];
    beta: float[batch, tokens, heads]; states: float[all_slots, heads, state_rows, state_columns];
    query_start: index[seqs+1]; slots: index[seqs, drafts?]; has_state: bool[seqs];
    accepted: index[seqs]; D: float[heads]; out: T[batch, tokens, heads, value_size]
    """

def grouped_linear(
    x: _A,
    weight: _Array | Weight,
    ids: _Array,
    bias: _Array | None = None,
    *,
    act_quant: str | None = None,
    out: _Array | None = None,
) -> _A:
    """`linear` of each token with each of the experts that `ids` names. An id of -1 gives zeros.

    x: T[tokens, k]; weight: T[experts, n, k]; ids: index[tokens, choices]; bias: float[experts, n];
    out: T[tokens, choices, n]
    """

def hadamard_transform(x: _A, *, out: _Array | None = None) -> _A:
    """Multiply each row by Sylvester's Hadamard matrix, scaled to be orthogonal.

    x: T[..., n]; out: T[..., n]
    """

def indexer_scores(
    q: _Array,
    weights: _Array,
    k_cache: _Array,
    block_table: _Array,
    seq_ids: _Array,
    lengths: _Array,
    scores: _Array,
    *,
    k_scales: _Array | None = None,
) -> None:
    """Write how much each token wants each key of a paged cache, as in DeepSeek's sparse attention.

    A score is the sum over the heads of `weights * relu(q . k)`, times the key's scale. Token t
    sees the first `lengths[t]` keys of row `seq_ids[t]` of the table, and the others score -inf.

    q: T[tokens, heads, head_size]; weights: float[tokens, heads];
    k_cache: T|fp8[blocks, block_size, head_size]; block_table: index[seqs, pages];
    seq_ids: index[tokens]; lengths: index[tokens]; scores: f32[tokens, keys];
    k_scales: f32[blocks, block_size]
    """

def layer_norm(
    x: _A,
    weight: _Array | None = None,
    bias: _Array | None = None,
    *,
    eps: float = 1e-05,
    residual: _Array | None = None,
    out: _Array | None = None,
) -> _A:
    """Give each row a mean of 0 and a variance of 1, then multiply by `weight` and add `bias`.

    With `residual`, x is first added to that in place, and the sum is normalized.

    x: T[..., hidden]; weight: float[hidden]; bias: float[hidden]; residual: T[..., hidden];
    out: T[..., hidden]
    """

def linear(
    x: _A,
    weight: _Array | Weight,
    bias: _Array | None = None,
    *,
    act_quant: str | None = None,
    out: _Array | None = None,
) -> _A:
    """x @ weight.T + bias, summed in f32, for a tensor or a quantized `Weight`.

    `act_quant` first rounds x to "int8" or "fp8", with a scale for each token and weight group
    unless the `Weight` brings its checkpoint's scheme, or to "nvfp4", "mxfp4" or "mxfp8".

    x: T[..., k]; weight: T[n, k]; bias: float[n]; out: T[..., n]
    """

def log_probs(logits: _A, ids: _Array, *, out: _Array | None = None) -> _A:
    """The log-softmax of each row at some ids. NaN counts as -inf, and an id of -1 gives -inf.

    logits: T[seqs, vocabulary]; ids: index[seqs, count]; out: f32[seqs, count]
    """

@overload
def merge_attention(
    x: _A,
    x_lse: _Array,
    y: _Array,
    y_lse: _Array,
    *,
    return_lse: Literal[False] = False,
    out: _Array | None = None,
    lse_out: _Array | None = None,
) -> _A:
    """Attention over two sets of keys together, from the result and the LSE of each.

    A side whose LSE is infinite has no keys, and its values are ignored. If neither has any, the
    result is `x`, and its LSE -inf.

    x: T[tokens, heads, value_size]; x_lse: f32[tokens, heads]; y: T[tokens, heads, value_size];
    y_lse: f32[tokens, heads]; out: T[tokens, heads, value_size]; lse_out: f32[tokens, heads]
    """

@overload
def merge_attention(
    x: _A,
    x_lse: _Array,
    y: _Array,
    y_lse: _Array,
    *,
    return_lse: Literal[True],
    out: _Array | None = None,
    lse_out: _Array | None = None,
) -> tuple[_A, _A]: ...
@overload
def merge_attention(
    x: _A,
    x_lse: _Array,
    y: _Array,
    y_lse: _Array,
    *,
    return_lse: bool,
    out: _Array | None = None,
    lse_out: _Array | None = None,
) -> _A | tuple[_A, _A]: ...
@overload
def paged_attention(
    q: _A,
    k_cache: _Array,
    v_cache: _Array | None,
    block_table: _Array,
    seq_lens: _Array,
    query_start: _Array | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: _Array | None = None,
    sinks: _Array | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    k_scales: _Array | None = None,
    v_scales: _Array | None = None,
    first_key: _Array | None = None,
    value_size: int | None = None,
    shared_prefix: int | None = None,
    return_lse: Literal[False] = False,
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    act_quant: str | None = None,
    out: _Array | None = None,
) -> _A:
    """Attention over a paged cache, for decode, prefill or a mix of them.

    Sequence s has `seq_lens[s]` keys. Its queries are its last tokens: rows `query_start[s]` up to
    `query_start[s + 1]` of q, or just row s. `window` hides keys that many or more positions before
    the query, and `first_key[s]` those before it. A page of -1 holds no keys, and a row that sees
    none, or is in no sequence, is zero. The scales are those that an fp8 cache was written with.
    If `v_cache` is None, a value is the first `value_size` columns of its key, as in MLA. All
    sequences take their first `shared_prefix` keys from sequence 0's pages, which are read once.
    `score_mod(score, seq, head, q_index, kv_index)` and `mask_mod(seq, head, q_index, kv_index)`
    are as in FlexAttention, and are compiled into the kernel. With fp8 caches, `act_quant="fp8"`
    first rounds q to fp8, with a power of two as the scale of each token's head.

    q: T[tokens, heads, head_size]; k_cache: T|fp8|e5m2[blocks, block_size, kv_heads, head_size];
    v_cache: T|fp8|e5m2[blocks, block_size, kv_heads, value_size]; block_table: index[seqs, pages];
    seq_lens: index[seqs]; query_start: index[seqs+1]; alibi_slopes: float[heads];
    sinks: float[heads]; k_scales: f32[key_scales]; v_scales: f32[value_scales];
    first_key: index[seqs]; out: T[tokens, heads, value_size]; lse: f32[tokens, heads]
    """

@overload
def paged_attention(
    q: _A,
    k_cache: _Array,
    v_cache: _Array | None,
    block_table: _Array,
    seq_lens: _Array,
    query_start: _Array | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: _Array | None = None,
    sinks: _Array | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    k_scales: _Array | None = None,
    v_scales: _Array | None = None,
    first_key: _Array | None = None,
    value_size: int | None = None,
    shared_prefix: int | None = None,
    return_lse: Literal[True],
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    act_quant: str | None = None,
    out: _Array | None = None,
) -> tuple[_A, _A]: ...
@overload
def paged_attention(
    q: _A,
    k_cache: _Array,
    v_cache: _Array | None,
    block_table: _Array,
    seq_lens: _Array,
    query_start: _Array | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: _Array | None = None,
    sinks: _Array | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    k_scales: _Array | None = None,
    v_scales: _Array | None = None,
    first_key: _Array | None = None,
    value_size: int | None = None,
    shared_prefix: int | None = None,
    return_lse: bool,
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    act_quant: str | None = None,
    out: _Array | None = None,
) -> _A | tuple[_A, _A]: ...
@overload
def quantize_rows(
    x: _A,
    format: str,
    *,
    group: int | None = None,
    power_of_two: bool = False,
    zero_point: Literal[False] = False,
    scale: _Array | None = None,
    global_scale: _Array | None = None,
    activation: str | None = None,
    norm_weight: _Array | None = None,
    residual: _Array | None = None,
    eps: float = 1e-06,
    out: _Array | None = None,
    scales_out: _Array | None = None,
) -> tuple[_A, _A]:
    """Codes of "fp8", "int8" or "nvfp4", and a scale for each row, or each `group` of its columns.

    A number is its code, less the zero point, times its scale, over `global_scale`. The scales fit
    the numbers unless `scale` is given. With `activation`, x first goes through `gated_activation`;
    with `norm_weight`, through `rms_norm`.

    x: T[..., columns]; scale: f32[1]; global_scale: f32[1]; norm_weight: float[columns];
    residual: T[..., columns]; out: Code[..., codes]; scales_out: Scale[..., groups];
    zeros: i32[..., groups]
    """

@overload
def quantize_rows(
    x: _A,
    format: str,
    *,
    group: int | None = None,
    power_of_two: bool = False,
    zero_point: Literal[True],
    scale: _Array | None = None,
    global_scale: _Array | None = None,
    activation: str | None = None,
    norm_weight: _Array | None = None,
    residual: _Array | None = None,
    eps: float = 1e-06,
    out: _Array | None = None,
    scales_out: _Array | None = None,
) -> tuple[_A, _A, _A]: ...
@overload
def quantize_rows(
    x: _A,
    format: str,
    *,
    group: int | None = None,
    power_of_two: bool = False,
    zero_point: bool,
    scale: _Array | None = None,
    global_scale: _Array | None = None,
    activation: str | None = None,
    norm_weight: _Array | None = None,
    residual: _Array | None = None,
    eps: float = 1e-06,
    out: _Array | None = None,
    scales_out: _Array | None = None,
) -> tuple[_A, _A] | tuple[_A, _A, _A]: ...
def rms_norm(
    x: _A,
    weight: _Array | None = None,
    *,
    eps: float = 1e-06,
    residual: _Array | None = None,
    gate: _Array | None = None,
    unit_offset: bool = False,
    stepwise: bool = False,
    out: _Array | None = None,
) -> _A:
    """Divide each row by its root mean square, then multiply it by `weight` and SiLU of `gate`.

    With `residual`, x is first added to that in place, and the sum is normalized. `unit_offset`
    multiplies by 1 + `weight`. `stepwise` rounds intermediate results to x's dtype.

    x: T[..., hidden]; weight: float[hidden]; residual: T[..., hidden]; gate: T[..., hidden];
    out: T[..., hidden]
    """

def rotary_embedding(
    positions: _Array,
    q: _Array,
    k: _Array | None,
    cos_sin_cache: _Array,
    *,
    neox: bool = True,
    q_weight: _Array | None = None,
    k_weight: _Array | None = None,
    eps: float = 1e-06,
    stepwise: bool = False,
) -> None:
    """Rotate pairs of each head's leading columns, in place.

    A row of the cache holds a position's cosines, then its sines. Pair i is (i, i + pairs) if
    `neox`, else (2i, 2i + 1). With `q_weight` and `k_weight`, each head goes through `rms_norm`
    first. `stepwise` rounds each product to q's dtype. A token at position -1 is left as it is.

    positions: index[tokens]; q: T[tokens, heads, head_size]; k: T[tokens, kv_heads, head_size];
    cos_sin_cache: float[max_positions, 2*pairs]; q_weight: float[head_size];
    k_weight: float[head_size]
    """

def sample(
    logits: _A,
    seeds: _Array,
    offsets: _Array,
    *,
    temperature: _Array | None = None,
    top_k: _Array | None = None,
    top_p: _Array | None = None,
    min_p: _Array | None = None,
    out: _Array | None = None,
) -> _A:
    """A token for each row, drawn after temperature, top-k, top-p and min-p, in that order.

    It depends only on the row's own logits, settings, seed and offset. Equal logits are kept or
    dropped together, NaN counts as -inf, and a temperature of 0 gives the first largest.

    logits: T[seqs, vocabulary]; seeds: index[seqs]; offsets: index[seqs]; temperature: float[seqs];
    top_k: index[seqs]; top_p: float[seqs]; min_p: float[seqs]; out: i32[seqs]
    """

def select_experts(
    logits: _A,
    k: int,
    *,
    scoring: str | None = "softmax",
    bias: _Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_k: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    weights_out: _Array | None = None,
    ids_out: _Array | None = None,
) -> tuple[_A, _A]:
    """The weights and ids of each row's k best experts, best first.

    Experts rank by their score plus `bias`. The lower id wins a tie, and NaN ranks last. Only the
    `top_groups` of `groups` equal runs take part, which rank by the sum of their `group_k` best.
    The weights are the scores, made to sum to one by `renormalize`, times `scale`.

    logits: T[..., experts]; bias: float[experts]; weights_out: f32[..., k]; ids_out: i32[..., k]
    """

def selective_scan(
    u: _A,
    delta: _Array,
    A: _Array,
    B: _Array,
    C: _Array,
    states: _Array | None = None,
    *,
    D: _Array | None = None,
    z: _Array | None = None,
    delta_bias: _Array | None = None,
    softplus: bool = False,
    query_start: _Array | None = None,
    slots: _Array | None = None,
    has_state: _Array | None = None,
    accepted: _Array | None = None,
    out: _Array | None = None,
) -> _A:
    """Mamba's scan: h = exp(d A) h + d B u, which gives (C h + D u) silu(z).

    d is delta + delta_bias, or its `softplus`. Equal runs of channels share a group of B and C.

    u: T[batch, dim, tokens]; delta: T[batch, dim, tokens]; A: float[dim, state_size];
    B: T[batch, groups, state_size, tokens]; C: T[batch, groups, state_size, tokens];
    states: float[all_slots, dim, state_size]; D: float[dim]; z: T[batch, dim, tokens];
    delta_bias: float[dim]; query_start: index[seqs+1]; slots: index[seqs, drafts?];
    has_state: bool[seqs]; accepted: index[seqs]; out: T[batch, dim, tokens]
    """

def silu_and_mul(x: _A, *, out: _Array | None = None) -> _A:
    """SiLU of the first half of each row, times the second half.

    x: T[..., 2*inner]; out: T[..., inner]
    """

def sum_experts(x: _A, weights: _Array | None = None, *, out: _Array | None = None) -> _A:
    """The sum of each token's k rows, each times its weight.

    x: T[tokens, k, hidden]; weights: float[tokens, k]; out: T[tokens, hidden]
    """

def topk_softmax(logits: _A, k: int, *, renormalize: bool = True) -> tuple[_A, _A]:
    """The k largest probabilities of each row, in falling order, and their experts.

    The lower id wins a tie, and NaN ranks last. `renormalize` makes the k weights sum to one.

    logits: T[..., experts]; weights: f32[..., k]; ids: i32[..., k]
    """

def verify_drafts(
    logits: _A,
    drafts: _Array,
    seeds: _Array,
    offsets: _Array,
    *,
    draft_probs: _Array | None = None,
    temperature: _Array | None = None,
    top_k: _Array | None = None,
    top_p: _Array | None = None,
    min_p: _Array | None = None,
    out: _Array | None = None,
) -> _A:
    """Each sequence's accepted drafts, one token more, and then -1, distributed as by `sample`.

    A draft is accepted if `sample` gives it, at the offset plus its position. If it was drawn from
    `draft_probs`, it is accepted by rejection sampling instead.

    logits: T[seqs, drafts+1, vocabulary]; drafts: index[seqs, drafts]; seeds: index[seqs];
    offsets: index[seqs]; draft_probs: float[seqs, drafts, vocabulary]; temperature: float[seqs];
    top_k: index[seqs]; top_p: float[seqs]; min_p: float[seqs]; out: i32[seqs, drafts+1]
    """

def write_kv(
    k: _Array,
    v: _Array,
    k_cache: _Array,
    v_cache: _Array,
    slots: _Array,
    *,
    k_scale: float | None = None,
    v_scale: float | None = None,
    k_scales: _Array | None = None,
    v_scales: _Array | None = None,
) -> None:
    """Store each token's key and value at slot = block * block_size + offset. -1 is padding.

    An fp8 cache holds each value divided by its scale (1 unless given), and saturates. `k_scales`
    and `v_scales` give the scales as tensors: one, or one for each head.

    k: T[tokens, kv_heads, head_size]; v: T[tokens, kv_heads, value_size];
    k_cache: T|fp8|e5m2[blocks, block_size, kv_heads, head_size];
    v_cache: T|fp8|e5m2[blocks, block_size, kv_heads, value_size]; slots: index[tokens];
    k_scales: f32[key_scales]; v_scales: f32[value_scales]
    """

_add_branch: Callable[..., Any]
_align_blocks: Callable[..., Any]
_all_gather: Callable[..., Any]
_all_reduce: Callable[..., Any]
_attention: Callable[..., Any]
_broadcast: Callable[..., Any]
_byte_gemv: Callable[..., Any]
_conv_transposed_states: Callable[..., Any]
_convert_cache: Callable[..., Any]
_copy_blocks: Callable[..., Any]
_decode_rows: Callable[..., Any]
_delta_gates: Callable[..., Any]
_dequantize_awq: Callable[..., Any]
_dequantize_by_index: Callable[..., Any]
_dequantize_gguf: Callable[..., Any]
_expert_problems: Callable[..., Any]
_fp4_linear: Callable[..., Any]
_gguf_gemv: Callable[..., Any]
_ids_of_blocks: Callable[..., Any]
_int4_gemv: Callable[..., Any]
_lay_out: Callable[..., Any]
_merge_heads_first: Callable[..., Any]
_penalize: Callable[..., Any]
_quantize_dynamic: Callable[..., Any]
_quantize_static: Callable[..., Any]
_quantize_swizzled: Callable[..., Any]
_quantize_tensor: Callable[..., Any]
_quantize_weight: Callable[..., Any]
_ranged_linear: Callable[..., Any]
_repack: Callable[..., Any]
_route: Callable[..., Any]
_row_scaled_linear: Callable[..., Any]
_scaled_linear: Callable[..., Any]
_scan_in_place: Callable[..., Any]
_select_columns: Callable[..., Any]
_select_rows: Callable[..., Any]
_sigmoid_gate: Callable[..., Any]
_split_attention: Callable[..., Any]
_split_projections: Callable[..., Any]
_top_k_indices: Callable[..., Any]
_vertical_slash: Callable[..., Any]
_widen_ranges: Callable[..., Any]
_write_rows: Callable[..., Any]
_write_scaled_latent: Callable[..., Any]
_write_split: Callable[..., Any]
