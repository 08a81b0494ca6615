"""The ops of vLLM 0.16 that have no adapter, and the arguments that it calls otherwise."""

from kernmill.compat._engine import vllm

vllm.leave_out(
    "Weights in a kernel's private layout. Load the checkpoint with `km.formats`",
    "marlin_gemm gptq_marlin_repack awq_marlin_repack marlin_int4_fp8_preprocess machete_mm"
    " machete_prepack_B machete_supported_schedules cutlass_w4a8_mm cutlass_w4a8_moe_mm"
    " cutlass_pack_scale_fp8 cutlass_encode_and_reorder_int4b"
    " cutlass_encode_and_reorder_int4b_grouped allspark_w8a16_gemm"
    " rearrange_kn_weight_as_n32k16_order",
)
vllm.leave_out(
    "Steps of one GPU back end's experts, all of which `fused_experts` does",
    "moe_wna16_gemm moe_wna16_marlin_gemm marlin_gemm_moe moe_permute moe_unpermute"
    " moe_permute_unpermute_supported get_cutlass_moe_mm_problem_sizes_from_expert_offsets",
)
vllm.leave_out(
    "For all-to-all dispatch and for LoRA, which kernmill has no layer for",
    "batched_moe_align_block_size get_cutlass_pplx_moe_mm_data moe_lora_align_block_size",
)
vllm.leave_out(
    "One chip's own forms of `paged_attention` and `linear`",
    "sm100_cutlass_mla_decode sm100_cutlass_mla_get_workspace_size paged_attention LLMM1"
    " wvSplitK wvSplitKrc wvSplitKQ",
)
vllm.leave_out(
    "`rotary_embedding` and then `concat_and_cache_mla` do this",
    "concat_and_cache_mla_rope_fused",
)
vllm.leave_out(
    "Copies out of a cache, which kernmill's attention reads in place",
    "gather_and_maybe_dequant_cache cp_gather_cache cp_gather_and_upconvert_fp8_kv_cache",
)
vllm.leave_out(
    "The cache of DeepSeek V3.2's indexer, which kernmill has no kernel for",
    "indexer_k_quant_and_cache cp_gather_indexer_k_quant_cache",
)
vllm.leave_out(
    "Queries of the driver. Use `torch.cuda.get_device_properties`",
    "get_device_attribute get_max_shared_memory_per_block_device_attribute",
)
vllm.leave_out(
    "ROCm's quantized all-reduce, whose arithmetic is not documented",
    "init_custom_qr qr_get_handle qr_open_handles qr_all_reduce qr_destroy qr_max_size",
)

# vLLM's compiler passes give arguments by name.
_RESULT = {"out": "result"}
_AWQ = {"qweight": "_kernel", "scales": "_scaling_factors", "qzeros": "_zeros"}
vllm.keywords |= {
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
