"""Attention whose scores are soft-capped, in plain torch: the twin of `triton_attention`.

One example at a time, in blocks of queries, so that only a block's scores exist at once. Tensors
are (heads, tokens, dim), and the queries are the last of the keys' tokens.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_QUERIES = 512


class Scoring(NamedTuple):
    scale: float
    window: int = 0
    """The most keys that a query sees, its own included; 0 for all."""
    cap: float = 0.0


def visible(num_queries: int, num_keys: int, window: int, device: torch.device) -> Tensor:
    behind = num_keys - num_queries
    mask = torch.ones(num_queries, num_keys, dtype=torch.bool, device=device).tril_(behind)
    return mask.triu_(behind - window + 1) if window else mask


def forward(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    out = torch.empty_like(q)
    for queries, keys, weights, _ in _blocks(q, k, scoring):
        out[:, queries] = weights.to(v.dtype) @ v[:, keys]
    return out


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> list[Tensor]:
    grad_q, grad_k, grad_v = (torch.zeros_like(t, dtype=torch.float32) for t in (q, k, v))
    for queries, keys, weights, tanh in _blocks(q, k, scoring):
        grad_v[:, keys] += weights.to(v.dtype).mT @ grad[:, queries]
        scores = weights * (grad[:, queries] @ v[:, keys].mT)
        scores.addcmul_(weights, scores.sum(dim=2, keepdim=True), value=-1)
        scores = scores.addcmul_(scores, tanh.square_(), value=-1).to(q.dtype)
        grad_q[:, queries] = scores @ k[:, keys]
        grad_k[:, keys] += scores.mT @ q[:, queries]
    return [grad_q.mul_(scoring.scale), grad_k.mul_(scoring.scale), grad_v]


def _blocks(
    q: Tensor, k: Tensor, scoring: Scoring
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """The queries, the keys that they see, the float32 weights, and the scores over the cap."""
    scale, window, cap = scoring
    behind = k.shape[1] - q.shape[1]
    for start in range(0, q.shape[1], BLOCK_QUERIES):
        stop = min(start + BLOCK_QUERIES, q.shape[1])
        first = max(0, behind + start - window + 1) if window else 0
        queries, keys = slice(start, stop), slice(first, behind + stop)
        tanh = (q[:, queries] @ k[:, keys].mT).float().mul_(scale / cap).tanh_()
        mask = visible(tanh.shape[1], tanh.shape[2], window, q.device)
        yield queries, keys, torch.where(mask, tanh * cap, -torch.inf).softmax(dim=2), tanh
