"""Dropout whose mask is a hash, not a draw.

Each token and each input channel has a random int32 key, and a value is dropped by a hash of the
two. So a recomputed layer meets the same mask with no generator state to restore, the compiler
fuses the mask into its neighbours, and no layout changes it.
"""

import torch
from torch import Tensor


def dropout(x: Tensor, token_keys: Tensor, channel_keys: Tensor, share: float) -> Tensor:
    """x, (tokens, channels), with about `share` of its values zeroed and the rest scaled up."""
    bits = (token_keys[:, None] ^ channel_keys) * 0x7FEB352D  # products wrap around
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    dropped = bits < int(share * 2**32) - 2**31
    return torch.where(dropped, 0, x / (1 - share))
