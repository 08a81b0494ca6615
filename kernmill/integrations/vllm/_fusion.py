"""Each decoder layer as one call of kernmill, attention included.

Nothing here knows a model. A decoder layer is an item of a `ModuleList` that holds one attention.
`km.jit` traces its own `forward`, and finds out by itself which other layers that trace serves.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.nn import Module, ModuleList

from kernmill._jit.arguments import split
from kernmill._jit.guarded import Guarded, _Untraced
from kernmill.errors import Error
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


class Traces(Guarded):
    """`km.jit` of `decoder_layer`, for one model. `transformers` has its tokens on axis 1."""

    def __init__(self, token_axis: int) -> None:
        tokens, seqs = {token_axis: "tokens"}, {0: "seqs"}
        dynamic = {"args": tokens, "kwargs": tokens, "cache": {0: "blocks"}, "slots": {0: "tokens"}}
        dynamic |= {"table": seqs | {1: "pages"}, "lengths": seqs, "starts": {0: "seqs+1"}}
        super().__init__(decoder_layer, dynamic)
        self.token_axis = token_axis

    def pinned(self, layer: Module) -> tuple[Callable[[list[Any]], Any], list[Any]] | None:
        """The layer's call without its guard, and the weights that follow the arguments in it.

        Like a CUDA graph it takes the modules to stay as they are, which saves half the overhead.
        """
        roots = [id(decoder_layer), id(layer)]  # Another object among its arguments might change.
        latest: Any = self._latest
        variants = {variant for (_, *who), variant in latest.items() if who == roots}
        if len(variants) != 1:
            return None
        (variant,) = variants
        if any("forward_context" in label for label in variant.guard.labels):
            return None  # That does change, at every step.
        return variant.call, variant.guard.state([decoder_layer, layer])


class Fusion:
    """Takes the place of a layer's `forward`."""

    def __init__(self, layer: Module, attention: Module, traces: Traces) -> None:
        self._layer, self._attention, self._traces = layer, attention, traces
        self._structure: Any = None  # Of the arguments, apart from their tensors.
        self._pinned: Any = None
        self.obstacle: str | None = None
        layer.forward = self._try

    def settle(self) -> None:
        """After the warm-up. From here on an error is the batch's, and is not caught."""
        if not self.obstacle:
            self._layer.forward, self._pinned = self._run, self._traces.pinned(self._layer)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = []
        structure = split((args, kwargs), tensors)
        cache, batch = _attention.step_of(
            self._attention, tensors[0].shape[self._traces.token_axis]
        )
        if self._pinned and structure == self._structure:
            call, weights = self._pinned
            with suppress(_Untraced):
                return call([*tensors, cache, *batch, *weights])
        elif not self._pinned:
            self._structure = structure
        return self._traces((self._layer, args, kwargs, cache, *batch), {})

    def _try(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(*args, **kwargs)
        except Error as why:
            self.obstacle = str(why)
        del self._layer.forward
        return self._layer.forward(*args, **kwargs)
