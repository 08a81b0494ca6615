"""Each op's one definition. Its function, torch op, spec-file keys and listing derive from it."""

import importlib
import pkgutil

from kernmill.compiler.specs.spec import OPS, Op, public_ops

__all__ = ["OPS", "Op", "public_ops"]

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)  # It registers its ops.
