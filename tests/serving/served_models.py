"""Tiny random models in vLLM, and what `transformers` makes of their tokens."""

import copy
import random
from contextlib import ExitStack, contextmanager

import torch
import transformers
from tiny_models import randomized

ON_GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
WORDS = 512
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_YARN |= {"rope_theta": 10000.0, "beta_fast": 32.0, "beta_slow": 1.0}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": {"num_hidden_layers": 3},
    "qwen2": {},  # vLLM has no code of its own for it.
    "gemma2": {
        "sliding_window": 24,
        "query_pre_attn_scalar": 32,
        "attn_logit_softcapping": 2.0,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    "granitemoe": _EXPERTS | {"residual_multiplier": 0.5, "attention_multiplier": 0.1},
    "gpt_oss": _EXPERTS | {"sliding_window": 24, "rope_parameters": _YARN | {"truncate": False}},
    "deepseek_v3": {
        "q_lora_rank": 256,
        "kv_lora_rank": 512,
        "num_key_value_heads": 4,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 64,
        "v_head_dim": 64,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
        "first_k_dense_replace": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
}


def model(name, seed=0, **changes):
    torch.manual_seed(seed)
    settings = copy.deepcopy(_SIZES | CONFIGS.get(name, {}) | changes)
    config = transformers.AutoConfig.for_model(name, **settings)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    made = randomized(transformers.AutoModelForCausalLM.from_config(config, **eager))
    for label, buffer in made.named_buffers():
        if label.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2)
    for parameter in made.parameters():
        parameter.data = parameter.data.to(DTYPE).float()
    return made


@contextmanager
def engine(folder, kernmill=None, **options):
    """Its steps take 64 tokens, so longer prompts come in chunks. Up to 32 take a CUDA graph."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    settings = {"dtype": DTYPE, "skip_tokenizer_init": True, "block_size": 64}
    settings |= {"max_model_len": 256, "max_num_seqs": 16, "max_num_batched_tokens": 64}
    settings |= {"kv_cache_memory_bytes": 1 << 25, "gpu_memory_utilization": 0.02}
    settings["additional_config"] = {"kernmill": kernmill or {}}
    with ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(str(folder), **settings | options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def report(llm):
    return "\n".join(llm.collective_rpc("kernmill_report")[0])


def prompts(lengths=(1, 5, 33, 150, 70)):
    draws = random.Random(0)
    return [draws.choices(range(3, WORDS), k=length) for length in lengths]


def generate(llm, texts=None, count=12, lora=None, **options):
    from vllm import SamplingParams

    options = {"temperature": 0, "logprobs": 5, "ignore_eos": True, "detokenize": False} | options
    given = [{"prompt_token_ids": text} for text in texts or prompts()]
    sampling = SamplingParams(max_tokens=count, **options)
    return llm.generate(given, sampling, use_tqdm=False, lora_request=lora)


def tokens(results):
    return [list(result.outputs[0].token_ids) for result in results]


@torch.no_grad()
def _scores(reference, result):
    """The log-probabilities before each generated token."""
    made = list(result.outputs[0].token_ids)
    logits = reference(torch.tensor([result.prompt_token_ids + made[:-1]]), use_cache=False).logits
    return logits[0, -len(made) :].float().log_softmax(1)


def errors(reference, results, peer=None):
    """For each token, the worst error among its log-probabilities, or among the peer's."""
    found = []
    for result in results:
        expected, others = _scores(reference, result), peer and _scores(peer, result)
        for step, top in enumerate(result.outputs[0].logprobs):
            ids = list(top)
            actual = others[step, ids] if peer else torch.tensor([top[n].logprob for n in ids])
            found.append((actual - expected[step, ids]).abs().max())
    return torch.stack(found)


def check(reference, results):
    """In f32, `transformers`' own greedy tokens. In bf16, about its own error."""
    ours = errors(reference, results)
    if ON_GPU:
        theirs = errors(reference, results, copy.deepcopy(reference).to(DTYPE))
        print(f"errors: median {ours.median():.4f}, most {ours.max():.4f};", end=" ")
        print(f"transformers in bf16: {theirs.median():.4f}, {theirs.max():.4f}")
        # Rounding may send a token to another expert, so the worst says little.
        assert ours.quantile(0.8) < 2 * theirs.quantile(0.8)
    else:
        assert ours.max() < 2e-4
        assert tokens(results) == [_scores(reference, r).argmax(1).tolist() for r in results]
