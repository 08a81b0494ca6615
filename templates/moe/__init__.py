"""Routing, and the experts' layer: a sort, two grouped products and the weighted sum."""

from kernmill.templates.moe import lists, products, routing, sums

KERNELS = (*routing.KERNELS, *products.KERNELS, *sums.KERNELS, *lists.KERNELS)
