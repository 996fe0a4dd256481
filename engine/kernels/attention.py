"""Causal attention over a row of packed examples, with no mask.

Queries are (tokens, heads, dim), keys and values (tokens, key heads, dim). `bounds` holds where
each example starts, then the row's length. `host_bounds` is its copy in host memory, from which
the kernel is chosen without waiting for the GPU.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten

MAX_HEAD_DIM = 256
"""The widest head that the fused kernels take."""


def plain_attention(q: Tensor, k: Tensor, v: Tensor, host_bounds: Tensor, scale: float) -> Tensor:
    """One stock attention call per example."""
    lengths = _lengths(host_bounds)
    repeats = q.shape[1] // k.shape[1]
    # With grouped keys, CUDA falls back to a kernel that holds every score.
    k, v = (t.repeat_interleave(repeats, dim=1) for t in (k, v))
    examples = zip(*(_batched(t, 1).split(lengths, dim=2) for t in (q, k, v)), strict=True)
    attend = partial(functional.scaled_dot_product_attention, is_causal=True, scale=scale)
    return torch.cat([_packed(attend(*qkv)) for qkv in examples])


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, host_bounds: Tensor, scale: float
) -> Tensor:
    """One GPU kernel for the whole row, in 16 bits."""
    out: Tensor = _Attention.apply(
        q.contiguous(), k.contiguous(), v.contiguous(), bounds, host_bounds, scale
    )
    return out


def stand_in_bounds(host_bounds: Tensor) -> tuple[int, ...]:
    """Host bounds under which the launch suits this row and many like it.

    The kernel for unequal examples reads their bounds on the GPU, where empty ones may be added.
    It needs only their count, and a length that none of them exceeds.
    """
    lengths = _lengths(host_bounds)
    if min(lengths) == max(lengths):
        return tuple(host_bounds.tolist())
    count = 16
    while count < len(lengths):
        count *= 2
    return (0,) + (sum(lengths),) * count


def _lengths(host_bounds: Tensor) -> list[int]:
    return [stop - start for start, stop in pairwise(host_bounds.tolist())]


def _batched(packed: Tensor, num_examples: int) -> Tensor:
    return packed.unflatten(0, (num_examples, -1)).transpose(1, 2)


def _packed(batched: Tensor) -> Tensor:
    return batched.transpose(1, 2).flatten(0, 1).contiguous()


def _suits_cudnn(q: Tensor, lengths: list[int]) -> bool:
    # cuDNN is the faster one on Hopper, but it takes equal lengths only and builds a plan for each
    # shape. Round lengths are those of windows and cut examples, which come again and again.
    return (
        min(lengths) == max(lengths)
        and lengths[0] % 256 == 0
        and q.shape[2] in (64, 128)
        and torch.cuda.get_device_capability(q.device)[0] == 9
        and torch.backends.cuda.cudnn_sdp_enabled()
    )


def _forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, host_bounds: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exps in whichever order the kernel keeps them."""
    lengths = _lengths(host_bounds)
    if _suits_cudnn(q, lengths):
        qkv = (_batched(t, len(lengths)) for t in (q, k, v))
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *qkv, None, True, 0.0, True, scale=scale
        )
        return _packed(out), lse.view(q.shape[1], -1)
    longest = max(lengths)
    out, lse, *_ = aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, 0.0, True, False, scale=scale
    )
    return out, lse


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bounds: Tensor,
    host_bounds: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    lengths = _lengths(host_bounds)
    longest = max(lengths)
    no_seed = torch.empty(2, dtype=torch.int64, device=q.device)  # read only under dropout
    if _suits_cudnn(q, lengths):
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *(_batched(t, len(lengths)) for t in (grad, q, k, v, out)),
            lse.view(len(lengths), -1, longest, 1), no_seed[0], no_seed[1], None, None, None,
            longest, longest, 0.0, True, scale=scale,
        )  # fmt: skip
        return tuple(_packed(g) for g in grads)
    grads = aten._flash_attention_backward(
        grad, q, k, v, out, lse, bounds, bounds, longest, longest, 0.0, True,
        no_seed.view(torch.uint64), no_seed[0], scale=scale,
    )  # fmt: skip
    return tuple(grads)


# Opaque operators: the choice of kernel follows the data, and must not recompile the layer.
torch.library.define(
    "stagetune::attention",
    "(Tensor q, Tensor k, Tensor v, Tensor bounds, Tensor host_bounds, float scale)"
    " -> (Tensor, Tensor)",
)
torch.library.define(
    "stagetune::attention_backward",
    "(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor bounds,"
    " Tensor host_bounds, float scale) -> (Tensor, Tensor, Tensor)",
)
torch.library.impl("stagetune::attention", "cuda", _forward)
torch.library.impl("stagetune::attention_backward", "cuda", _backward)
torch.library.register_fake(
    "stagetune::attention",
    lambda q, *_: (torch.empty_like(q), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)),
)
torch.library.register_fake(
    "stagetune::attention_backward",
    lambda grad, q, k, v, *_: tuple(torch.empty_like(t) for t in (q, k, v)),
)
attention = torch.ops.stagetune.attention.default
attention_backward = torch.ops.stagetune.attention_backward.default


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, host_bounds: Tensor, scale: float
    ) -> Any:
        out, lse = attention(q, k, v, bounds, host_bounds, scale)
        ctx.save_for_backward(q, k, v, out, lse, bounds, host_bounds)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = attention_backward(grad.contiguous(), *ctx.saved_tensors, ctx.scale)
        return (*grads, None, None, None)
