"""Attention over vLLM's cache as it lies. One call serves prefill, decode and any mix of them."""

from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.platforms import current_platform
from vllm.v1.attention import backend as api
from vllm.v1.kv_cache_layout import KVCacheLayout

from kernmill import ops
from kernmill.errors import UnsupportedError

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
LAYERS = Attention, MLAAttention


class Batch(NamedTuple):
    """Views of the runner's lasting buffers, so a CUDA graph follows their values."""

    slots: Tensor
    block_table: Tensor
    seq_lens: Tensor
    query_start: Tensor


# While a decoder layer is traced: the stand-ins for its cache and for the batch.
TRACED: ContextVar[tuple[Tensor, Batch] | None] = ContextVar("traced step", default=None)


def step_of(layer: Any, tokens: int) -> tuple[Tensor, Batch]:
    """A layer's cache, [blocks, block_size, kv_heads, key then value], and the present batch."""
    if traced := TRACED.get():
        return traced
    if batches := get_forward_context().attn_metadata:
        return layer.impl.rows_of(layer.kv_cache), batches[layer.layer_name]
    return layer.impl.empty_step(layer, tokens)


def take_over(layer: Any) -> None:
    """The new `forward` does not read the layer's name, so that like layers share one trace."""
    impl, scales = layer.impl, {}
    if layer.kv_cache_dtype in _FP8:
        scales = {"k_scales": layer._k_scale.view(1), "v_scales": layer._v_scale.view(1)}
    if isinstance(impl, LatentImpl):
        scales = dict.fromkeys(scales, layer._k_scale.view(1))
        layer.forward = partial(_attend_latent, layer, impl.to_latent, impl.to_value, scales)
    elif isinstance(impl, Impl) and type(layer).forward is Attention.forward:
        layer.forward = partial(_attend, layer, scales)
    else:
        raise UnsupportedError(f"kernmill has no attention for {type(layer).__name__}")
    given = {name: value for name, value in impl.options.items() if value is not None}
    layer.options = {k: v.detach() if isinstance(v, Tensor) else v for k, v in given.items()}


def _attend(
    layer: Any, scales: dict[str, Any], query: Tensor, key: Any, value: Any, **_: Any
) -> Tensor:
    cache, batch = step_of(layer, query.shape[0])
    k_cache, v_cache = cache[..., : layer.head_size], cache[..., layer.head_size :]
    if key is not None and layer.kv_sharing_target_layer_name is None:
        key, value = _heads(key, layer.num_kv_heads), _heads(value, layer.num_kv_heads)
        ops.write_kv(key, value, k_cache, v_cache, batch.slots, **scales)
    query = _heads(query, layer.num_heads)
    options = layer.options | scales
    return ops.paged_attention(query, k_cache, v_cache, *batch[1:], **options).flatten(1)


def _heads(x: Tensor, count: int) -> Tensor:
    return x if x.ndim == 3 else x.unflatten(1, (count, -1))


def _attend_latent(
    layer: Any,
    to_latent: Tensor,
    to_value: Tensor,
    scales: dict[str, Any],
    q: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    **_: Any,
) -> Tensor:
    """MLA in its absorbed form: queries go into the latent space, and results come out of it."""
    cache, batch = step_of(layer, q.shape[0])
    rank, plain = layer.kv_lora_rank, layer.qk_nope_head_dim
    ops.write_kv(
        latent[:, None], k_rope, cache[..., :rank], cache[..., rank:], batch.slots, **scales
    )
    absorbed = q.new_empty(*q.shape[:2], layer.head_size)
    _by_head(q[..., :plain], to_latent, absorbed[..., :rank])
    absorbed[..., rank:] = q[..., plain:]
    options = layer.options | scales
    mixed = ops.paged_attention(absorbed, cache, None, *batch[1:], value_size=rank, **options)
    return _by_head(mixed, to_value, q.new_empty(*q.shape[:2], layer.v_head_dim)).flatten(1)


def _by_head(x: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    ops.batched_linear(x.transpose(0, 1), weights, out=out.transpose(0, 1))
    return out


class Impl(api.AttentionImplBase):
    """What vLLM tells a back end of a layer."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if unknown := [name for name, value in others.items() if value is not None]:
            raise UnsupportedError(f"kernmill's attention has no {', '.join(unknown)}")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self.sliding_window = sliding_window
        self.options = {
            "scale": self.scale,
            "window": sliding_window,
            "softcap": logits_soft_cap or None,
            "alibi_slopes": alibi_slopes and torch.tensor(alibi_slopes, dtype=torch.float32),
            "sinks": sinks,
        }
        self._cache_config = get_current_vllm_config().cache_config
        self._viewed: tuple[Any, Any] = None, None

    def rows_of(self, cache: Tensor) -> Tensor:
        """vLLM's is [blocks, kv_heads, block_size, columns], or has no axis of heads for MLA."""
        if cache is not self._viewed[0]:
            typed = cache.view(_FP8.get(self.kv_cache_dtype, cache.dtype))
            self._viewed = cache, typed.transpose(1, 2) if cache.ndim == 4 else typed[:, :, None]
        return self._viewed[1]

    def empty_step(self, layer: Any, tokens: int) -> tuple[Tensor, Batch]:
        """vLLM measures its memory before there is a cache. The same kernels run on no keys."""
        like, columns = layer._k_scale, self.head_size + getattr(layer, "head_size_v", 0)
        shape = 1, self._cache_config.block_size, self.num_kv_heads, columns
        cache = like.new_empty(shape, dtype=_FP8.get(self.kv_cache_dtype, layer.act_dtype))
        pages = (like.new_zeros(shape, dtype=torch.int32) for shape in ((1, 1), (1,), (2,)))
        return cache, Batch(like.new_full((tokens,), -1, dtype=torch.int64), *pages)


class LatentImpl(Impl):
    def __init__(self, *, kv_b_proj: Any, qk_nope_head_dim: int, v_head_dim: int, **rest: Any):
        sizes = "q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_head_dim"
        super().__init__(**{name: value for name, value in rest.items() if name not in sizes})
        self._up, self._sizes = kv_b_proj, [qk_nope_head_dim, v_head_dim]
        self.to_latent, self.to_value = torch.empty(0), torch.empty(0)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """After a reload too, when CUDA graphs hold the addresses."""
        by_head = self._up.weight.detach().unflatten(0, (self.num_heads, -1))
        keys, values = by_head.split(self._sizes, 1)
        if not self.to_latent.numel():
            self.to_latent = torch.empty(keys.mT.shape, dtype=act_dtype, device=keys.device)
            self.to_value = torch.empty(values.shape, dtype=act_dtype, device=keys.device)
        self.to_latent.copy_(keys.mT)
        self.to_value.copy_(values)


class Builder(api.AttentionMetadataBuilder):
    _cudagraph_support = api.AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # vLLM's is abstract.
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Batch:
        step = common_attn_metadata
        if step.causal is not True:
            raise UnsupportedError("kernmill's attention for vLLM is causal")
        return Batch(
            step.slot_mapping, step.block_table_tensor, step.seq_lens, step.query_start_loc
        )


class Backend(api.AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", *_FP8]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # It has to be a member of vLLM's AttentionBackendEnum.

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...] | None:
        """A CPU reads a head's keys fastest if they lie together."""
        return (KVCacheLayout.LBHNC,) if current_platform.is_cpu() else None

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True


class LatentBackend(Backend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return LatentImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True
