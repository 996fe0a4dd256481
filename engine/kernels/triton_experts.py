"""The Triton kernels that multiply each expert's tokens by its own matrix, all in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from .support import is_hopper

TILING = (128, 128, 32, 4, 4)
"""The tile's rows, columns and depth, warps and stages. It fits every card."""
HOPPER_TILING = (128, 256, 64, 8, 3)
NARROW_TILING = (64, 16, 128, 4, 3)
"""For products as narrow as an adapter."""
BAND = 8
"""Row tiles that run together, so that they find each other's operands in the L2 cache."""


@triton.jit(do_not_specialize=["num_experts"], do_not_specialize_on_alignment=["bounds"])
def multiply_kernel(  # type: ignore[no-untyped-def]
    x, matrices, strides, u, sides, side_strides, out, bounds, num_experts,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, RANK: tl.constexpr, EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr,
    BAND: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(COLUMNS, TILE_COLUMNS)
    place = tl.program_id(0)
    tile, left = tl.swizzle2d(
        place // across, place % across, tl.num_programs(0) // across, across, BAND
    )
    experts = tl.arange(0, EXPERTS)
    starts = tl.load(bounds + experts, experts < num_experts, 0)
    tiles = tl.cdiv(tl.load(bounds + experts + 1, experts < num_experts, 0) - starts, TILE_ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32)).to(tl.int64)
    if expert >= num_experts:
        return
    top = tl.load(bounds + expert) + (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * TILE_ROWS
    rows = (top + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
    columns = left * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    in_rows, in_columns = rows < tl.load(bounds + expert + 1), columns < COLUMNS

    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    own = matrices + expert * strides[0] + columns * strides[1]
    for start in range(0, DEPTH, TILE_DEPTH):
        total = _add(total, x, rows, in_rows, own, strides[2], in_columns, start, DEPTH, TILE_DEPTH)
    for start in tl.static_range(0, RANK, 16):
        side = sides + expert * side_strides[0] + columns * side_strides[1]
        total = _add(total, u, rows, in_rows, side, side_strides[2], in_columns, start, RANK, 16)
    tl.store(out + rows * COLUMNS + columns, total.to(out.dtype.element_ty), in_rows & in_columns)


@triton.jit
def _add(  # type: ignore[no-untyped-def]
    total, x, rows, in_rows, columns, stride, in_columns, start,
    DEPTH: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    depths = start + tl.arange(0, STEP)
    if DEPTH % STEP:
        in_rows, in_columns = (
            in_rows & (depths < DEPTH)[None, :],
            in_columns & (depths < DEPTH)[:, None],
        )
    left = tl.load(x + rows * DEPTH + depths[None, :], in_rows, 0)
    return tl.dot(left, tl.load(columns + depths[:, None] * stride, in_columns, 0), total)


@triton.jit
def outer_kernel(  # type: ignore[no-untyped-def]
    wide, narrow, out, bounds, COLUMNS: tl.constexpr, RANK: tl.constexpr,
    TILE_COLUMNS: tl.constexpr, TILE_RANKS: tl.constexpr, TILE_ROWS: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[:, None]
    ranks = tl.program_id(1) * TILE_RANKS + tl.arange(0, TILE_RANKS)[None, :]
    expert, total = tl.program_id(2), tl.zeros((TILE_COLUMNS, TILE_RANKS), tl.float32)
    stop = tl.load(bounds + expert + 1)
    for top in range(tl.load(bounds + expert), stop, TILE_ROWS):
        rows = (top + tl.arange(0, TILE_ROWS)).to(tl.int64)
        left = tl.load(
            wide + rows[None, :] * COLUMNS + columns,
            (rows < stop)[None, :] & (columns < COLUMNS),
            0,
        )
        right = tl.load(
            narrow + rows[:, None] * RANK + ranks, (rows < stop)[:, None] & (ranks < RANK), 0
        )
        total = tl.dot(left, right, total)
    cells = (expert * COLUMNS + columns) * RANK + ranks
    tl.store(out + cells, total.to(out.dtype.element_ty), (columns < COLUMNS) & (ranks < RANK))


def multiply(
    x: Tensor, bounds: Tensor, matrices: Tensor, update: tuple[Tensor, Tensor] | None, out: Tensor
) -> None:
    """Write each expert's rows of x @ its matrix.T into `out`, and add the same of `update`."""
    count, columns, depth = matrices.shape
    u, sides = (update[0].contiguous(), update[1]) if update else (x, matrices)
    tiling = NARROW_TILING if columns <= 64 else HOPPER_TILING if is_hopper(x.device) else TILING
    height, width, step, warps, stages = tiling
    multiply_kernel[((len(x) // height + count) * triton.cdiv(columns, width),)](
        x.contiguous(), matrices, matrices.stride(), u, sides, sides.stride(), out, bounds, count,
        columns, depth, u.shape[1] if update else 0, max(128, triton.next_power_of_2(count)),
        height, width, step, BAND, num_warps=warps, num_stages=stages,
    )  # fmt: skip


def outer(wide: Tensor, narrow: Tensor, bounds: Tensor, out: Tensor) -> None:
    """Write each expert's rows of wide.T @ narrow into its matrix of `out`."""
    count, columns, rank = out.shape
    ranks = min(64, max(16, triton.next_power_of_2(rank)))
    outer_kernel[triton.cdiv(columns, 128), triton.cdiv(rank, ranks), count](
        wide.contiguous(), narrow.contiguous(), out, bounds, columns, rank, 128, ranks, 64
    )
