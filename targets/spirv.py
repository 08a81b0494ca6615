"""GPU interfaces that run generated code alone. `arch` is the version of SPIR-V."""

from kernmill.targets.target import Target

TARGETS = (
    Target("vulkan", "vulkan", arch="1.3", isa="", weight_layout="plain", features=()),
    Target("metal", "metal", arch="1.3", isa="", weight_layout="plain", features=()),
)
DEVICES = tuple(target.device for target in TARGETS)
