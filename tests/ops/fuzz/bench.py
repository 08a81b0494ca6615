"""Makes a case's draws in guarded memory, on one kind of kernel, and judges each outcome."""

import traceback
import warnings
from functools import partial
from unittest import mock

import backends
import torch
import verdict
from guards import Guards, fenced, no_hang

import kernmill as km
from kernmill import _emulator as emulator
from kernmill._conformance import prepare
from kernmill._jit import eager
from kernmill.compiler.frontend.opaque import _unbundle, torch_dtype
from kernmill.compiler.specs import OPS
from kernmill.runtime.call import arrays, memo
from kernmill.runtime.executors import iree_cpu
from kernmill.runtime.program import Program
from kernmill.runtime.weight import pack
from kernmill.targets import TARGETS


class Bench:
    """`place` is "host", "cuda", "emulated", "vulkan" or a CPU target."""

    def __init__(self, case, place, monkeypatch):
        op, args = OPS[case.op], next(case.calls())
        self._device = "cuda" if place == "cuda" else "cpu"
        if place == "emulated":
            artifact, _ = backends.without_wgmma(op.name, args)
            self._routes = [partial(emulator.run, artifact, op.name)]
        else:
            artifact, _ = backends.artifact_for(op.name, args, place.replace("cuda", "cuda-sm90"))
            program = Program(artifact, "vulkan:0" if place == "vulkan" else self._device)
            self._routes = [memo.memoized(partial(program.check, op.name))]  # As a library's entry.
        if place in ("host", "cuda"):
            self._routes.append(memo.memoized(partial(eager._check, op)))  # As `kernmill.ops`.
        self._layout = TARGETS[artifact.manifest.target].weight_layout
        self._on_cpu = place not in ("cuda", "emulated", "vulkan")
        self._is_spirv = place == "vulkan"  # Where a size of 0 must leave nothing to do.
        monkeypatch.setenv("KERNMILL_JIT", "0")  # What needs another artifact is then refused.
        monkeypatch.setattr(iree_cpu._Workspace, "reserve", _reserve_fenced)

    def _allocator(self, shape, dtype, device):
        def allocate():
            self._made.append(self._guards(torch.ones(shape, dtype=torch_dtype(dtype))))
            return self._made[-1]

        return allocate

    def run(self, draw):
        """Whether the call gave results."""
        self._guards, self._made = Guards(self._device, at_end=draw.random.random() < 0.75), []
        args = {name: self._guards(self._packed(value)) for name, value in draw.args.items()}
        written = {name: args[name] for name in draw.written}
        if self._on_cpu:
            km.set_num_threads(draw.random.choice((1, 1, 1, 2, 3, 7)))
            iree_cpu._THREAD.workspace.reserve(arrays.ALIGNMENT)
        try:
            with (
                no_hang(),
                warnings.catch_warnings(action="ignore", category=km.SlowPathWarning),
                mock.patch.object(arrays.torch_family(), "allocator", self._allocator),
            ):
                values = list(prepare.in_order(draw.op.name, args).values())
                results = _unbundle(draw.random.choice(self._routes)(values))
                km.check_errors()
        except km.Error as refusal:
            is_a_limit = self._is_spirv and "of at least 1, got 0" in str(refusal)
            assert draw.may_fail or is_a_limit, f"a sound call was refused: {refusal}"
            # Only a kernel's own report may follow a write.
            ran = traceback.extract_tb(refusal.__traceback__)[-1].name == "raise_fault"
            self._guards.assert_only_wrote(*[*written.values(), *self._made] * ran)
            return False
        self._guards.assert_only_wrote(*written.values(), *self._made)
        names = draw.op.results_of(prepare.in_order(draw.op.name, args))
        found = dict(zip(names, results, strict=True)) | written
        verdict.check(draw, {name: tensor.cpu() for name, tensor in found.items()})
        return True

    def _packed(self, value):
        """Or the call would pack a weight, into memory without guards."""
        return pack(value, self._layout) if isinstance(value, km.Weight) else value


def _reserve_fenced(workspace, needed):
    """Scratch of just the size that a call asks for, full of NaN."""
    size = needed + -needed % arrays.ALIGNMENT
    workspace._memory = fenced(size)[-size:]
    workspace.words[iree_cpu._SCRATCH] = address = workspace._memory.data_ptr()
    workspace.scratch, workspace.scratch_bytes = iree_cpu.import_memory(address, size), size
    workspace.forget()
