"""Joins the modules of a package, one for each family of ops, into one namespace."""

import importlib
import pkgutil
from types import ModuleType
from typing import Any


def modules(package: str) -> list[ModuleType]:
    found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    return [importlib.import_module(module.name) for module in found]


def names(package: str) -> dict[str, Any]:
    return {n: v for m in modules(package) for n, v in vars(m).items() if not n.startswith("__")}
