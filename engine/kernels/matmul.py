"""The product of activations with frozen weights and their LoRA adapters.

Several weights that read one input are multiplied as one matrix W, stacked by rows. Their adapters
come stacked too: A by rows, and B, already scaled, as a block diagonal. The adapter takes one of
two routes:

    folded    y = x (W + B A)^T     the expansion kernel adds B A, so y is written once
    added     y = x W^T + u B^T     u = dropout(x) A^T, added in place by a second matmul

Folding adds in float32 and rounds once. Quantized values do not sit on the 16-bit grid, so the
rounding is the noise that the expansion has anyway, and updates far below it survive on average.
A 16-bit weight does sit on the grid and would swallow them, so it is never folded.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .formats import BLOCK, FORMATS
from .join import join
from .support import has_fast_path, has_kernels


class Stack(NamedTuple):
    """The make-up of W: its format, and each member's output width and adapter rank."""

    format_name: str
    widths: tuple[int, ...]
    ranks: tuple[int, ...]


def _expands_in_triton(format_name: str, columns: int, device: torch.device) -> bool:
    return format_name != "none" and columns % BLOCK == 0 and has_kernels(device)


def can_fold(format_name: str, columns: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether an adapter without dropout may take the folded route."""
    return _expands_in_triton(format_name, columns, device) and has_fast_path(device, dtype)


def expand(
    stack: Stack,
    parts: Sequence[Tensor],
    columns: int,
    dtype: torch.dtype,
    lora: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """W in `dtype`, or W + B A for `lora` = (A, B)."""
    if stack.format_name == "none":
        return parts[0]  # stacked once, when loaded
    weight_format, device = FORMATS[stack.format_name], parts[0].device
    weight = torch.empty(sum(stack.widths), columns, dtype=dtype, device=device)
    first_row = first_rank = 0
    for member, (width, rank) in enumerate(zip(stack.widths, stack.ranks, strict=True)):
        own = parts[member * weight_format.num_parts : (member + 1) * weight_format.num_parts]
        rows, ranks = slice(first_row, first_row + width), slice(first_rank, first_rank + rank)
        if _expands_in_triton(stack.format_name, columns, device):
            from . import triton_expand

            update = (lora[0][ranks], lora[1][rows, ranks]) if lora and rank else None
            triton_expand.expand(stack.format_name, own, weight[rows], update)
        else:
            weight_format.expand(own, weight[rows])
        first_row, first_rank = rows.stop, ranks.stop
    return weight


def _frozen_matmul(
    x: Tensor,
    parts: Sequence[Tensor],
    a: Tensor | None,
    b: Tensor | None,
    u: Tensor | None,
    format_name: str,
    widths: Sequence[int],
    ranks: Sequence[int],
    columns: int,
    backward: bool,
) -> Tensor:
    stack = Stack(format_name, tuple(widths), tuple(ranks))
    lora = (a, b) if a is not None and b is not None else None
    weight = expand(stack, parts, columns, x.dtype, lora)
    y = x @ (weight if backward else weight.T)
    return y.addmm_(u, b.T) if u is not None and b is not None else y


def _frozen_matmul_shape(x: Tensor, *arguments: Any) -> Tensor:
    *_, widths, _, columns, backward = arguments
    return x.new_empty(x.shape[0], columns if backward else sum(widths))


# One opaque operator, so that the compiler can neither keep the expanded weight nor share it
# between the forward and the backward pass.
torch.library.define(
    "stagetune::frozen_matmul",
    "(Tensor x, Tensor[] parts, Tensor? a, Tensor? b, Tensor? u, str format_name, int[] widths,"
    " int[] ranks, int columns, bool backward) -> Tensor",
)
torch.library.impl("stagetune::frozen_matmul", ("cpu", "cuda"), _frozen_matmul)
torch.library.register_fake("stagetune::frozen_matmul", _frozen_matmul_shape)
frozen_matmul = torch.ops.stagetune.frozen_matmul.default


class _LoraMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor | None,
        b: Tensor | None,
        u: Tensor | None,
        stack: Stack,
        *parts: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(a, b, u, *parts)
        ctx.stack, ctx.columns = stack, x.shape[1]
        added = u if a is None else None
        y: Tensor = frozen_matmul(x, parts, a, b, added, *stack, x.shape[1], False)
        return tuple(y.split(list(stack.widths), dim=1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = join(grads) if len(grads) > 1 else grads[0]
        a, b, u, *parts = ctx.saved_tensors
        grad_x = frozen_matmul(grad, parts, a, b, None, *ctx.stack, ctx.columns, True)
        grad_b, grad_u = (None, None) if b is None else (grad.T @ u, grad @ b)
        return (grad_x, None, grad_b, grad_u, None, *[None for _ in parts])


def lora_matmul(
    x: Tensor,
    stack: Stack,
    parts: Sequence[Tensor],
    lora: tuple[Sequence[Tensor], Tensor] | None,
    fold: bool,
    dropped: Sequence[Tensor] = (),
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
            # When folded, W + B A carries the adapter's share of x's gradient, and u only A's.
            u = (x.detach() if fold else x) @ stacked.T
            a = stacked.detach() if fold else None
    return tuple(_LoraMatmul.apply(x, a, b, u, stack, *parts))
