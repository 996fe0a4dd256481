"""How frozen weights are stored. A stored weight is a format's name and a list of tensors."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor

# On some CPUs, importing bitsandbytes downloads and runs an inference kernel from the Hub through
# the `kernels` package. Nothing here uses it, so the package is hidden for the import.
_hub_kernels = sys.modules.get("kernels")
sys.modules["kernels"] = None  # type: ignore[assignment]
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
try:
    from bitsandbytes import functional as bnb
finally:
    del sys.modules["kernels"]
    if _hub_kernels is not None:
        sys.modules["kernels"] = _hub_kernels

BLOCK = 64
"""4-bit values that share a scale."""
GROUP = 256
"""Scales that share a second-level scale."""


class Format(ABC):
    """A way to store an (out, in) matrix."""

    num_parts: int

    @abstractmethod
    def quantize(self, weight: Tensor) -> list[Tensor]:
        """The tensors that stand for `weight`."""

    @abstractmethod
    def expand(self, parts: Sequence[Tensor], out: Tensor) -> None:
        """Write the matrix into `out`, without Triton."""

    @abstractmethod
    def stored_bytes(self, rows: int, columns: int, dtype: torch.dtype) -> int:
        """The size of what `quantize` returns."""


class FourBit(Format):
    """bitsandbytes' NF4 or FP4 with double quantization.

    The parts are the packed codes, an 8-bit scale per block, a float scale per group, and a table
    that holds the 256 scale levels, then the 16 value levels, then the scales' offset.
    """

    num_parts = 4

    def __init__(self, name: str) -> None:
        self.name = name

    def quantize(self, weight: Tensor) -> list[Tensor]:
        packed, state = bnb.quantize_4bit(
            weight, blocksize=BLOCK, compress_statistics=True, quant_type=self.name
        )
        table = torch.cat([state.state2.code, state.code, state.offset.reshape(1)])
        return [packed, state.absmax, state.state2.absmax, table]

    def expand(self, parts: Sequence[Tensor], out: Tensor) -> None:
        packed, scales, group_scales, table = parts
        ops = torch.ops.bitsandbytes
        absmax = ops.dequantize_blockwise(scales, group_scales, table[:256], GROUP, torch.float32)
        out.copy_(
            ops.dequantize_4bit(packed, absmax + table[-1], BLOCK, self.name, out.shape, out.dtype)
        )

    def stored_bytes(self, rows: int, columns: int, dtype: torch.dtype) -> int:
        blocks = ceil(rows * columns / BLOCK)
        return ceil(rows * columns / 2) + blocks + 4 * ceil(blocks / GROUP) + 4 * (256 + 16 + 1)


class Int8(Format):
    """bitsandbytes' row-wise int8. The parts are the values and each row's largest magnitude."""

    num_parts = 2

    def quantize(self, weight: Tensor) -> list[Tensor]:
        values, row_max, _ = bnb.int8_vectorwise_quant(weight.to(torch.float16))
        return [values, row_max]

    def expand(self, parts: Sequence[Tensor], out: Tensor) -> None:
        values, row_max = parts
        torch.mul(values, row_max[:, None] / 127, out=out)

    def stored_bytes(self, rows: int, columns: int, dtype: torch.dtype) -> int:
        return rows * (columns + 4)


class Plain(Format):
    """The matrix itself, in the matmul's type."""

    num_parts = 1

    def quantize(self, weight: Tensor) -> list[Tensor]:
        return [weight]

    def expand(self, parts: Sequence[Tensor], out: Tensor) -> None:
        out.copy_(parts[0])

    def stored_bytes(self, rows: int, columns: int, dtype: torch.dtype) -> int:
        return rows * columns * dtype.itemsize


FORMATS: dict[str, Format] = {
    "nf4": FourBit("nf4"),
    "fp4": FourBit("fp4"),
    "int8": Int8(),
    "none": Plain(),
}
