"""The collectives' CUDA kernels, with all ranks on one card."""

import os
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from backends import move
from integration.test_distributed import SHAPES, no_backend
from ranks import inputs, total

import kernmill as km
from kernmill import distributed, ops
from kernmill._conformance.cases import BF16, F16, F32, awkward
from kernmill.distributed import Communicator, _gpu_memory

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*is read slowly")]


def build(gpu, size, dtype):
    with km.precompile("cuda-sm90"):
        x = torch.empty(1, 1, dtype=dtype, device="meta")
        link = torch.empty(size + 1, 2, dtype=torch.int64, device="meta")
        ops._all_reduce(x, link), ops._all_gather(x, link), ops._all_gather(x.long(), link)
    gpu.compiled()


def _two_processes(rank):
    """The card takes turns between processes, so each step costs a time slice."""
    communicator = Communicator(device="cuda", timeout=20)
    assert communicator.shares_memory
    with no_backend():
        for shape in ((3, 37), (4, 1024), (3, 800003)):  # The last is two-shot.
            xs = inputs(2, shape, BF16)
            x = move(awkward(xs[rank]), "cuda")
            assert torch.equal(communicator.all_gather(x, dim=1).cpu(), torch.cat(xs, 1))
            assert torch.equal(communicator.all_reduce(x).cpu(), total(xs))

    x, graph = torch.zeros(4, 1024, dtype=BF16, device="cuda"), torch.cuda.CUDAGraph()
    distributed.all_reduce(x)
    with torch.cuda.graph(graph):
        result = distributed.all_gather(distributed.all_reduce(x))
    for seed in range(3):
        xs = inputs(2, x.shape, BF16, seed)
        x.copy_(xs[rank])
        graph.replay()
        assert torch.equal(result.cpu(), total(xs).repeat(2, 1))

    large = torch.full((5, 1 << 20), rank + 1, dtype=BF16, device="cuda")
    assert communicator.all_reduce(large).eq(3).all()
    km.check_errors()

    communicator.all_reduce(x[: 1 + rank])
    with pytest.raises(km.ArgumentError, match="ranks differ"):
        km.check_errors()
    impatient = Communicator(device="cuda", timeout=0.05)
    if rank == 0:
        impatient.all_reduce(x)
        with pytest.raises(km.Error, match="did not arrive within the timeout"):
            km.check_errors()
    dist.barrier()


def test_two_processes_share_memory(gpu):
    build(gpu, 2, BF16)
    ranks.run(_two_processes, 2)


def _dropped(rank):
    x, freed = torch.ones(4, 64, dtype=BF16, device="cuda"), mock.Mock(wraps=_gpu_memory.free)
    with mock.patch.object(_gpu_memory, "free", freed):
        kept = Communicator(device="cuda", timeout=0.05)
        kept = kept if rank else None
        for _ in range(4):
            assert Communicator(device="cuda", timeout=20).all_reduce(x.clone()).eq(2).all()
    assert freed.call_count == (3 if kept else 4)
    if kept:  # Its peer's memory has been freed.
        kept.all_reduce(x)
        with pytest.raises(km.Error, match="did not arrive"):
            km.check_errors()
    dist.barrier()


def test_the_memory_of_dropped_communicators_is_freed(gpu):
    build(gpu, 2, BF16)
    ranks.run(_dropped, 2)


@pytest.mark.parametrize(("size", "dtype"), [(2, BF16), (3, F16), (4, F32)])
def test_ranks_that_run_at_once_on_streams(gpu, size, dtype):
    """Unlike processes, streams do overlap, as cards would."""
    build(gpu, size, dtype)
    regions = [_gpu_memory.allocate("cuda", _gpu_memory.REGION_BYTES)[0] for _ in range(size)]
    links = [_gpu_memory.link("cuda", rank, regions, timeout=5) for rank in range(size)]
    streams = [torch.cuda.Stream() for _ in links]

    def together(op, xs, outs):
        torch.cuda.synchronize()
        for stream, link, x, out in zip(streams, links, xs, outs, strict=True):
            with torch.cuda.stream(stream):
                op(x, link, out=out)
        km.check_errors()

    for seed, shape in enumerate(SHAPES):
        values = inputs(size, shape, dtype, seed)
        xs = [move(awkward(x) if rank % 2 else x, "cuda") for rank, x in enumerate(values)]
        outs = [xs[0].new_zeros(shape[0], size, shape[1]) for _ in xs]
        together(ops._all_gather, xs, outs)
        assert all(torch.equal(out.cpu(), torch.stack(values, 1)) for out in outs), shape
        together(ops._all_reduce, xs, xs)
        assert all(torch.equal(x.cpu(), total(values)) for x in xs), shape
    for region in regions:
        _gpu_memory.free("cuda", region)


def _nccl(rank):
    """NCCL takes only one rank on a card."""
    group, (x,) = dist.new_group(backend="nccl"), inputs(1, (5, 300), BF16)
    communicator, on_gpu = Communicator(group, device="cuda", max_bytes=0), move(awkward(x), "cuda")
    assert communicator.shares_memory
    assert torch.equal(communicator.all_reduce(on_gpu).cpu(), x)
    assert torch.equal(communicator.all_gather(on_gpu, dim=1).cpu(), x)


def test_large_tensors_go_through_nccl(gpu):
    gpu.compiled()
    with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"):
        ranks.run(_nccl, 1)
