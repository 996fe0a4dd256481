"""The frozen output head and its cross-entropy, a chunk of tokens at a time.

A chunk's logits are overwritten by their own gradient, which is multiplied back at once. Whole
logits never exist, and the backward pass only scales what the forward pass left.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config import HEAD_CHUNK_TOKENS, HEAD_SLICE_ROWS
from .support import has_kernels

GRADIENT_SCALE = 1024.0
"""Keeps small probabilities out of float16's subnormals. A power of two, so it rounds nothing."""


class Projection(NamedTuple):
    """logits = cap x tanh(scale x (hidden weight^T + bias) / cap), or with no cap if that is 0."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float = 0.0
    on_host: bool = False
    room: Tensor | None = None
    """For a chunk of logits, if it is not to be allocated for each row."""

    def new_room(self, tokens: int) -> Tensor:
        return self.weight.new_empty(min(HEAD_CHUNK_TOKENS, tokens), len(self.weight))

    def logits(self, hidden: Tensor) -> Tensor:
        """In float32."""
        raw = self.raw(hidden, hidden.new_empty(len(hidden), len(self.weight)))
        return shaped(raw.float(), self.scale, self.cap)

    def raw(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Before the scale and the cap."""
        for ids, rows in self._slices():
            torch.mm(hidden, rows.T, out=out[:, ids])
        return out if self.bias is None else out.add_(self.bias)

    def back(self, grad: Tensor, out: Tensor) -> None:
        """From the gradient of `raw`'s result to that of its input."""
        if self.on_host:
            out.copy_(sum((grad[:, ids] @ rows).float() for ids, rows in self._slices()))  # type: ignore[arg-type]
        else:
            torch.mm(grad, self.weight, out=out)

    def _slices(self) -> Iterator[tuple[slice, Tensor]]:
        """A matmul reads its operands many times, so rows in host memory are copied over first."""
        if not self.on_host:
            yield slice(None), self.weight
        for start in range(0, len(self.weight) * self.on_host, HEAD_SLICE_ROWS):
            ids = slice(start, start + HEAD_SLICE_ROWS)
            yield ids, self.weight[ids].clone()


def shaped(raw: Tensor, scale: float, cap: float) -> Tensor:
    scaled = raw if scale == 1 else raw * scale
    return cap * torch.tanh(scaled / cap) if cap else scaled


def plain_cross_entropy_(raw: Tensor, targets: Tensor, scale: float, cap: float) -> Tensor:
    """Each row's loss. `raw` becomes the loss's gradient, times `GRADIENT_SCALE`."""
    rows = torch.arange(len(targets), device=targets.device)
    work = shaped(raw.float(), scale, cap)
    slope = (work / cap).square_().neg_().add_(1) if cap else None
    work -= work.amax(dim=1, keepdim=True)
    chosen = work[rows, targets]
    total = work.exp_().sum(dim=1)
    work *= (GRADIENT_SCALE * scale / total)[:, None]
    work[rows, targets] -= GRADIENT_SCALE * scale
    raw.copy_(work if slope is None else work.mul_(slope))
    return total.log() - chosen


def _cross_entropy_(raw: Tensor, targets: Tensor, scale: float, cap: float) -> Tensor:
    if not has_kernels(raw.device):
        return plain_cross_entropy_(raw, targets, scale, cap)
    from .triton_loss import cross_entropy_

    return cross_entropy_(raw, targets, scale, cap, GRADIENT_SCALE)


class _HeadLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Projection, targets: Tensor) -> Tensor:
        grad = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        buffer = head.new_room(len(hidden)) if head.room is None else head.room
        losses = []
        for start in range(0, len(hidden), len(buffer)):
            chunk = slice(start, start + len(buffer))
            raw = head.raw(hidden[chunk], buffer[: len(hidden) - start])
            losses.append(_cross_entropy_(raw, targets[chunk], head.scale, head.cap))
            if grad is not None:
                head.back(raw, grad[chunk])
        ctx.save_for_backward(grad)
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor, None, None]:
        (grad,) = ctx.saved_tensors
        # In float32: a factor rounded to 16 bits would skew every gradient the same way.
        return grad.mul_(grad_losses[:, None] / GRADIENT_SCALE), None, None


def head_losses(hidden: Tensor, head: Projection, targets: Tensor) -> Tensor:
    """Each token's float32 cross-entropy against its target."""
    losses: Tensor = _HeadLosses.apply(hidden, head, targets)
    return losses
