"""`kernmill.distributed` among CPU processes."""

import gc
import os
import signal
import stat
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from ranks import inputs, total

import kernmill as km
from kernmill import distributed, ops
from kernmill._conformance.cases import BF16, F16, F32, awkward
from kernmill.compiler.specs import OPS
from kernmill.distributed import Communicator, _host_memory
from kernmill.runtime import threads

# Nothing, tails, one step, several slotfuls, and two steps on some channels and on all.
SHAPES = [(0, 5), (1, 1), (3, 37), (4, 1024), (7, 5001), (5, 70001), (3, 800003)]


def no_backend():
    return mock.patch.object(Communicator, "_run", side_effect=AssertionError("went through Gloo"))


def _sums(rank, size, dtypes):
    km.set_num_threads(1 + rank)  # The ranks need not agree on it, nor on whose threads they are.
    threads._forked = rank != 1
    for dtype in dtypes:
        for seed, shape in enumerate(SHAPES):
            xs = inputs(size, shape, dtype, seed)
            x, out = awkward(xs[rank]), awkward(torch.zeros(shape, dtype=dtype))
            with no_backend():
                assert distributed.all_reduce(x, out=out) is out and torch.equal(x, xs[rank])
                in_place = x if rank else xs[rank].clone()  # Nor on strides.
                assert distributed.all_reduce(in_place) is in_place
            assert torch.equal(out, total(xs)) and torch.equal(in_place, out), shape
            assert out._base.isnan().sum() == out._base.numel() - out.numel()
            assert torch.equal(OPS["_all_reduce"].definition(xs[rank], torch.empty(size + 1)), out)


@pytest.mark.parametrize(("size", "dtypes"), [(2, (F32, F16, BF16)), (3, (BF16,))])
def test_every_rank_gets_the_same_bits(size, dtypes):
    ranks.run(_sums, size, size, dtypes)


def _gathers(rank):
    for dtype, shapes in ((F32, SHAPES), (torch.uint8, SHAPES[:5])):
        for shape in (*shapes, (2, 3, 5), (9,)):
            xs = inputs(2, shape, dtype)
            for dim in (0, -1, len(shape) // 2):
                with no_backend():
                    gathered = distributed.all_gather(awkward(xs[rank]), dim=dim)
                assert torch.equal(gathered, torch.cat(xs, dim)), (shape, dim)
    xs, wide = inputs(2, (3, 37)), torch.zeros(3, 80)
    distributed.all_gather(xs[rank], dim=1, out=wide[:, 2:76])
    assert torch.equal(wide, torch.nn.functional.pad(torch.cat(xs, 1), (2, 4)))
    whole = torch.zeros(6, 37)
    own = whole[3 * rank :][:3].copy_(xs[rank])
    with pytest.raises(km.ArgumentError, match="overlaps"):
        distributed.all_gather(own, out=whole)


def test_all_gather_concatenates_in_rank_order():
    ranks.run(_gathers, 2)


def _many_steps(rank):
    """No rank waits for anything else, so a slot that is reused too early would show."""
    x, step = torch.empty(2, 300), torch.arange(600.0).view(2, 300)
    for turn in range(300):
        distributed.all_reduce(torch.add(step, turn * (rank + 1), out=x))
        assert torch.equal(x, 2 * step + 3 * turn)
    assert distributed.all_reduce(torch.tensor(rank + 1.0)) == 3


def test_calls_in_quick_succession():
    ranks.run(_many_steps, 2)


def _compiled(rank):
    def step(x):
        return distributed.all_gather(distributed.all_reduce(x * 2), dim=-1)

    with pytest.raises(km.UnsupportedError, match="beforehand"):
        km.jit(step)(torch.ones(2, 8))
    distributed.all_reduce(torch.ones(1, 1))
    small = Communicator(max_bytes=0)  # A compiled function has no limit.

    def methods(x):
        return small.all_gather(small.all_reduce(x * 2), dim=-1)

    jitted = km.jit(step, dynamic={"x": {0: "tokens"}})
    compiled = [torch.compile(f, fullgraph=True, backend="aot_eager") for f in (step, methods)]
    for function in (jitted, *compiled):
        for tokens in (3, 1, 900):
            xs = inputs(2, (tokens, 40))
            with no_backend():
                assert torch.equal(function(xs[rank]), 2 * total(xs).repeat(1, 2))

    link, x = small._link, torch.ones(2, 8)
    for name, first in (("_all_reduce", x), ("_all_gather", x), ("_broadcast", x[0].byte())):
        torch.library.opcheck(getattr(torch.ops.kernmill, name).default, (first, link))
    assert ops._all_reduce(x, link).eq(2).all()


def test_inside_jit_and_torch_compile():
    ranks.run(_compiled, 2)


def _precompiled(rank):
    communicator, x = Communicator(device="meta"), torch.empty(3, 8, device="meta")
    with km.precompile("cuda-sm90"):
        assert communicator.all_gather(communicator.all_reduce(x)).shape == (3, 8)


def test_meta_tensors_precompile(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path))
    ranks.run(_precompiled, 1)
    assert len(list(tmp_path.glob("cuda-sm90/_all_*.vmfb"))) == 2


