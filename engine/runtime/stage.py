"""One rank's layers and optimizer, loaded and tried out before it works with the others."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor, nn

from ..config import Options
from ..data.micro_batches import stand_in_row
from ..model.decoding import Remembering, Stepping
from ..model.loading import Loader
from ..model.offload import Ferry, Fetching
from ..model.replay import Replayed
from ..model.stages import Decoder, Head, adapter_parameters
from ..model.targets import PREFIX, ROWS_SUFFIX
from ..planning.packing import padded
from ..planning.planner import Plan
from ..planning.workload import Workload
from .executor import Executor
from .optimizer import Tied, make_optimizer
from .timing import TUNING_TOKENS
from .transfers import NoNeighbours


class Stage:
    def __init__(
        self, loader: Loader, plan: Plan, index: int, chunks: dict[int, list[Any]], options: Options
    ) -> None:
        """`chunks` holds the built layers of each of its chunks."""
        self._plan, self._index, self._ferry = plan, index, Ferry()
        self._has_layers = any(chunk.num_layers for chunk in plan.loads[index].chunks)
        self.adapter = adapter_parameters(nn.ModuleList(chain(*chunks.values())))
        offloaded = plan.loads[index].chunks[0].offload.optimizer
        self.optimizer = make_optimizer(self.adapter, options, offloaded)
        self.allocate = partial(_hidden_state, loader)
        adapters, placement = loader.adapters, plan.schedule.placement
        self.tied = None
        if adapters.is_tied and placement[0] != placement[-1]:
            name = f"{PREFIX}{loader.architecture.embedding}.{ROWS_SUFFIX}"
            self.tied = Tied(self.adapter.get(name), adapters.shapes[name], index == placement[0])
        trained = (
            chunk
            for chunk in range(len(plan.chunks))
            if any(adapters.weights_per_layer[index] for index in plan.layers(chunk))
        )
        first_trained = 0 if adapters.embedding_weights else next(trained, len(plan.chunks))
        runnable = {chunk: self._runnable(chunk, layers) for chunk, layers in chunks.items()}
        self.executor = Executor(plan, index, runnable, loader.device, first_trained)

    def try_out(self, workload: Workload) -> None:
        """Runs the fullest step that the data can make, alone: running out of memory hangs no one.

        This also compiles the layers, on all stages at once.
        """
        largest, count = self._plan.largest_row, self._plan.rows_to_fill(self._index)
        # A graph's slot keeps the room of the largest row that it ever served.
        tokens = count * largest if self._plan.cuda_graphs else sum(workload.heaviest)
        left = range(max(largest, tokens), 0, -largest)[:count]
        shape = workload.longest_sequence, self._plan.most_keys
        rows = [stand_in_row(min(largest, padded(n, 16, False)), *shape) for n in left]
        # Kernels are tuned on their first row, with copies of its tensors that no plan counts.
        first = [stand_in_row(TUNING_TOKENS, shape[0])] * (largest > TUNING_TOKENS)
        for each in filter(None, (first, rows)):
            self.executor.run(each, NoNeighbours(self.allocate), 1.0)
        for parameter in self.adapter.values():
            parameter.grad = None

    def _runnable(self, chunk: int, layers: Sequence[nn.Module]) -> list[nn.Module]:
        """The chunk's layers, with the decoder layers replayed or fetched if the plan says so."""
        plan, offload, found = self._plan, self._plan.chunks[chunk].offload, []
        for are_decoders, run in groupby(
            layers, lambda layer: isinstance(layer, Decoder | Remembering)
        ):
            alike: list[Any] = list(run)
            if are_decoders and plan.cuda_graphs:
                alike = [Replayed(alike, plan.largest_row)]
            elif are_decoders and (offload.num_layers or offload.activations):
                alike = [Fetching(alike, self._ferry, offload.activations)]
            elif isinstance(alike[0], Remembering) and alike[0].decoder.fast:
                alike = [Stepping(alike)]
            elif isinstance(alike[-1], Head) and not self._has_layers:  # which would use its room
                alike[-1].keep_room(plan.largest_row)
            found += alike
        return found


def _hidden_state(loader: Loader, tokens: int) -> Tensor:
    width = loader.architecture.config.hidden_size
    return torch.empty(1, tokens, width, dtype=loader.dtype, device=loader.device)
