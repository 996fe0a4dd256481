"""The Triton kernel that takes both of an adapter's gradients from one read of the output's."""

import triton
import triton.language as tl
from torch import Tensor

TILING = (64, 256, 4, 3)
"""The tile's rows and columns, warps and stages."""
NUM_PROGRAMS = 256
"""Enough to fill a card. More would add to the atomic sums."""


@triton.jit(do_not_specialize=["num_rows", "span"])
def gradients_kernel(  # type: ignore[no-untyped-def]
    grad, u, b, out, num_rows, span, COLUMNS: tl.constexpr, RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    ranks = tl.arange(0, PADDED_RANK)[None, :]
    b_cells, b_mask = columns[:, None] * RANK + ranks, (columns[:, None] < COLUMNS) & (ranks < RANK)
    own_b = tl.load(b + b_cells, b_mask, 0)
    grad_b = tl.zeros((TILE_COLUMNS, PADDED_RANK), tl.float32)
    first = tl.program_id(1) * span
    for top in range(first, tl.minimum(first + span, num_rows), TILE_ROWS):
        rows = top + tl.arange(0, TILE_ROWS)[:, None].to(tl.int64)
        inside = (rows < num_rows) & (columns[None, :] < COLUMNS)
        tile = tl.load(grad + rows * COLUMNS + columns[None, :], inside, 0)
        u_cells, u_mask = rows * RANK + ranks, (rows < num_rows) & (ranks < RANK)
        grad_b = tl.dot(tile.T, tl.load(u + u_cells, u_mask, 0), grad_b)
        tl.atomic_add(out + COLUMNS * RANK + u_cells, tl.dot(tile, own_b), u_mask, "relaxed")
    tl.atomic_add(out + b_cells, grad_b, b_mask, "relaxed")


def add_gradients(grad: Tensor, u: Tensor, b: Tensor, out: Tensor) -> None:
    """Add grad.T @ u to the first rows of `out`, and grad @ b to the others."""
    (rows, columns), rank = grad.shape, u.shape[1]
    height, width, warps, stages = TILING
    across = triton.cdiv(columns, width)
    span = height * triton.cdiv(rows * across, height * NUM_PROGRAMS)
    gradients_kernel[across, triton.cdiv(rows, span)](
        grad.contiguous(), u.contiguous(), b.contiguous(), out, rows, span,
        columns, rank, max(16, triton.next_power_of_2(rank)), height, width,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
