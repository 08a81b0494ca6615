"""Rounds a dense model's projections to 4 bits, as a GPTQ checkpoint that any vLLM loads.

python -m benchmarks.serving.gptq MODEL FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP = 64


def _words(codes: torch.Tensor) -> torch.Tensor:
    return (codes.long().unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(2).int()


def main(source: str, folder: Path) -> None:
    AutoModelForCausalLM.from_pretrained(source).save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        groups = tensors.pop(name).float().unflatten(1, (-1, GROUP))
        scales = (groups.abs().amax(2) / 7).half()
        codes = (groups / scales[..., None]).round().nan_to_num().flatten(1) + 8
        parts = {"qweight": _words(codes).T, "scales": scales.T}
        parts["qzeros"] = _words(torch.full(scales.T.shape, 7))
        parts["g_idx"] = torch.arange(codes.shape[1], dtype=torch.int32) // GROUP
        tensors |= {name.removesuffix("weight") + part: x.contiguous() for part, x in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    method = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": GROUP,
        "sym": True,
        "desc_act": False,
    }
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
