"""What travels beside the hidden state."""

from typing import NamedTuple

from torch import Tensor


class Row(NamedTuple):
    """The integers that describe a packed row."""

    positions: Tensor
    """Each token's position in its own example."""
    dropout_keys: Tensor
    """A random int32 for each token."""
    bounds: Tensor
    """Where each example starts, then the row's length; int32."""
    host_bounds: Tensor
    """The same, best left in host memory."""
    supervised: Tensor
    """The tokens whose prediction counts."""
    targets: Tensor
    """The id that each of them should predict."""
