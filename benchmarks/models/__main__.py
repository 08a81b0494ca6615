"""Compares a model of transformers with its accelerated self: python -m benchmarks.models.

A variant is a dtype, such as bf16, or a format for bf16's matrices, such as int4, int4/64 with a
group, or int4+int8 with `act_quant`. One copy of the model is in memory at a time.
"""

import argparse
import gc
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from kernmill.integrations.transformers import accelerate
from kernmill.integrations.transformers._plan import Planner

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
TEXT = Path(__file__).with_name("text.txt").read_text()
QUESTIONS = (
    "Explain in a paragraph why the sky is blue.",
    "Name three rivers.",
    "Write a Python function that returns the largest number in a list, and say how it works.",
)


def load(args: argparse.Namespace, variant: str) -> Any:
    gc.collect()
    dtype, auto = DTYPES.get(variant, torch.bfloat16), transformers.AutoModelForCausalLM
    if not args.random:
        return auto.from_pretrained(args.model, dtype=dtype).to(args.device)  # type: ignore[arg-type]
    with torch.device(args.device):
        return auto.from_config(
            transformers.AutoConfig.from_pretrained(args.model), dtype=dtype
        ).eval()


def convert(model: Any, variant: str) -> Any:
    weights, _, act_quant = variant.partition("+")
    format, _, group = weights.partition("/")
    quantize = None if format in DTYPES else format
    accelerate(model, quantize, group=int(group) if group else None, act_quant=act_quant or None)
    return model


def tokens(args: argparse.Namespace) -> Iterator[str]:
    """Greedy tokens in f32, for a batch that is padded on the left."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template(chats, **options).to(args.device)
    model, greedy = load(args, "f32"), {"max_new_tokens": args.tokens, "do_sample": False}
    expected = model.generate(**inputs, **greedy)
    if not torch.equal(convert(model, "f32").generate(**inputs, **greedy), expected):
        raise SystemExit("The tokens differ.")
    lengths, new = (
        inputs["attention_mask"].sum(1).tolist(),
        expected.shape[1] - inputs["input_ids"].shape[1],
    )
    yield f"The same {new} greedy tokens after each of the prompts of {lengths} tokens."


def perplexity(args: argparse.Namespace) -> Iterator[str]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"].to(args.device)

    def measure(model: Any) -> float:
        return model(ids, labels=ids).loss.exp().item()

    first = measure(load(args, "f32"))
    yield f"| Model | Perplexity of {ids.numel()} tokens | Change |\n|---|---|---|"
    yield f"| stock f32 | {first:.3f} | |"
    for name, variant in runs(args):
        value = measure(prepared(args, name, variant))
        yield f"| {name} {variant} | {value:.3f} | {value / first - 1:+.1%} |"


def speed(args: argparse.Namespace) -> Iterator[str]:
    """Of `generate`, with one sequence. Decode is the median time from a token to the next."""
    ids = torch.arange(100, 100 + args.prompt, device=args.device)[None]

    def measure(model: Any) -> tuple[float, float]:
        def note(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            scores[0, 0].item()  # Waits for a GPU.
            times.append(time.perf_counter())
            return scores

        # The first run compiles or loads. On a GPU, torch's attention also plans for each length.
        for count in (2 if args.device == "cpu" else args.tokens, args.tokens):
            times = [time.perf_counter()]
            options = {"max_new_tokens": count, "eos_token_id": None, "logits_processor": [note]}
            model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        prefill, *steps = (b - a for a, b in itertools.pairwise(times))
        return args.prompt / prefill, 1 / statistics.median(steps)

    yield "| Model | Prefill tokens/s | Decode tokens/s | Over the best stock |\n|---|---|---|---|"
    best = 0.0
    for name, variant in runs(args):
        prefill, decode = measure(prepared(args, name, variant))
        best = max(best, decode) if name == "stock" else best
        ratio = f"{decode / best:.2f}x" if best and name != "stock" else ""
        yield f"| {name} {variant} | {prefill:.0f} | {decode:.1f} | {ratio} |"


def guards(args: argparse.Namespace) -> Iterator[str]:
    """The share of decoding's CPU time that goes to checking the model for changes."""
    ids, plan = torch.arange(100, 100 + args.prompt, device=args.device)[None], Planner.__call__
    checks, marks = list[float](), list[tuple[float, float]]()

    def timed(planner: Planner, module: torch.nn.Module) -> Any:
        start, bound = time.thread_time(), plan(planner, module)
        checks.append(time.thread_time() - start)
        return bound

    def note(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        marks.append((time.thread_time(), sum(checks)))
        return scores

    options = {"max_new_tokens": args.tokens, "eos_token_id": None, "logits_processor": [note]}
    for variant in args.kernmill:
        model = prepared(args, "kernmill", variant)
        marks.clear()
        with mock.patch.object(Planner, "__call__", timed):
            model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        shares = ((b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(marks))
        yield f"{variant}: {statistics.median(shares):.1%} of a step"


def loading(args: argparse.Namespace) -> Iterator[str]:
    """What a first `generate` takes beyond a second: finding, checking and loading kernels."""
    model, seconds = prepared(args, "kernmill", args.kernmill[0]), []
    ids = torch.ones(1, 2, dtype=torch.long, device=args.device)
    for _ in range(2):
        start = time.perf_counter()
        model.generate(ids, attention_mask=ids, max_new_tokens=2, eos_token_id=None).tolist()
        seconds.append(time.perf_counter() - start)
    yield f"The first call took {seconds[0]:.2f} s, and the second {seconds[1]:.2f} s."


def runs(args: argparse.Namespace) -> list[tuple[str, str]]:
    return [(name, variant) for name in ("stock", "kernmill") for variant in getattr(args, name)]


def prepared(args: argparse.Namespace, name: str, variant: str) -> Any:
    return load(args, variant) if name == "stock" else convert(load(args, variant), variant)


def main() -> None:
    measures = {
        measure.__name__: measure for measure in (tokens, perplexity, speed, guards, loading)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random", action="store_true", help="read only the model's config")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--stock", nargs="*", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--kernmill", nargs="*", default=["bf16", "int8", "int4", "int4+int8"])
    parser.add_argument("--prompt", type=int, default=64, help="its tokens, for speed")
    parser.add_argument("--tokens", type=int, default=32, help="to generate")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        for name in args.measures:
            for line in measures[name](args):
                print(line, flush=True)


if __name__ == "__main__":
    main()
