"""The product of activations with a stack of frozen weights, W, and their LoRA adapters.

The adapters come stacked too: A by rows, and B, already scaled, as a block diagonal. They take one
of two routes, and the same one back:

    folded    y = x (W + B A)^T     the expansion kernel adds B A, so y is written once
    added     y = x W^T + u B^T     u = dropout(x) A^T; added in place, or by the 8-bit kernel

Folding adds in float32 and rounds once. Quantized values do not sit on the 16-bit grid, so the
rounding is the noise that the expansion has anyway, and updates far below it survive on average.
A 16-bit weight does sit on the grid and would swallow them, so it is never folded.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import eight_bit
from .join import join
from .operators import opaque
from .stacks import STACK_SCHEMA, Stack
from .support import has_fast_path

MOST_FUSED_RANK = 64
"""Past this sum of ranks, plain matmuls take an adapter's gradients."""
FEW_TOKENS = 32
"""So few, as in decoding, are multiplied straight from the stored weight."""


class Precision(NamedTuple):
    """How one direction multiplies: exact, or in int8 or fp8 with the weight's `row_scales`."""

    matmul: str = "exact"
    scales: Tensor | None = None


def _frozen_matmul_shape(x: Tensor, *arguments: Any) -> Tensor:
    *_, backward, _, _, _, columns, widths, _ = arguments
    return x.new_empty(x.shape[0], columns if backward else sum(widths))


# Opaque, so that the compiler can neither keep the expanded weight nor share it between the passes.
@opaque(
    "(Tensor x, Tensor[] parts, Tensor? a, Tensor? b, Tensor? u, bool backward, str matmul,"
    f" Tensor? scales, {STACK_SCHEMA}) -> Tensor",
    _frozen_matmul_shape,
)
def frozen_matmul(
    x: Tensor,
    parts: Sequence[Tensor],
    a: Tensor | None,
    b: Tensor | None,
    u: Tensor | None,
    backward: bool,
    matmul: str,
    scales: Tensor | None,
    *make_up: Any,
) -> Tensor:
    """Backward, x is y's gradient and u is u's. With no `a`, the adapter is not folded."""
    stack = Stack(*make_up)
    side = a if backward or b is None else b.T
    update = None if u is None or side is None else (u, side)
    if scales is not None:
        return eight_bit.multiply(x, stack, parts, scales, matmul, backward, update)
    folds = x.dtype != torch.float32 and stack.expands_in_triton(x.device)
    if folds and not backward and len(x) <= FEW_TOKENS:
        y = stack.multiply_few(x, parts)
        return y.addmm_(*update) if update else y
    folded = (a, b) if folds and a is not None and b is not None else None
    # With the summed index contiguous in both operands, a card held back by its power limit
    # multiplies a tenth faster.
    weight = stack.expand(parts, x.dtype, folded, by_columns=backward)
    y = x @ (weight if backward else weight.T)
    return y.addmm_(*update) if update and not folded else y


def _adapter_gradients_shape(grad: Tensor, u: Tensor, b: Tensor) -> Tensor:
    return u.new_zeros(b.shape[0] + u.shape[0], u.shape[1], dtype=torch.float32)


@opaque("(Tensor grad, Tensor u, Tensor b) -> Tensor", _adapter_gradients_shape)
def adapter_gradients(grad: Tensor, u: Tensor, b: Tensor) -> Tensor:
    """B's gradient above u's, in float32."""
    if u.shape[1] > MOST_FUSED_RANK or not has_fast_path(grad.device, grad.dtype):
        return torch.cat([grad.T @ u, grad @ b]).float()
    from .triton_adapter import add_gradients

    add_gradients(grad, u, b, out := _adapter_gradients_shape(grad, u, b))
    return out


@opaque(
    f"(Tensor[] parts, Tensor a, Tensor b, {STACK_SCHEMA}) -> Tensor",
    lambda parts, a, b, *_: b.new_empty(len(b), dtype=torch.float32),
)
def row_norms(parts: Sequence[Tensor], a: Tensor, b: Tensor, *make_up: Any) -> Tensor:
    """Of W + B A, in float32."""
    rows = zip(Stack(*make_up).expand(parts, a.dtype).split(1024), b.split(1024), strict=True)
    return torch.cat(
        [torch.addmm(w.float(), own.float(), a.float()).norm(dim=1) for w, own in rows]
    )


class _LoraMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor | None,
        b: Tensor | None,
        u: Tensor | None,
        stack: Stack,
        matmul: str,
        scales: Tensor | None,
        matmul_back: str,
        scales_back: Tensor | None,
        *parts: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(a, b, u, scales_back, *parts)
        ctx.stack, ctx.matmul = stack, matmul_back
        y: Tensor = frozen_matmul(x, parts, a, b, u, False, matmul, scales, *stack)
        return tuple(y.split(list(stack.widths), dim=1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = join(grads) if len(grads) > 1 else grads[0]
        a, b, u, scales, *parts = ctx.saved_tensors
        grad_b = grad_u = None
        if b is not None:
            both = adapter_gradients(grad, u, b)
            grad_b, grad_u = both[: b.shape[0]].to(b.dtype), both[b.shape[0] :].to(u.dtype)
        grad_x = frozen_matmul(grad, parts, a, b, grad_u, True, ctx.matmul, scales, *ctx.stack)
        return (grad_x, None, grad_b, grad_u, *[None for _ in range(5 + len(parts))])


def lora_matmul(
    x: Tensor,
    stack: Stack,
    parts: Sequence[Tensor],
    lora: tuple[Sequence[Tensor], Tensor] | None,
    dropped: Sequence[Tensor] = (),
    forward: Precision = Precision(),  # noqa: B008
    backward: Precision = Precision(),  # noqa: B008
) -> tuple[Tensor, ...]:
    """x (tokens, in) times each member of the stack.

    `lora` holds each adapter's A, and the block-diagonal B. Under dropout, `dropped` holds each
    adapter's own copy of x, and nothing is folded.
    """
    a = b = u = None
    if lora is not None:
        each_a, b = lora
        if dropped:
            u = torch.cat([own @ a.T for own, a in zip(dropped, each_a, strict=True)], dim=1)
        else:
            stacked = torch.cat(list(each_a))
            # The operator adds the adapter's share of x's gradient itself; u carries only A's.
            u, a = x.detach() @ stacked.T, stacked.detach()
    return tuple(_LoraMatmul.apply(x, a, b, u, stack, *forward, *backward, *parts))
