"""Packed attention as a transformers attention back end."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from ..kernels.attention import fused_attention, plain_attention
from ..kernels.capped_attention import Scoring

ATTENTION = "stagetune_packed"


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    keys: Tensor,
    bounds: Tensor,
    host_bounds: Tensor,
    fused: bool,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    remember: Any = None,
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = (t.squeeze(0).transpose(0, 1) for t in (query, key, value))  # (tokens, heads, dim)
    scoring = Scoring(scaling or q.shape[2] ** -0.5, sliding_window or 0, softcap or 0.0)
    if remember and (attended := remember(q, k, v, scoring)) is not None:
        return attended[None], None
    if fused:
        return fused_attention(q, k, v, keys, bounds, host_bounds, scoring)[None], None
    return plain_attention(q, k, v, keys, host_bounds, scoring)[None], None


AttentionInterface.register(ATTENTION, _packed_attention)
