"""The guards notice what they are there for."""

import ctypes
import os
import resource
import signal

import pytest
import torch
from guards import Guards


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("at_end", "byte"), [(True, 20), (False, -1), (True, 2**31)])
def test_a_read_beside_a_tensor_faults(at_end, byte):
    tensor = Guards(at_end=at_end)(torch.ones(5))
    assert tensor.tolist() == [1] * 5
    if not (child := os.fork()):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(tensor.data_ptr() + byte, 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


@pytest.mark.parametrize("element", [-1, 2, 3], ids=["canary", "gap", "input"])
def test_a_write_outside_the_output_is_found(element):
    guards, both = Guards(), torch.zeros(2, 4)
    out, x = guards(both[:, :2]), guards(both[:, 3])
    assert x.data_ptr() == out.data_ptr() + 12
    out += 1
    guards.assert_only_wrote(out)
    out.as_strided((), (), out.storage_offset() + element).fill_(5)
    with pytest.raises(AssertionError, match="stray writes"):
        guards.assert_only_wrote(out)
