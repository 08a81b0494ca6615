"""The kernels of the ops that only engines' adapters call.

Such an op that is an option of a public op's kernel is listed beside that kernel instead.
"""

from kernmill.templates.compat import attention, gemm, indexing, moe, quant, sampling, ssm

_FAMILIES = attention, gemm, indexing, moe, quant, sampling, ssm
KERNELS = tuple(kernel for family in _FAMILIES for kernel in family.KERNELS)
