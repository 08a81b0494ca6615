"""`kernmill bench`: the work that it counts, and the calls that it makes."""

import json

import pytest
import torch

from kernmill import ops
from kernmill._cli import main
from kernmill._jit import compiled
from kernmill._tune import bench, inputs, roofline
from kernmill.targets import TARGETS, host

CACHES = dict.fromkeys(("k_cache", "v_cache"), "bf16[pool, 16, 2, 64]")
ATTENTION = {"op": "paged_attention", "q": "bf16[n, 4, 64]", **CACHES}
ATTENTION |= {"block_table": "i32[b, width]", "seq_lens": "i32[b]"}
KEY = 2 * 2 * 64 * 2  # The bytes of one key and its value.
PAIR = 4 * 2 * 128  # The operations for one query and one key.


def embed(ids, table, residual):
    return ops.rms_norm(table[ids], residual=residual)


WORK = {  # At 3 tokens and 40 keys: an entry, its bytes and its operations.
    "decode": (ATTENTION, 2 * 3 * 512 + 3 * 40 * KEY + 4 * (9 + 3), 3 * 40 * PAIR),
    "windowed prefill": (
        ATTENTION | {"query_start": "i32[b+1]", "window": 39},
        2 * 3 * 512 + 40 * KEY + 4 * (3 + 1 + 2),
        (38 + 39 + 39) * PAIR,
    ),
    "cache write": (
        {"op": "write_kv", **dict.fromkeys("kv", "bf16[n, 2, 64]"), **CACHES, "slots": "i32[n]"},
        2 * 3 * KEY + 4 * 3,
        0,
    ),
    "experts": (
        {"op": "grouped_linear", "x": "f32[n, 32]", "weight": "f32[4, 16, 32]", "ids": "i32[n, 2]"},
        4 * (3 * 32 + 3.5 * 16 * 32 + 6 + 6 * 16),
        2 * 6 * 16 * 32,
    ),
    "function": (
        {"op": embed, "ids": "i64[n]", "table": "f32[1000, 8]", "residual": "f32[n, 8]"},
        8 * 3 + 4 * 4 * 3 * 8,
        0,
    ),
}
SPEC = """
[kernels.down]
op = "linear"
x = "bf16[tokens, 256]"
weight = { format = "int4", shape = [64, 256], group = 128 }

[kernels.decode]
op = "paged_attention"
q = "bf16[tokens, 4, 64]"
k_cache = "bf16[blocks, 16, 2, 64]"
v_cache = "bf16[blocks, 16, 2, 64]"
block_table = "i32[seqs, pages]"
seq_lens = "i32[seqs]"
"""


@pytest.fixture
def spec(tmp_path):
    (path := tmp_path / "spec.toml").write_text(SPEC)
    return str(path)


@pytest.mark.parametrize("name", WORK)
def test_only_what_a_call_uses_counts_as_its_work(name, monkeypatch):
    entry, moved, operations = WORK[name]
    monkeypatch.setattr(roofline, "peak", lambda name, device: 10 if name == "bandwidth" else 100)
    [graph] = bench.graphs_of({"kernels": {"entry": entry}}, TARGETS["x86-generic"])
    work = roofline.work_of(graph, inputs.point_of(graph, 3, 40, {}), "cpu")
    assert work == (moved, operations, moved / 10, operations / 100)


@pytest.mark.parametrize("target", ["host", pytest.param("cuda-sm90", marks=pytest.mark.gpu)])
def test_each_entry_is_timed_at_each_size(spec, target, capsys):
    if target != "host" and not torch.cuda.is_available():
        for graph in bench.graphs_of(spec, TARGETS[target]):
            compiled.artifact_of(graph, TARGETS[target])
        pytest.skip("only precompiled")
    options = "--target", target, "--tokens", "1,5", "--context", "40", "--json"
    assert main(["bench", spec, *options]) == 0
    found = json.loads(capsys.readouterr().out)[host.resolve(target).name]
    down, decode = found["entries"].values()
    assert [point["operations"] for point in down] == [2 * 64 * 256, 10 * 64 * 256]
    assert decode[1]["sizes"] == {"tokens": 5, "blocks": 15, "seqs": 5, "pages": 3}
    for point in (*down, *decode):
        of_memory = point["bytes"] / found["peaks"]["bandwidth"] / point["seconds"]
        assert point["share"] >= of_memory > 0
        assert (point["share"] == of_memory) == (point["bound"] == "memory")


def test_what_cannot_be_timed_is_said(spec, capsys):
    assert main(["bench", spec, "--tokens", "2,2000000000", "--size", "seqs=3"]) == 0
    printed = capsys.readouterr().out
    assert "down   tokens=2 " in printed and "%, " in printed
    assert "down is not timed at tokens=2000000000: its arguments would take" in printed
    assert "seqs=3 pages=64: decode: " in printed
    assert main(["bench", spec, "--size", "seq=3"]) == 2
    assert "did you mean 'seqs'" in capsys.readouterr().err
