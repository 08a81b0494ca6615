"""Quantizers of activations, and the Hadamard transform."""

from kernmill.templates.quant import hadamard, quantizers

KERNELS = (*quantizers.KERNELS, *hadamard.KERNELS)
