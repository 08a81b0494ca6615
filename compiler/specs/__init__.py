"""Each op's one definition. Its function, torch op, spec-file keys and listing derive from it."""

from kernmill.compiler.specs import attention, gemm, moe, rows
from kernmill.compiler.specs.spec import OPS, Op

__all__ = ["OPS", "Op", "attention", "gemm", "moe", "rows"]
