"""The Triton kernels that round activations to 8 bits and multiply them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from .eight_bit import LARGEST, LEAST_SCALE
from .formats import BLOCK
from .support import is_hopper

MOST_BLOCKS = 256
"""The blocks of a row that the rounding kernel holds at once."""
TILING = (128, 128, 128, 4, 3)
"""The matmul's tile (rows, columns, depth), warps and stages. It fits every card."""
HOPPER_TILING = (256, 128, 128, 8, 4)
BAND = 16
"""Row tiles that run together, so that they find each other's operands in the L2 cache."""


@triton.jit
def turn(tile, rotation):  # type: ignore[no-untyped-def]
    """A tile one block wide times the rotation, if there is one, in float32."""
    if rotation is not None:
        side = tl.arange(0, tile.shape[1])
        matrix = tl.load(rotation + side[:, None] * tile.shape[1] + side[None, :])
        tile = tl.dot(tile.to(matrix.dtype), matrix)
    return tile.to(tl.float32)


@triton.jit
def to_8_bits(units, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    """Rounds to the nearest value. Conversion to FP8 does that, and saturates, by itself."""
    if dtype == tl.int8:
        units = libdevice.float2int_rn(tl.clamp(units, -127.0, 127.0))
    return units.to(dtype)


@triton.jit
def _blocks(x, cells, rotation, mean, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    tile = turn(tl.load(x + cells, cells < WIDTH, 0), rotation)
    if mean is not None:
        tile -= tl.load(mean + cells, cells < WIDTH, 0)
    return tile


@triton.jit
def quantize_kernel(  # type: ignore[no-untyped-def]
    x, rotation, mean, out, scales, WIDTH: tl.constexpr, BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr, LARGEST: tl.constexpr, LEAST_SCALE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    x += row * WIDTH
    out += row * WIDTH
    cells = tl.arange(0, BLOCKS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    first = _blocks(x, cells, rotation, mean, WIDTH)
    peak = tl.reduce(tl.abs(first), None, _larger)
    for start in range(BLOCKS * BLOCK, WIDTH, BLOCKS * BLOCK):
        tile = _blocks(x, start + cells, rotation, mean, WIDTH)
        peak = _larger(peak, tl.reduce(tl.abs(tile), None, _larger))
    scale = _larger(peak / LARGEST, LEAST_SCALE)
    tl.store(scales + row, scale)

    tl.store(out + cells, to_8_bits(first * (1 / scale), out.dtype.element_ty), cells < WIDTH)
    for start in range(BLOCKS * BLOCK, WIDTH, BLOCKS * BLOCK):
        units = _blocks(x, start + cells, rotation, mean, WIDTH) * (1 / scale)
        tl.store(out + start + cells, to_8_bits(units, out.dtype.element_ty), start + cells < WIDTH)


@triton.jit
def _larger(a, b):  # type: ignore[no-untyped-def]
    # INT8 has no NaN, so the scale must carry it on: a step that overflowed is then skipped.
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def matmul_kernel(  # type: ignore[no-untyped-def]
    x, x_scales, weight, weight_scales, u, side, shift, out, num_rows,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, RANK: tl.constexpr,
    RANK_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, INTEGER: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr,
    BAND: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(COLUMNS, TILE_COLUMNS)
    band, place = tl.program_id(0) // (BAND * across), tl.program_id(0) % (BAND * across)
    height = tl.minimum(BAND, tl.cdiv(num_rows, TILE_ROWS) - band * BAND)
    top, left = (band * BAND + place % height) * TILE_ROWS, place // height * TILE_COLUMNS
    # Past an edge, loads wrap round; only the store is masked.
    rows = ((top + tl.arange(0, TILE_ROWS)) % num_rows).to(tl.int64)
    columns = (left + tl.arange(0, TILE_COLUMNS)) % COLUMNS

    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.int32 if INTEGER else tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        if TMA:
            a, b = x.load([top, start]), weight.load([left, start])
        else:
            depths = start + tl.arange(0, TILE_DEPTH)[None, :]
            a = tl.load(x + rows[:, None] * DEPTH + depths)
            b = tl.load(weight + columns[:, None] * DEPTH + depths)
        total = tl.dot(a, b.T, total, out_dtype=total.dtype)

    tile = total.to(tl.float32) * tl.load(x_scales + rows)[:, None]
    tile *= tl.load(weight_scales + columns)[None, :]
    if shift is not None:
        tile += tl.load(shift + columns)[None, :]
    for first in tl.static_range(0, RANK, 16):
        ranks = first + tl.arange(0, 16)
        narrow = tl.load(u + rows[:, None] * RANK + ranks[None, :], (ranks < RANK)[None, :], 0)
        cells = ranks[:, None] * RANK_STRIDE + columns[None, :] * COLUMN_STRIDE
        tile = tl.dot(narrow, tl.load(side + cells, (ranks < RANK)[:, None], 0), tile)

    rows, columns = top + tl.arange(0, TILE_ROWS).to(tl.int64), left + tl.arange(0, TILE_COLUMNS)
    inside = (rows < num_rows)[:, None] & (columns < COLUMNS)[None, :]
    tl.store(
        out + rows[:, None] * COLUMNS + columns[None, :], tile.to(out.dtype.element_ty), inside
    )


def quantize(
    x: Tensor, dtype: torch.dtype, rotation: Tensor | None, mean: Tensor | None
) -> tuple[Tensor, Tensor]:
    """x, turned or less its mean, in `dtype`; and each row's scale."""
    x = x.contiguous()
    rows, width = x.shape
    out, scales = torch.empty_like(x, dtype=dtype), x.new_empty(rows, dtype=torch.float32)
    blocks = min(MOST_BLOCKS, max(16, triton.next_power_of_2(width // BLOCK)))
    quantize_kernel[(rows,)](
        x, rotation, mean, out, scales, width, blocks, BLOCK, LARGEST[dtype], LEAST_SCALE,
        num_warps=max(4, blocks // 32),
    )  # fmt: skip
    return out, scales


def matmul(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    update: tuple[Tensor, Tensor] | None,
    shift: Tensor | None,
    out: Tensor,
) -> None:
    """Write the scaled x @ weight.T into `out`, plus `shift` and the product of `update`'s two."""
    (rows, depth), columns = x.shape, len(weight)
    u, side = (update[0].contiguous(), update[1]) if update else (out, out)
    tma = is_hopper(x.device)
    height, width, step, warps, stages = HOPPER_TILING if tma and rows >= 2048 else TILING
    step = BLOCK if depth % step else step
    a = TensorDescriptor.from_tensor(x, [height, step]) if tma else x
    b = TensorDescriptor.from_tensor(weight, [width, step]) if tma else weight
    matmul_kernel[(triton.cdiv(rows, height) * triton.cdiv(columns, width),)](
        a, x_scales, b, weight_scales, u, side, shift, out, rows,
        columns, depth, len(side) if update else 0, *side.stride(), x.dtype == torch.int8,
        height, width, step, BAND, tma, num_warps=warps, num_stages=stages,
    )  # fmt: skip
