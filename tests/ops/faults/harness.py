"""What these tests share. They take `kernmill conform`'s cases, so as to share its artifacts."""

import pytest

from kernmill._conformance import reference
from kernmill._conformance.cases import CASES


def on(*names):
    """Runs a test on those backends, and on a GPU."""
    gpu = pytest.param("cuda", marks=pytest.mark.gpu)
    return pytest.mark.parametrize("backend", [*names, gpu], indirect=True)


def for_cases(*prefixes):
    """Runs a test on the first case whose id starts with each prefix."""
    found = [next(case for case in CASES if str(case).startswith(prefix)) for prefix in prefixes]
    return pytest.mark.parametrize("case", found, ids=prefixes)


def error_of(backend, op, args):
    expected = getattr(reference, op)(**{n: reference.exact(value) for n, value in args.items()})
    return reference.error(backend(op, args), expected)
