"""A few cases that between them use a target's own instructions, by their labels."""

SLICE = {
    "decode": "paged_attention-bfloat16-8-2-128-16-decode-return_lse",
    "prefill": "paged_attention-bfloat16-4-1-128-16-mixed-scale",
    "int4": "linear-bfloat16-144-2304-int4_128_True-rows",
    "w8a8": "linear-bfloat16-40-333-int8_None_True-act_quant=int8",
    "moe": "fused_experts-bfloat16-136-64-tokens",
    "norm": "rms_norm-float32-576",
}
