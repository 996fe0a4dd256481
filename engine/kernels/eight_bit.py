"""Frozen matmuls in INT8 or FP8. The stored weight is untouched, and is rounded as it expands.

Both operands get a scale for each row, a row being what the product sums over. For INT8, both are
first turned by a Hadamard matrix, a block at a time. That leaves their product as it is, and
spreads an outlier, which would otherwise set the scale for its whole row, over its block.

FP8 rounds each value by a share of itself, which no rotation changes. Much of an activation is
common to all tokens, however, so forward that mean is taken out and multiplied exactly.
"""

from collections.abc import Sequence
from functools import cache, reduce

import torch
from torch import Tensor

from .formats import BLOCK
from .stacks import Stack
from .support import has_fast_path

DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
LEAST_SCALE = 1e-30
"""Lets a row of zeros through."""


def suits(stack: Stack) -> bool:
    """Whether W is whole blocks both ways. One that is not is multiplied exactly."""
    return all(size % BLOCK == 0 for size in (stack.columns, *stack.widths))


@cache
def hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Orthogonal, and exact in every float type."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return (reduce(torch.kron, [pair] * (BLOCK.bit_length() - 1)) / BLOCK**0.5).to(device, dtype)


def row_scales(matrix: Tensor, matmul: str) -> Tensor:
    """The float32 scale of each row. Slices keep the temporaries small."""
    peaks = [_turned(rows, matmul).abs().amax(dim=1) for rows in matrix.split(512)]
    return (torch.cat(peaks) / LARGEST[DTYPES[matmul]]).clamp_min(LEAST_SCALE)


def multiply(
    x: Tensor,
    stack: Stack,
    parts: Sequence[Tensor],
    scales: Tensor,
    matmul: str,
    backward: bool,
    update: tuple[Tensor, Tensor] | None,
) -> Tensor:
    """x W^T, or backward x W, plus the 16-bit product of `update`'s two matrices.

    `scales` holds the `row_scales` of W, or backward of its transpose.
    """
    if not has_fast_path(x.device, x.dtype):
        return plain_multiply(x, stack, parts, scales, matmul, backward, update)
    from . import triton_eight_bit, triton_expand

    rotation = hadamard(x.device, x.dtype) if matmul == "int8" else None
    weight = x.new_empty(len(scales), x.shape[1], dtype=DTYPES[matmul])
    mean = _mean(x, matmul, backward)
    shift = None if mean is None else torch.zeros_like(scales)
    for own, rows, _ in stack.members(parts):
        out, own_scales = (weight[:, rows], scales) if backward else (weight[rows], scales[rows])
        centre = None if mean is None or shift is None else (mean, shift[rows])
        triton_expand.expand_to_8_bits(own, stack.bits, out, own_scales, rotation, backward, centre)
    rounded, x_scales = triton_eight_bit.quantize(x, weight.dtype, rotation, mean)
    y = x.new_empty(len(x), len(scales))
    triton_eight_bit.matmul(rounded, x_scales, weight, scales, update, shift, y)
    return y


def plain_multiply(
    x: Tensor,
    stack: Stack,
    parts: Sequence[Tensor],
    scales: Tensor,
    matmul: str,
    backward: bool,
    update: tuple[Tensor, Tensor] | None,
) -> Tensor:
    """The same rounding, emulated in float32."""
    weight = stack.expand(parts, torch.float32).float()
    mean = _mean(x, matmul, backward)
    rest = x if mean is None else x - mean
    rounded = _rounded(weight.T if backward else weight, scales, matmul)
    y = _rounded(rest, row_scales(rest, matmul), matmul) @ rounded.T
    if mean is not None:
        y += weight @ mean
    return (y.addmm_(update[0].float(), update[1].float()) if update else y).to(x.dtype)


def _mean(x: Tensor, matmul: str, backward: bool) -> Tensor | None:
    """In float32. A sample of the tokens is enough, since any vector leaves the product exact."""
    if matmul != "fp8" or backward:
        return None
    return x[:: 1 + len(x) // 256].mean(dim=0, dtype=torch.float32).nan_to_num_(0, 0, 0)


def _turned(matrix: Tensor, matmul: str) -> Tensor:
    if matmul != "int8":
        return matrix.float()
    blocks = matrix.float().reshape(-1, BLOCK)
    return (blocks @ hadamard(matrix.device, torch.float32)).view(matrix.shape)


def _rounded(matrix: Tensor, scales: Tensor, matmul: str) -> Tensor:
    dtype = DTYPES[matmul]
    units = (_turned(matrix, matmul) / scales[:, None]).clamp_(-LARGEST[dtype], LARGEST[dtype])
    return (units.round_() if matmul == "int8" else units.to(dtype).float()).mul_(scales[:, None])
