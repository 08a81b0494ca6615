"""`from_pretrained`: transformers loads the model, and a quantizer of ours takes its matrices.

transformers gets a state dict whose entries are read one at a time. A quantized layer is one entry,
a `Packed`. So its own rules rename and join them, and no quantizer's library is needed.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    Transpose,
    WeightConverter,
)
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from kernmill.errors import ArgumentError, Error, UnsupportedError
from kernmill.formats import _safetensors
from kernmill.formats._checkpoint import blaming
from kernmill.integrations.transformers import _accelerate, _describe, _gguf, _source
from kernmill.integrations.transformers._packed import Lazy, Packed
from kernmill.integrations.transformers._quantized import Quantized, Rounding, checked_rounding
from kernmill.integrations.transformers._report import Report
from kernmill.runtime.drivers import devices

_METHOD = "kernmill"


def from_pretrained(
    model: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    group: int | None = None,
    symmetric: bool = True,
    act_quant: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: object = "cpu",
    revision: str | None = None,
    ignore_keys: Collection[str] = (),
    **options: Any,
) -> Any:
    """An accelerated model of transformers, from an id, a folder or a GGUF file.

    Quantized weights stay packed, and `quantize` rounds the others as they are read. That and the
    next three are as for `accelerate`, whose report is the model's `kernmill_report`. `ignore_keys`
    is as for `km.formats.load`, and `options` go to transformers' own `from_pretrained`.
    """
    rounding = checked_rounding(quantize, group, quantize and act_quant, symmetric)
    job = _Job(rounding, act_quant, devices.canonical(device))
    path = locate(model, revision)
    state: dict[str, Lazy] | None
    with blaming(path):
        if path.is_file():
            config, state, job.conversions = _gguf.read(path)
        else:
            config, state = _read_folder(path, ignore_keys, options)
        usual = config.dtype or (torch.float32 if job.device == "cpu" else torch.bfloat16)
        options |= {"dtype": usual if dtype in (None, "auto") else dtype, "config": config}
        loaded = _load(None if state else path, state, job, options)
    loaded.config.name_or_path = loaded.name_or_path = os.fspath(model)
    loaded.kernmill_report = _accelerate.apply(loaded.to(job.device), rounding)
    return loaded


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A folder or a GGUF file on this machine. One on the hub is "owner/name/file.gguf"."""
    if not isinstance(model, str | os.PathLike):
        raise ArgumentError(f"model: expected an id, a folder or a GGUF file, got {model!r}")
    if (path := Path(model).expanduser()).exists():
        return path
    try:
        if path.suffix == ".gguf":
            return _gguf.download(path, revision)
        for weights in "model*.safetensors", "*.safetensors", "pytorch_model*.bin":
            fetch, wanted = huggingface_hub.snapshot_download, ["*.json", weights]
            path = Path(fetch(os.fspath(model), revision=revision, allow_patterns=wanted))
            if any(path.glob(weights)):
                break
    except Exception as why:  # The hub's errors and those of its HTTP client share no base class.
        raise ArgumentError(
            f"model: {model} is no file or folder, and the hub gave {type(why).__name__}: {why}"
        ) from why
    return path


def _read_folder(
    folder: Path, ignore_keys: Collection[str], options: dict[str, Any]
) -> tuple[Any, dict[str, Lazy] | None]:
    """Without safetensors, transformers reads the files."""
    try:
        trust = options.get("trust_remote_code", False)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    except (OSError, ValueError) as why:
        raise ArgumentError(f"expected the config.json of a model of transformers: {why}") from why
    if (folder / "generation_config.json").is_file():
        own = transformers.GenerationConfig.from_pretrained(folder)
        options.setdefault("generation_config", own)
    tables = [vars(each) for each in (config, config.get_text_config(decoder=True))]
    keys = "quantization_config", "compression_config"
    is_quantized = any([table.pop(key, None) for table in tables for key in keys])  # noqa: C419
    if not is_quantized and not any(folder.glob("*.safetensors")):
        return config, None
    items = _safetensors.contents(folder, ignore_keys)[1]
    return config, {item.name: Lazy(item.read) for item in items}


def _load(path: Path | None, state: Any, job: "_Job", options: dict[str, Any]) -> Any:
    names = options["config"].architectures or [""]
    kind: Any = getattr(transformers, names[0], transformers.AutoModelForCausalLM)
    own = {"quantization_config": _Config(job), "output_loading_info": True, "use_kernels": False}
    try:
        model, info = kind.from_pretrained(path, state_dict=state, **own, **options)
    except RuntimeError:  # Into which it turns any error of a conversion.
        if job.errors:
            raise job.errors[0] from None
        raise
    if missing := sorted(info["missing_keys"]):
        raise ArgumentError(f"{missing[0]}: it is missing, as are {len(missing) - 1} more tensors")
    for name in sorted(info["unexpected_keys"]):  # GPTQ's quantizers write biases of zeros.
        is_bias = name.endswith(".bias") and f"{name[:-4]}weight" in job.packed
        if is_bias and name in (state or ()) and state[name][...].any():
            raise UnsupportedError(f"{name}: the model has no such bias")
    model.hf_quantizer.remove_quantization_config(model)
    for module in model.modules():
        vars(getattr(module, "config", module)).pop("_is_quantized", None)
    by_stand_in = {id(model.get_parameter(name)): each for name, each in job.packed.items()}
    for name, parameter in [*model.named_parameters(remove_duplicate=False)]:
        if id(parameter) in by_stand_in:
            _accelerate.install(model, name, by_stand_in[id(parameter)])
    return model


