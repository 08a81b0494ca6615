"""Quantizers of activations and of weights, and the Hadamard transform."""

from kernmill.templates.quant import hadamard, quantizers, weights

KERNELS = (*quantizers.KERNELS, *hadamard.KERNELS, *weights.KERNELS)
