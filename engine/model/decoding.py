"""What stands in for the decoder layers and the head while text is generated.

Each sequence has a lane of the cache. A row holds either whole prompts, with each token's lane in
`picks`; or as a step, one token for each of the first lanes, no `keys`, and in `host_bounds` the
positions to attend over. `supervised` holds the tokens whose logits are wanted.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..kernels.attention import step_attention
from ..kernels.capped_attention import Scoring
from .execution import run_cached_layer
from .replay import capturing, warming_up
from .row import Row
from .stages import Decoder, Head, run_layers


class Remembering(nn.Module):
    """A decoder layer with a cache of keys and values."""

    def __init__(self, decoder: Decoder, num_lanes: int, lane_tokens: int) -> None:
        super().__init__()
        self.decoder, self.stowed, self._lanes = decoder, decoder.stowed, (num_lanes, lane_tokens)
        self._cache: Tensor | None = None

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, row, decoder = inputs[0], Row(*inputs[1:]), self.decoder
        table = decoder.rotary.table(row) if decoder.rotary else None
        remember = partial(self._remember, row)
        return (run_cached_layer(decoder.layer, hidden, table, row, decoder.fast, remember), *row)

    def _remember(self, row: Row, q: Tensor, k: Tensor, v: Tensor, how: Scoring) -> Tensor | None:
        """In a step, it attends as well."""
        if self._cache is None:
            self._cache = k.new_zeros(2, self._lanes[0], k.shape[1], self._lanes[1], k.shape[2])
        for cached, new in zip(self._cache, (k, v), strict=True):
            cached[row.picks, :, row.positions] = new
        if len(row.keys):
            return None
        k, v = self._cache[:, : len(q), :, : int(row.host_bounds[1, -1])]
        return step_attention(q, k, v, row.positions, how)


class Stepping(nn.Module):
    """Stands in for consecutive layers, and replays their steps from CUDA graphs."""

    def __init__(self, layers: Sequence[Remembering]) -> None:
        super().__init__()
        self.layers, self._pool = nn.ModuleList(layers), torch.cuda.graph_pool_handle()
        self._graphs: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, Tensor, Row]] = {}

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, row = inputs[0], Row(*inputs[1:])
        if len(row.keys):
            return (run_layers(self.layers, hidden, row), *row)
        if (shape := tuple(row.host_bounds[:, -1].tolist())) not in self._graphs:
            self._graphs[shape] = self._capture(hidden.clone(), Row(*map(torch.clone, row)))
        graph, passing, fixed = self._graphs[shape]
        passing.copy_(hidden)
        fixed.positions.copy_(row.positions)
        graph.replay()
        return (passing.clone(), *row)

    def _capture(self, passing: Tensor, row: Row) -> tuple[torch.cuda.CUDAGraph, Tensor, Row]:
        with warming_up():
            run_layers(self.layers, passing, row)
        with capturing(graph := torch.cuda.CUDAGraph(), self._pool):
            passing.copy_(run_layers(self.layers, passing, row))
        return graph, passing, row


class Predicting(nn.Module):
    """Gives the logits of what follows each sequence."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head

    def forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
        return self.head.logits(inputs[0], Row(*inputs[1:]).supervised)
