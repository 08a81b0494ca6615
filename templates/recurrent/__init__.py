"""Convolution, Mamba's scan and the delta rule, and the helpers of those."""

from kernmill.templates.recurrent import conv, delta, scan

KERNELS = (*conv.KERNELS, *scan.KERNELS, *delta.KERNELS)