@dataclass
class _Job(ConversionOps):
    """Takes each matrix as it arrives. Until all have, its parameter stays on the meta device."""

    rounding: Rounding | None
    act_quant: str | None
    device: str
    conversions: list[Any] | None = None  # In place of the model's own.
    roundable: set[str] = field(default_factory=set)
    packable: set[str] = field(default_factory=set)
    packed: dict[str, Quantized] = field(default_factory=dict)
    errors: list[Error] = field(default_factory=list)

    def __deepcopy__(self, memo: Any) -> "_Job":
        return self

    def survey(self, model: Any) -> None:
        found = _accelerate.find_parts(model, set(), report := Report())
        self.packable = set(_accelerate.quantizable(model, found, report))
        tied = model.all_tied_weights_keys
        self.roundable = self.packable - {*tied, *tied.values()} if self.rounding else set()
        for name, module in model.named_modules():
            if isinstance(module, nn.Embedding) and _is_lookup(model, name):
                self.packable.add(f"{name}.weight")
        self.packable -= {source for target, source in tied.items() if target not in self.packable}

    def convert(  # type: ignore[override]
        self, values: dict[str, Any], *, model: Any, missing_keys: set[str], **_: Any
    ) -> dict[str, Tensor]:
        dense = {}
        for name, value in values.items():
            try:
                with blaming(name):
                    made = self._take(model, name, value[0] if isinstance(value, list) else value)
            except Error as why:
                self.errors.append(why)
                raise
            if isinstance(made, Quantized):
                self.packed[name] = made
                missing_keys.discard(name)
                model.all_tied_weights_keys.pop(name, None)  # It has values of its own.
            else:
                dense[name] = made
        return dense

    def _take(self, model: Any, name: str, value: Tensor | Packed) -> Tensor | Quantized:
        module, due = model.get_submodule(name.rpartition(".")[0]), model.get_parameter(name)
        is_turned = isinstance(value, Packed) and _describe.is_transposed(module)
        if value.shape != (shape := (due.mT if is_turned else due).shape):
            raise ArgumentError(f"expected shape {list(shape)}, got {list(value.shape)}")
        if isinstance(value, Packed):
            weight = value.weight
            if name in self.packable and not (
                isinstance(module, nn.Embedding) and weight._type.permuted
            ):
                rounding = Rounding.of(weight, self._act_quant_of(value))
                return Quantized(weight.to(self.device), rounding, due.dtype)
            value = weight.dequantize().mT if is_turned else weight.dequantize()
        value = value.to(due.dtype)
        if self.rounding and name in self.roundable:
            return _accelerate.rounded(model, name, value.to(self.device), self.rounding)
        return value

    def _act_quant_of(self, value: Packed) -> str | None:
        """The caller's, if the checkpoint has none and the weight's format suits it."""
        suited = self.act_quant in value.weight._type.spec.act_quants
        return value.act_quant or (self.act_quant if suited else None)


def _is_lookup(model: Any, name: str) -> bool:
    """Whether nothing but `embedding` reads its weight."""
    is_read = "self" in _source.weights_read(model.get_submodule(name).__class__)
    return not is_read and not _accelerate.is_weight_read(model, name)


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, job: _Job) -> None:
        self.quant_method, self.job = _METHOD, job  # type: ignore[assignment]

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = False
    quantization_config: Any

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.quantization_config.job.survey(model)
        self._matrices = {
            n for n, p in model.named_parameters(remove_duplicate=False) if p.ndim > 1
        }

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._matrices

    def get_quantize_ops(self) -> _Job:
        return self.quantization_config.job

    def update_weight_conversions(self, own: list[Any], model: Any = None) -> list[Any]:
        if (given := self.quantization_config.job.conversions) is not None:
            return given
        return (
            [*own, *_single_experts()]
            if any(map(_describe.takes_all_tokens, model.modules()))
            else own
        )


def _single_experts() -> list[Any]:
    """Quantizers store Llama 4's experts one by one."""
    gate, up, down = (f"experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    turn = Transpose(1, 2)
    return [
        WeightConverter(
            [gate, up], "experts.gate_up_proj", [MergeModulelist(), Concatenate(1), turn]
        ),
        WeightConverter(down, "experts.down_proj", [MergeModulelist(), turn]),
    ]
