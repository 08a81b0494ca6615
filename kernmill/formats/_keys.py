"""The keys that quantizers write into their configs, and the refusal of all others.

A key that we do not know may change what the tensors mean, as `rotation` does.
"""

from collections.abc import Collection

from kernmill.errors import UnsupportedError
from kernmill.formats._recipe import Settings

_ROTATION = "activations that are rotated are not supported"
_REFUSED = {
    "rotation": _ROTATION,
    "rotation_config": _ROTATION,
    "rotation_configs": _ROTATION,
    "transform_config": "transforms are not supported",
    "adapter": "a low-rank correction of the weights is not supported",
    "pre_quant_scale": "activations that are smoothed are not supported",
    "weight_scale_semantics": "GPTQModel's FP8, whose scales divide, is not supported",
}

# These four groups leave the numbers as the tensors give them.
_PROVENANCE = """
    autoround_version meta model_file_base_name model_name_or_path producer provider quant_library
"""
_WHICH_LAYERS = """
    block_name_to_quantize exclude_modules ignore ignored_layers lm_head
    module_name_preceding_first_block modules_in_block_to_quantize modules_to_convert
    modules_to_not_convert quant_block_list to_quant_block_names
"""
_CALIBRATION = """
    act_group_aware amp batch_size cache_block_outputs damp_auto_increment damp_percent dataset
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input fallback foem gptaq
    gradient_accumulate_steps hessian iters low_gpu_mem_usage lr minmax_lr model_seqlen mse
    n_samples nsamples pad_token_id scale_dtype seed seqlen static_groups tokenizer train_bs
    true_sequential use_quant_input
"""
_ENGINE_OPTIONS = """
    dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length
    modules_to_fuse run_compressed use_cuda_fp16 use_exllama use_optimized_inference
"""
# The scales that these describe stay tensors of their own.
_ATTENTION = """
    attention_input_activations kv_cache_deployment_supported kv_cache_quant_algo
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_scheme static_attention_dtype
    static_attention_granularity static_kv_dtype static_kv_granularity
"""
_COMMON = f"{_PROVENANCE} {_WHICH_LAYERS} {_CALIBRATION} {_ENGINE_OPTIONS} {_ATTENTION}"

# Each method reads these, or finds the same in its tensors.
_AUTO_ROUND = "act_bits act_data_type act_dynamic act_group_size act_sym data_type"
_INTEGERS = f"""
    backend bits checkpoint_format desc_act dynamic format group_size is_marlin_format method
    pack_dtype q_group_size sym version w_bit zero_point {_AUTO_ROUND}
"""
_FLOATS = f"""
    activation_scheme bits expert_dtype fmt group_size scale_fmt store_dtype sym weight_block_size
    {_AUTO_ROUND}
"""
_OWN = {
    "awq": _INTEGERS,
    "gptq": _INTEGERS,
    "auto-round": f"""
        backend bits extra_config group_size packing_format super_bits super_group_size
        supported_types sym {_AUTO_ROUND}
    """,
    "bitsandbytes": """
        _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage
        bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload
        llm_int8_has_fp16_weight llm_int8_skip_modules llm_int8_threshold load_in_4bit load_in_8bit
    """,
    "compressed-tensors": """
        config_groups format global_compression_ratio quantization_status sparsity_config version
    """,
    "fp8": _FLOATS,
    "modelopt": "activation_scheme config_groups group_size quant_algo quantized_layers",
    "mxfp4": "",
    "mxfp8": _FLOATS,
    "quark": """
        algo_config exclude export global_quant_config kv_cache_post_rope kv_cache_quant_config
        layer_quant_config layer_type_quant_config quant_mode softmax_quant_spec version
    """,
}
KEYS = {method: frozenset(f"quant_method {_COMMON} {own}".split()) for method, own in _OWN.items()}


def check_keys(settings: Settings, known: Collection[str]) -> None:
    """A key that is null, false or empty asks for nothing."""
    given = {key: value for key, value in settings.values.items() if value and key not in known}
    for key in sorted(given.keys() & _REFUSED.keys()):
        raise UnsupportedError(f"{settings.name}.{key}: {_REFUSED[key]}")
    for key in given:
        raise UnsupportedError(
            f"{settings.name}.{key}: this key is unknown, and may change the numbers. If it does"
            f" not, pass ignore_keys=[{key!r}]"
        )
