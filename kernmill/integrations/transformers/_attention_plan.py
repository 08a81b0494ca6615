"""Decides which of a model's attention modules kernmill can serve."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from kernmill.compiler.specs.attention import MAX_HEAD_SIZE
from kernmill.integrations.transformers import _attention, _sharing, _source
from kernmill.integrations.transformers._report import SHARED, Report

_STOCK = ("eager", "sdpa", "flex_attention", "flash_attention", _attention.NAME)
_SUPPORTS = ("sdpa", "flash_attn", "flex_attn", "attention_backend")
_KEYWORDS = _attention.HONOURED | _attention.BYSTANDERS | {"dropout", "output_attentions"}
_KEYWORDS |= {"query", "key", "value", "attention_mask"}


class AttentionPlan(NamedTuple):
    served: list[Any]
    configs: set[int]

    def apply(self, modules: list[Any]) -> None:
        if self.configs:
            _sharing.choose_attention(modules, self.configs, _attention.NAME)
        for module in self.served:
            module._kernmill_attends = True


def lineage(model: Any, name: str) -> dict[str, Any]:
    """The modules from the model down to the named one, by name."""
    steps = name.split(".")
    names = (".".join(steps[:count]) for count in range(len(steps) + 1))
    return {each: model.get_submodule(each) for each in names}


def plan(model: Any, outside: _sharing.Outside, report: Report) -> AttentionPlan:
    """The choice of attention is a config's, so its modules are served all together, or not."""
    groups = defaultdict(list)
    for name, module in model.named_modules():
        if _source.attention_call(module.__class__) and hasattr(module, "config"):
            groups[id(module.config)].append(name)
        elif _is_attention(module) and not any(map(_is_attention, module.children())):
            report.left[name] = "it does not take an attention function from outside"
    found = AttentionPlan([], set())
    for config, names in groups.items():
        lines = [lineage(model, name) for name in names]
        obstacles = (why for line in lines for why in _obstacles([*line.values()], outside.shared))
        if obstacle := next(obstacles, None):
            report.left.update(dict.fromkeys(names, obstacle))
            continue
        report.replaced.update(dict.fromkeys(names, "paged_attention"))
        for name, line in zip(names, lines, strict=True):
            found.configs.update((config, id(_owner([*line.values()]).config)))
            found.served.append(line[name])
    return found


def _is_attention(module: Any) -> bool:
    return "Attention" in type(module).__name__


def _owner(line: list[Any]) -> Any:
    return next(module for module in reversed(line) if isinstance(module, PreTrainedModel))


def _obstacles(line: list[Any], shared: set[int]) -> Iterator[str]:
    module, owner = line[-1], _owner(line)
    call: Any = _source.attention_call(module.__class__)
    chosen = _sharing.viewed(module.config)._attn_implementation or "eager"
    sizes = (getattr(module, key, 0) for key in ("head_dim", "qk_head_dim", "v_head_dim"))
    if id(module) in shared:
        yield SHARED
    if not chosen.startswith(_STOCK):
        yield f"its config chooses {chosen}, which may compute something else"
    if unknown := sorted(call.keywords - _KEYWORDS):
        yield f"it passes {' and '.join(unknown)} to attention, which the kernels do not take"
    if call.alters_mask:
        yield "it computes a mask of its own, which the kernels do not take"
    if _source.joins_masks(owner):
        yield "its model joins masks into one, which the kernels do not take"
    if not any(getattr(owner, f"_supports_{name}", False) for name in _SUPPORTS):
        yield "its model allows no attention but its own eager code"
    if owner.config.output_attentions:
        yield "its config asks for output_attentions"
    if any(hasattr(each, "_hf_hook") for each in line):
        yield "its device_map moves masks between devices"
    if any(isinstance(size, int) and size > MAX_HEAD_SIZE for size in sizes):
        yield f"a head is larger than {MAX_HEAD_SIZE}"
