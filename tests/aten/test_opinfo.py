"""A seeded slice of PyTorch's OpInfo database. tests/opinfo.py runs all of it."""

import random

import opinfo
import pytest

from kernmill.compiler.aten import table

SAMPLES_IN_A_DRAW = 10


def drawn(draw):
    """Any op is as likely as any other."""
    chance, found = random.Random(draw), []
    while len(found) < SAMPLES_IN_A_DRAW:
        name, dtype = chance.choice([*opinfo.OPS]), chance.choice(opinfo.DTYPES)
        if opinfo.is_counted(name) and (samples := opinfo.samples(name, dtype, draw)):
            found.append((name, chance.choice(samples)))
    return found


def check(outcomes):
    outcomes = [(name, outcome) for name, outcome in outcomes if outcome]
    assert not [each for each in outcomes if each[1].kind == "wrong"]
    assert sum(outcome.kind == "right" for _, outcome in outcomes) >= len(outcomes) / 2


@pytest.mark.long
def test_samples_give_torchs_result_or_are_refused(draw):
    check((name, opinfo.outcome(name, sample)) for name, sample in drawn(draw))


@pytest.mark.gpu
def test_samples_on_cuda(draw, gpu):
    outcomes = [(name, opinfo.outcome(name, sample, gpu.device)) for name, sample in drawn(draw)]
    assert not [each for each in outcomes if each[1] and "code can be generated" in each[1].detail]
    gpu.compiled()
    check(outcomes)


def test_the_table_names_only_ops_that_exist():
    for name in (*table.RULES, *table.DECOMPOSED):
        op, _, overload = name.partition(".")
        assert overload in ("", *getattr(table.aten, op).overloads())
