"""The stock cosines and sines of each position, worked out once."""

from copy import deepcopy
from inspect import signature
from itertools import pairwise

import torch
from torch import Tensor

from .architecture import Architecture
from .row import Row


def steady_length(architecture: Architecture) -> int:
    """Up to this length, all sequences have the same frequencies."""
    config, limits = architecture.config, [architecture.max_length]
    settings = getattr(config, "rope_parameters", None) or {}
    for rope in [settings] if "rope_type" in settings else filter(None, settings.values()):
        if rope["rope_type"] in ("dynamic", "longrope"):
            original = rope["rope_type"] == "longrope" and rope.get(
                "original_max_position_embeddings"
            )
            limits.append(original or config.max_position_embeddings)
    return min(limits)


class Rotary:
    """For the layers of one type."""

    def __init__(self, architecture: Architecture, layer_type: str | None, device: torch.device):
        assert architecture.rotary is not None
        self._module = architecture.rotary
        self._like = torch.empty(0, dtype=architecture.dtype, device=device)
        self._arguments = (
            [layer_type] if "layer_type" in signature(self._module.forward).parameters else []
        )
        self._table = self._of_length(steady_length(architecture))
        self._is_steady = self._table.shape[1] == architecture.max_length
        self._last: tuple[Tensor, Tensor] | None = None

    def table(self, row: Row) -> Tensor:
        """By position, (2, positions, dim); or else the row's own, (2, 1, tokens, dim).

        Long and dynamic RoPE pick their frequencies by a sequence's length, so its neighbours in
        the row must have no say.
        """
        if self._is_steady:
            return self._table
        if self._last is None or self._last[0] is not row.positions:
            lengths = (stop - start for start, stop in pairwise(row.host_bounds[0].tolist()))
            each = [self.of_sequence(length) for length in lengths]
            self._last = row.positions, torch.cat(each, dim=1)[:, None]
        return self._last[1]

    def of_sequence(self, length: int) -> Tensor:
        return (
            self._table[:, :length] if length <= self._table.shape[1] else self._of_length(length)
        )

    def _of_length(self, length: int) -> Tensor:
        fresh = deepcopy(self._module).to(self._like.device)  # it remembers the lengths it has seen
        positions = torch.arange(length, device=self._like.device)[None]
        return torch.cat(fresh(self._like, positions, *self._arguments))
