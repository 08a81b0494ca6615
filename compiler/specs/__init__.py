"""Each op's one definition. Its function, torch op, spec-file keys and listing derive from it."""

import importlib
import pkgutil

from kernmill.compiler.specs.spec import OPS, Op, public_ops

__all__ = ["OPS", "Op", "public_ops"]

for _family in pkgutil.iter_modules(__path__):  # Importing a family registers its ops.
    importlib.import_module(f"{__name__}.{_family.name}")
