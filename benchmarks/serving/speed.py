"""Output tokens a second, and latencies under mixed traffic. It runs on any vLLM.

    KERNMILL_VLLM=1 python -m benchmarks.serving.speed MODEL --requests 1 16 --mix

The engine is driven step by step in this process, so HTTP is not part of any figure.
"""

import argparse
import itertools
import json
import os
import random
import time
from statistics import median
from typing import Any

import numpy as np

_IDS = itertools.count()
Request = tuple[float, int, int]  # Its arrival in seconds, and the lengths of prompt and answer.


def serve(engine: Any, requests: list[Request]) -> list[list[float]]:
    """For each request, the times of its tokens since its arrival."""
    from vllm import SamplingParams

    waiting, arrivals, times = sorted(requests, reverse=True), {}, dict[str, list[float]]()
    start, draws = time.perf_counter(), random.Random(next(_IDS))
    while waiting or engine.has_unfinished_requests():
        if not engine.has_unfinished_requests():
            time.sleep(max(0, start + waiting[-1][0] - time.perf_counter()))
        while waiting and start + waiting[-1][0] <= time.perf_counter():
            arrival, prompt, answer = waiting.pop()
            options = SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True)
            name, tokens = str(next(_IDS)), draws.choices(range(100, 30000), k=prompt)
            engine.add_request(name, {"prompt_token_ids": tokens}, options)
            arrivals[name], times[name] = start + arrival, []
        for output in engine.step():
            own, now = times[output.request_id], time.perf_counter() - arrivals[output.request_id]
            own += [now] * (len(output.outputs[0].token_ids) - len(own))
    return list(times.values())


def throughput(engine: Any, requests: int, prompt: int, answer: int, repeats: int) -> float:
    """The prefill's time is included."""
    runs = (serve(engine, [(0, prompt, answer)] * requests) for _ in range(repeats))
    return requests * answer / median(max(times[-1] for times in run) for run in runs)


def mix(engine: Any, count: int, rate: float) -> dict[str, list[float]]:
    """Poisson arrivals. Every fourth prompt has 512 tokens, and the others 16 to 64."""
    draws = random.Random(0)
    arrivals = itertools.accumulate(draws.expovariate(rate) for _ in range(count))
    lengths = [
        (draws.randint(16, 64) if n % 4 else 512, draws.randint(16, 48)) for n in range(count)
    ]
    times = serve(engine, [(at, *pair) for at, pair in zip(arrivals, lengths, strict=True)])
    waits = {"first": [own[0] for own in times], "between": np.hstack([*map(np.diff, times)])}
    return {k: (1e3 * np.percentile(v, [50, 99])).round(1).tolist() for k, v in waits.items()}


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=__doc__)
    made.add_argument("model")
    made.add_argument("--engine", type=json.loads, default={}, help="more of LLM's arguments")
    made.add_argument("--requests", type=int, nargs="*", default=[1, 16], help="at once")
    made.add_argument("--prompt", type=int, default=128)
    made.add_argument("--answer", type=int, default=128)
    made.add_argument("--repeats", type=int, default=3)
    made.add_argument("--mix", type=int, nargs="?", const=24, metavar="REQUESTS")
    made.add_argument("--rate", type=float, default=2, help="of the mix's arrivals, a second")
    return made


def start(args: argparse.Namespace) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    settings = {"max_model_len": 2048, "max_num_seqs": 64, "enable_prefix_caching": False}
    settings |= {"max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 1 << 29}
    engine = LLM(args.model, **settings | args.engine).llm_engine
    serve(engine, [(0, 16, 2), (0, 16, 4)])
    return engine


def measure(engine: Any, args: argparse.Namespace) -> None:
    for requests in args.requests:
        speed = throughput(engine, requests, args.prompt, args.answer, args.repeats)
        print(f"{requests} at once: {speed:.1f} output tokens/s", flush=True)
    if args.mix:
        print("The mix, median and p99 in ms:", mix(engine, args.mix, args.rate), flush=True)


if __name__ == "__main__":
    arguments = parser().parse_args()
    measure(start(arguments), arguments)
