"""Which devices take the GPU kernels."""

from functools import cache
from importlib.util import find_spec

import torch


def capability(device: torch.device) -> float | None:
    """A card's compute capability, such as 8.6; None for the CPU."""
    if device.type != "cuda":
        return None
    return float("{}.{}".format(*torch.cuda.get_device_capability(device)))


@cache
def has_kernels(device: torch.device) -> bool:
    """Whether Triton and flash attention run there: an NVIDIA card from Ampere on."""
    return (
        (capability(device) or 0) >= 8
        and torch.version.hip is None
        and find_spec("triton") is not None
    )


def has_fast_path(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether layers are compiled and attend through the fused kernels, which need 16 bits."""
    return dtype != torch.float32 and has_kernels(device)


@cache
def is_hopper(device: torch.device) -> bool:
    """Such a card has more shared memory, a copy engine for tiles, and faster cuDNN attention."""
    return capability(device) == 9
