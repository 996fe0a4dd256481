"""The frozen output head and its cross-entropy, a chunk of tokens at a time.

A chunk's logits are overwritten by their own gradient, which is multiplied back at once. Whole
logits never exist, and the backward pass only scales what the forward pass left.
"""

from typing import Any

import torch
from torch import Tensor

from ..config import HEAD_CHUNK_TOKENS
from .support import has_kernels

GRADIENT_SCALE = 1024.0
"""Keeps small probabilities out of float16's subnormals. A power of two, so it rounds nothing."""


def plain_cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss. `logits` becomes the loss's gradient, times `GRADIENT_SCALE`."""
    rows = torch.arange(len(targets), device=targets.device)
    work = logits.float()
    work -= work.amax(dim=1, keepdim=True)
    chosen = work[rows, targets]
    total = work.exp_().sum(dim=1)
    work *= (GRADIENT_SCALE / total)[:, None]
    work[rows, targets] -= GRADIENT_SCALE
    logits.copy_(work)
    return total.log() - chosen


def _cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    if not has_kernels(logits.device):
        return plain_cross_entropy_(logits, targets)
    from .triton_loss import cross_entropy_

    return cross_entropy_(logits, targets, GRADIENT_SCALE)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        grad = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        buffer = hidden.new_empty(min(HEAD_CHUNK_TOKENS, len(hidden)), len(weight))
        losses = []
        for start in range(0, len(hidden), HEAD_CHUNK_TOKENS):
            chunk = slice(start, start + HEAD_CHUNK_TOKENS)
            logits = torch.mm(hidden[chunk], weight.T, out=buffer[: len(hidden) - start])
            losses.append(_cross_entropy_(logits, targets[chunk]))
            if grad is not None:
                torch.mm(logits, weight, out=grad[chunk])
        ctx.save_for_backward(grad)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None, None]:
        (grad,) = ctx.saved_tensors
        # In float32: a factor rounded to 16 bits would skew every gradient the same way.
        return grad.float().mul_(grad_loss / GRADIENT_SCALE).to(grad.dtype), None, None


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The summed float32 cross-entropy of `hidden @ weight.T` against `targets`."""
    loss: Tensor = _HeadLoss.apply(hidden, weight, targets)
    return loss
