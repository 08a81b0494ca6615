"""The settings and models that vLLM on kernmill turns away at start-up, each with its reason."""

from collections.abc import Iterator
from typing import Any

from kernmill.errors import UnsupportedError
from kernmill.integrations.vllm._options import Options

SAFETENSORS = "auto", "hf", "safetensors", "kernmill"  # Values of vLLM's --load-format.


def check(config: Any, *more_reasons: str) -> None:
    if reasons := [*_of_model(config), *_of_weights(config), *_of_engine(config), *more_reasons]:
        raise UnsupportedError(f"vLLM on kernmill cannot serve {'; nor '.join(reasons)}")


def _of_model(config: Any) -> Iterator[str]:
    model = config.model_config
    if model.is_hybrid or model.is_attention_free or model.has_inner_state:
        yield "recurrent or hybrid models, whose layers are not connected to kernmill's ops"
    if model.is_encoder_decoder or model.is_diffusion or model.runner_type != "generate":
        yield "encoders, pooling or diffusion models, since its attention is a decoder's"
    elif model.supports_multimodal_inputs:
        yield "images or sound: pass --language-model-only to serve this model's text"
    if config.lora_config and (model.is_moe or model.use_mla):
        yield "LoRA on experts or MLA, whose products take no adapter"
    if config.lora_config and config.lora_config.lora_dtype != model.dtype:
        yield "adapters in another dtype than the model's: leave out --lora-dtype"


def _of_weights(config: Any) -> Iterator[str]:
    method, quantize = config.model_config.quantization, Options.of(config).quantize
    if method not in (None, "kernmill"):
        yield f"--quantization {method}, which needs vLLM's kernels: use --quantize"
    if method == "kernmill" and quantize:
        yield "--quantize on a checkpoint that is quantized already"
    if method == "kernmill" and (form := config.load_config.load_format) not in SAFETENSORS:
        yield f"a quantized checkpoint with --load-format {form}: it reads safetensors itself"
    if (method or quantize) and config.weight_transfer_config:
        yield "weight transfer into packed weights: use reload_weights"
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        yield "offloaded weights, since its kernels read them where they were loaded"


def _of_engine(config: Any) -> Iterator[str]:
    parallel, speculation = config.parallel_config, config.speculative_config
    sizes = {
        "data": parallel.data_parallel_size if config.model_config.is_moe else 1,
        "pipeline": parallel.pipeline_parallel_size,
        "context": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size,
    }
    for kind, size in sizes.items():
        if size > 1:
            yield f"{kind} parallelism for this model: use --tensor-parallel-size"
    if parallel.enable_eplb or parallel.use_ubatching:
        yield "load balancing of experts, or micro-batches"
    if config.kv_transfer_config or config.cache_config.kv_offloading_size:
        yield "KV transfer or offloading, since no connector is called between its layers"
    if config.cache_config.kv_sharing_fast_prefill:
        yield "--kv-sharing-fast-prefill"
    if speculation and speculation.method not in ("ngram", "ngram_gpu"):
        yield f"speculation by {speculation.method}: only the method ngram"
