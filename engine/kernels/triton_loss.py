"""The Triton kernel that turns logits into their loss and gradient, in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 8192
NUM_WARPS = 16


@triton.jit
def cross_entropy_kernel(  # type: ignore[no-untyped-def]
    logits, targets, losses, scale, VOCABULARY: tl.constexpr, TILE: tl.constexpr
):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCABULARY
    target = tl.load(targets + row)
    chosen = tl.load(logits + target).to(tl.float32)

    peak = float("-inf")
    total = 0.0
    for start in range(0, VOCABULARY, TILE):
        ids = start + tl.arange(0, TILE)
        tile = tl.load(logits + ids, ids < VOCABULARY, float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(tile))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(tile - new_peak))
        peak = new_peak
    log_total = peak + tl.log(total)
    tl.store(losses + row, log_total - chosen)

    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
    for start in range(0, VOCABULARY, TILE):
        ids = start + tl.arange(0, TILE)
        tile = tl.load(logits + ids, ids < VOCABULARY).to(tl.float32)
        grad = (tl.exp(tile - log_total) - (ids == target).to(tl.float32)) * scale
        tl.store(logits + ids, grad.to(logits.dtype.element_ty), ids < VOCABULARY)


def cross_entropy_(logits: Tensor, targets: Tensor, scale: float) -> Tensor:
    """Each row's loss. `logits` becomes the loss's gradient, times `scale`."""
    rows, vocabulary = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    cross_entropy_kernel[(rows,)](
        logits, targets, losses, scale, vocabulary, TILE, num_warps=NUM_WARPS
    )
    return losses
