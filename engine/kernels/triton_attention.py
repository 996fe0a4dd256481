"""The Triton kernels for soft-capped attention. Tensors and bounds are those of `attention`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .capped_attention import Scoring
from .support import is_hopper

TILINGS = {"forward": (64, 32, 4, 1), "queries": (32, 32, 4, 1), "keys": (32, 32, 4, 1)}
"""Each kernel's own tokens, the tokens of a turn of its loop, warps and stages, on any card."""
HOPPER_TILINGS = {"forward": (128, 64, 8, 2), "queries": (128, 32, 8, 3), "keys": (32, 64, 4, 2)}


@triton.jit
def _example(bounds, line):  # type: ignore[no-untyped-def]
    """Where this program's example starts among the queries or the keys, and how many it has."""
    entry = bounds + line * (tl.num_programs(1) + 1) + tl.program_id(1)
    return tl.load(entry), tl.load(entry + 1) - tl.load(entry)


@triton.jit
def _cells(first, tokens, count, head, HEADS, DIM, PADDED: tl.constexpr):  # type: ignore[no-untyped-def]
    dims = tl.arange(0, PADDED)[None, :]
    cells = ((first + tokens).to(tl.int64) * HEADS + head)[:, None] * DIM + dims
    return cells, (tokens < count)[:, None] & (dims < DIM)


@triton.jit
def _capped(products, behind, SCALE, WINDOW: tl.constexpr, CAP):  # type: ignore[no-untyped-def]
    """The scores, and the same over the cap. `behind` is how far each key is behind its query."""
    tanh = 2 * tl.sigmoid(products * (2 * SCALE / CAP)) - 1
    seen = behind >= 0
    if WINDOW > 0:
        seen &= behind < WINDOW
    return tl.where(seen, tanh * CAP, float("-inf")), tanh


