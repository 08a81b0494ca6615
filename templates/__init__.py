"""Microkernels: C++ templates by family, each with the Python that launches them. Private."""

from kernmill.templates import attention, gemm, moe, rows

# For each op, the better kernels come first.
KERNELS = (*attention.KERNELS, *gemm.KERNELS, *moe.KERNELS, *rows.KERNELS)
