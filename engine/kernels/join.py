"""Concatenation that the compiler does in place.

It turns `torch.cat` of elementwise results into one kernel that computes every branch under a mask
and fuses with nothing else. For `join`, each part's own kernel writes straight into its columns.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from .operators import opaque


def _join(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), dim=1)


@opaque("(Tensor[] parts) -> Tensor", _join)
def join(parts: Sequence[Tensor]) -> Tensor:
    return _join(parts)


@cache
def teach_compiler() -> None:
    """Call before compiling. Without it `join` is still right, but copies."""
    from torch._inductor import ir, lowering  # slow to import

    lowering.register_lowering(join)(lambda parts: ir.TensorBox(ir.ConcatKernel.create(parts, 1)))
