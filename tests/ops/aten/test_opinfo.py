"""A seeded slice of PyTorch's OpInfo database. tests/support/opinfo.py runs all of it."""

import random

import opinfo
import pytest

import kernmill as km
from kernmill.compiler.passes.aten import table

SAMPLES_IN_A_DRAW = 10


def drawn(draw):
    """Any op is as likely as any other."""
    chance, found = random.Random(draw), []
    while len(found) < SAMPLES_IN_A_DRAW:
        name, dtype = chance.choice([*opinfo.OPS]), chance.choice(opinfo.DTYPES)
        if opinfo.is_counted(name) and (samples := opinfo.samples(name, dtype, draw)):
            found.append((name, chance.choice(samples)))
    return found


@pytest.mark.long
def test_samples_give_torchs_result_or_are_refused(draw):
    outcomes = [(name, opinfo.outcome(name, sample)) for name, sample in drawn(draw)]
    assert not [(name, found) for name, found in outcomes if found and found.kind == "wrong"]
    assert sum(bool(found and found.kind == "right") for _, found in outcomes) >= len(outcomes) / 2


@pytest.mark.targets
@pytest.mark.filterwarnings("ignore")
def test_samples_that_build_for_a_cpu_build_for_a_gpu(draw):
    for name, sample in drawn(draw)[:3]:
        function, tensors = opinfo.as_function(name, sample)
        refusals = []
        for target in ("host", ("cuda-sm90", "hip-gfx942")[draw % 2]):
            try:
                with km.precompile(target):
                    km.jit(function)(*(tensor.to("meta") for tensor in tensors))
            except (km.UnsupportedError, km.SpecError, km.ArgumentError) as why:
                refusals.append(str(why))
        assert len(refusals) != 1, name


def test_the_table_names_only_ops_that_exist():
    for name in (*table.RULES, *table.DECOMPOSED):
        op, _, overload = name.partition(".")
        assert overload in ("", *getattr(table.aten, op).overloads())
