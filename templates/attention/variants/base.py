"""What an option of attention is made of."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True)
class Argument:
    """A keyword argument of the attention ops. Its `type` is one of:

    - "f32" or "i32": a number that may change from call to call;
    - a tensor's, such as "float[heads]" or "index[seqs]", in the sizes of `paged_attention`;
    - "bool" or "int": a constant, for which kernels are compiled.
    """

    type: str
    default: int | None = None
    positive: bool = False
    ops: tuple[str, ...] = ("paged_attention", "_attention")

    @property
    def is_constant(self) -> bool:
        return self.type in ("bool", "int")


def argument(type: str, **facts: Any) -> Any:
    """Declares an attribute of a `Variant`, which then holds a call's value."""
    return Argument(type, **facts)


class RowOperand(NamedTuple):
    """A value that is worked out once for a row, from `a`, `seq`, `head` and `q_index`."""

    type: Literal["float", "int"]
    name: str
    value: str


@dataclass(frozen=True)
class Hook:
    """A variant as C++ expressions, which hooks.h.j2 puts into every kernel.

    Each may use `a`, which holds the arguments, `head`, `q_index` and the `operands`. `score_mod`
    and `mask_mod` also get `kv_index`. Their values are floats and ints, or on a CPU vectors of
    those, whose types are `F` and `I`. They also run on padding, and the result is then dropped.
    """

    operands: tuple[RowOperand, ...] = ()
    scale: str = ""  # Multiplies a row's dot products. It costs nothing, unlike a `score_mod`.
    score_mod: str = ""  # The new `score`.
    # A row sees no key outside this range, so those are never read. Neither bound may depend on the
    # head, or fall as `q_index` rises.
    kv_begin: str = ""
    kv_end: str = ""
    mask_mod: str = ""  # Whether the row sees a key within that range.
    functions: str = ""  # C++ for the others to call. It may use common/elementwise.h.j2.
    faults: tuple[tuple[str, str], ...] = ()  # The constants that it reports, with their messages.
    args: tuple[str, ...] = ()  # The call's arguments that it reads, beside the variants' own.
    by_head: bool = True  # `mask_mod` may differ from head to head.
    by_page: bool = False  # `mask_mod` shows or hides whole pages, so decode skips the hidden ones.


class Variant:
    """A subclass has `argument`s, a `score_mod` or `mask_mod` in PyTorch, and the same as a `hook`.

    The methods take index tensors that broadcast against the scores, as FlexAttention's do.
    `q_index` and `kv_index` are positions in the sequence. Masks are ANDed.
    """

    def __init__(self, args: Mapping[str, Any], sizes: Mapping[str, Any]) -> None:
        self.sizes = sizes  # Of the call: "heads", "kv_heads", "head_size" and "block_size".
        for name, declared in self.arguments().items():
            setattr(self, name, args.get(name, declared.default))

    @classmethod
    def arguments(cls) -> dict[str, Argument]:
        return {name: each for name, each in vars(cls).items() if isinstance(each, Argument)}

    def __bool__(self) -> bool:
        """It is on unless its first argument is None or False."""
        first = getattr(self, next(iter(self.arguments())))
        return first is not None and first is not False

    def check(self) -> None:
        """Raises `ArgumentError` for what the arguments' types do not rule out."""

    def score_mod(self, score: Any, seq: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
        return score

    def mask_mod(self, seq: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
        return None

    def hook(self) -> Hook:
        raise NotImplementedError
