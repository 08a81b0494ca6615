"""Benchmarks of kernmill against other libraries."""

import importlib
import pkgutil
from typing import Any


def suites(package: str) -> list[Any]:
    """The `ROWS` of each module of a package."""
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [importlib.import_module(f"{package}.{module.name}").ROWS for module in modules]
