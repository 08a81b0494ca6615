"""A tiny random model of each architecture. They share their sizes, and so most kernels."""

import copy

import torch
import transformers
from torch.testing import assert_close

from kernmill.integrations.transformers import accelerate
from kernmill.integrations.transformers._describe import is_transposed
from kernmill.integrations.transformers._quantized import Quantized

WINDOW = 6
_SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
_LATENT = _ROUTED | {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1}
_LATENT |= {"num_key_value_heads": 4, "kv_lora_rank": 64, "n_group": 2, "topk_group": 1}
_LATENT |= {"head_dim": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_GRANITE = {"residual_multiplier": 0.22, "attention_multiplier": 0.4, "embedding_multiplier": 3.0}
_DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
CONFIGS = {
    "llama": {"rope_parameters": _DYNAMIC, "max_position_embeddings": 12},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": _MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 9},
    "granite": _GRANITE,
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 96},
    "qwen3_moe": _ROUTED | {"num_experts": 4, "norm_topk_prob": True},
    "granitemoe": _GRANITE | {"num_local_experts": 4},
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | {"q_lora_rank": 64},
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_GEMMA4 = {"global_head_dim": 16, "hidden_size_per_layer_input": 64, "enable_moe_block": True}
_GEMMA4 |= {"vocab_size_per_layer_input": 96, "num_experts": 4, "top_k_experts": 2}
OTHERS = {
    "gpt_oss": _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": _HYBRID | CONFIGS["qwen2_moe"],
    "qwen3_5_text": _HYBRID,
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 96, "attention_chunk_size": 4},
    "gemma4_text": _MIXED | _GEMMA4 | {"moe_intermediate_size": 96},
    "glm4_moe": _ROUTED | {"n_routed_experts": 4, "first_k_dense_replace": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "phi3": {},
    "olmo2": {},
    "olmo3": _MIXED,
    "gpt2": {"n_inner": 96},
}


def config(name, **changes):
    settings = _SIZES | (CONFIGS | OTHERS).get(name, {}) | changes
    return transformers.AutoConfig.for_model(name, **copy.deepcopy(settings))


def model(name, dtype=torch.float32, **changes):
    made = transformers.AutoModelForCausalLM.from_config(
        config(name, **changes), attn_implementation="eager", experts_implementation="eager"
    )
    return randomized(made).to(dtype)


def randomized(made):
    """Norms and biases are random too: as initialized, they would hide a mistake."""
    for parameter in made.parameters():
        scale = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.7
        parameter.data.normal_(std=scale)
    return made.eval()


def pair(name, *args, **options):
    """A stock model, its accelerated twin, and the report."""
    stock = model(name)
    fast = copy.deepcopy(stock)
    return stock, fast, accelerate(fast, *args, **options)


def dequantized(stock, fast):
    """Gives the stock model the values of its quantized twin."""
    for name, module in fast.named_modules():
        if isinstance(module, Quantized):
            values, owner = module.value.dequantize(), fast.get_submodule(name.rpartition(".")[0])
            stock.get_parameter(name).copy_(values.mT if is_transposed(owner) else values)
    return stock


def same(actual, expected):
    assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def prompts(*lengths, device="cpu"):
    """A batch, padded on the left."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    ids = torch.randint(2, _SIZES["vocab_size"], mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def generate(model, inputs, tokens=6, **options):
    """The tokens, and the logits of each step."""
    options = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False} | options
    result = model.generate(**inputs, max_new_tokens=tokens, **options)
    return result.sequences, torch.stack(result.logits)
