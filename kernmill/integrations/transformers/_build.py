"""`kernmill compile --model`: runs the model without weights, and builds what it calls."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from kernmill import _cache
from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.integrations.transformers import _describe
from kernmill.integrations.transformers._accelerate import accelerate
from kernmill.targets import Target


def build(source: str, targets: Sequence[Target], dtype: str | None, **options: Any) -> int:
    """Fill the cache, and return how many artifacts the model needs. `options` are accelerate's."""
    model = _skeleton(source, dtype)
    accelerate(model, **options)
    with _cache.precompile(*(target.name for target in targets), parallel=True) as files:
        try:
            _exercise(model)
        except (RuntimeError, NotImplementedError) as why:
            raise _unsupported(source, f"its code does not run without values: {why}") from why
    return len(files)


def _unsupported(source: str, why: str) -> UnsupportedError:
    return UnsupportedError(
        f"--model cannot build {source}: {why}. Write its spec by hand, with an entry for each op"
        " and shape, such as\n\n"
        '    [kernels.down]\n    op = "linear"\n    x = "bf16[tokens, 14336]"\n'
        '    weight = { format = "int4", shape = [4096, 14336], group = 128 }\n\n'
        "and build that with `kernmill compile SPEC.toml`. `kernmill ops` lists the arguments,"
        " and docs/specs.md has the rest"
    )


def _skeleton(source: str, dtype: str | None) -> Any:
    """The model on the meta device."""
    try:
        name = transformers.PreTrainedConfig.get_config_dict(source)[0]["model_type"]
        config: Any = name in CONFIG_MAPPING and transformers.AutoConfig.from_pretrained(source)
    except Exception as why:  # The hub, JSON and each config's own checks share no base class.
        raise ArgumentError(
            f"--model: expected an id or a folder with a config.json that has a model_type, but"
            f" reading {source} gave {type(why).__name__}: {why}"
        ) from why
    if not config or type(config.get_text_config()) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _unsupported(source, f"transformers has no causal language model of {name!r}")
    chosen = torch_dtype(dtype) if dtype else config.dtype or torch.float32
    text = config.get_text_config()
    try:
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(text, dtype=chosen)
    except Exception as why:  # Such as a KeyError for an activation that it does not know.
        raise ArgumentError(
            f"--model: transformers cannot make a model of the config of {source}:"
            f" {type(why).__name__}: {why}"
        ) from why


def _exercise(model: Any) -> None:
    """A prompt and a step, then the same with layers, and then MLPs, taken apart.

    Those run apart with a static cache or a hook.
    """
    model.config.pad_token_id = None  # GPT-2 would look for it among the ids.
    for module in model.modules():  # Some kinds of rotary embedding look at the positions.
        if kinds := getattr(module, "rope_type", None):
            module.rope_type = dict.fromkeys(kinds, "default") if type(kinds) is dict else "default"
    for composite in (_describe.layer, _describe.mlp, None):
        prompt = torch.zeros(1, 2, dtype=torch.long, device="meta")
        for ids in prompt, prompt[:, :1]:
            model(ids, use_cache=True)
        for module in model.modules():
            if _describe.describer(module) is composite:
                module.__class__ = _describe.stock_class(module)
