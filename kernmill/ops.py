"""The ops. A first call compiles for its dtypes and static sizes; later ones come from the cache.

Importing this module also registers each op as `torch.ops.kernmill.NAME`.
"""

from kernmill._eager import publish as _publish
from kernmill.compiler import specs as _specs

rms_norm = _publish(_specs.rows.rms_norm)
silu_and_mul = _publish(_specs.rows.silu_and_mul)
rotary_embedding = _publish(_specs.rows.rotary_embedding)
write_kv = _publish(_specs.attention.write_kv)
paged_attention = _publish(_specs.attention.paged_attention)
linear = _publish(_specs.gemm.linear)
topk_softmax = _publish(_specs.moe.topk_softmax)
fused_experts = _publish(_specs.moe.fused_experts)

__all__ = list(_specs.OPS)
