"""Causal attention over a row of packed examples, with no mask over the row.

Queries are (tokens, heads, dim), keys and values (tokens, key heads, dim). An example's own tokens
lie together, but it may share its first ones with an earlier example. `keys` therefore lists the
place in the row of every token of every example, and an example's queries are the last of its keys.

`bounds` has two lines: where each example's own tokens start in the row, and where it starts in
`keys`; each ends with the total. `host_bounds` is its copy in host memory, from which the kernel
is chosen without waiting for the GPU.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import capped_attention
from .capped_attention import Scoring, visible
from .head import shaped
from .operators import opaque
from .support import is_hopper

aten = torch.ops.aten

MAX_HEAD_DIM = 256
"""The widest head that the fused kernels take."""
_SHARED = "Tensor keys, Tensor bounds, Tensor host_bounds, float scale, int window, float cap"


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, host_bounds: Tensor, scoring: Scoring
) -> Tensor:
    """One stock attention call per example."""
    if scoring.cap:
        return fused_attention(q, k, v, keys, host_bounds, host_bounds, scoring)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        sizes, window = (q.shape[1], k.shape[1]), scoring.window
        is_causal = sizes[0] == sizes[1] and not 0 < window < sizes[1]
        mask = None if is_causal else visible(*sizes, window, q.device)
        return functional.scaled_dot_product_attention(
            q[None], k[None], v[None], mask, is_causal=is_causal, scale=scoring.scale
        )[0]

    k, v = _gathered(keys, k, v)
    return _joined(attend(*each) for each in _examples(host_bounds, [q], [k, v]))


def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    bounds: Tensor,
    host_bounds: Tensor,
    scoring: Scoring,
) -> Tensor:
    """One GPU kernel for the whole row, in 16 bits. Under a cap, host `bounds` run anywhere."""
    out: Tensor = _Attention.apply(
        q.contiguous(), k.contiguous(), v.contiguous(), keys, bounds, host_bounds, *scoring
    )
    return out


def step_attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, scoring: Scoring) -> Tensor:
    """One query for each sequence, whose keys are (sequences, key heads, positions, dim)."""
    behind = positions[:, None, None, None] - torch.arange(k.shape[2], device=q.device)
    seen = (behind >= 0) & (behind < (scoring.window or k.shape[2]))
    q = q.unflatten(1, (k.shape[1], -1))  # the heads that share keys stand in for tokens
    if not scoring.cap:
        out = functional.scaled_dot_product_attention(q, k, v, seen, scale=scoring.scale)
        return out.flatten(1, 2)
    scores = shaped((q @ k.mT).float(), scoring.scale, scoring.cap)
    return (scores.masked_fill_(~seen, -torch.inf).softmax(dim=3).to(v.dtype) @ v).flatten(1, 2)


def stand_in_bounds(host_bounds: Tensor) -> tuple[int, ...]:
    """For a row with no shared tokens, host bounds under which the launch suits many like it.

    The kernel for unequal examples reads their bounds on the GPU, where empty ones may be added.
    It needs only their count, and a length that none of them exceeds.
    """
    lengths, _ = _lengths(host_bounds)
    if min(lengths) == max(lengths):
        return tuple(host_bounds[0].tolist())
    count = 16
    while count < len(lengths):
        count *= 2
    return (0,) + (sum(lengths),) * count


def _lengths(host_bounds: Tensor) -> list[list[int]]:
    """Of each example's queries, and of its keys."""
    return [[stop - start for start, stop in pairwise(line)] for line in host_bounds.tolist()]