@triton.jit
def _first_key(place, WINDOW: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.maximum(0, place - WINDOW + 1) if WINDOW > 0 else 0


@triton.jit(do_not_specialize=["num_tokens"])
def forward_kernel(  # type: ignore[no-untyped-def]
    q, k, v, out, lse, bounds, num_tokens,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    OWN: tl.constexpr, TURN: tl.constexpr,
):  # fmt: skip
    first, count = _example(bounds, 0)
    first_key, num_keys = _example(bounds, 1)
    head, top = tl.program_id(2), tl.program_id(0) * OWN
    if top >= count:
        return
    queries, shared = top + tl.arange(0, OWN), num_keys - count
    cells, inside = _cells(first, queries, count, head, HEADS, DIM, PADDED)
    own, total = tl.load(q + cells, inside, 0), tl.zeros((OWN, PADDED), tl.float32)
    peak, mass = tl.full((OWN,), -CAP, tl.float32), tl.zeros((OWN,), tl.float32)
    stop = tl.minimum(shared + top + OWN, num_keys)
    for start in range(_first_key(shared + top, WINDOW), stop, TURN):
        keys, key_head = start + tl.arange(0, TURN), head // (HEADS // KEY_HEADS)
        places, there = _cells(first_key, keys, num_keys, key_head, KEY_HEADS, DIM, PADDED)
        products = tl.dot(own, tl.load(k + places, there, 0).T)
        scores, _ = _capped(products, shared + queries[:, None] - keys[None, :], SCALE, WINDOW, CAP)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = tl.dot(weights.to(own.dtype), tl.load(v + places, there, 0), total * fade[:, None])
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
    tl.store(out + cells, (total / mass[:, None]).to(own.dtype), inside)
    tl.store(lse + head * num_tokens + first + queries, peak + tl.log(mass), queries < count)


@triton.jit(do_not_specialize=["num_tokens"])
def queries_kernel(  # type: ignore[no-untyped-def]
    q, k, v, out, grad, lse, means, grad_q, bounds, num_tokens,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    OWN: tl.constexpr, TURN: tl.constexpr,
):  # fmt: skip
    """Also writes `means`: for each query, the weighted mean of its weights' gradients."""
    first, count = _example(bounds, 0)
    first_key, num_keys = _example(bounds, 1)
    head, top = tl.program_id(2), tl.program_id(0) * OWN
    if top >= count:
        return
    queries, shared = top + tl.arange(0, OWN), num_keys - count
    cells, inside = _cells(first, queries, count, head, HEADS, DIM, PADDED)
    own, own_grad = tl.load(q + cells, inside, 0), tl.load(grad + cells, inside, 0)
    mean = tl.sum(own_grad.to(tl.float32) * tl.load(out + cells, inside, 0), 1)
    entries, total = head * num_tokens + first + queries, tl.zeros((OWN, PADDED), tl.float32)
    tl.store(means + entries, mean, queries < count)
    log_mass = tl.load(lse + entries, queries < count, CAP)
    stop = tl.minimum(shared + top + OWN, num_keys)
    for start in range(_first_key(shared + top, WINDOW), stop, TURN):
        keys, key_head = start + tl.arange(0, TURN), head // (HEADS // KEY_HEADS)
        places, there = _cells(first_key, keys, num_keys, key_head, KEY_HEADS, DIM, PADDED)
        key, behind = tl.load(k + places, there, 0), shared + queries[:, None] - keys[None, :]
        scores, tanh = _capped(tl.dot(own, key.T), behind, SCALE, WINDOW, CAP)
        slopes = tl.dot(own_grad, tl.load(v + places, there, 0).T) - mean[:, None]
        slopes *= tl.exp(scores - log_mass[:, None]) * (1 - tanh * tanh)
        total = tl.dot(slopes.to(own.dtype), key, total)
    tl.store(grad_q + cells, (total * SCALE).to(own.dtype), inside)


@triton.jit(do_not_specialize=["num_tokens"])
def keys_kernel(  # type: ignore[no-untyped-def]
    q, k, v, grad, lse, means, grad_k, grad_v, bounds, num_tokens,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    OWN: tl.constexpr, TURN: tl.constexpr,
):  # fmt: skip
    first, count = _example(bounds, 0)
    first_key, num_keys = _example(bounds, 1)
    key_head, top = tl.program_id(2), tl.program_id(0) * OWN
    if top >= num_keys:
        return
    keys, shared = top + tl.arange(0, OWN), num_keys - count
    places, there = _cells(first_key, keys, num_keys, key_head, KEY_HEADS, DIM, PADDED)
    key, value = tl.load(k + places, there, 0), tl.load(v + places, there, 0)
    of_key, of_value = tl.zeros((OWN, PADDED), tl.float32), tl.zeros((OWN, PADDED), tl.float32)
    stop = tl.minimum(count, top - shared + OWN + WINDOW) if WINDOW > 0 else count
    for head in range(key_head * (HEADS // KEY_HEADS), (key_head + 1) * (HEADS // KEY_HEADS)):
        for start in range(tl.maximum(0, top - shared), stop, TURN):
            queries = start + tl.arange(0, TURN)
            cells, inside = _cells(first, queries, count, head, HEADS, DIM, PADDED)
            query, query_grad = tl.load(q + cells, inside, 0), tl.load(grad + cells, inside, 0)
            entries = head * num_tokens + first + queries
            behind = shared + queries[None, :] - keys[:, None]
            scores, tanh = _capped(tl.dot(key, query.T), behind, SCALE, WINDOW, CAP)
            weights = tl.exp(scores - tl.load(lse + entries, queries < count, CAP)[None, :])
            of_value = tl.dot(weights.to(key.dtype), query_grad, of_value)
            mean = tl.load(means + entries, queries < count, 0)
            slopes = (tl.dot(value, query_grad.T) - mean[None, :]) * weights * (1 - tanh * tanh)
            of_key = tl.dot(slopes.to(key.dtype), query, of_key)
    tl.store(grad_k + places, (of_key * SCALE).to(key.dtype), there)
    tl.store(grad_v + places, of_value.to(key.dtype), there)


def forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, most_queries: int, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exps, (heads, tokens)."""
    out, lse = torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    _launch("forward", (most_queries, q.shape[1]), bounds, scoring, q, k, v, out, lse)
    return out, lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bounds: Tensor,
    most_queries: int,
    most_keys: int,
    scoring: Scoring,
) -> list[Tensor]:
    grad_q, grad_k, grad_v, means = map(torch.empty_like, (q, k, v, lse))
    common = bounds, scoring, q, k, v
    _launch("queries", (most_queries, q.shape[1]), *common, out, grad, lse, means, grad_q)
    _launch("keys", (most_keys, k.shape[1]), *common, grad, lse, means, grad_k, grad_v)
    return [grad_q, grad_k, grad_v]


def _launch(
    name: str, extent: tuple[int, int], bounds: Tensor, scoring: Scoring, *tensors: Tensor
) -> None:
    """`extent` is the most tokens that an example has of the kernel's own kind, and its heads."""
    kernel = {"forward": forward_kernel, "queries": queries_kernel, "keys": keys_kernel}[name]
    (tokens, heads, dim), key_heads = tensors[0].shape, tensors[1].shape[1]
    own, turn, warps, stages = (HOPPER_TILINGS if is_hopper(bounds.device) else TILINGS)[name]
    kernel[triton.cdiv(extent[0], own), bounds.shape[1] - 1, extent[1]](
        *tensors, bounds, tokens, *scoring, heads, key_heads, dim,
        max(16, triton.next_power_of_2(dim)), own, turn, num_warps=warps, num_stages=stages,
    )  # fmt: skip
