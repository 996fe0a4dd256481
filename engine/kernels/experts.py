"""Grouped matmuls: tokens sorted by expert, each times its expert's frozen matrix and adapter.

`bounds` holds where each expert's tokens start, then their number. Matrices are (experts, out, in),
and each stored part has the experts as its first dimension too. The GPU path never reads `bounds`
on the host.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..config import EXPANDED_EXPERTS_BYTES
from .operators import opaque
from .stacks import STACK_SCHEMA, Stack
from .support import has_fast_path


def _route_shapes(chosen: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    order = chosen.new_empty(chosen.numel())
    return order, chosen.new_empty(chosen.shape), chosen.new_empty(count + 1, dtype=torch.int32)


@opaque("(Tensor chosen, int count) -> (Tensor, Tensor, Tensor)", _route_shapes)
def route(chosen: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The router's choices in order of expert, each one's place in that order, and the bounds."""
    experts, order = chosen.flatten().int().sort(stable=True)
    places = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=order.device)
    )
    every = torch.arange(count + 1, dtype=torch.int32, device=order.device)
    return order, places.view(chosen.shape), torch.searchsorted(experts, every, out_int32=True)


def _spread(x: Tensor, order: Tensor, places: Tensor) -> Tensor:
    return x.index_select(0, order // places.shape[1])


def _collect(x: Tensor, order: Tensor, places: Tensor) -> Tensor:
    return x[places].sum(dim=1)


class Move(torch.autograd.Function):
    """Copies tokens to their experts, or sums them `back`. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, places: Tensor, back: bool) -> Tensor:
        ctx.save_for_backward(order, places)
        ctx.back = back
        return (_collect if back else _spread)(x, order, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (_spread if ctx.back else _collect)(grad, *ctx.saved_tensors), None, None, None


def _shares(bounds: Tensor) -> Iterator[tuple[int, slice]]:
    """The experts that have tokens, and those."""
    edges = enumerate(pairwise(bounds.tolist()))
    return ((expert, slice(start, stop)) for expert, (start, stop) in edges if stop > start)


def _narrow_shape(x: Tensor, bounds: Tensor, matrices: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], matrices.shape[1])


@opaque("(Tensor x, Tensor bounds, Tensor matrices) -> Tensor", _narrow_shape)
def narrow_products(x: Tensor, bounds: Tensor, matrices: Tensor) -> Tensor:
    out = _narrow_shape(x, bounds, matrices)
    if has_fast_path(x.device, x.dtype):
        from .triton_experts import multiply

        multiply(x, bounds, matrices, None, out)
        return out
    for expert, rows in _shares(bounds):
        torch.mm(x[rows], matrices[expert].T, out=out[rows])
    return out


def _outer_shape(wide: Tensor, narrow: Tensor, bounds: Tensor) -> Tensor:
    return wide.new_zeros(bounds.shape[0] - 1, wide.shape[1], narrow.shape[1])


@opaque("(Tensor wide, Tensor narrow, Tensor bounds) -> Tensor", _outer_shape)
def outer_products(wide: Tensor, narrow: Tensor, bounds: Tensor) -> Tensor:
    out = _outer_shape(wide, narrow, bounds)
    if has_fast_path(wide.device, wide.dtype):
        from .triton_experts import outer

        outer(wide, narrow, bounds, out)
        return out
    for expert, rows in _shares(bounds):
        torch.mm(wide[rows].T, narrow[rows], out=out[expert])
    return out


def _frozen_shape(x: Tensor, *arguments: Any) -> Tensor:
    *_, backward, _, columns, widths, _ = arguments
    return x.new_empty(x.shape[0], columns if backward else widths[0])


@opaque(
    "(Tensor x, Tensor bounds, Tensor[] parts, Tensor? u, Tensor? sides, bool backward,"
    f" {STACK_SCHEMA}) -> Tensor",
    _frozen_shape,
)
def frozen_products(
    x: Tensor,
    bounds: Tensor,
    parts: Sequence[Tensor],
    u: Tensor | None,
    sides: Tensor | None,
    backward: bool,
    *make_up: Any,
) -> Tensor:
    """x W^T, or backward x W, plus u sides^T."""
    stack, out = Stack(*make_up), _frozen_shape(x, backward, *make_up)
    is_plain = stack.format_name == "none"
    if not (has_fast_path(x.device, x.dtype) and (is_plain or stack.expands_in_triton(x.device))):
        for expert, rows in _shares(bounds):
            weight = stack.expand([part[expert] for part in parts], x.dtype)
            torch.mm(x[rows], weight if backward else weight.T, out=out[rows])
            if u is not None and sides is not None:
                out[rows].addmm_(u[rows], sides[expert].T)
        return out
    from . import triton_expand, triton_experts

    count, shape = len(parts[0]), (stack.widths[0], stack.columns)
    step = count if is_plain else max(1, EXPANDED_EXPERTS_BYTES // (2 * shape[0] * shape[1]))
    room = parts[0] if is_plain else x.new_empty(min(step, count), *shape)
    for first in range(0, count, step):
        some, weights = slice(first, first + step), room[: count - first]
        if not is_plain:
            triton_expand.expand([part[some] for part in parts], stack.bits, weights, None)
        update = None if u is None or sides is None else (u, sides[some])
        triton_experts.multiply(x, bounds[first:], weights.mT if backward else weights, update, out)
    return out


class ExpertMatmul(torch.autograd.Function):
    """`a` is (experts, rank, in) and `b`, already scaled, (experts, out, rank); or both None."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Any, b: Any, bounds: Tensor, stack: Stack, *parts: Tensor
    ) -> Any:
        u = None if a is None else narrow_products(x, bounds, a)
        ctx.save_for_backward(None if a is None else x, a, b, u, bounds, *parts)
        ctx.stack = stack
        return frozen_products(x, bounds, parts, u, b, False, *stack)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, u, bounds, *parts = ctx.saved_tensors
        grad_u = grad_a = grad_b = None
        if a is not None:
            grad_u, a = narrow_products(grad, bounds, b.mT), a.mT
            grad_a, grad_b = outer_products(x, grad_u, bounds).mT, outer_products(grad, u, bounds)
        grad_x = frozen_products(grad, bounds, parts, grad_u, a, True, *ctx.stack)
        return (grad_x, grad_a, grad_b, *[None for _ in range(2 + len(parts))])
