"""The ops. A first call compiles for its dtypes and static sizes; later ones come from the cache.

There is a function here for each spec in `kernmill.compiler.specs`. Importing this module also
registers each as `torch.ops.kernmill.NAME`. Editors and type checkers read ops.pyi.
"""

from kernmill._jit.eager import publish as _publish
from kernmill.compiler import specs as _specs

globals().update({name: _publish(op) for name, op in _specs.OPS.items()})
__all__ = list(_specs.public_ops())
