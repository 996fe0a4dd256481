"""The Triton kernels that expand a stored matrix: with an adapter added, or into 8 bits."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .formats import BLOCK, GROUP
from .triton_eight_bit import to_8_bits, turn

TILE_ROWS = 128
NUM_WARPS = 4


@triton.jit
def stored_tile(  # type: ignore[no-untyped-def]
    parts, rows, num_rows, block,
    BITS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """One block of each of `rows`, in float32. A format is told by its bits, or its parts."""
    inside = rows < num_rows
    if BITS > 0:
        columns = block * BLOCK + tl.arange(0, BLOCK)
        shift = (columns * BITS % 32)[None, :]
        words = parts[0] + rows[:, None] * (COLUMNS * BITS // 32) + (columns * BITS // 32)[None, :]
        codes = tl.load(words, inside[:, None], 0).to(tl.uint32, bitcast=True)
        codes >>= shift.to(tl.uint32)
        if BITS == 3:  # a code may go on in the next word
            rest = tl.load(words + 1, inside[:, None] & (shift > 29), 0).to(tl.uint32, bitcast=True)
            codes |= rest << ((32 - shift) % 32).to(tl.uint32)
        cells = tl.load(parts[3] + columns)[None, :] * num_rows + rows[:, None]
        zeros = tl.load(parts[2] + cells, inside[:, None], 0).to(tl.float32)
        units = (codes & ((1 << BITS) - 1)).to(tl.float32) - zeros
        tile = units * tl.load(parts[1] + cells, inside[:, None], 0).to(tl.float32)
    elif len(parts) >= 3:
        values, table = parts[0], parts[len(parts) - 1]
        index = rows * (COLUMNS // BLOCK) + block
        scale = tl.load(parts[1] + index, inside, 0)
        if len(parts) == 4:
            level = tl.load(table + scale.to(tl.int32))
            scale = level * tl.load(parts[2] + index // GROUP, inside) + tl.load(table + 272)
            table += 256
        pairs = index[:, None] * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
        packed = tl.load(values + pairs, inside[:, None], 0).to(tl.int32)
        levels = (table + tl.interleave(packed >> 4, packed & 15)).to(tl.int64)
        # A plain tl.load would shuffle the tile through shared memory to suit this gather.
        tile = scale[:, None] * tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [levels], tl.float32, True, 1
        )
    else:
        cells = rows[:, None] * COLUMNS + block * BLOCK + tl.arange(0, BLOCK)[None, :]
        tile = tl.load(parts[0] + cells, inside[:, None]).to(tl.float32)
        if len(parts) == 2:
            tile *= (tl.load(parts[1] + rows, inside) / 127)[:, None]
    return tile


@triton.jit
def expand_kernel(  # type: ignore[no-untyped-def]
    parts, lora_a, lora_b, out, num_rows,
    BITS: tl.constexpr, COLUMNS: tl.constexpr, RANK: tl.constexpr,
    B_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    inside = rows < num_rows
    tile = stored_tile(parts, rows, num_rows, block, BITS, COLUMNS, BLOCK, GROUP)
    for first in tl.static_range(0, RANK, 16):
        ranks = first + tl.arange(0, 16)
        b_mask = inside[:, None] & (ranks < RANK)[None, :]
        b = tl.load(lora_b + rows[:, None] * B_STRIDE + ranks[None, :], b_mask, 0)
        a = tl.load(
            lora_a + ranks[:, None] * COLUMNS + columns[None, :], (ranks < RANK)[:, None], 0
        )
        tile = tl.dot(b, a, tile)
    cells = rows[:, None] * ROW_STRIDE + columns[None, :] * COLUMN_STRIDE
    tl.store(out + cells, tile.to(out.dtype.element_ty), inside[:, None])


@triton.jit
def expand_to_8_bits_kernel(  # type: ignore[no-untyped-def]
    parts, scales, rotation, mean, shift, out,
    BITS: tl.constexpr, COLUMNS: tl.constexpr, OUT_STRIDE: tl.constexpr,
    TRANSPOSE: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    rows = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    tile = stored_tile(parts, rows, tl.num_programs(1) * BLOCK, block, BITS, COLUMNS, BLOCK, GROUP)
    if mean is not None:
        tl.atomic_add(
            shift + rows, tl.sum(tile * tl.load(mean + columns)[None, :], 1), sem="relaxed"
        )
    if TRANSPOSE:
        tile, rows, columns = tile.T, columns, rows
    units = turn(tile, rotation) * (1 / tl.load(scales + rows))[:, None]
    cells = rows[:, None] * OUT_STRIDE + columns[None, :]
    tl.store(out + cells, to_8_bits(units, out.dtype.element_ty))


def expand(
    parts: Sequence[Tensor], bits: int, out: Tensor, lora: tuple[Tensor, Tensor] | None
) -> None:
    """Write the matrix into `out`, whose width divides by `BLOCK`; with `lora`, add B @ A."""
    rows, columns = out.shape
    a, b = lora or (out, out)
    expand_kernel[columns // BLOCK, triton.cdiv(rows, TILE_ROWS)](
        tuple(parts), a, b, out, rows, bits, columns, len(a) if lora else 0, b.stride(0),
        *out.stride(), TILE_ROWS, BLOCK, GROUP, num_warps=NUM_WARPS,
    )  # fmt: skip


def expand_to_8_bits(
    parts: Sequence[Tensor],
    bits: int,
    out: Tensor,
    scales: Tensor,
    rotation: Tensor | None,
    transpose: bool,
    centre: tuple[Tensor, Tensor] | None,
) -> None:
    """Write the matrix or its transpose into `out`, in units of the scale of each row of `out`.

    With `centre`, the unrounded matrix times its first vector is added to its second.
    """
    rows, columns = out.shape[::-1] if transpose else out.shape
    expand_to_8_bits_kernel[columns // BLOCK, rows // BLOCK](
        tuple(parts), scales, rotation, *(centre or (None, None)), out,
        bits, columns, out.stride(0), transpose, BLOCK, GROUP, num_warps=NUM_WARPS,
    )  # fmt: skip
