"""The aten ops that a compiled function may use, each with the rule that decomposes it.

An op that torch itself defines by other ops, as it does `linear` or `reshape`, needs no entry.
tests/ops/aten/ proves the table. Everything else is refused by name.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch._refs.linalg
import torch._refs.nn.functional
import torch._refs.special
from torch import Tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten
Rule = Callable[..., Any]  # Takes a stand-in with the result's type, and then the op's arguments.
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}  # By an op's name, or its name and overload.
# For ops that torch defines by others, and that a microkernel takes whole. These get no result.
WHOLE_RULES: dict[Any, Rule] = {}

# The ops for which torch's own decomposition is proven.
DECOMPOSED = {
    *("celu", "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish"),
    *("log_sigmoid_forward", "_prelu_kernel", "silu", "softplus", "threshold"),
    *("addcdiv", "addcmul", "deg2rad", "heaviside", "ldexp", "lerp", "logaddexp", "logaddexp2"),
    *("logit", "nan_to_num", "native_dropout_backward", "rad2deg", "sinc", "xlogy"),
    *("special_entr", "special_xlog1py"),
    *("_log_softmax", "_safe_softmax", "logsumexp"),
    *("native_layer_norm", "native_group_norm", "linalg_vector_norm", "norm", "dist", "renorm"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
    *("addr", "aminmax", "count_nonzero", "isin", "linalg_cross", "trace"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "huber_loss", "mse_loss"),
    *("smooth_l1_loss", "soft_margin_loss"),
    *("block_diag", "_chunk_cat", "diag_embed", "roll", "rot90", "stack", "tril", "triu"),
    *("channel_shuffle", "pixel_shuffle", "pixel_unshuffle", "im2col", "grid_sampler_2d"),
    *(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)),
    *("_unsafe_masked_index", "_unsafe_masked_index_put_accumulate"),
    *("eye", "tril_indices", "triu_indices"),
    *(f"{view}_copy" for view in ("alias", "diagonal", "expand", "narrow", "permute", "squeeze")),
    *(f"{view}_copy" for view in ("split_with_sizes", "t", "transpose", "unbind", "unfold")),
    *("unsqueeze_copy", "view_copy"),
}


class Refused(Exception):
    """The reason why an op cannot be compiled."""


def rule(*names: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def whole_rule(op: Any) -> Callable[[R], R]:
    def register(function: R) -> R:
        WHOLE_RULES[op] = function
        return function

    return register


def definition(op: Any) -> Rule | None:
    """If eager torch itself runs it as other ops. Its decompositions are written in `prims`."""
    if op.namespace == "prims":
        return op.impl_aten
    return op.decompose if op._can_decompose() else None


def rule_for(op: Any) -> Rule:
    if op.namespace == "aten" and (own := RULES.get(op.__name__) or RULES.get(op._opname)):
        return own
    if is_decomposed(op):
        return lambda out, *args, **kwargs: decomposition_table[op](*args, **kwargs)
    raise Refused(f"{op} is not among the ops that kernmill has proven")


def is_decomposed(op: Any) -> bool:
    return op.namespace == "aten" and op._opname in DECOMPOSED and op in decomposition_table


def is_query(op: Any) -> bool:
    """Whether it only reads a tensor's type."""
    return op.namespace == "prim" or op._opname.startswith(("sym_", "is_", "_assert_tensor_meta"))


def pure_form(op: Any) -> Any:
    name = op._opname.replace("__i", "__") if op._opname.endswith("__") else op._opname.rstrip("_")
    if op.namespace != "aten" or not hasattr(aten, name) or len(op._schema.returns) != 1:
        raise Refused(f"{op} is not among the ops that kernmill has proven")
    return getattr(aten, name)


def on_any_strides(op: Any) -> Any:
    """Stand-ins do not have the strides of the tensors that were traced."""
    return aten.reshape.default if op in (aten.view.default, aten._unsafe_view.default) else op


def is_empty(tensor: Tensor | None) -> bool:
    """At every call, whatever the dynamic sizes."""
    return tensor is None or any(isinstance(size, int) and size == 0 for size in tensor.shape)
