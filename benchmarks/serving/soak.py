"""Many requests at once against `kernmill serve`: some are cancelled, and some are too long.

    python -m benchmarks.serving.soak MODEL [flags of kernmill serve]

It starts a server of its own on loopback, prints that one's memory as it goes, and fails at any
answer but the expected one.
"""

import argparse
import asyncio
import random
import socket
import sys
from collections import Counter

import openai
import psutil

LONGEST = 256


async def _request(client: openai.AsyncOpenAI, model: str, number: int) -> str:
    draws = random.Random(number)
    kind = draws.choices(["answered", "cancelled", "too long"], [8, 1, 1])[0]
    length = LONGEST + 1 if kind == "too long" else int(draws.paretovariate(2) * 4) % 200 + 1
    options = {"model": model, "prompt": draws.choices(range(100, 30000), k=length)}
    options |= {"temperature": draws.choice([0, 0.8]), "top_p": draws.choice([1, 0.9])}
    options |= {"logprobs": draws.choice([None, 2]), "extra_body": {"ignore_eos": True}}
    try:
        if kind == "cancelled":
            async with await client.completions.create(max_tokens=50, stream=True, **options) as s:
                await anext(s)
            return kind
        count = draws.randint(1, 8)
        answer = await client.completions.create(max_tokens=count, **options)
    except openai.BadRequestError:
        if kind != "too long":
            raise
        return kind
    if kind == "too long" or answer.usage.completion_tokens != count:
        raise RuntimeError(f"request {number} was to be {kind}, but gave {answer}")
    return kind


async def _soak(args: argparse.Namespace, server: psutil.Process, port: int) -> None:
    client = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)
    while server.poll() is None:
        try:
            await client.models.list()
            break
        except openai.APIConnectionError:
            await asyncio.sleep(1)
    numbers, outcomes = iter(range(args.requests)), Counter[str]()

    async def user() -> None:
        for number in numbers:
            kind = await _request(client, args.model, number)
            outcomes[kind] += 1
            if outcomes.total() % 250 == 0:
                family = server, *server.children(recursive=True)
                memory = sum(process.memory_info().rss for process in family) / 2**20
                print(f"SOAK {outcomes.total()} requests, {memory:.0f} MiB: {dict(outcomes)}")

    await asyncio.gather(*(user() for _ in range(args.at_once)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--at-once", type=int, default=32)
    args, flags = parser.parse_known_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags += f"--port {port} --max-model-len {LONGEST} --disable-uvicorn-access-log".split()
    server = psutil.Popen([sys.executable, "-m", "kernmill", "serve", args.model, *flags])
    try:
        asyncio.run(_soak(args, server, port))
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    main()
