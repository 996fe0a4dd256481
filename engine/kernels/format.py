"""The one interface to a frozen weight, however it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor


class Format(ABC):
    """A way to store an (out, in) matrix."""

    num_parts: int
    bits = 0
    """Of a code, in the formats whose kernel must be told."""

    @abstractmethod
    def quantize(self, weight: Tensor) -> list[Tensor]:
        """The tensors that stand for `weight`."""

    def restore(self, stored: dict[str, Tensor], shape: torch.Size) -> list[Tensor]:
        """The same from a quantized checkpoint's tensors, named from their linear layer on.

        Raises KeyError or ValueError if they are not in this format.
        """
        raise ValueError("no checkpoint is quantized in this format")

    @abstractmethod
    def expand(self, parts: Sequence[Tensor], out: Tensor) -> None:
        """Write the matrix into `out`, without Triton."""

    @abstractmethod
    def stored_bytes(self, rows: int, columns: int, dtype: torch.dtype) -> int:
        """The size of what `quantize` returns."""
