"""Packed attention as a transformers attention back end."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from ..kernels.attention import fused_attention, plain_attention

ATTENTION = "stagetune_packed"


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    bounds: Tensor,
    host_bounds: Tensor,
    fused: bool,
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = (t.squeeze(0).transpose(0, 1) for t in (query, key, value))  # (tokens, heads, dim)
    if fused:
        return fused_attention(q, k, v, bounds, host_bounds, scaling)[None], None
    return plain_attention(q, k, v, host_bounds, scaling)[None], None


AttentionInterface.register(ATTENTION, _packed_attention)
