"""The kernels that engines run. Each module here imports one library, and may therefore be missing.

A module has its package's `VERSION`, and `contenders(problem)`: its ways to solve that problem.
"""

import importlib
from functools import cache
from types import ModuleType

from benchmarks.cuda.problems import Contenders, Problem

MODULES = {
    "cuBLAS": "cublas",
    "CUTLASS": "cutlass",
    "DeepGEMM": "deep_gemm",
    "FLA": "fla",
    "FlashAttention 3": "flash_attention",
    "FlashInfer": "flashinfer",
    "FlashMLA": "flash_mla",
    "Humming": "humming",
    "Machete": "machete",
    "Marlin": "marlin",
    "Triton MoE": "triton_moe",
}
ON_MMA_SYNC = "Marlin", "Marlin, grouped", "FlashInfer fa2"  # The contenders written for Ampere.


@cache
def _imported() -> dict[str, ModuleType | Exception]:
    found: dict[str, ModuleType | Exception] = {}
    for peer, module in MODULES.items():
        try:
            found[peer] = importlib.import_module(f"{__name__}.{module}")
        except Exception as why:  # A wheel for another torch or CUDA raises all kinds.
            found[peer] = why
    return found


def describe() -> dict[str, dict[str, str]]:
    """The version of each peer that was found, and the reason for each that is missing."""
    found = _imported().items()
    return {
        "peers": {peer: m.VERSION for peer, m in found if isinstance(m, ModuleType)},
        "missing": {peer: repr(why) for peer, why in found if isinstance(why, Exception)},
    }


def module(peer: str) -> ModuleType | None:
    found = _imported()[peer]
    return found if isinstance(found, ModuleType) else None


def contenders(problem: Problem) -> Contenders:
    modules = (module for module in _imported().values() if isinstance(module, ModuleType))
    return {name: make for module in modules for name, make in module.contenders(problem).items()}
