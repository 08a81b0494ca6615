"""Runs the samples of PyTorch's OpInfo database through `km.jit`.

Each must give eager torch's result, or be refused. As a program, this reports the share that
compiles: see docs/testing.md.
"""

import argparse
import collections
import contextlib
import multiprocessing
import random
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from inspect import Parameter, Signature
from typing import NamedTuple

import torch
from torch.testing import assert_close
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_methods_invocations import SampleInput, op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import kernmill as km

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.int64
OPS = {op.full_name: op for op in op_db}
OPS |= {f"{op.full_name} in place": op for op in op_db if op.inplace_variant}
REQUIRED_SHARE = 0.85
# These must be right or refused too, but do not count toward the share.
_UNCOUNTED = re.compile(
    r"linalg\..*|.*cholesky.*|lu.*|.*qr.*|svd.*|pca_lowrank|triangular_solve|matrix_exp|pinverse"
    r"|logdet|norm\.nuc|fft\..*|i?stft"
    r"|special\..*|i0|igammac?|(mvl|poly|di|l)gamma.*|erfinv|signal\.windows\.kaiser"
    r"|unique.*|nonzero|argwhere|masked_select|bincount"  # Their shapes depend on data.
    r"|.* in place"
)
_EXTREMES = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0, -1.0, 100, -100, 1e-4])
# Whether infinity gives NaN in these depends on the order of operations, which torch leaves open.
_FINITE_ONLY = re.compile(
    r"(var|std)_mean.*|native_group_norm|.*conv_transpose.*|.*(bi|tri|interpolate\.)linear|.*bicubic"
    r"|.*multi.*_margin_loss|.*scaled_dot_product_attention|.*grid_sample.*"
)
_UNINITIALIZED = re.compile(r"(new_)?empty.*|resize.*")
_ANY_OF_EQUALS = {"topk", "kthvalue", "median", "nanmedian"}  # torch may name any of their places.


class Outcome(NamedTuple):
    counts: bool
    kind: str  # "right", "refused" or "wrong"
    detail: str = ""


def is_counted(name):
    return not _UNCOUNTED.fullmatch(name)


def samples(name, dtype, seed=0):
    torch.manual_seed(seed)
    op = OPS[name]
    return (
        list(op.sample_inputs("cpu", dtype, set_seed=False))
        if op.supports_dtype(dtype, "cpu")
        else []
    )


def as_function(name, sample, exact=False):
    """A function of the sample's tensors, and those tensors."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    # Without any tensor among the arguments, the results would be NumPy's.
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)] or [torch.zeros(1)]

    def function(*given):
        remaining = iter(given)
        values = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        if exact:
            values = [torch.float64 if _is_half(value) else value for value in values]
        args, kwargs = tree_unflatten(values, structure)
        op = OPS[name].inplace_variant if name.endswith(" in place") else OPS[name].op
        result = op(*args, **kwargs)
        return [*result] if isinstance(result, tuple) else result

    formals = (Parameter(f"t{n}", Parameter.POSITIONAL_ONLY) for n in range(len(tensors)))
    function.__signature__ = Signature(list(formals))
    return function, tensors


def _is_half(value):
    return value is torch.float16 or value is torch.bfloat16


def _dynamic_axes(tensors):
    """Every axis as long as the first one that has several elements."""
    length = next((size for tensor in tensors for size in tensor.shape if size > 1), None)
    return {
        f"t{number}": {axis: "n" for axis, size in enumerate(tensor.shape) if size == length}
        for number, tensor in enumerate(tensors)
    }


class _Trial:
    """A sample, and what eager torch makes of it. That is None if it does not take the sample."""

    def __init__(self, name, sample):
        self.function, self.tensors = as_function(name, sample)
        if name in ("sort", "argsort"):  # Otherwise torch may put equal values in any order.
            sample = SampleInput(sample.input, *sample.args, **sample.kwargs | {"stable": True})
        self._name, self._sample = name, sample
        self.expected = self.eager(self.tensors)
        self.counts = is_counted(name) and all(map(_is_real, tree_leaves(self.expected)))

    def eager(self, tensors, exact=False):
        function, _ = as_function(self._name, self._sample, exact)
        given = [*map(_in_f64 if exact else _twin, tensors)]
        with contextlib.suppress(Exception):
            return tree_leaves(function(*given)), given

    def with_extremes(self):
        spoiled = [*map(_spoiled, self.tensors)]
        expected = self.eager(spoiled)
        return (spoiled, expected) if expected else (self.tensors, self.expected)


def outcome(name, sample, dynamic=False):
    return outcomes(name, [sample], dynamic)[0]


def outcomes(name, samples, dynamic=False):
    """One for each sample, or None where eager torch does not take it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trials = [_Trial(name, sample) for sample in samples]
        found = iter(_narrowed(name, [trial for trial in trials if trial.expected], dynamic))
    return [trial.expected and Outcome(trial.counts, *next(found)) for trial in trials]


