"""Reads a model for llama.py: a dense one with `transformers`, a quantized one with kernmill."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from llama import ARCHITECTURES, Source, check_architecture
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.utils import cached_file

import kernmill as km
from kernmill import formats

_STRETCH = "rope_freqs.weight"  # Of Llama 3.1's slow rotary pairs.
_GGUF_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_GGUF_SETTINGS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "vocab_size": "vocab_size",
}


class Pretrained(NamedTuple):
    source: Source
    tokenizer: Any
    stops: list[int]


def read(model: str, dtype: torch.dtype, progress: bool = False) -> Pretrained:
    if Path(model).is_file() or model.endswith(".gguf"):
        return _gguf(Path(model), dtype, progress)
    config = AutoConfig.from_pretrained(model)
    check_architecture(config)
    if _is_quantized(model, config):
        folder = model if Path(model).is_dir() else huggingface_hub.snapshot_download(model)
        tensors = formats.load(folder, progress=progress)
        if not config.tie_word_embeddings and "lm_head.weight" not in tensors:
            raise km.ArgumentError("lm_head.weight: it is missing, and the embeddings are not tied")
        source = Source(config, dtype, tensors, LlamaRotaryEmbedding(config), tensors.act_quant)
    else:
        source = Source.of(AutoModelForCausalLM.from_pretrained(model, dtype=dtype))
    try:
        stop = GenerationConfig.from_pretrained(model).eos_token_id
    except OSError:
        stop = config.eos_token_id
    stops = stop if isinstance(stop, list) else [stop]
    return Pretrained(source, AutoTokenizer.from_pretrained(model), stops)


def _is_quantized(model: str, config: Any) -> bool:
    """`transformers` sees only the first of these, and would take the others' codes for values."""
    if any(getattr(config, key, None) for key in ("quantization_config", "compression_config")):
        return True
    for name in "hf_quant_config.json", "quantize_config.json", "quant_config.json":
        with suppress(OSError):
            if cached_file(model, name):
                return True
    return False


def _gguf(path: Path, dtype: torch.dtype, progress: bool) -> Pretrained:
    file = formats.load(path, progress=progress)
    kind = file.config.get("general.architecture")
    config = _gguf_config(kind, file.config)
    rotary = LlamaRotaryEmbedding(config)
    rotary.original_inv_freq /= file.get(_STRETCH, 1)
    tensors = {
        re.sub(r"\w+", lambda word: _GGUF_NAMES.get(word[0], word[0]), name): value
        for name, value in file.items()
        if name != _STRETCH
    }
    # llama.cpp's converter puts the two rows of each of Llama's rotary pairs side by side.
    source = Source(config, dtype, tensors, rotary, {}, neox=kind != "llama")
    tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    keys = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot"))
    return Pretrained(source, tokenizer, [file.config[key] for key in keys if key in file.config])


def _gguf_config(kind: Any, header: Mapping[str, Any]) -> Any:
    if kind not in ARCHITECTURES:
        raise km.UnsupportedError(
            f"expected a GGUF file of a {' or '.join(ARCHITECTURES)} model, got {kind}"
        )
    own = {k.removeprefix(f"{kind}."): v for k, v in header.items() if k.startswith(f"{kind}.")}
    given = {name: own.pop(key) for key, name in _GGUF_SETTINGS.items() if key in own}
    config = AutoConfig.for_model(kind, **{"num_key_value_heads": None} | given)
    head_size = given.get("head_dim") or config.hidden_size // config.num_attention_heads
    plain = {"rope.dimension_count": head_size, "attention.value_length": head_size}
    plain |= {"rope.scaling.type": "none", "rope.scaling.factor": 1, "attention.causal": True}
    plain |= {"expert_count": 0, "expert_used_count": 0}
    for key, value in own.items():
        if value != plain.get(key):
            raise km.UnsupportedError(f"{kind}.{key}: llama.py cannot honour {value!r}")
    return config
