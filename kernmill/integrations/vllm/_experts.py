"""Mixtures of experts. vLLM's runner keeps the scaling, and the sum over ranks."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from kernmill import ops
from kernmill.errors import UnsupportedError
from kernmill.integrations.vllm._layers import matrix

_ROUTERS = "CPURouter", "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter"
_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 7.0}  # gpt-oss's.


@UnquantizedFusedMoEMethod.register_oot
class Experts(UnquantizedFusedMoEMethod):
    """vLLM's parameters, with none of its back ends' padding or reordering."""

    maybe_roundup_sizes = FusedMoEMethodBase.maybe_roundup_sizes

    def __init__(self, moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)

    def process_weights_after_loading(self, layer: Any) -> None:
        pass


def take_over(runner: Any) -> bool:
    """Gives whether the router runs on kernmill too."""
    experts, shared = runner.routed_experts, runner.shared_experts
    if runner.gate is not None and runner.shared_expert_gate is not None:
        raise UnsupportedError("kernmill's experts cannot take a shared expert among them")
    runner._forward_entry = partial(_mix, runner, shared and shared._layer, _options(experts))
    runner._encode_layer_name = str  # The name would keep like layers from sharing a trace.
    if routing := _routing(runner.router):
        runner.router._compute_routing = partial(_route, routing)
    return bool(routing)


def _options(experts: Any) -> dict[str, Any]:
    name = experts.activation.value
    if name not in ("silu", "gelu", "gelu_tanh", "swigluoai"):
        raise UnsupportedError(f"kernmill's experts have no activation {name}")
    for option, usual in _SWIGLU.items():
        if (value := getattr(experts, option)) not in (
            None,
            usual if name == "swigluoai" else None,
        ):
            raise UnsupportedError(f"kernmill's experts have no {name} with {option} = {value}")
    if experts.apply_router_weight_on_input:
        raise UnsupportedError("kernmill's experts weight their results, and not their input")
    if getattr(experts, "expert_substitution", None):
        raise UnsupportedError("kernmill's experts cannot be substituted")
    biases = ("w13_bias", "w2_bias") if experts.moe_config.has_bias else ()
    return {bias: getattr(experts, bias).detach() for bias in biases} | {
        "activation": name,
        "gate": "even" if name == "swigluoai" else "first",
        "expert_map": experts.expert_map,
    }


def _mix(
    runner: Any,
    shared: Any,
    options: dict[str, Any],
    x: Tensor,
    logits: Tensor,
    shared_input: Tensor | None,
    input_ids: Tensor | None,
    *_: Any,
) -> Any:
    if runner.gate is not None:
        logits = runner.gate(x)[0]
    weights, ids = runner.router.select_experts(x, logits, input_ids=input_ids)
    experts = runner.routed_experts
    w13, w2 = matrix(experts, "w13_weight"), matrix(experts, "w2_weight")
    y = ops.fused_experts(x, w13, w2, weights, ids, act_quant=experts.act_quant, **options)
    return y if shared is None else (shared(shared_input), y)


def _routing(router: Any) -> dict[str, Any] | None:
    """The options of `select_experts`, unless the model routes in a way of its own."""

    def setting(name: str, default: Any = None) -> Any:
        return getattr(router, name, default)

    own = "custom_routing_function", "_hash_indices_table", "bias_vl"
    if type(router).__name__ not in _ROUTERS or any(setting(name) is not None for name in own):
        return None
    if router.scoring_func not in ("softmax", "sigmoid"):
        return None
    bias = setting("e_score_correction_bias")
    options = {"k": router.top_k, "scoring": router.scoring_func, "renormalize": router.renormalize}
    options["bias"] = None if bias is None else bias.detach()
    groups = setting("num_expert_group") if setting("use_grouped_topk", True) else None
    if groups or bias is not None:  # vLLM's plain top-k takes no factor.
        options["scale"] = float(router.routed_scaling_factor)
    if groups and 1 < groups < router.global_num_experts:
        group_k = 1 if bias is None else 2
        options |= {"groups": groups, "top_groups": router.topk_group, "group_k": group_k}
    return options


def _route(options: dict[str, Any], x: Tensor, logits: Tensor, *_: Any, **__: Any) -> Any:
    return ops.select_experts(logits, **options)