def _narrowed(name, trials, dynamic):
    """Samples compile four times as fast together. Unless all are right, they are taken apart."""
    if not trials:
        return []
    verdict = _verdict(name, trials, dynamic)
    if verdict == ("right",) or len(trials) == 1:
        return [verdict] * len(trials)
    parts = _batches(trials, -(-len(trials) // 4))
    return [each for part in parts for each in _narrowed(name, part, dynamic)]


def _batches(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def _verdict(name, trials, dynamic):
    def together(groups):
        return [trial.function(*tensors) for trial, tensors in zip(trials, groups, strict=True)]

    def check(cases):
        groups = [[*map(_twin, tensors)] for tensors, _ in cases]
        results = compiled(groups) if len(trials) > 1 else [compiled(*groups[0])]
        for trial, (tensors, expected), *actual in zip(trials, cases, results, groups, strict=True):
            _compare(name, actual, expected, partial(trial.eager, tensors, exact=True))

    axes, label = _dynamic_axes(trials[0].tensors) if dynamic else None, ""
    compiled = km.jit(together if len(trials) > 1 else trials[0].function, dynamic=axes)
    try:
        check([(trial.tensors, trial.expected) for trial in trials])
        label = "with extreme values: "
        if not _FINITE_ONLY.fullmatch(name):
            check([trial.with_extremes() for trial in trials])
    except (km.UnsupportedError, km.SpecError, km.ArgumentError) as why:
        return "refused" if not label and len(str(why)) < 1000 else "wrong", repr(why)
    except Exception as why:
        return "wrong", f"{label}{type(why).__name__}: {why}"
    return ("right",)


def _spoiled(tensor):
    if tensor.layout != torch.strided or not tensor.is_floating_point():
        return tensor
    twin = _twin(tensor)
    memory = twin.as_strided([twin.untyped_storage().nbytes() // twin.itemsize], [1], 0)
    extremes = _EXTREMES[torch.randint(len(_EXTREMES), memory.shape)].to(memory.dtype)
    memory.copy_(memory.where(torch.rand(memory.shape) > 0.1, extremes))
    return twin


def _is_real(value):
    is_tensor = isinstance(value, torch.Tensor)
    return value is None or (is_tensor and value.layout == torch.strided and not value.is_complex())


def _twin(tensor):
    """A copy with the same strides and offset."""
    if tensor.layout != torch.strided:
        return tensor
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone())
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _in_f64(tensor):
    return tensor.double() if tensor.is_floating_point() else _twin(tensor)


def _compare(name, actual, expected, exact):
    """Within `assert_close`'s bounds of eager torch, or else about as near to float64 as it is."""
    if _UNINITIALIZED.fullmatch(name):
        actual, expected = tree_map_only(torch.Tensor, torch.zeros_like, (actual, expected))
    for number, (ours, torchs) in enumerate(
        zip(*map(tree_leaves, (actual, expected)), strict=True)
    ):
        if name in _ANY_OF_EQUALS and number == 1 and len(expected[0]) == 2:
            assert (ours.shape, ours.dtype) == (torchs.shape, torchs.dtype)
            continue
        try:
            assert_close(ours, torchs, equal_nan=True)
        except AssertionError as mismatch:
            if not _is_as_near(ours, torchs, exact, number):
                raise mismatch from None


def _is_as_near(ours, torchs, exact, number):
    if (ours.shape, ours.dtype) != (torchs.shape, torchs.dtype) or not ours.is_floating_point():
        return False
    if (in_f64 := exact()) is None:
        return False
    truth = tree_leaves(in_f64)[number].double()
    rtol, atol = default_tolerances(ours)
    near = partial(torch.isclose, ours, rtol=rtol, atol=atol, equal_nan=True)
    doubtful = ~near(torchs) & ~near(truth.to(ours.dtype))
    torchs_error = (torchs - truth).nan_to_num(0, 0, 0).abs().max()
    return bool(((ours - truth)[doubtful].abs() <= 2 * torchs_error).all())


def _run(name, options):
    """Outcomes of an op's samples, each with the number of samples that it stands for."""
    found, most, seed = [], options.samples, options.seed
    for dtype in (getattr(torch, each) for each in options.dtypes):
        every = samples(name, dtype, seed)
        count = min(len(every), most or len(every))
        chosen = sorted(random.Random(f"{seed} {name} {dtype}").sample(range(len(every)), count))
        for numbers in _batches(chosen, 1 if options.dynamic else options.batch):
            results = outcomes(name, [every[number] for number in numbers], options.dynamic)
            labels = (f"{name} {dtype} #{number}" for number in numbers)
            pairs = zip(labels, results, strict=True)
            found += [(label, result, len(every) / count) for label, result in pairs if result]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=".*", help="a regular expression for the ops' names")
    parser.add_argument("--samples", type=int, help="at most so many of each op in each dtype")
    parser.add_argument("--batch", type=int, default=16, help="compile so many as one function")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtypes", nargs="+", default=[str(d).partition(".")[2] for d in DTYPES])
    parser.add_argument("--dynamic", action="store_true", help="compile for a dynamic size")
    parser.add_argument("--refusals", action="store_true", help="print them too")
    options = parser.parse_args()
    km.jit(lambda x: -x)(torch.ones(1))  # So that no process below has to import the compiler.
    tally, weights = collections.Counter(), collections.Counter()
    for name in filter(re.compile(options.only).fullmatch, OPS):
        # A process for each op, so that a signal is reported like any other fault.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            job = process.submit(_run, name, options)
        crash = job.exception() and [(name, Outcome(True, "wrong", repr(job.exception())), 1)]
        for label, (counts, kind, detail), weight in crash or job.result():
            tally[kind] += 1
            weights[kind] += weight * counts
            if kind == "wrong" or (kind == "refused" and options.refusals):
                print(
                    f"{kind} {label} (for {weight * counts:.0f}): {' '.join(detail.split())[:400]}",
                    flush=True,
                )
    share = weights["right"] / max(weights.total(), 1)
    print(f"{dict(tally)}; {share:.1%} of the {weights.total():.0f} samples that count compile")
    return tally["wrong"] > 0 or (
        options.only == ".*" and not options.dynamic and share < REQUIRED_SHARE
    )


if __name__ == "__main__":
    sys.exit(main())
