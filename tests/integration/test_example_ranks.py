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
from test_docs import blocks
from test_example import MODEL, SCRIPT

import kernmill as km
from kernmill.distributed import Communicator

PROMPT = [5, 1, 44, 7, 19]


def torchrun(*arguments, nodes=1):
    """The output of two processes on each node. All nodes are this machine."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = "--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]
    launcher = sys.executable, "-m", "torch.distributed.run", *address
    launcher += "--nnodes", nodes, "--nproc-per-node", 2
    started = [
        processes.start(*launcher, "--node-rank", node, *arguments, GLOO_SOCKET_IFNAME="lo")
        for node in range(nodes)
    ]
    return "".join(processes.finish(process)[0] for process in started)


@pytest.mark.long
def test_two_processes_give_the_tokens_of_one(tmp_path):
    """SmolLM2 has three KV heads. Its first layers compile faster than all, and tie more often."""
    layers = transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=4)
    layers.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    script = SCRIPT, "--model", tmp_path
    alone, together = processes.run(sys.executable, *script), torchrun(*script)
    assert "decode: 63 tokens" in alone
    assert re.sub(r"[\d.]+ tokens/s", "", together) == re.sub(r"[\d.]+ tokens/s", "", alone)


@pytest.mark.long
def test_the_manuals_script_on_two_nodes(tmp_path):
    (script := tmp_path / "script.py").write_text(blocks("docs/distributed.md", "py"))
    assert torchrun(script, nodes=2) == "4 ranks, and shares_memory is False\n"


def small_model():
    """Two ranks divide neither its heads, its MLP nor its vocabulary."""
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
        communicator = Communicator(device=device, timeout=600 if device == "cpu" else 30)
    assert communicator.shares_memory == (hosts == 1)
    expected = _logits(Model(small_model(), device, "int8"))
    assert torch.equal(_logits(Model(small_model(), device, "int8", ranks=communicator)), expected)


def _precompile(rank):
    with km.precompile("cuda-sm90"):
        for communicator in (None, Communicator(device="meta")):
            _logits(Model(small_model(), "meta", "int8", ranks=communicator))


@pytest.mark.long
@pytest.mark.parametrize("hosts", [1, 2])
def test_uneven_shares_give_the_logits_of_one_process(hosts):
    ranks.run(_same_logits, 2, "cpu", hosts)


@pytest.mark.gpu
def test_the_same_on_a_gpu(gpu):
    if gpu.device == "meta":
        ranks.run(_precompile, 2)
    gpu.compiled()
    ranks.run(_same_logits, 2, "cuda", 1)
