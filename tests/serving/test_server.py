"""The real server, through the `openai` client. It has only the kernels that were built ahead."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import openai
import processes
import psutil
import pytest
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--port {port} --dtype float32 --max-model-len 512 --max-num-seqs 8"
    flags += " --max-num-batched-tokens 128 --enable-prompt-tokens-details"
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with pytest.MonkeyPatch.context() as patch, (log := folder / "log").open("w") as file:
        patch.delenv("KERNMILL_VLLM"), patch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
        kernmill, cache = (sys.executable, "-m", "kernmill"), folder / "cache"
        ahead = "--model", MODEL, "--out", cache, "--dtype", "f32", "--vllm", "--max-num-seqs", 1
        processes.run(*kernmill, "compile", *ahead)
        patch.setenv("KERNMILL_CACHE", str(cache)), patch.setenv("KERNMILL_JIT", "0")
        command = *kernmill, "serve", MODEL, *flags.split()
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + processes.HANG_SECONDS
        while not _answers(client):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield SimpleNamespace(client=client, process=process, log=log)
    finally:
        process.terminate()
        process.wait(120)


def _answers(client):
    with suppress(openai.APIConnectionError):
        return client.models.list()


def test_greedy_tokens_are_those_of_transformers(server):
    def complete(prompt):
        options = {"max_tokens": 16, "temperature": 0, "logprobs": 1}
        extra = {"return_token_ids": True, "ignore_eos": True}
        return server.client.completions.create(
            model=MODEL, prompt=prompt, extra_body=extra, **options
        )

    prompts = ["The capital of France is", "def fibonacci(n):", "One, two, three. " * 40 + "Count:"]
    with ThreadPoolExecutor() as pool:
        answers = [*pool.map(complete, prompts), complete(prompts[-1])]
    assert answers[-1].usage.prompt_tokens_details.cached_tokens >= 128
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for choice in (answer.choices[0] for answer in answers):
        with torch.no_grad():
            text = torch.tensor([choice.prompt_token_ids + choice.token_ids[:-1]])
            best = reference(text, logits_to_keep=16).logits[0].log_softmax(1).max(1)
        assert choice.token_ids == best.indices.tolist()
        assert choice.logprobs.token_logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


def test_a_chat_streams(server):
    options = {"messages": QUESTION, "temperature": 0, "max_tokens": 12, "stream": True}
    chunks = server.client.chat.completions.create(model=MODEL, **options)
    parts = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert len(parts) > 2 and "Paris" in "".join(parts)


def test_a_seed_repeats_its_text(server):
    def draw(seed):
        options = {"temperature": 1.2, "top_p": 0.95, "presence_penalty": 0.5, "max_tokens": 12}
        extra = {"top_k": 50, "min_p": 0.01, "min_tokens": 12}
        answer = server.client.completions.create(
            model=MODEL, prompt="Once", seed=seed, extra_body=extra, **options
        )
        return answer.choices[0].text

    assert draw(1) == draw(1) != draw(2)


def test_output_follows_a_schema(server):
    fields = {"city": {"enum": ["Paris", "Rome"]}, "large": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    wanted = {"name": "answer", "schema": schema | {"additionalProperties": False}}
    answer = server.client.chat.completions.create(
        model=MODEL,
        messages=QUESTION,
        temperature=0,
        max_tokens=60,
        response_format={"type": "json_schema", "json_schema": wanted},
    )
    found = json.loads(answer.choices[0].message.content)
    assert found["city"] == "Paris" and isinstance(found["large"], bool)


def test_a_prompt_that_is_too_long_is_turned_away(server):
    with pytest.raises(openai.BadRequestError, match="512"):
        server.client.completions.create(model=MODEL, prompt=[7] * 600)
    assert server.client.completions.create(model=MODEL, prompt=[7], max_tokens=1).choices


def test_it_listens_only_on_loopback_and_logs_its_layers(server):
    family = server.process, *server.process.children(recursive=True)
    sockets = (each for process in family for each in process.net_connections())
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert "30 of 30 decoder layers are one call each" in server.log.read_text()
