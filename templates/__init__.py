"""Microkernels: C++ templates by family, each with the Python that launches them. Private."""

import importlib
import pkgutil

from kernmill.templates.kernel import Kernel

# For each op, the better kernels come first.
KERNELS: list[Kernel] = [
    kernel
    for family in pkgutil.iter_modules(__path__)
    if family.ispkg
    for kernel in importlib.import_module(f"{__name__}.{family.name}").KERNELS
]
