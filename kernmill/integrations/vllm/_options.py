"""What a user may say under "kernmill" in vLLM's `additional_config`."""

from dataclasses import dataclass, fields
from typing import Any

from kernmill.errors import ArgumentError, _unknown


@dataclass(frozen=True)
class Options:
    quantize: str | None = None
    group: int | None = None
    act_quant: str | None = None
    fuse: bool = True

    @classmethod
    def of(cls, config: Any) -> "Options":
        given = config.additional_config.get("kernmill", {})
        if not isinstance(given, dict):
            raise ArgumentError(f"additional_config.kernmill: expected a table, got {given!r}")
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in names]:
            why = _unknown("option", unknown[0], names)
            raise ArgumentError(f"additional_config.kernmill: {why}")
        if not isinstance(fuse := given.get("fuse", True), bool):
            raise ArgumentError(f"additional_config.kernmill.fuse: expected a bool, got {fuse!r}")
        return cls(**given)

    def rounding(self) -> Any:
        """What quantizes a dense matrix, or None."""
        if (self.quantize, self.group, self.act_quant) == (None, None, None):
            return None
        from kernmill.integrations.transformers._quantized import checked_rounding

        return checked_rounding(self.quantize, self.group, self.act_quant)
