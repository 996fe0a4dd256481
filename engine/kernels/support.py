"""Which devices take the GPU kernels."""

from functools import cache
from importlib.util import find_spec

import torch


@cache
def has_kernels(device: torch.device) -> bool:
    """Whether Triton and flash attention run there: an NVIDIA card from Ampere on."""
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and find_spec("triton") is not None
    )


def has_fast_path(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether layers are compiled and attend through the fused kernels, which need 16 bits."""
    return dtype != torch.float32 and has_kernels(device)


@cache
def is_hopper(device: torch.device) -> bool:
    """Such a card has more shared memory, a copy engine for tiles, and faster cuDNN attention."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
