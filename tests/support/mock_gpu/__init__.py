"""A machine with GPUs, made of driver.cc and of host tensors that claim to be on them."""

import ctypes
import functools
import io
import multiprocessing
import os
import re
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import processes
import pytest
import torch

import kernmill as km
from kernmill.runtime.artifact.manifest import KernelLaunch
from kernmill.runtime.call import arrays
from kernmill.runtime.drivers import cuda, devices, hip


class Launch(NamedTuple):
    kernel: str
    stream: int
    grid: tuple
    block: tuple
    shared_bytes: int
    pdl: bool
    arguments: tuple


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory(prefix="kernmill-mock-")
    source, library = Path(__file__).with_name("driver.cc"), Path(folder.name, "libamdhip64.so")
    processes.run("g++", "-std=c++17", "-shared", "-fPIC", source, "-o", library)
    return folder


def library():
    return Path(_folder().name, "libamdhip64.so")


def forked(test):
    """A library cannot be unloaded, so the test gets a process of its own."""

    @functools.wraps(test)
    def run(**fixtures):
        if torch.version.hip:
            pytest.skip("torch has loaded the real HIP runtime")
        library()
        child = multiprocessing.get_context("fork").Process(target=test, kwargs=fixtures)
        child.start()
        child.join(processes.HANG_SECONDS)
        child.kill()
        assert child.exitcode == 0, "see the captured stderr"

    return run


def declared_arguments(code_object):
    """The bytes of each kernel's arguments, as an AMD code object's MessagePack notes give them."""
    found = {}
    for kernel in code_object.split(b"\xa5.args")[1:]:
        name = re.search(rb"\xa7\.symbol(?:\xd9.|.)([\w.]+)\.kd", kernel, re.S)[1].decode()
        sizes = re.findall(rb"\xa5\.size(.)\xab\.value_kind.(?:global_buffer|by_value)", kernel)
        found[name] = "".join(str(size[0]) for size in sizes)
    return found


def kernels_of(artifact):
    """The same for all of a HIP artifact's kernels, of which a launch plan may use only some."""
    with zipfile.ZipFile(io.BytesIO(artifact.data)) as archive:
        objects = [archive.read(name) for name in archive.namelist() if name.endswith(".hsaco")]
    return {name: sizes for each in objects for name, sizes in declared_arguments(each).items()}


def declared_lds(code_object):
    """The first kernel's static shared memory, by the same notes."""
    found = re.search(
        rb"\.group_segment_fixed_size(?:\xce(....)|\xcd(..)|\xcc?(.))", code_object, re.S
    )
    return int.from_bytes(found[found.lastindex], "big")


def _absent():
    raise km.UnsupportedError("this machine has no such driver")


class Machine:
    """Use it only inside a `forked` test. Its torch is built for the cards that it has."""

    def __init__(self, *chips):
        os.environ.update(MOCK_CHIPS=",".join(chips), KERNMILL_JIT="0")
        torch.set_num_threads(1)
        self.driver, self.streams, self._placed = ctypes.CDLL(library()), [0] * len(chips), {}
        self.driver.mock_take_log.restype = ctypes.c_char_p
        if chips[0].startswith("gfx"):
            torch.version.hip, cuda.driver = "7.0", _absent
            hip.driver.cache_clear()
        else:
            cuda.driver = lambda: self.driver
        devices._installed.cache_clear()
        devices.GPUS.clear()
        torch._C._cuda_getCurrentRawStream = self.streams.__getitem__

        family = arrays.torch_family()
        facts, allocator = family.facts, family.allocator

        def placed_facts(tensor):
            entry = self._placed.get(tensor.untyped_storage().data_ptr())
            return facts(tensor)._replace(device=entry[0]) if entry else facts(tensor)

        def placing_allocator(shape, dtype, device):
            make = allocator(shape, dtype, "cpu")
            return make if device == "cpu" else lambda: self.place(make(), device)

        family.facts, family.allocator = placed_facts, placing_allocator

    def place(self, tensor, device="cuda:0"):
        self._placed[tensor.untyped_storage().data_ptr()] = device, tensor
        return tensor

    def describe(self, artifact):
        """Tell the driver what each kernel takes, which a real one reads from its code."""
        for kernel, sizes in kernels_of(artifact).items():
            self.driver.mock_describe(kernel.encode(), sizes.encode())
        steps = (s for entry in artifact.manifest.entries.values() for s in entry.plan.steps)
        for step in (s for s in steps if isinstance(s, KernelLaunch)):
            if artifact.manifest.device == "hip":
                sizes = declared_arguments(artifact.member(step.image))[step.kernel]
            else:
                sizes = "4" * len(step.arguments)  # The low halves of its addresses will do.
            assert len(sizes) == len(step.arguments)
            self.driver.mock_describe(step.kernel.encode(), sizes.encode())

    def calls(self):
        """What the driver was asked since the last look."""
        return [_parse(line) for line in self.driver.mock_take_log().decode().splitlines()]

    def launches(self):
        return [call for call in self.calls() if isinstance(call, Launch)]


def _parse(line):
    kind, *rest = (int(word) if word.isdigit() else word for word in line.split())
    if kind != "launch":
        return kind, *rest
    grid, block, arguments = tuple(rest[2:5]), tuple(rest[5:8]), tuple(rest[10:])
    return Launch(*rest[:2], grid, block, rest[8], bool(rest[9]), arguments)
