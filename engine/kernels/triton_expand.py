"""The Triton kernels that expand a stored matrix: with an adapter, to 8 bits, or into a product."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .formats import BLOCK, GROUP
from .triton_eight_bit import to_8_bits, turn

TILE_ROWS = 128
NUM_WARPS = 4
SPAN = 512
"""The columns that one program of `multiply_few` sums over."""


@triton.jit
def _word(address):  # type: ignore[no-untyped-def]
    """A gather of 32 bits. A tl.load would shuffle the tile through shared memory to suit it."""
    return tl.inline_asm_elementwise(
        "ld.global.nc.b32 $0, [$1];", "=r,l", [address.to(tl.int64)], tl.uint32, True, 1
    )


@triton.jit
def _grouped_tile(parts, rows, num_rows, columns, BITS: tl.constexpr):  # type: ignore[no-untyped-def]
    first, last = (columns * BITS)[None, :], (columns * BITS + BITS - 1)[None, :]
    shift = (first % 32).to(tl.uint32)
    codes = _word(parts[0] + first // 32 * num_rows + rows) >> shift
    if BITS == 3:  # a code may go on in the next word
        codes |= _word(parts[0] + last // 32 * num_rows + rows) << 1 << (31 - shift)
    pairs = parts[1] + 2 * (tl.load(parts[2] + columns)[None, :] * num_rows + rows)
    dtype: tl.constexpr = parts[1].dtype.element_ty
    if dtype == tl.float32:
        scales, zeros = _word(pairs), _word(pairs + 1)
    else:
        both = _word(pairs)
        scales, zeros = both.to(tl.uint16), (both >> 16).to(tl.uint16)
    # As the last bits of 2^23, a code becomes a float with no conversion.
    units = (codes & ((1 << BITS) - 1) | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23
    return (units - zeros.to(dtype, bitcast=True)) * scales.to(dtype, bitcast=True)


@triton.jit
def stored_tile(  # type: ignore[no-untyped-def]
    parts, rows, num_rows, block,
    BITS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """One block of each of `rows`, in float32. A format is told by its bits, or its parts."""
    inside = rows < num_rows
    if BITS > 0:
        some = tl.minimum(rows, num_rows - 1)[:, None]
        tile = _grouped_tile(parts, some, num_rows, block * BLOCK + tl.arange(0, BLOCK), BITS)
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
        levels = _word(table + tl.interleave(packed >> 4, packed & 15))
        tile = scale[:, None] * levels.to(tl.float32, bitcast=True)
    else:
        cells = rows[:, None] * COLUMNS + block * BLOCK + tl.arange(0, BLOCK)[None, :]
        tile = tl.load(parts[0] + cells, inside[:, None]).to(tl.float32)
        if len(parts) == 2:
            tile *= (tl.load(parts[1] + rows, inside) / 127)[:, None]
    return tile


@triton.jit
def expand_kernel(  # type: ignore[no-untyped-def]
    parts, strides, lora_a, lora_b, out, num_rows,
    BITS: tl.constexpr, COLUMNS: tl.constexpr, RANK: tl.constexpr,
    B_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    inside = rows < num_rows
    if strides is not None:  # of one matrix among several
        matrix, every = tl.program_id(2).to(tl.int64), parts
        parts, out = (), out + matrix * num_rows * COLUMNS
        for index in tl.static_range(len(every)):
            parts += (every[index] + matrix * strides[index],)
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


@triton.jit(do_not_specialize=["num_tokens"])
def multiply_few_kernel(  # type: ignore[no-untyped-def]
    parts, x, sums, num_rows, num_tokens,
    BITS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr, TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    span, tokens = tl.program_id(0), tl.arange(0, TOKENS)[None, :]
    rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    total = tl.zeros((TILE_ROWS, TOKENS), tl.float32)
    for block in range(span * BLOCKS, tl.minimum((span + 1) * BLOCKS, COLUMNS // BLOCK)):
        tile = stored_tile(parts, rows, num_rows, block, BITS, COLUMNS, BLOCK, GROUP)
        columns = block * BLOCK + tl.arange(0, BLOCK)[:, None]
        values = tl.load(x + tokens * COLUMNS + columns, tokens < num_tokens, 0)
        total = tl.dot(tile.to(values.dtype), values, total)
    inside = (rows < num_rows)[:, None] & (tokens < num_tokens)
    tl.store(sums + (span * num_tokens + tokens) * STRIDE + rows[:, None], total, inside)


def expand(
    parts: Sequence[Tensor], bits: int, out: Tensor, lora: tuple[Tensor, Tensor] | None
) -> None:
    """Write the matrix into `out`, whose width divides by `BLOCK`; with `lora`, add B @ A.

    With a first dimension more, the parts and `out` are those of several matrices.
    """
    *count, rows, columns = out.shape
    strides = tuple(part.stride(0) for part in parts) if count else None
    a, b = lora or (out, out)
    expand_kernel[columns // BLOCK, triton.cdiv(rows, TILE_ROWS), *count](
        tuple(parts), strides, a, b, out, rows, bits, columns, len(a) if lora else 0, b.stride(0),
        *out.stride()[-2:], TILE_ROWS, BLOCK, GROUP, num_warps=NUM_WARPS,
    )  # fmt: skip


def multiply_few(x: Tensor, parts: Sequence[Tensor], bits: int, sums: Tensor) -> None:
    """Write x @ the matrix.T over each span of columns into `sums`, (spans, tokens, rows)."""
    spans, tokens, rows = sums.shape
    multiply_few_kernel[spans, triton.cdiv(rows, TILE_ROWS // 2)](
        tuple(parts), x.contiguous(), sums, rows, tokens, bits, x.shape[1], sums.stride(1),
        max(16, triton.next_power_of_2(tokens)), TILE_ROWS // 2, SPAN // BLOCK, BLOCK, GROUP,
        num_warps=NUM_WARPS,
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
