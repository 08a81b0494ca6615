"""Generate text with a Hugging Face model whose every layer runs on kernmill."""

import argparse
import sys
import time

import torch
import transformers
from llama import Model, Sequence

import kernmill as km

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="an id or a folder")
    parser.add_argument("--prompt", default="Explain in a paragraph why the sky is blue.")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument(
        "--quantize", choices=("int4", "int8", "fp8"), help="for the linear weights"
    )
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


def generate(args: argparse.Namespace) -> None:
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    source = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.dtype])
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(str(text), add_special_tokens=False)
    else:
        prompt = tokenizer.encode(args.prompt)
    if not 0 < len(prompt) <= (room := source.config.max_position_embeddings - args.tokens):
        raise km.ArgumentError(f"--prompt: expected 1 to {room} tokens, got {len(prompt)}")
    stop = source.generation_config.eos_token_id
    stops = stop if isinstance(stop, list) else [stop]

    print("Compiling, or loading from the cache...", file=sys.stderr)
    model = Model(source, args.device, args.quantize, args.act_quant)
    sequence = Sequence(model, len(prompt) + args.tokens)
    sequence.prefill(prompt)  # Compiles it, which is not to be timed.

    tokens, times = [], [time.perf_counter()]
    for token in sequence.greedy(prompt, args.tokens):
        tokens.append(token)
        times.append(time.perf_counter())
        if token in stops:
            break
    km.check_errors()
    print(tokenizer.decode(tokens, skip_special_tokens=True), end="\n\n")
    print(f"prefill: {len(prompt)} tokens, {len(prompt) / (times[1] - times[0]):.0f} tokens/s")
    if decoded := len(tokens) - 1:
        print(f"decode: {decoded} tokens, {decoded / (times[-1] - times[1]):.1f} tokens/s")


if __name__ == "__main__":
    try:
        generate(parse_arguments())
    except (km.Error, OSError) as why:
        print(f"error: {why}", file=sys.stderr)
        sys.exit(2)
