"""vLLM's utilities."""

import gc

import processes
import pytest
import torch
from tensors import VLLM, close, sliced

import kernmill as km
from kernmill._conformance import reference
from kernmill._conformance.cases import BF16, F16, F32, randn
from kernmill.compat import vllm


def test_permute_cols(call):
    x, order = randn(F16, 5, 203), torch.randperm(203).int()
    assert torch.equal(call(vllm.permute_cols, x, order), x[:, order])
    with pytest.raises(km.ArgumentError, match="order: expected -1 or a column of x"):
        call(vllm.permute_cols, x, order + 1)


@pytest.mark.parametrize("n", [1, 128, 32768])
def test_hadacore_transform(call, n):
    x = randn(BF16, 35 if n < 1000 else 2, n)
    before, expected = x.clone(), torch.tensor(reference.hadamard_transform(reference.exact(x)))
    close(call(vllm.hadacore_transform, x, False), expected.to(BF16), VLLM[BF16])
    assert torch.equal(x, before)
    assert torch.equal(call(vllm.hadacore_transform, x, True), x)
    close(x, expected.to(BF16), VLLM[BF16])


def test_repetition_penalties(call):
    logits, masks, penalties = randn(F32, 4, 4203), torch.rand(2, 4, 4203) < 0.2, torch.rand(4) + 1
    penalized = torch.where(logits > 0, logits / penalties[:, None], logits * penalties[:, None])
    expected = penalized.where(masks.any(0), logits)
    call(vllm.apply_repetition_penalties_, logits, *masks, penalties)
    assert torch.equal(logits, expected)


def check_top_k(logits, indices, starts, ends):
    for row, found, start, end in zip(logits, indices, starts, ends, strict=True):
        best = row[start:end].topk(min(100, end - start)).indices.tolist()
        assert found.tolist() == sorted(best) + [-1] * (100 - len(best))


def test_top_k_per_row_prefill(call):
    logits, indices = sliced(F32, 5, 20000), torch.zeros(5, 100, dtype=torch.int32)
    starts, ends = torch.tensor([[0, 77, 500, 9, 0], [20000, 178, 530, 9, 0]], dtype=torch.int32)
    call(vllm.top_k_per_row_prefill, logits, starts, ends, indices, 4, *logits.stride(), 100)
    check_top_k(logits[:4], indices[:4], starts[:4].tolist(), ends[:4].tolist())
    assert not indices[4].any()
    with pytest.raises(km.ArgumentError, match="starts and ends: expected columns of logits"):
        call(
            vllm.top_k_per_row_prefill, logits, starts, ends + 1, indices, 4, *logits.stride(), 100
        )


def test_top_k_per_row_decode(call):
    logits, indices = randn(F32, 6, 900), torch.zeros(6, 100, dtype=torch.int32)
    lengths = torch.tensor([900, 101, 0], dtype=torch.int32)
    call(vllm.top_k_per_row_decode, logits, 2, lengths, indices, 6, 900, 1, 100)
    check_top_k(logits, indices, [0] * 6, [899, 900, 100, 101, 0, 0])


def test_views_need_the_right_memory():
    with pytest.raises(km.ArgumentError, match="expected device cuda, got cpu"):
        vllm.weak_ref_tensor(torch.ones(3))
    with pytest.raises(km.ArgumentError, match="expected pinned memory"):
        vllm.get_cuda_view_from_cpu_tensor(torch.ones(3))


@pytest.mark.gpu
def test_a_weak_reference_shares_memory_and_does_not_hold_it(gpu):
    gpu.compiled()
    gc.collect()
    before = torch.cuda.memory_allocated()
    tensor = torch.randn(6, 8, device="cuda")[1:, ::2]
    weak = vllm.weak_ref_tensor(tensor)
    assert (weak.data_ptr(), weak.stride()) == (tensor.data_ptr(), tensor.stride())
    assert torch.equal(weak, tensor)
    del tensor
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_a_view_of_pinned_memory_goes_both_ways_and_holds_it(gpu):
    gpu.compiled()
    host = torch.zeros(4, 6, pin_memory=True)[1:]
    alias = vllm.get_cuda_view_from_cpu_tensor(host)
    host[0] = 2
    alias += 1
    torch.cuda.synchronize()
    assert alias.is_cuda and host[:, 0].tolist() == [3, 1, 1]
    alias = alias[:, 0]
    del host
    gc.collect()
    torch.empty(4, 6, pin_memory=True).fill_(9)
    assert alias.tolist() == [3, 1, 1]


def test_init_cpu_threads_env_pins_each_thread():
    processes.python(
        """
        import os, re
        import pytest, torch
        import kernmill as km
        from kernmill.compat import sglang, vllm

        cores = sorted(os.sched_getaffinity(0))[:2]
        for bad in ("", "0-", "9999", "1-0"):
            with pytest.raises(km.ArgumentError, match="cpu_ids: expected"):
                sglang.init_cpu_threads_env(bad)
        vllm.register()
        report = torch.ops._C_utils.init_cpu_threads_env(",".join(map(str, cores)))
        threads = [int(tid) for tid in re.findall(r"tid: (\\d+)", report)]
        assert [os.sched_getaffinity(tid) for tid in threads] == [{core} for core in cores]
        assert torch.get_num_threads() == km.get_num_threads() == len(cores)
        """
    )
