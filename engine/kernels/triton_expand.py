"""The Triton kernel that expands a quantized matrix, and adds an adapter to it on the way."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .formats import BLOCK, GROUP

TILE_ROWS = 128
NUM_WARPS = 4


@triton.jit
def expand_kernel(  # type: ignore[no-untyped-def]
    values, scales, group_scales, table, lora_a, lora_b, out, num_rows,
    COLUMNS: tl.constexpr, FOUR_BIT: tl.constexpr, GROUP: tl.constexpr,
    RANK: tl.constexpr, B_STRIDE: tl.constexpr, TILE_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # A tile is one block wide, so each of its rows has one scale.
    block = tl.program_id(0)
    rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    inside = rows < num_rows
    cells = rows[:, None] * COLUMNS + columns[None, :]

    if FOUR_BIT:
        index = rows * (COLUMNS // BLOCK) + block
        level = tl.load(table + tl.load(scales + index, inside, 0).to(tl.int32))
        scale = level * tl.load(group_scales + index // GROUP, inside) + tl.load(table + 272)
        pairs = index[:, None] * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
        packed = tl.load(values + pairs, inside[:, None], 0).to(tl.int32)
        levels = (table + 256 + tl.interleave(packed >> 4, packed & 15)).to(tl.int64)
        # A plain tl.load would shuffle the tile through shared memory to suit this gather.
        tile = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [levels], tl.float32, True, 1
        )
    else:
        scale = tl.load(scales + rows, inside) / 127
        tile = tl.load(values + cells, inside[:, None]).to(tl.float32)
    tile *= scale[:, None]

    for first in tl.static_range(0, RANK, 16):
        ranks = first + tl.arange(0, 16)
        b_mask = inside[:, None] & (ranks < RANK)[None, :]
        b = tl.load(lora_b + rows[:, None] * B_STRIDE + ranks[None, :], b_mask, 0)
        a = tl.load(
            lora_a + ranks[:, None] * COLUMNS + columns[None, :], (ranks < RANK)[:, None], 0
        )
        tile = tl.dot(b, a, tile)
    tl.store(out + cells, tile.to(out.dtype.element_ty), inside[:, None])


def expand(
    format_name: str, parts: Sequence[Tensor], out: Tensor, lora: tuple[Tensor, Tensor] | None
) -> None:
    """Write the matrix into `out`, whose width divides by `BLOCK`; with `lora`, add B @ A."""
    rows, columns = out.shape
    four_bit = format_name != "int8"
    a, b = lora or (out, out)
    expand_kernel[columns // BLOCK, triton.cdiv(rows, TILE_ROWS)](
        *(parts if four_bit else (*parts, out, out)), a, b, out, rows,
        columns, four_bit, GROUP, len(a) if lora else 0, b.stride(0), TILE_ROWS, BLOCK,
        num_warps=NUM_WARPS,
    )  # fmt: skip
