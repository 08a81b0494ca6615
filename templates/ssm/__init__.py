"""Convolution, Mamba's scan and the delta rule."""

from kernmill.templates.ssm import conv, delta, scan

KERNELS = (*conv.KERNELS, *scan.KERNELS, *delta.KERNELS)