def _through_the_group(communicator):
    rank, size = communicator.rank, communicator.size
    with mock.patch.object(ops, "_all_reduce", side_effect=AssertionError("used the kernel")):
        xs = inputs(size, (5, 300))
        out = communicator.all_reduce(xs[rank], out=torch.empty(5, 300))
        in_place = communicator.all_reduce(awkward(xs[rank]))
    torch.testing.assert_close(out, total(xs), atol=1e-4, rtol=0)
    assert torch.equal(in_place, out)
    assert torch.equal(communicator.all_gather(out), out.repeat(size, 1))
    for dtype, dim in ((F32, 0), (BF16, 1), (torch.int16, -1)):
        xs = inputs(size, (5, 300), dtype)
        assert torch.equal(communicator.all_gather(awkward(xs[rank]), dim=dim), torch.cat(xs, dim))
    with pytest.raises(km.ArgumentError, match="ranks differ"):
        communicator.all_reduce(torch.ones(2000 + rank))
    rows = torch.ones(5, 300)
    for x, out in ((rows[:1].expand(5, 300), None), (rows[:4], rows[1:])):
        with pytest.raises(km.ArgumentError, match="out: cannot be written"):
            communicator.all_reduce(x, out=out)


def _two_hosts(rank):
    os.environ["GROUP_RANK"] = str(rank // 2)  # As torchrun numbers its nodes.
    hosts = [dist.new_group(members) for members in ([0, 1], [2, 3])]
    world = Communicator()
    assert not world.shares_memory
    _through_the_group(world)
    assert world.all_gather(world.all_reduce(torch.ones(0, 3))).shape == (0, 3)
    with pytest.raises(km.UnsupportedError, match="share memory"):
        km.jit(world.all_reduce)(torch.ones(3))

    xs = inputs(4, (3, 37))
    with no_backend():
        summed = distributed.all_reduce(xs[rank].clone(), hosts[rank // 2])
    assert torch.equal(summed, total(xs[rank // 2 * 2 :][:2]))
    with pytest.raises(km.ArgumentError, match="has this rank"):
        distributed.all_reduce(xs[0], hosts[1 - rank // 2])

    impatient = Communicator(timeout=1, group=dist.new_group())
    if rank == 0:
        with pytest.raises(km.Error, match="process group failed"):
            impatient.all_reduce(torch.ones(3))
    dist.barrier()


def test_ranks_on_two_hosts_use_the_group():
    ranks.run(_two_hosts, 4)


def _large_or_unshared(rank):
    _through_the_group(Communicator(max_bytes=1000))
    refusal = mock.patch.object(_host_memory, "HostMemory", side_effect=PermissionError("no"))
    if rank == 1:
        refusal.start()
    with pytest.warns(km.SlowPathWarning, match="cannot share memory: rank 1: no"):
        _through_the_group(Communicator())


def test_large_tensors_and_ranks_that_cannot_share_use_the_group():
    ranks.run(_large_or_unshared, 2)


def _disagreements(rank):
    def differ(call, *choices, **options):
        communicator, x = Communicator(**options), choices[rank].clone()
        with pytest.raises(km.ArgumentError, match="ranks differ"):
            call(communicator, x)
        assert torch.equal(x, choices[rank])
        with pytest.raises(km.ArgumentError, match="ranks differ"):  # And for good.
            communicator.all_reduce(torch.ones(1, 1))

    one, reduce = torch.ones(1, 8), Communicator.all_reduce
    differ(reduce, one, torch.ones(1, 9))
    differ(reduce, one, torch.ones(0, 8))
    differ(reduce, one, torch.ones(1, 1 << 20))
    differ(reduce, one, torch.ones(1, 300), max_bytes=1000)
    differ(reduce, one.half(), one.bfloat16())
    differ((reduce, Communicator.all_gather)[rank], one, one)
    with pytest.raises(km.ArgumentError, match="one max_bytes"):
        Communicator(max_bytes=rank)


def test_ranks_that_differ_all_get_an_error():
    ranks.run(_disagreements, 2)


def _late(rank):
    communicator = Communicator(timeout=0.2)
    for turn in range(2):  # The one who comes late is told too.
        if rank == turn:
            with pytest.raises(km.Error, match="did not arrive within the timeout"):
                communicator.all_reduce(torch.ones(1, 8))
        dist.barrier()


def test_a_rank_that_stays_away_is_an_error():
    ranks.run(_late, 2)


def _killed(rank):
    communicator = Communicator(timeout=600)
    communicator.all_reduce(torch.ones(1, 8))
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(km.Error, match="process of a rank has ended"):
        communicator.all_reduce(torch.ones(1, 8))


def test_a_rank_that_dies_is_an_error():
    ranks.run(_killed, 2, statuses=[0, -signal.SIGKILL])


def _private(rank):
    def shared_mappings():
        fields = [line.split(None, 5) for line in Path("/proc/self/maps").read_text().splitlines()]
        return {f[5] for f in fields if f[1].endswith("s")}

    def files():
        return [path for path in Path("/proc/self/fd").iterdir() if path.exists()]

    before = shared_mappings()
    communicator = Communicator()
    (mapping,) = shared_mappings() - before
    assert mapping.startswith("/memfd:") and mapping.endswith("(deleted)")
    (file,) = (path for path in files() if os.readlink(path) == mapping)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and file.stat().st_nlink == 0
    communicator.all_reduce(torch.ones(1, 8))
    del communicator
    gc.collect()
    assert shared_mappings() == before
    assert not [path for path in files() if "pidfd" in os.readlink(path)]


def test_the_memory_is_private_has_no_name_and_goes_with_its_communicator():
    ranks.run(_private, 2)


def _bad_arguments(rank):
    x, communicator = torch.ones(2, 3), Communicator()
    calls = {
        "x: expected a torch tensor": lambda: distributed.all_reduce([1.0]),
        "x: expected dtype f32 or": lambda: distributed.all_reduce(x.long()),
        "x: expected device cpu": lambda: communicator.all_reduce(x.to("meta")),
        r"out: expected torch.float32 \[2, 3\]": lambda: communicator.all_reduce(x, out=x.T),
        "dim: expected an axis": lambda: distributed.all_gather(x, dim=2),
        "out: expected no gaps": lambda: distributed.all_gather(x, out=awkward(x)),
        "timeout: expected": lambda: Communicator(timeout=0),
        "max_bytes: expected": lambda: Communicator(max_bytes=-1),
        "device: expected": lambda: Communicator(device="tpu"),
    }
    for message, call in calls.items():
        with pytest.raises(km.ArgumentError, match=message):
            call()
    assert communicator.all_reduce(x).eq(1).all()


def test_bad_arguments_are_named_and_harm_nothing():
    with pytest.raises(km.ArgumentError, match="init_process_group"):
        distributed.all_reduce(torch.ones(1))
    ranks.run(_bad_arguments, 1)
