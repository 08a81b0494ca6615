"""A stream that may use only some of the GPU's SMs, as on a smaller card."""

from functools import cache
from typing import Any

import torch

_IGNORE_SM_COSCHEDULING = 1  # Otherwise Hopper is split in eights.


def _value(returned: tuple[Any, ...]) -> Any:
    status, value, *_ = returned
    if status:
        raise RuntimeError(f"the CUDA driver reports {status!r}")
    return value


@cache
def stream_on(sms: int | None) -> torch.cuda.Stream:
    """It belongs to a green context. The partition keeps all of the card's L2 and bandwidth."""
    from cuda.bindings import driver

    number = torch.cuda.current_device()
    if sms in (None, torch.cuda.get_device_properties(number).multi_processor_count):
        return torch.cuda.Stream()
    device, kind = driver.CUdevice(number), driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = _value(driver.cuDeviceGetDevResource(device, kind))
    [part] = _value(driver.cuDevSmResourceSplitByCount(1, whole, _IGNORE_SM_COSCHEDULING, sms))
    if part.sm.smCount != sms:
        raise ValueError(f"the GPU has no partition of {sms} SMs; the next has {part.sm.smCount}")
    description = _value(driver.cuDevResourceGenerateDesc([part], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = _value(driver.cuGreenCtxCreate(description, device, flags))
    flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    return torch.cuda.ExternalStream(int(_value(driver.cuGreenCtxStreamCreate(context, flags, 0))))
