"""Generate text with llama.py, as an engine would: a paged cache, and one call for each step.

Under torchrun, the processes share out every matrix. It always takes the likeliest token.
For quantized checkpoints and other architectures, use `kernmill generate`.
"""

import argparse
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from llama import Model, Sequence, check_architecture

import kernmill as km
from kernmill.distributed import Communicator

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="an id or a folder")
    parser.add_argument("--prompt", default="Explain in a paragraph why the sky is blue.")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--quantize", help="a format, such as int4, for the linear weights")
    parser.add_argument("--act-quant", choices=("int8", "fp8"), help="for their inputs too")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    if args.device.partition(":")[0] not in ("cpu", "cuda"):
        parser.error(f"--device must be cpu or cuda, not {args.device}")
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and a build of torch with CUDA")
    return args


def join_ranks(device: str) -> Communicator:
    """Each rank takes a GPU, unless `device` names one. Ranks that share a GPU cannot use NCCL."""
    backend = "gloo"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        if int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count():
            backend = "nccl"
    elif device != "cpu":
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    return Communicator(device=device)


def read(args: argparse.Namespace) -> Any:
    check_architecture(config := transformers.AutoConfig.from_pretrained(args.model))
    if not hasattr(config, "quantization_config"):
        source, info = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, dtype=DTYPES[args.dtype], output_loading_info=True
        )
        if not info["missing_keys"] and not info["unexpected_keys"]:
            return source
    raise km.UnsupportedError("expected a dense checkpoint: `kernmill generate` takes others")


def generate(args: argparse.Namespace, ranks: Communicator | None) -> None:
    speaks = ranks is None or ranks.rank == 0
    transformers.logging.disable_progress_bar()
    source, tokenizer = read(args), transformers.AutoTokenizer.from_pretrained(args.model)
    stop = source.generation_config.eos_token_id
    stops = stop if isinstance(stop, list) else [stop]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(str(text), add_special_tokens=False)
    else:
        prompt = tokenizer.encode(args.prompt)
    if not 0 < len(prompt) <= (room := source.config.max_position_embeddings - args.tokens):
        raise km.ArgumentError(f"--prompt: expected 1 to {room} tokens, got {len(prompt)}")

    model = Model(source, args.device, args.quantize, args.act_quant, ranks=ranks)
    del source
    sequence = Sequence(model, len(prompt) + args.tokens)
    sequence.prefill(prompt)  # Compiles it, which is not to be timed.

    tokens, times = [], [time.perf_counter()]
    for token in sequence.greedy(prompt, args.tokens):
        tokens.append(token)
        times.append(time.perf_counter())
        if token in stops:
            break
    km.check_errors()
    if not speaks:
        return
    print(tokenizer.decode(tokens, skip_special_tokens=True), end="\n\n")
    print(f"prefill: {len(prompt)} tokens, {len(prompt) / (times[1] - times[0]):.0f} tokens/s")
    if decoded := len(tokens) - 1:
        print(f"decode: {decoded} tokens, {decoded / (times[-1] - times[1]):.1f} tokens/s")


if __name__ == "__main__":
    arguments = parse_arguments()
    try:
        generate(
            arguments, join_ranks(arguments.device) if dist.is_torchelastic_launched() else None
        )
    except (km.Error, OSError) as why:
        print(f"error: {why}", file=sys.stderr)
        sys.exit(2)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
