"""Each decoder layer as one call of kernmill, attention included.

Nothing here knows a model. A decoder layer is an item of a `ModuleList` that holds one attention.
`km.jit` traces its own `forward`, and finds out by itself which other layers that trace serves.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module, ModuleList

import kernmill as km
from kernmill.integrations.vllm import _attention


def decoder_layers(model: Module) -> Iterator[tuple[Module, Module]]:
    """Each with its attention."""
    for layers in model.modules():
        for layer in layers if isinstance(layers, ModuleList) else ():
            inside = [part for part in layer.modules() if isinstance(part, _attention.LAYERS)]
            if len(inside) == 1 and inside[0] is not layer:
                yield layer, inside[0]


def decoder_layer(
    layer: Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    cache: Tensor,
    slots: Tensor,
    table: Tensor,
    lengths: Tensor,
    starts: Tensor,
) -> Any:
    token = _attention.TRACED.set((cache, _attention.Batch(slots, table, lengths, starts)))
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        _attention.TRACED.reset(token)


def compiled(token_axis: int) -> Callable[..., Any]:
    """`decoder_layer` for one model. `transformers` has its tokens on axis 1."""
    tokens, seqs = {token_axis: "tokens"}, {0: "seqs"}
    dynamic = {"args": tokens, "kwargs": tokens, "cache": {0: "blocks"}, "slots": {0: "tokens"}}
    dynamic |= {"table": seqs | {1: "pages"}, "lengths": seqs, "starts": {0: "seqs+1"}}
    return km.jit(decoder_layer, dynamic=dynamic)


class Fusion:
    """Takes the place of a layer's `forward`."""

    def __init__(self, layer: Module, attention: Module, call: Any, token_axis: int) -> None:
        self._layer, self._attention, self._call, self._axis = layer, attention, call, token_axis
        self.obstacle: str | None = None
        layer.forward = self._try

    def settle(self) -> None:
        """After the warm-up. From here on an error is the batch's, and is not caught."""
        if not self.obstacle:
            self._layer.forward = self._run

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(x for x in kwargs.values() if isinstance(x, Tensor))
        cache, batch = _attention.step_of(self._attention, first.shape[self._axis])
        return self._call(self._layer, args, kwargs, cache, *batch)

    def _try(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(*args, **kwargs)
        except km.Error as why:
            self.obstacle = str(why)
        del self._layer.forward
        return self._layer.forward(*args, **kwargs)
