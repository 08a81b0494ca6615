"""An option of attention is one file: a copy of the package gains docs/adding.md's, and another."""

import re
import shutil
import sys
from pathlib import Path

import processes
import pytest

ROOT = Path(__file__).parents[2]
# What the manual's example leaves out: operands, a score_mod, a mask_mod and a check.
STRIPES = """
from kernmill.errors import ArgumentError
from kernmill.templates.attention.variants.base import Hook, RowOperand, Variant, argument


class Stripes(Variant):
    periods = argument("index[seqs]")
    boost = argument("f32")

    def check(self):
        if self.boost is None:
            raise ArgumentError("boost: expected it with periods")

    def score_mod(self, score, seq, head, q_index, kv_index):
        return score + self.boost * (kv_index % 4 == head % 4)

    def mask_mod(self, seq, head, q_index, kv_index):
        return (q_index - kv_index) % self.periods[seq] != 1

    def hook(self):
        return Hook(
            (RowOperand("int", "period", "*a.periods(seq)"),),
            score_mod="kv_index % 4 == head % 4 ? score + a.boost : score",
            mask_mod="(q_index - kv_index) % (period > 0 ? period : I(1)) != 1",
        )
"""
PROGRAM = """
    import sys, backends, pytest, torch
    import kernmill as km
    from kernmill import _emulator as emulator
    from kernmill._conformance import reference
    from kernmill._conformance.cases import BF16, TOLERANCE, randn

    def expected(q, k, v, lengths, counts, periods):
        for seq, rows in enumerate(q.double().split(counts)):
            keys, values = (cache[seq, : lengths[seq], 0].double() for cache in (k, v))
            key, head = torch.arange(len(keys)), torch.arange(4)[:, None]
            query = key[-len(rows) :, None, None]
            scores = rows @ keys.T / 8 + 1.5 * (key % 4 == head)
            seen = (key <= query) & (key >= query - query % 150)
            seen &= (query - key) % periods[seq] != 1
            yield scores.where(seen, -torch.inf).softmax(-1) @ values

    def run(where, args):
        if where in ("host", "cuda", "definition"):
            return getattr(backends, where)("paged_attention", args)
        if where == "plain":
            return backends.cpu("host", "plain")("paged_attention", args)
        artifact, values = backends.artifact_for("paged_attention", args, where)
        return emulator.run(artifact, "paged_attention", values)

    for counts in ([1, 1], [40, 2]):
        k, v = randn(BF16, 2, 2, 320, 1, 64)
        q, lengths, periods = randn(BF16, sum(counts), 4, 64), [170, 299], torch.tensor([3, 5])
        args = {"q": q, "k_cache": k, "v_cache": v, "block_table": torch.tensor([[0], [1]])}
        args |= {"seq_lens": torch.tensor(lengths), "chunk": 150, "periods": periods, "boost": 1.5}
        if counts != [1, 1]:
            args["query_start"] = torch.tensor([0, *counts]).cumsum(0)
        right = torch.cat([*expected(q, k, v, lengths, counts, periods)]).numpy()
        for where in sys.argv[1:]:
            assert reference.error(run(where, args), right) < TOLERANCE[BF16], (where, counts)

    for wrong, message in (({"chunk": 0}, "chunk: expected"), ({"boost": None}, "with periods")):
        with pytest.raises(km.ArgumentError, match=message):
            run(sys.argv[1] if sys.argv[1] == "cuda" else "host", args | wrong)
"""


@pytest.mark.parametrize(
    "places",
    [
        pytest.param("definition host plain", marks=pytest.mark.thorough),
        pytest.param("cuda-sm80 hip-gfx942", marks=pytest.mark.targets),
        pytest.param("cuda", marks=pytest.mark.long),
    ],
)
def test_one_file_adds_an_option_to_every_kernel(places, tmp_path):
    if places == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    for folder in ("kernmill", "compiler", "templates", "runtime", "targets"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    section = (ROOT / "docs/adding.md").read_text().partition("## An attention option")[2]
    variants = tmp_path / "templates/attention/variants"
    (variants / "chunks.py").write_text(re.search(r"(?s)```py\n(.*?)```", section)[1])
    (variants / "stripes.py").write_text(STRIPES)
    path = ":".join([str(tmp_path), *sys.path])
    processes.python(PROGRAM, *places.split(), cwd=tmp_path, PYTHONPATH=path)
