"""Makes the package whole in a clone, where four of its folders lie beside it and not in it.

Python that starts in a clone finds this folder before any installed copy.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_PACKAGE = Path(__file__).parent
SUBPACKAGES = ("kernmill.compiler", "kernmill.runtime", "kernmill.targets", "kernmill.templates")


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(_PACKAGE.parent)]) if name in SUBPACKAGES else None


if not (_PACKAGE / "runtime").is_dir():
    sys.meta_path.insert(0, _Finder())
