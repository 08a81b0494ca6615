"""vLLM's and SGLang's collectives, against Gloo's."""

import os
import signal
import sys
import time
import uuid
from pathlib import Path
from unittest import mock

import processes
import pytest
import ranks
import torch
import torch.distributed as dist
from integration.test_distributed_gpu import build
from ranks import inputs, total

import kernmill as km
from kernmill._conformance.cases import BF16, F32, awkward
from kernmill.compat import sglang, vllm
from kernmill.distributed import _link
from kernmill.distributed._named import NamedGroup


def by_gloo(x):
    summed, parts = x.clone(), [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_reduce(summed)
    dist.all_gather(parts, x)
    return summed, parts


def _vllm_on_cpus(rank, name):
    vllm.register()
    shm = torch.ops._C
    handle = shm.init_shm_manager(name, 2, rank, 4)
    with pytest.raises(km.ArgumentError, match="been joined"):
        shm.shm_allreduce(handle, torch.ones(1, 1))
    assert shm.join_shm_manager(handle, name) == name
    for shape in ((3, 37), (0, 4), (5, 70001)):
        x = inputs(2, shape, BF16)[rank]
        summed, parts = by_gloo(x)
        shm.shm_all_gather(handle, x, flat := torch.empty(2 * x.numel(), dtype=BF16))
        assert torch.equal(flat, torch.cat(parts).flatten())
        outputs = [torch.empty_like(x), torch.empty_like(x)] if rank == 1 else None
        shm.shm_gather(handle, awkward(x), outputs, 1)
        assert rank == 0 or all(map(torch.equal, outputs, parts))
        shm.shm_allreduce(handle, x)
        assert torch.equal(x, summed)

    sent = [torch.tensor(2.5).double(), torch.ones(0, 3), torch.arange(400_000).view(4, -1).T]
    for source in (0, 1):
        if rank == source:
            shm.shm_send_tensor_list(handle, sent, 1 - rank)
        else:
            received = shm.shm_recv_tensor_list(handle, source)
            torch.testing.assert_close(received, sent, rtol=0, atol=0)

    for message, call in {
        "handle: expected": lambda: vllm.shm_allreduce(handle + 1, x),
        "output: expected": lambda: vllm.shm_all_gather(handle, x, x.clone()),
        "outputs: expected": lambda: vllm.shm_gather(handle, x, None, rank),
        "another rank": lambda: vllm.shm_send_tensor_list(handle, [x], rank),
        "ranks below 2": lambda: vllm.shm_recv_tensor_list(handle, 2),
        "up to 16 ranks": lambda: vllm.init_shm_manager(name, 2, 2, 1),
    }.items():
        with pytest.raises(km.ArgumentError, match=message):
            call()


def test_vllm_on_cpus():
    ranks.run(_vllm_on_cpus, 2, uuid.uuid4().hex)


def _sglang(rank, name):
    sglang.register()
    shm, x = torch.ops.sgl_kernel, inputs(2, (3, 37), F32)[rank]
    with pytest.raises(km.ArgumentError, match="initialize first"):
        shm.shm_allreduce(x, 0)
    with pytest.raises(km.UnsupportedError, match="LOCAL_SIZE=2"):
        shm.initialize(2, rank)
    os.environ.update(LOCAL_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=name)
    shm.initialize(2, rank), shm.initialize(2, rank)
    summed, parts = by_gloo(x)
    for dim in (0, -1):
        assert torch.equal(shm.shm_allgather(x, dim), torch.cat(parts, dim))
    torch.library.opcheck(shm.shm_allgather.default, (x, 1), test_utils="test_faketensor")
    shm.shm_allreduce(x, 0)
    assert torch.equal(x, summed)
    with pytest.raises(km.UnsupportedError, match="a sum"):
        shm.shm_allreduce(x, 1)
    dist.barrier()
    assert not NamedGroup(f"127.0.0.1:{name}", 2, 1)._path.is_symlink()


def test_sglang():
    ranks.run(_sglang, 2, uuid.uuid4().hex)


def test_a_name_goes_with_a_rank_that_crashes_before_the_others_join():
    program = """if True:
        import os, signal, sys
        from kernmill.distributed._named import NamedGroup
        group = NamedGroup(sys.argv[1], 2, 0)
        print(group._path, group._path.exists(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    process = processes.start(sys.executable, "-c", program, uuid.uuid4().hex)
    path, existed = processes.finish(process, status=-signal.SIGKILL)[0].split()
    deadline = time.monotonic() + processes.HANG_SECONDS
    while Path(path).is_symlink():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert existed == "True"


@pytest.mark.parametrize("rank", [0, 1])
def test_joining_alone_is_an_error(rank):
    group = NamedGroup(uuid.uuid4().hex, 2, rank)
    with mock.patch.object(_link, "TIMEOUT", 0.1), pytest.raises(km.Error, match="timeout"):
        group.join()
    assert not group._path.is_symlink()


def _vllm_on_gpus(rank):
    vllm.register()
    custom = torch.ops._C_custom_ar

    def gathered(value):
        dist.all_gather_object(values := [None, None], value)
        return values

    def shared(size):
        own, handle = custom.allocate_shared_buffer_and_handle(size)
        handles = enumerate(gathered(handle))
        return [own if peer == rank else custom.open_mem_handle(h) for peer, h in handles]

    rank_data, size = torch.empty(64, dtype=torch.uint8, device="cuda"), 1 << 20
    signals, buffers = shared(custom.meta_size() + size), shared(size)
    with pytest.raises(km.ArgumentError, match="buffers of meta_size"):
        custom.init_custom_ar(buffers, rank_data, rank, True)
    fa = custom.init_custom_ar(signals, rank_data, rank, True)
    custom.register_buffer(fa, buffers)

    x = inputs(2, (4, 1024), BF16)[rank].cuda()
    out, graph = torch.empty_like(x), torch.cuda.CUDAGraph()
    custom.all_reduce(fa, x, out, buffers[rank], size)
    assert torch.equal(out.cpu(), by_gloo(x.cpu())[0])
    with torch.cuda.graph(graph):
        custom.all_reduce(fa, x, out, 0, 0)
    handles, offsets = map(gathered, custom.get_graph_buffer_ipc_meta(fa))
    custom.register_graph_buffers(fa, handles, offsets)
    xs = inputs(2, x.shape, BF16, seed=1)
    x.copy_(xs[rank])
    graph.replay()
    assert torch.equal(out.cpu(), total(xs))

    km.check_errors()
    dist.barrier()
    custom.dispose(fa)
    custom.free_shared_buffer(signals[rank]), custom.free_shared_buffer(buffers[rank])
    with pytest.raises(km.ArgumentError, match="fa: expected"):
        custom.all_reduce(fa, x, out, 0, 0)


@pytest.mark.gpu
def test_vllm_on_gpus(gpu):
    build(gpu, 2, BF16)
    ranks.run(_vllm_on_gpus, 2)
