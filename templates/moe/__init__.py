"""Routing, and the experts' layer: a sort, two grouped GEMMs and the weighted sum."""

from kernmill.templates.moe import combine, grouped_gemm, routing

KERNELS = (*routing.KERNELS, *grouped_gemm.KERNELS, *combine.KERNELS)
