"""Attention's options. Each is a `Variant` in a module here, which is found without being listed.

The specs take its arguments, checks and PyTorch definition from it, and every kernel its `Hook`.
"""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from kernmill.templates.attention.variants import standard  # noqa: F401 (these apply first)
from kernmill.templates.attention.variants.base import Argument, Variant

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def arguments(op: str) -> dict[str, Argument]:
    found = (each for variant in Variant.__subclasses__() for each in variant.arguments().items())
    return {name: argument for name, argument in found if op in argument.ops}


def chosen(args: Mapping[str, Any], sizes: Mapping[str, Any]) -> Iterator[Variant]:
    """The variants that a call's arguments turn on, in the order in which they apply."""
    return filter(None, (variant(args, sizes) for variant in Variant.__subclasses__()))
