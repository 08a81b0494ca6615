"""Where vLLM 0.16 keeps the ops that are not in `_C`, and the arguments that it calls otherwise."""

NAMESPACES = {
    "_C_cache_ops": "reshape_and_cache reshape_and_cache_flash concat_and_cache_mla swap_blocks"
    " copy_blocks convert_fp8",
    "_C_cpu": "mla_decode_kvcache",
    "_C_custom_ar": "meta_size allocate_shared_buffer_and_handle open_mem_handle free_shared_buffer"
    " init_custom_ar all_reduce register_buffer get_graph_buffer_ipc_meta register_graph_buffers"
    " dispose",
    "_C_utils": "init_cpu_threads_env",
    "_moe_C": "topk_softmax topk_sigmoid grouped_topk moe_sum moe_align_block_size shuffle_rows",
}

# vLLM's compiler passes give arguments by name.
_RESULT = {"out": "result"}
_AWQ = {"qweight": "_kernel", "scales": "_scaling_factors", "qzeros": "_zeros"}
KEYWORDS = {
    "silu_and_mul": _RESULT,
    "silu_and_mul_quant": _RESULT,
    "silu_and_mul_nvfp4_quant": _RESULT | {"output_block_scale": "result_block_scale"},
    "rms_norm": _RESULT,
    "rms_norm_static_fp8_quant": _RESULT,
    "fused_add_rms_norm_static_fp8_quant": _RESULT,
    "rms_norm_dynamic_per_token_quant": _RESULT | {"scales": "scale"},
    "rms_norm_per_block_quant": _RESULT | {"scales": "scale"},
    "static_scaled_fp8_quant": _RESULT,
    "dynamic_scaled_fp8_quant": _RESULT,
    "dynamic_per_token_scaled_fp8_quant": _RESULT,
    "static_scaled_int8_quant": _RESULT,
    "dynamic_scaled_int8_quant": _RESULT | {"scales": "scale"},
    "per_token_group_fp8_quant_packed": {"output_s": "output_s_packed"},
    "awq_gemm": _AWQ | {"x": "_in_feats"},
    "awq_dequantize": _AWQ,
    "gptq_gemm": {
        "qweight": "b_q_weight",
        "qzeros": "b_gptq_qzeros",
        "scales": "b_gptq_scales",
        "g_idx": "b_g_idx",
    },
    "cutlass_scaled_fp4_mm": {
        "D": "out",
        "A": "a",
        "B": "b",
        "A_sf": "block_scale_a",
        "B_sf": "block_scale_b",
    },
    "cutlass_fp4_group_mm": {"output": "out"},
    "cutlass_moe_mm": {"out": "out_tensors", "a": "a_tensors", "b": "b_tensors"},
    "shuffle_rows": {"input": "input_tensor", "output": "output_tensor"},
    "selective_scan_fwd": {"D": "D_", "z": "z_", "delta_bias": "delta_bias_"},
    "top_k_per_row_decode": {"seqLens": "seq_lens"},
    "shm_send_tensor_list": {"tensors": "tensor_list"},
    "open_mem_handle": {"handle": "mem_handle"},
    "init_custom_ar": {"ipc_ptrs": "ipc_tensors"},
}
