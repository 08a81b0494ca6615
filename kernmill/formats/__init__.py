"""Quantized checkpoints as `Weight`s. Every format is repacked without loss."""

from kernmill import _quantize  # noqa: F401  (it packs large weights on kernels)
from kernmill.formats._checkpoint import Checkpoint
from kernmill.formats._floats import from_mxfp4, from_mxfp8, from_nvfp4
from kernmill.formats._ggml import from_gguf
from kernmill.formats._integers import from_awq, from_compressed_tensors, from_gptq
from kernmill.formats._joining import cat, stack
from kernmill.formats._load import load
from kernmill.formats._scaled import from_fp8, from_int8, from_sparse

__all__ = [
    "Checkpoint",
    "cat",
    "from_awq",
    "from_compressed_tensors",
    "from_fp8",
    "from_gguf",
    "from_gptq",
    "from_int8",
    "from_mxfp4",
    "from_mxfp8",
    "from_nvfp4",
    "from_sparse",
    "load",
    "stack",
]
