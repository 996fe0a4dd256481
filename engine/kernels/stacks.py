"""Frozen weights that read one input, stacked by rows into one matrix W."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .formats import BLOCK, format_named
from .support import has_kernels

STACK_SCHEMA = "str format_name, int columns, int[] widths, int[] ranks"
"""A `Stack` as an operator's arguments."""


class Stack(NamedTuple):
    """The make-up of W: its format and input width, and each member's width and adapter rank."""

    format_name: str
    columns: int
    widths: Sequence[int]
    ranks: Sequence[int]

    @property
    def bits(self) -> int:
        return format_named(self.format_name).bits

    def members(self, parts: Sequence[Tensor]) -> Iterator[tuple[Sequence[Tensor], slice, slice]]:
        """Each stored matrix's parts, its rows of W, and its adapter's share of the ranks."""
        if self.format_name == "none":  # stacked once, when loaded
            yield parts, slice(None), slice(None)
            return
        count, row, rank = format_named(self.format_name).num_parts, 0, 0
        for member, (width, own_rank) in enumerate(zip(self.widths, self.ranks, strict=True)):
            own = parts[member * count : (member + 1) * count]
            yield own, slice(row, row + width), slice(rank, rank + own_rank)
            row, rank = row + width, rank + own_rank

    def expands_in_triton(self, device: torch.device) -> bool:
        return self.format_name != "none" and self.columns % BLOCK == 0 and has_kernels(device)

    def multiply_few(self, x: Tensor, parts: Sequence[Tensor]) -> Tensor:
        """x W^T for a few tokens, where W expands in Triton. W is never written out."""
        from .triton_expand import SPAN, multiply_few

        sums = x.new_empty(-(-self.columns // SPAN), len(x), sum(self.widths), dtype=torch.float32)
        for own, rows, _ in self.members(parts):
            multiply_few(x, own, self.bits, sums[:, :, rows])
        return sums.sum(dim=0).to(x.dtype)

    def expand(
        self,
        parts: Sequence[Tensor],
        dtype: torch.dtype,
        lora: tuple[Tensor, Tensor] | None = None,
        by_columns: bool = False,
    ) -> Tensor:
        """W in `dtype`. Where it expands in Triton, the last two apply.

        `lora` = (A, B) makes it W + B A, and `by_columns` lays its columns out one after another.
        """
        if self.format_name == "none":
            return parts[0]
        in_triton = self.expands_in_triton(parts[0].device)
        weight = parts[0].new_empty(sum(self.widths), self.columns, dtype=dtype)
        if in_triton and by_columns:
            weight = weight.view(self.columns, -1).T
        for own, rows, ranks in self.members(parts):
            if in_triton:
                from . import triton_expand

                adapted = lora and ranks.stop > ranks.start
                update = (lora[0][ranks], lora[1][rows, ranks]) if lora and adapted else None
                triton_expand.expand(own, self.bits, weight[rows], update)
            else:
                format_named(self.format_name).expand(own, weight[rows])
        return weight
