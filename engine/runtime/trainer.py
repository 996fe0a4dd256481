"""One rank's part of a run: its layers, and a training or validation step over them."""

import time
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..config import Options
from ..data.examples import Examples
from ..data.micro_batches import MicroBatcher
from ..data.steps import Steps
from ..planning.profiles import Profile
from ..planning.simulator import Span, busy_seconds
from ..reporting.metrics import RankRecord, StepRecord
from .meter import Meter
from .optimizer import Updater
from .pipeline import ChunkedModule, Engine
from .stage import Stage
from .transfers import Transfers
from .world import World


class Trainer:
    def __init__(
        self,
        world: World,
        module: ChunkedModule,
        stage: Stage,
        profile: Profile,
        steps: Steps,
        options: Options,
    ) -> None:
        self._world, self._steps, self._meter = world, steps, Meter(world.device)
        self._adapter, self._executor, plan = stage.adapter, stage.executor, stage.executor.plan
        self._engine = Engine(module, stage.optimizer)
        self._replica = self._engine.grid.get_data_parallel_id()
        ranks = list(map(self._engine.grid.stage_to_global, range(plan.schedule.num_stages)))
        self._transfers = Transfers(ranks, stage.allocate)
        self._updater = Updater(self._engine, options, steps.total, profile.model.dtype)
        self._batcher = MicroBatcher(
            plan.micro_batch_tokens,
            profile.row_multiple,
            plan.cuda_graphs,
            profile.model.attention_span,
            plan.num_replicas,
            self._replica,
            options.seed,
        )
        row_tokens = min(plan.micro_batch_tokens, plan.largest_row)  # what memory is planned for
        self._validation_batcher = replace(self._batcher, row_tokens=row_tokens, bucketed=False)
        self.spans: list[Span] = []
        """This rank's timeline in the last training step."""

    def train(self, step: int) -> StepRecord:
        start = time.perf_counter()
        examples, indices = self._steps.examples, self._steps.indices(step)
        batches = self._batcher.rows(examples, indices, step)
        loss_sum = self._executor.run(batches, self._transfers, self._updater.loss_scale)
        update = self._updater.update(step, loss_sum, int(examples.supervised[indices].sum()))
        self.spans = self._executor.spans()
        self._meter.wait()
        own = RankRecord(busy_seconds(self.spans, self._engine.stage_id), *self._meter.peak_bytes())
        ranks = self._world.gather(own)
        return StepRecord(
            step=step,
            epoch=step / self._steps.per_epoch,
            loss=update.loss,
            grad_norm=update.grad_norm,
            learning_rate=update.learning_rate,
            skipped=update.skipped,
            num_tokens=int(examples.lengths[indices].sum()),
            step_seconds=time.perf_counter() - start,
            ranks=ranks,
        )

    def evaluate(self, examples: Examples) -> float:
        """The mean loss over all their supervised tokens."""
        total = torch.zeros((), dtype=torch.float64, device=self._world.device)
        stride = 8 * self._steps.batch_size  # long enough to fill the pipeline
        self._engine.module.eval()
        for start in range(0, len(examples), stride):
            indices = np.arange(start, min(start + stride, len(examples)))
            batches = self._validation_batcher.rows(examples, indices, 0)
            total += self._executor.run(batches, self._transfers, None)
        self._engine.module.train()
        self._engine.sum_over_replicas(total)
        self._engine.sum_over_pipeline(total)
        return total.item() / int(examples.supervised.sum())

    def collect_adapter(self) -> dict[str, Tensor]:
        """The whole adapter on rank 0, and nothing on the others."""
        own = self._adapter if self._replica == 0 else {}
        parts = self._world.collect({name: p.detach().cpu().numpy() for name, p in own.items()})
        return {name: torch.from_numpy(array) for part in parts for name, array in part.items()}

    def collect_timeline(self) -> list[Span]:
        """The first replica's last training step, on rank 0."""
        parts = self._world.collect(self.spans if self._replica == 0 else [])
        return [span for part in parts for span in part]
