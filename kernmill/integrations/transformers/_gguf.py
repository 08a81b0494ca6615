"""A GGUF file as a config of transformers, and tensors under the model's names."""

import re
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub
import torch
import transformers

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats import _gguf_file
from kernmill.integrations.transformers._packed import Lazy

# By llama.cpp's name: transformers' name, and what the file does not say.
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "gemma3": ("gemma3_text", {}),
}
_SETTINGS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "vocab_size": "vocab_size",
}
_ROUTED = {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_STRETCH = "rope_freqs.weight"  # Of Llama 3.1's slow rotary pairs.
_GEMMA_27B_LAYERS = 62


def download(path: Path, revision: str | None) -> Path:
    """Of "owner/name/file.gguf", with the other parts of a split file."""
    repository, name = "/".join(path.parts[:2]), "/".join(path.parts[2:])
    parts = re.sub(r"-00001(-of-\d{5}\.gguf)$", r"-?????\1", name)
    folder = huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=parts)
    if not (found := Path(folder, name)).is_file():
        raise FileNotFoundError(f"{repository} has no {name!r}")
    return found


def read(path: Path) -> tuple[Any, dict[str, Lazy], list[Any] | None]:
    """Also gives the conversions that its names still need."""
    metadata, items = _gguf_file.contents(path)
    stored, kind = (
        {item.name: Lazy(item.read) for item in items},
        metadata.get("general.architecture"),
    )
    if kind in _MODELS:
        config = _config(kind, metadata, stored)
        return config, dict(_renamed(kind, config, stored)), None
    theirs: Any = find_spec("transformers.integrations.gguf") and _transformers_own()
    if not theirs or kind not in theirs.GGUF_CONFIG_ARCHS:
        known = ", ".join([*_MODELS, *(theirs.GGUF_CONFIG_ARCHS if theirs else ())])
        raise UnsupportedError(f"expected one of the GGUF architectures {known}, got {kind!r}")
    config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    return config, stored, theirs.utils.get_gguf_conversion_mapping(kind, config)


def _transformers_own() -> Any:
    """Its later releases describe some architectures as conversions, which a `Packed` can take."""
    import transformers.integrations.gguf.utils

    return transformers.integrations.gguf


def _config(kind: str, metadata: dict[str, Any], stored: dict[str, Lazy]) -> Any:
    """Each key is honoured or refused."""
    own = {k.removeprefix(f"{kind}."): v for k, v in metadata.items() if k.startswith(f"{kind}.")}
    name, given = _MODELS[kind]
    names = _SETTINGS | (_ROUTED if own.get("expert_count") else {})
    given = given | {names[key]: own.pop(key) for key in names if key in own}
    name = "mixtral" if name == "llama" and "num_local_experts" in given else name
    if missing := [key for key in [*_SETTINGS][:5] if _SETTINGS[key] not in given]:
        raise ArgumentError(f"{kind}.{missing[0]}: it is missing")
    width = given["hidden_size"] // given["num_attention_heads"]
    given.setdefault("num_key_value_heads", given["num_attention_heads"])
    given.setdefault("vocab_size", len(metadata.get("tokenizer.ggml.tokens", ())))
    size, rope = given.setdefault("head_dim", width), _rope(own, stored, given)
    if name == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": own.pop("rope.freq_base_swa", 1e4)}
        rope = {"full_attention": rope, "sliding_attention": local}
        given["sliding_window"] = own.pop(
            "attention.sliding_window", given["max_position_embeddings"]
        )
        given["final_logit_softcapping"] = own.pop("final_logit_softcapping", None) or None
        is_27b = given["num_hidden_layers"] == _GEMMA_27B_LAYERS
        given["query_pre_attn_scalar"] = width if is_27b else size
    plain = {"rope.dimension_count": size, "attention.value_length": size, "attention.causal": True}
    plain |= {"expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": 0}
    for key, value in own.items():
        if value != plain.get(key):
            raise UnsupportedError(f"{kind}.{key}: kernmill cannot honour {value!r}")
    tokens = {
        word: metadata.get(f"tokenizer.ggml.{word}_token_id") for word in ("bos", "eos", "eot")
    }
    stops = [token for token in (tokens["eos"], tokens["eot"]) if token is not None]
    given |= {"bos_token_id": tokens["bos"], "eos_token_id": stops or None, "pad_token_id": None}
    given |= {"rope_parameters": rope, "tie_word_embeddings": "output.weight" not in stored}
    return transformers.AutoConfig.for_model(name, **given)


def _rope(own: dict[str, Any], stored: dict[str, Lazy], given: dict[str, Any]) -> dict[str, Any]:
    """Takes its keys out of `own`."""
    rope = {"rope_type": "default", "rope_theta": own.pop("rope.freq_base", 1e4)}
    scaling, length = own.get("rope.scaling.type"), given["max_position_embeddings"]
    if _STRETCH in stored:  # LongRoPE is the one kind that takes a factor for each pair.
        factors = stored.pop(_STRETCH)[...].tolist()
        rope |= {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}
        rope |= {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": length}
    elif scaling in ("linear", "yarn"):
        rope |= {
            "rope_type": own.pop("rope.scaling.type"),
            "factor": own.pop("rope.scaling.factor", 1.0),
        }
        original = own.pop("rope.scaling.original_context_length", length)
        rope |= {"original_max_position_embeddings": original} if scaling == "yarn" else {}
    for key, idle in ("type", "none"), ("factor", 1):
        if own.get(f"rope.scaling.{key}") == idle:
            del own[f"rope.scaling.{key}"]
    return rope


def _renamed(kind: str, config: Any, stored: dict[str, Lazy]) -> Iterator[tuple[str, Lazy]]:
    """The `gguf` package knows what llama.cpp's converter calls each parameter."""
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    for name, _ in model.named_parameters():
        if experts := re.fullmatch(r"model\.layers\.(\d+)\..*\.experts\.(\w+)_proj", name):
            sources = [f"blk.{experts[1]}.ffn_{each}_exps.weight" for each in experts[2].split("_")]
        else:
            sources = [names.get_name(name, (".weight", ".bias")) or name]
        if missing := [source for source in sources if source not in stored]:
            raise ArgumentError(f"{missing[0]}: it is missing")
        yield name, Lazy(partial(_read, kind, config, name, [*map(stored.pop, sources)]))
    if unused := [name for name in stored if not name.endswith(".input_scale")]:
        raise UnsupportedError(f"{unused[0]}: a {config.model_type} model has no such tensor")


def _read(kind: str, config: Any, name: str, sources: list[Lazy]) -> tuple[Any, None]:
    """Undoes what llama.cpp's converter did."""
    value = torch.cat([each[...] for each in sources], 1) if sources[1:] else sources[0][...]
    if kind == "llama" and re.search(r"\.[qk]_proj\.", name):  # Rotary pairs lie side by side.
        value = value[torch.arange(value.shape[0]).view(-1, config.head_dim // 2, 2).mT.flatten()]
    return value - 1 if kind == "gemma3" and name.endswith("norm.weight") else value, None
