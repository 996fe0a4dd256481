"""How frozen weights are stored. A stored weight is a format's name and a list of tensors."""

import logging
import sys
from collections.abc import Sequence
from functools import cache
from math import ceil

import torch
from torch import Tensor

from .format import Format
from .grouped import Grouped

# On some CPUs, importing bitsandbytes downloads and runs an inference kernel from the Hub through
# the `kernels` package. Nothing here uses it, so the package is hidden for the import.
_hub_kernels = sys.modules.get("kernels")
sys.modules["kernels"] = None  # type: ignore[assignment]
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
try:
    from bitsandbytes import functional as bnb
    from bitsandbytes.optim import AdamW8bit as AdamW8bit
finally:
    del sys.modules["kernels"]
    if _hub_kernels is not None:
        sys.modules["kernels"] = _hub_kernels

BLOCK = 64
"""4-bit values that share a scale."""
GROUP = 256
"""Scales that share a second-level scale."""


class FourBit(Format):
    """bitsandbytes' NF4 or FP4.

    With double quantization, the parts are the packed codes, an 8-bit scale per block, a float
    scale per group, and a table that holds the 256 scale levels, then the 16 value levels, then the
    scales' offset. Without, they are the codes, a float scale per block, and the value levels.
    """

    def __init__(self, name: str, double: bool) -> None:
        self.name, self.double, self.num_parts = name, double, 3 + double

    def quantize(self, weight: Tensor) -> list[Tensor]:
        return self._parts(
            *bnb.quantize_4bit(
                weight, blocksize=BLOCK, compress_statistics=self.double, quant_type=self.name
            )
        )

    def restore(self, stored: dict[str, Tensor], shape: torch.Size) -> list[Tensor]:
        packed = stored["weight"]
        extras = {name: tensor for name, tensor in stored.items() if name.startswith("weight.")}
        state = bnb.QuantState.from_dict(extras, packed.device)
        found = (
            state.quant_type,
            state.shape,
            state.blocksize,
            state.nested and state.state2.blocksize,
        )
        if found != (self.name, shape, BLOCK, self.double and GROUP):
            raise ValueError(f"its type, shape, block and group are {found}")
        return self._parts(packed.view(torch.uint8).view(-1, 1), state)

    def expand(self, parts: Sequence[Tensor], out: Tensor) -> None:
        packed, scales, *rest = parts
        ops = torch.ops.bitsandbytes
        if self.double:
            groups, table = rest
            scales = ops.dequantize_blockwise(scales, groups, table[:256], GROUP, torch.float32)
            scales += table[-1]
        out.copy_(ops.dequantize_4bit(packed, scales, BLOCK, self.name, out.shape, out.dtype))

    def stored_bytes(self, rows: int, columns: int, dtype: torch.dtype) -> int:
        blocks = ceil(rows * columns / BLOCK)
        scales = blocks + 4 * (ceil(blocks / GROUP) + 256 + 1) if self.double else 4 * blocks
        return ceil(rows * columns / 2) + scales + 4 * 16

    def _parts(self, packed: Tensor, state: bnb.QuantState) -> list[Tensor]:
        if not self.double:
            return [packed, state.absmax.float(), state.code.float()]
        table = torch.cat([state.state2.code, state.code, state.offset.reshape(1)])
        return [packed, state.absmax, state.state2.absmax, table]


class Int8(Format):
    """bitsandbytes' row-wise int8. The parts are the values and each row's largest magnitude."""

    num_parts = 2

    def quantize(self, weight: Tensor) -> list[Tensor]:
        values, row_max, _ = bnb.int8_vectorwise_quant(weight.to(torch.float16))
        return [values, row_max]

    def restore(self, stored: dict[str, Tensor], shape: torch.Size) -> list[Tensor]:
        values, row_max = stored["weight"], stored["SCB"]
        if (values.dtype, values.shape) != (torch.int8, shape) or stored.get("weight_format"):
            raise ValueError("it is not int8 of that shape, row by row")
        return [values, row_max.float()]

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
    "nf4": FourBit("nf4", double=True),
    "fp4": FourBit("fp4", double=True),
    "nf4-single": FourBit("nf4", double=False),
    "fp4-single": FourBit("fp4", double=False),
    "int8": Int8(),
    "none": Plain(),
}


@cache
def format_named(name: str) -> Format:
    """One of `FORMATS`, or such as gptq-4bit-128g."""
    if name in FORMATS:
        return FORMATS[name]
    method, bits, group_size = name.split("-")
    return Grouped(method, int(bits.removesuffix("bit")), int(group_size.removesuffix("g")))
