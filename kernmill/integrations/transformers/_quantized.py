"""Quantized weights in a model of transformers."""

from itertools import count, takewhile
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import install_guard
from torch.utils._python_dispatch import _disable_current_modes

import kernmill as km
from kernmill import _cache, ops
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.integrations.transformers._watched import stamp, watch
from kernmill.runtime.weight import Weight, restore
from kernmill.runtime.weights.formats import FORMATS

_NARROW_GROUP = 32


class Rounding(NamedTuple):
    format: str
    group: int | None
    act_quant: str | None
    symmetric: bool = True

    @staticmethod
    def of(weight: Weight, act_quant: str | None) -> "Rounding":
        group = None if FORMATS[weight.format].group else weight.group
        return Rounding(weight.format, group, act_quant, "zeros" not in weight._type.parts)

    def __call__(self, weight: Tensor) -> Weight:
        made = km.quantize(weight.detach(), self.format, group=self.group, symmetric=self.symmetric)
        return made.to(weight.device)

    def __str__(self) -> str:
        groups = f" in groups of {self.group}" * bool(self.group)
        groups += " with zero points" * (not self.symmetric)
        return self.format + groups + f", {self.act_quant} activations" * bool(self.act_quant)

    def for_head(self) -> "Rounding":
        """The logits suffer most from few bits, so the head keeps 8."""
        if FORMATS[self.format].element.bits >= 8:
            return self
        return Rounding("int8", None, "int8" if self.act_quant == "int8" else None)


def checked_rounding(
    format: str | None, group: int | None, act_quant: str | None, symmetric: bool = True
) -> Rounding | None:
    if format is None:
        if group is not None or act_quant is not None or symmetric is not True:
            raise ArgumentError("group, act_quant and symmetric: expected none without quantize")
        return None
    spec = FORMATS.get(format) if isinstance(format, str) else None
    if group is None and spec and not spec.group and spec.element.bits < 8:
        group = _NARROW_GROUP
    rounding = Rounding(format, group, act_quant, symmetric)
    trial = torch.empty(64, 1024, device="meta")
    token = _cache.PRECOMPILING.set(())
    try:
        ops.linear(trial, rounding(trial), act_quant=act_quant)
    finally:
        _cache.PRECOMPILING.reset(token)
    return rounding


class Quantized(nn.Module):
    """Stands in the place of a quantized parameter, and moves with its model.

    Its state is its weight's buffers, with their `descriptor` as bytes.
    """

    dtype = torch.float32  # That which the parameter would have.

    def __init__(self, value: Weight, rounding: Rounding, dtype: torch.dtype) -> None:
        super().__init__()
        self.value, self.rounding, self.dtype, self.training = value, rounding, dtype, False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def device(self) -> torch.device:
        return self.value.buffers[0].device

    @property
    def data(self) -> NoReturn:
        raise UnsupportedError("a quantized weight has no data to change, as by merging an adapter")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.embedding or (kwargs or {}).get("max_norm") is not None:
            raise UnsupportedError(f"{getattr(func, '__name__', func)} takes no quantized weight")
        ids, table = args[:2]
        values = ids.new_empty((*ids.shape, table.shape[1]), dtype=table.dtype)
        rows = ids.where(ids >= 0, table.shape[0]).flatten()  # -1 is out of range here too.
        ops._decode_rows(table.value, rows, values.view(-1, table.shape[1]))
        return values

    def extra_repr(self) -> str:
        return repr(self.value)

    def _apply(self, fn: Any, recurse: bool = True) -> "Quantized":
        moved = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        self.value, self.dtype = self.value.to(moved.device), moved.dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        descriptor = torch.tensor(
            [*self.value.descriptor.encode()], dtype=torch.uint8, device="cpu"
        )
        destination[f"{prefix}descriptor"] = descriptor
        destination.update({f"{prefix}{n}": each for n, each in enumerate(self.value.buffers)})

    def _load_from_state_dict(self, state: Any, prefix: str, *lists: Any) -> None:
        missing, errors = lists[2], lists[4]
        if (descriptor := state.get(f"{prefix}descriptor")) is None:
            return missing.append(f"{prefix}descriptor")
        names = takewhile(state.__contains__, (f"{prefix}{n}" for n in count()))
        value = restore(bytes(descriptor.tolist()).decode(), [state[n].clone() for n in names])
        if value._type != self.value._type:
            return errors.append(f"{prefix[:-1]}: expected {self.value._type}, got {value._type}")
        self.value = value.to(self.device)


class Tied(Quantized):
    """The quantized copy of a parameter that an embedding goes on using. That is its state."""

    def __init__(self, weight: Tensor, rounding: Rounding) -> None:
        super().__init__(rounding(weight), rounding, weight.dtype)
        self.tie(weight)

    @property
    def source(self) -> Tensor:
        return self._source[0]

    def tie(self, weight: Tensor) -> None:
        watch(weight)
        self._source = weight, stamp(weight)

    def follow(self) -> None:
        """Quantize it again if it has been written to."""
        if torch.compiler.is_dynamo_compiling():
            comptime(_follow_in_guard)
        elif stamp(self.source) != self._source[1]:
            self.value = self.rounding(self.source).to(self.value.device)
            self.tie(self.source)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix[:-1]] = self.source if keep_vars else self.source.detach()

    def _load_from_state_dict(self, *args: Any) -> None:
        """`refuse_to_load` has taken its entry."""


def _follow_in_guard(context: Any) -> None:
    """A graph cannot read a version. Its guards can, and they run before its inputs are fetched."""
    tied = context.get_local("self")._i_will_not_complain_if_bc_breaks_VariableTracker()

    def holds(weight: Any) -> bool:
        if isinstance(weight, Tied):
            with _disable_current_modes():
                weight.follow()
        return True

    def build(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(holds, ["tied head"], guard.user_stack)

    holds(tied.value)
    install_guard(tied.source.make_guard(build))


def guard_loading(modules: dict[str, nn.Module]) -> None:
    """Of the modules that lie around a quantized weight."""
    for module in modules.values():
        hooks = (getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values())
        if refuse_to_load not in hooks:
            module.register_load_state_dict_pre_hook(refuse_to_load)


def refuse_to_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook of `load_state_dict`, which would skip quantized weights unless it is strict."""
    for name, inner in module.named_modules(prefix=prefix[:-1]):
        if isinstance(inner, Quantized) and not isinstance(inner, Tied) and name in state:
            raise UnsupportedError(f"{name} is quantized: load the weights before accelerate")
    tied = module._modules.get("weight")
    if isinstance(tied, Tied) and (values := state.pop(f"{prefix}weight", None)) is not None:
        tied.source.data.copy_(values)


def refuse_to_resize(*args: Any, **kwargs: Any) -> NoReturn:
    """In place of `resize_token_embeddings`, which would fail half way."""
    raise UnsupportedError("the output head is quantized: resize the embeddings before accelerate")
