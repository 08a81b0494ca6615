"""What `accelerate` did."""

import re
from collections import Counter
from dataclasses import dataclass, field

SHARED = "another model holds it too, and would change with it"


@dataclass(frozen=True)
class Report:
    """By the name of each module: what now runs it, or why it was left as it is."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        """With one line for the like modules of all layers."""
        lines = []
        for title, modules in (("Replaced:", self.replaced), ("Left:", self.left)):
            counts = Counter((re.sub(r"\.\d+\b", ".*", n), text) for n, text in modules.items())
            width = max((len(name) for name, _ in counts), default=0)
            lines += [title] * bool(counts)
            lines += (f"{n:5} {name:{width}}  {text}" for (name, text), n in counts.items())
        return "\n".join(lines)