def _gathered(keys: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [t if len(keys) == len(t) else t.index_select(0, keys) for t in tensors]


def _scattered(keys: Tensor, like: Tensor, grad: Tensor) -> Tensor:
    """`_gathered`'s gradient. Many examples may add to one token, so they do it in float32."""
    if len(keys) != len(like):
        grad = torch.zeros_like(like, dtype=torch.float32).index_add_(0, keys, grad.float())
    return grad.to(like.dtype).contiguous()


def _examples(host_bounds: Tensor, queries: list[Tensor], keys: list[Tensor]) -> Iterator[Any]:
    """Each example's share of all these, as (heads, tokens, dim)."""
    # With grouped keys, CUDA falls back to a kernel that holds every score.
    keys = [t.repeat_interleave(queries[0].shape[1] // t.shape[1], dim=1) for t in keys]
    sides = zip((queries, keys), _lengths(host_bounds), strict=True)
    split = (t.transpose(0, 1).split(lengths, dim=1) for side, lengths in sides for t in side)
    return zip(*split, strict=True)


def _joined(examples: Any) -> Tensor:
    return torch.cat([each.transpose(0, 1) for each in examples])


def _batched(packed: Tensor, num_examples: int) -> Tensor:
    return packed.unflatten(0, (num_examples, -1)).transpose(1, 2)


def _packed(batched: Tensor) -> Tensor:
    return batched.transpose(1, 2).flatten(0, 1).contiguous()


def _suits_cudnn(q: Tensor, lengths: list[int], window: int) -> bool:
    # cuDNN is the faster one on Hopper, but it takes equal lengths only and builds a plan for each
    # shape. Round lengths are those of windows and cut examples, which come again and again.
    return (
        min(lengths) == max(lengths)
        and lengths[0] % 256 == 0
        and not 0 < window < lengths[0]
        and q.shape[2] in (64, 128)
        and is_hopper(q.device)
        and torch.backends.cuda.cudnn_sdp_enabled()
    )


def _flash_settings(scoring: Scoring) -> dict[str, Any]:
    window = {"window_size_left": scoring.window - 1, "window_size_right": 0}
    return {"scale": scoring.scale} | (window if scoring.window else {})


def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


# Opaque, since the choice of kernel follows the data, and must not recompile the layer.
@opaque(f"(Tensor q, Tensor k, Tensor v, {_SHARED}) -> (Tensor, Tensor)", _forward_shapes)
def attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, bounds: Tensor, host_bounds: Tensor, *how: Any
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exps in whichever order the kernel keeps them."""
    scoring, (own, whole) = Scoring(*how), _lengths(host_bounds)
    k, v = _gathered(keys, k, v)
    if scoring.cap and bounds.is_cuda:
        from .triton_attention import forward

        return forward(q, k, v, bounds, max(own), scoring)
    if scoring.cap:
        examples = _examples(host_bounds, [q], [k, v])
        out = _joined(capped_attention.forward(*each, scoring) for each in examples)  # type: ignore[call-arg]
        return out, _forward_shapes(q)[1]
    if _suits_cudnn(q, own + whole, scoring.window):
        qkv = (_batched(t, len(own)) for t in (q, k, v))
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *qkv, None, True, 0.0, True, scale=scoring.scale
        )
        return _packed(out), lse.view(q.shape[1], -1)
    out, lse, *_ = aten._flash_attention_forward(
        q, k, v, *bounds, max(own), max(whole), 0.0, True, False, **_flash_settings(scoring)
    )
    return out, lse


@opaque(
    f"(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_SHARED})"
    " -> (Tensor, Tensor, Tensor)",
    lambda grad, q, k, v, *_: tuple(map(torch.empty_like, (q, k, v))),
)
def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    keys: Tensor,
    bounds: Tensor,
    host_bounds: Tensor,
    *how: Any,
) -> tuple[Tensor, ...]:
    scoring, (own, whole), like = Scoring(*how), _lengths(host_bounds), k
    k, v = _gathered(keys, k, v)
    no_seed = torch.empty(2, dtype=torch.int64, device=q.device)  # read only under dropout
    if scoring.cap and bounds.is_cuda:
        from .triton_attention import backward

        grads = backward(grad, q, k, v, out, lse, bounds, max(own), max(whole), scoring)
    elif scoring.cap:
        examples = _examples(host_bounds, [grad, q], [k, v])
        each = (capped_attention.backward(*example, scoring) for example in examples)  # type: ignore[call-arg]
        grad_q, *others = map(_joined, zip(*each, strict=True))
        grads = [grad_q.to(q.dtype), *(g.unflatten(1, (k.shape[1], -1)).sum(2) for g in others)]
    elif _suits_cudnn(q, own + whole, scoring.window):
        batched = aten._scaled_dot_product_cudnn_attention_backward(
            *(_batched(t, len(own)) for t in (grad, q, k, v, out)),
            lse.view(len(own), -1, own[0], 1), no_seed[0], no_seed[1], None, None, None,
            own[0], own[0], 0.0, True, scale=scoring.scale,
        )  # fmt: skip
        grads = list(map(_packed, batched))
    else:
        grads = aten._flash_attention_backward(
            grad, q, k, v, out, lse, *bounds, max(own), max(whole), 0.0, True,
            no_seed.view(torch.uint64), no_seed[0], **_flash_settings(scoring),
        )  # fmt: skip
    return grads[0], _scattered(keys, like, grads[1]), _scattered(keys, like, grads[2])


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        keys: Tensor,
        bounds: Tensor,
        host_bounds: Tensor,
        scale: float,
        window: int,
        cap: float,
    ) -> Any:
        out, lse = attention(q, k, v, keys, bounds, host_bounds, scale, window, cap)
        ctx.save_for_backward(q, k, v, out, lse, keys, bounds, host_bounds)
        ctx.scoring = scale, window, cap
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = attention_backward(grad.contiguous(), *ctx.saved_tensors, *ctx.scoring)
        return (*grads, None, None, None, None, None, None)
