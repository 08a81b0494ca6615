"""Each op's one definition. Its function, torch op, spec-file keys and listing derive from it."""

import importlib
import pkgutil

from kernmill.compiler.specs.spec import OPS, Op, public_ops

__all__ = ["OPS", "Op", "public_ops"]

_FAMILIES = [module.name for module in pkgutil.walk_packages(__path__, f"{__name__}.")]
for _family in sorted(_FAMILIES, key=lambda name: name.rpartition(".")[2]):
    importlib.import_module(_family)  # It registers its ops, in the order that they are listed in.
