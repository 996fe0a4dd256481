"""What travels beside the hidden state."""

from typing import NamedTuple

from torch import Tensor


class Row(NamedTuple):
    """The integers that describe a packed row, whose sequences may share their first tokens."""

    positions: Tensor
    """Each token's position in its own sequence."""
    dropout_keys: Tensor
    """A random int32 for each token."""
    keys: Tensor
    """The place in the row of every token of every sequence."""
    bounds: Tensor
    """Where each sequence starts in the row and in `keys`, as the attention kernels take it."""
    host_bounds: Tensor
    """The same, best left in host memory."""
    supervised: Tensor
    """The tokens whose prediction counts."""
    targets: Tensor
    """The id that each of them should predict."""
    picks: Tensor
    """Those predictions again, one sequence after another. A shared one stands several times."""
    pick_bounds: Tensor
    """Where each sequence starts in `picks`, then their number."""
