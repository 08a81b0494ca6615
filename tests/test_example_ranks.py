"""examples/generate.py under torchrun."""

import re
import socket
import sys

import processes
import pytest
import ranks
import torch
import transformers
from llama import Model, Sequence
from test_example import SCRIPT

from kernmill.distributed import Communicator

PROMPT = [5, 1, 44, 7, 19]


def torchrun(*arguments, nodes=1, processes_each=2):
    """The output of the first node. All of them are on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = "--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]
    launcher = sys.executable, "-m", "torch.distributed.run", *address
    launcher += "--nnodes", nodes, "--nproc-per-node", processes_each
    started = [
        processes.start(*launcher, "--node-rank", node, *arguments, GLOO_SOCKET_IFNAME="lo")
        for node in range(nodes)
    ]
    return [processes.finish(process)[0] for process in started][0]  # noqa: RUF015


def test_two_processes_give_the_tokens_of_one():
    """SmolLM2 has three KV heads."""
    alone, together = processes.run(sys.executable, SCRIPT), torchrun(SCRIPT)
    assert "decode: 63 tokens" in alone and "blue" in alone
    assert re.sub(r"[\d.]+ tokens/s", "", together) == re.sub(r"[\d.]+ tokens/s", "", alone)


def small_model():
    """No size is a multiple of two ranks' worth of anything."""
    torch.manual_seed(0)
    config = transformers.Qwen2Config(
        vocab_size=51,
        hidden_size=96,
        intermediate_size=65,
        num_hidden_layers=1,
        num_attention_heads=3,
        num_key_value_heads=3,
        max_position_embeddings=32,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    return model


def _logits(model):
    sequence = Sequence(model, 16)
    return torch.stack([sequence.prefill(PROMPT), sequence.decode(3, len(PROMPT))])


def _same_logits(rank, device, hosts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GROUP_RANK", str(rank % hosts))
        communicator = Communicator(device=device, timeout=600 if device == "cpu" else 20)
    assert communicator.shares_memory == (hosts == 1)
    expected = _logits(Model(small_model(), device, "int8"))
    assert torch.equal(_logits(Model(small_model(), device, "int8", ranks=communicator)), expected)


@pytest.mark.parametrize("hosts", [1, 2])
def test_uneven_shares_give_the_logits_of_one_process(hosts):
    ranks.run(_same_logits, 2, "cpu", hosts)
