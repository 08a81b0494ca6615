"""The places where an op can run. Each takes CPU tensors and leaves its results on the CPU."""

import warnings

import pytest
import torch

import kernmill as km
from kernmill import _emulator as emulator
from kernmill import ops
from kernmill._conformance import prepare
from kernmill.compiler.frontend.opaque import bundle
from kernmill.compiler.specs import OPS
from kernmill.runtime.program import Program
from kernmill.targets import TARGETS
from kernmill.targets.host import cpu_features, resolve

# The CPU targets that this processor can run, the best first.
TIERS = [n for n, t in TARGETS.items() if t.device == "cpu" and cpu_features() >= set(t.features)]


def move(value, device):
    """To another device, with the same strides and offset."""
    if isinstance(value, km.Weight):
        return value.to(device)
    if not isinstance(value, torch.Tensor):
        return value
    storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
    return storage.to(device).as_strided(value.shape, value.stride(), value.storage_offset())


def artifact_for(op, args, target, kernel=None):
    """A call's artifact, from the JIT cache, and its values in order."""
    artifact = prepare.artifact_for(op, args, resolve(target), kernel)
    return artifact, list(prepare.in_order(op, args).values())


def host(op, args):
    return getattr(ops, op)(**args)


def cpu(target, kernel=None):
    def run(op, args):
        artifact, values = artifact_for(op, args, target, kernel)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", km.SlowPathWarning)
            return Program(artifact, "cpu").check(op, values)(values)

    return run


def without_wgmma(op, args):
    """The emulator has no wgmma, so it gets the kernel that would serve any other NVIDIA GPU."""
    artifact, values = artifact_for(op, args, "cuda-sm90")
    if artifact.manifest.entries[op].choices[0].kernel == "wgmma":
        return artifact_for(op, args, "cuda-sm90", "mma")
    return artifact, values


def emulated(op, args):
    artifact, values = without_wgmma(op, args)
    return emulator.run(artifact, op, values)


def cuda(op, args, as_emulated=False):
    moved = {name: move(value, "cuda") for name, value in args.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", km.SlowPathWarning)
        if as_emulated:
            artifact, values = without_wgmma(op, moved)
            results = Program(artifact, "cuda").check(op, values)(values)
        else:
            results = getattr(ops, op)(**moved)
    for name in (*OPS[op].writes, *OPS[op].outputs):
        if args.get(name) is not None:
            args[name].copy_(moved[name])
    km.check_errors()
    if isinstance(results, tuple):
        return tuple(result.cpu() for result in results)
    return None if results is None else results.cpu()


def precompiled(op, args):
    with km.precompile("cuda-sm90"):
        getattr(ops, op)(**{name: move(value, "meta") for name, value in args.items()})
    pytest.skip("only precompiled")


def definition(op, args):
    """The spec's own PyTorch, which the compiler may use in place of a kernel."""
    outputs = {name: args[name] for name in OPS[op].outputs if name in args}
    results = OPS[op].definition(**{n: v for n, v in args.items() if n not in outputs})
    if not outputs:
        return results
    results = results if isinstance(results, tuple) else [results]
    named = zip(prepare.result_types(op, args), results, strict=True)
    return bundle([outputs[n].copy_(result) if n in outputs else result for n, result in named])
