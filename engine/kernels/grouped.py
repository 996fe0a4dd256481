"""GPTQ and AWQ: whole numbers of a few bits, with a scale and a zero for each group of inputs.

Both are brought into one layout as they load. The parts are the codes, each row's as one stream of
bits in int32 words, (words, rows); a scale beside a zero, (groups, rows, 2); each input's group.
"""

from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor

from .format import Format

AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""Which nibble of an AWQ word holds each of its eight values."""
FRACTIONAL = "gptq_fractional"
"""Our own kind of GPTQ, with float32 `zeros` in the place of the packed `qzeros`."""
_SLICE_ROWS = 1024


class Grouped(Format):
    """`method` is awq, or gptq, whose zeros are stored one too low, or gptq_v2, or `FRACTIONAL`."""

    num_parts = 3

    def __init__(self, method: str, bits: int, group_size: int) -> None:
        """A `group_size` of 0 makes all inputs one group."""
        self.method, self.bits, self.group_size = method, bits, group_size
        self._table_dtype = torch.float32 if method == FRACTIONAL else torch.float16

    def quantize(self, weight: Tensor) -> list[Tensor]:
        """Plain rounding for random weights, with inputs scattered as act-order leaves them."""
        most, columns = 2**self.bits - 1, weight.shape[1]
        groups = self._groups(columns, weight.device)
        if self.method != "awq":
            groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(0))]
        step = weight.abs().amax(dim=1).float().clamp_min(1e-4) * 2 / most
        scales = step.to(self._table_dtype).expand(self._num_groups(columns), -1)
        codes = [
            _pack((rows / s[:, None] + most // 2).round_().clamp_(0, most).int(), self.bits)
            for rows, s in zip(weight.split(_SLICE_ROWS), step.split(_SLICE_ROWS), strict=True)
        ]
        table = torch.stack([scales, torch.full_like(scales, most // 2)], dim=2)
        return [torch.cat(codes).T.contiguous(), table, groups]

    def restore(self, stored: dict[str, Tensor], shape: torch.Size) -> list[Tensor]:
        (rows, columns), words, scales = shape, stored["qweight"], stored["scales"]
        groups = stored["g_idx"].int() if "g_idx" in stored else self._groups(columns, words.device)
        packed_shape = (ceil(columns * self.bits / 32), rows)
        if self.method == "awq":
            packed_shape = (columns, rows // 8)
        num_groups = self._num_groups(columns)
        found = words.shape, scales.shape, groups.shape, words.dtype
        if found != (packed_shape, (num_groups, rows), (columns,), torch.int32):
            raise ValueError(f"its words, scales and groups are {found}")
        if groups.min() < 0 or groups.max() >= num_groups:
            raise ValueError("g_idx names a group that has no scale")
        if self.method == "awq":
            slices = words.split(_SLICE_ROWS // 8, dim=1)
            words = torch.cat([_pack(_unpack_awq(each).T, 4) for each in slices]).T
            zeros = _unpack_awq(stored["qzeros"])
        elif self.method == FRACTIONAL:
            scales, zeros = scales.float(), stored["zeros"]
        else:
            zeros = _unpack(stored["qzeros"], self.bits, rows)
            zeros = (zeros + (self.method == "gptq")) % 2**self.bits
        if zeros.shape != scales.shape:
            raise ValueError(f"its zeros are {zeros.shape}")
        return [words.contiguous(), torch.stack([scales, zeros.to(scales.dtype)], dim=2), groups]

    def expand(self, parts: Sequence[Tensor], out: Tensor) -> None:
        words, table, groups = parts
        for start in range(0, len(out), _SLICE_ROWS):
            rows = slice(start, start + _SLICE_ROWS)
            scales, zeros = table[groups, rows].float().permute(2, 1, 0)
            out[rows] = (_unpack(words[:, rows].T, self.bits, out.shape[1]) - zeros) * scales

    def stored_bytes(self, rows: int, columns: int, dtype: torch.dtype) -> int:
        table = 2 * self._table_dtype.itemsize * self._num_groups(columns)
        return rows * (4 * ceil(columns * self.bits / 32) + table) + 4 * columns

    def _num_groups(self, columns: int) -> int:
        return ceil(columns / (self.group_size or columns))

    def _groups(self, columns: int, device: torch.device) -> Tensor:
        return torch.arange(columns, dtype=torch.int32, device=device) // (
            self.group_size or columns
        )


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` values of each row. With 3 bits, one may lie across two words."""
    first = torch.arange(count, device=words.device) * bits
    index, shift = first // 32, (first % 32).int()
    values = words[:, index] >> shift
    if 32 % bits:
        taken = (32 - shift).clamp_max(bits)
        following = words[:, (index + 1).clamp_max(words.shape[1] - 1)]
        values = values & ((1 << taken) - 1) | following << taken
    return values & (2**bits - 1)


def _pack(values: Tensor, bits: int) -> Tensor:
    first = torch.arange(values.shape[1], device=values.device) * bits
    index, shifted = first // 32, values.long() << first % 32
    words = shifted.new_zeros(len(values), ceil(values.shape[1] * bits / 32) + 1)
    words.index_add_(1, index, shifted & 0xFFFFFFFF).index_add_(1, index + 1, shifted >> 32)
    return words[:, :-1].int()


def _unpack_awq(words: Tensor) -> Tensor:
    shifts = 4 * torch.tensor(AWQ_ORDER, dtype=torch.int32, device=words.device)
    return (words[:, :, None] >> shifts & 15).flatten(1)
