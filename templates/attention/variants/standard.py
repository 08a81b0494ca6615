"""The options that most models use."""

from typing import Any

from kernmill.templates.attention.variants.base import Hook, RowOperand, Variant, argument

_EVERY_OP = ("paged_attention", "_attention", "_split_attention")


class Scale(Variant):
    scale: float = argument("f32", ops=_EVERY_OP)

    def score_mod(self, score: Any, seq: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
        return score * self.scale

    def hook(self) -> Hook:
        return Hook(scale="a.scale")


class Causal(Variant):
    causal: bool = argument("bool", default=True)
    lookahead: int | None = argument("i32", positive=True, ops=("_attention",))

    def mask_mod(self, seq: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
        return kv_index - q_index <= (0 if self.lookahead is None else self.lookahead)

    def hook(self) -> Hook:
        return Hook(kv_end="q_index + 1" if self.lookahead is None else "q_index + 1 + a.lookahead")


class Window(Variant):
    window: int = argument("i32", positive=True)

    def mask_mod(self, seq: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
        return kv_index - q_index > -self.window

    def hook(self) -> Hook:
        return Hook(kv_begin="q_index + 1 - a.window")


class Softcap(Variant):
    softcap: float = argument("f32", positive=True)

    def score_mod(self, score: Any, seq: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
        return self.softcap * (score / self.softcap).tanh()

    def hook(self) -> Hook:
        return Hook(score_mod="a.softcap * tanh(score * (1 / a.softcap))")


class Alibi(Variant):
    alibi_slopes: Any = argument("float[heads]", ops=_EVERY_OP)

    def score_mod(self, score: Any, seq: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
        return score + self.alibi_slopes.float()[head] * (kv_index - q_index)

    def hook(self) -> Hook:
        slope = RowOperand("float", "slope", "to_float(*a.alibi_slopes(head))")
        return Hook((slope,), score_mod="score + slope * float_of(kv_index - q_index)")
