"""The Triton kernel that turns logits into their loss and gradient, in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 8192
NUM_WARPS = 16


@triton.jit
def _shaped(raw, SCALE: tl.constexpr, CAP: tl.constexpr):  # type: ignore[no-untyped-def]
    logits = raw.to(tl.float32) * SCALE
    if CAP > 0:
        logits = CAP * (2 * tl.sigmoid(logits * (2 / CAP)) - 1)  # tanh
    return logits


@triton.jit
def cross_entropy_kernel(  # type: ignore[no-untyped-def]
    raw, targets, losses, factor,
    SCALE: tl.constexpr, CAP: tl.constexpr, VOCABULARY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    raw += row.to(tl.int64) * VOCABULARY
    target = tl.load(targets + row)
    chosen = _shaped(tl.load(raw + target), SCALE, CAP)

    peak = float("-inf")
    total = 0.0
    for start in range(0, VOCABULARY, TILE):
        ids = start + tl.arange(0, TILE)
        tile = _shaped(tl.load(raw + ids, ids < VOCABULARY, 0), SCALE, CAP)
        tile = tl.where(ids < VOCABULARY, tile, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(tile))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(tile - new_peak))
        peak = new_peak
    log_total = peak + tl.log(total)
    tl.store(losses + row, log_total - chosen)

    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
    for start in range(0, VOCABULARY, TILE):
        ids = start + tl.arange(0, TILE)
        tile = _shaped(tl.load(raw + ids, ids < VOCABULARY), SCALE, CAP)
        grad = (tl.exp(tile - log_total) - (ids == target).to(tl.float32)) * (factor * SCALE)
        if CAP > 0:
            grad *= 1 - tile * tile / (CAP * CAP)
        tl.store(raw + ids, grad.to(raw.dtype.element_ty), ids < VOCABULARY)


def cross_entropy_(raw: Tensor, targets: Tensor, scale: float, cap: float, factor: float) -> Tensor:
    """Each row's loss. `raw` becomes the loss's gradient, times `factor`."""
    rows, vocabulary = raw.shape
    losses = raw.new_empty(rows, dtype=torch.float32)
    cross_entropy_kernel[(rows,)](
        raw, targets, losses, factor, scale, cap, vocabulary, TILE, num_warps=NUM_WARPS
    )
    return losses
