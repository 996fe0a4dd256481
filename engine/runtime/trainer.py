"""One rank's part of a run: its layers, and a training or validation step over them."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import Options
from ..data.examples import Examples
from ..data.micro_batches import MicroBatch, MicroBatcher
from ..data.steps import Steps
from ..model.objectives import Reference, preference_loss
from ..planning.profiles import Profile
from ..planning.simulator import Span, busy_seconds
from ..reporting.metrics import RankRecord, StepRecord
from ..storage.checkpoints import STATE_MARK, Checkpoint, RunState
from .meter import Meter
from .optimizer import Update, Updater
from .pipeline import ChunkedModule, Engine
from .scoring import score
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
        may_share: bool,
    ) -> None:
        self._world, self._steps, self._meter = world, steps, Meter(world.device)
        self._adapter, self._executor, plan = stage.adapter, stage.executor, stage.executor.plan
        self._engine = Engine(module, stage.optimizer)
        self._replica = self._engine.grid.get_data_parallel_id()
        ranks = list(map(self._engine.grid.stage_to_global, range(plan.schedule.num_stages)))
        self._transfers = Transfers(ranks, stage.allocate)
        self._updater = Updater(self._engine, options, steps.total, profile.model.dtype, stage.tied)
        self._batcher = MicroBatcher.of(plan, profile, self._replica, options.seed)
        with world.agreeing():  # a rank may be refused its pinned memory
            self._reference = Reference(module) if steps.examples.are_pairs else None
        self._may_share, self._beta = may_share, options.beta
        row_tokens = min(plan.micro_batch_tokens, plan.largest_row)  # what memory is planned for
        self._validation_batcher = replace(self._batcher, row_tokens=row_tokens, bucketed=False)
        self.doing = self._executor.doing
        self.spans: list[Span] = []
        """This rank's timeline in the last training step."""

    def compute(self, step: int) -> Update:
        """The step's gradients. Nothing that a checkpoint holds changes until `apply`."""
        self._began = time.perf_counter()
        examples, indices = self._steps.examples, self._steps.indices(step)
        batches = self._batcher.rows(examples, indices, step)
        loss_sum = self._run(batches, self._updater.loss_scale)
        return self._updater.reduce(step, loss_sum, examples.weight(indices))

    def apply(self, step: int, update: Update) -> StepRecord:
        self._updater.apply(update)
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
            num_tokens=int(self._steps.examples.lengths[self._steps.indices(step)].sum()),
            step_seconds=time.perf_counter() - self._began,
            ranks=ranks,
        )

    def evaluate(self, examples: Examples) -> float:
        """The mean loss over all their supervised tokens, or over all pairs."""
        total = torch.zeros((), dtype=torch.float64, device=self._world.device)
        stride = 8 * self._steps.batch_size  # long enough to fill the pipeline
        self._engine.module.eval()
        for start in range(0, len(examples), stride):
            indices = np.arange(start, min(start + stride, len(examples)))
            batches = self._validation_batcher.rows(examples, indices, 0)
            total += self._run(batches, None)
        self._engine.module.train()
        self._engine.sum_over_replicas(total)
        self._engine.sum_over_pipeline(total)
        return total.item() / examples.weight(np.arange(len(examples)))

    def score(self, examples: Examples) -> np.ndarray:
        """Each one's summed loss. They are taken to be four continuations of each prompt."""
        batcher = self._validation_batcher
        batcher = replace(
            batcher, most_keys=self._may_share * max(batcher.most_keys, 4 * batcher.row_tokens)
        )
        self._engine.module.eval()
        losses = score(self._world, self._executor, self._transfers, batcher, examples)
        self._engine.module.train()
        return losses

    def scaling(self) -> dict[str, Any]:
        return {
            "loss_scale": self._updater.loss_scale,
            "num_good_steps": self._updater.num_good_steps,
        }

    def tensors(self) -> dict[str, Tensor]:
        """This rank's share of a checkpoint. Replicas are alike, so the first speaks for all."""
        found: dict[str, Tensor] = {}
        for name, parameter in self._adapter.items() if self._replica == 0 else ():
            state = self._engine.optimizer.state[parameter].items()
            found[name] = parameter
            found |= {f"{name}{STATE_MARK}{key}": torch.as_tensor(value) for key, value in state}
        return found

    def restore(self, state: RunState, checkpoint: Checkpoint | None) -> None:
        """Only rank 0 has the checkpoint's files, and hands each rank its own tensors."""
        self._updater.loss_scale = state.loss_scale
        self._updater.num_good_steps = state.num_good_steps
        wanted = self._world.collect(set(self._adapter))
        arrays = self._world.scatter([checkpoint.arrays(each) for each in wanted if checkpoint])
        for name, parameter in self._adapter.items():
            parameter.data.copy_(torch.from_numpy(arrays[name]))
            own = self._engine.optimizer.state[parameter]
            for key, value in own.items():
                stored = torch.from_numpy(arrays[f"{name}{STATE_MARK}{key}"])
                own[key] = value.copy_(stored) if isinstance(value, Tensor) else stored.item()

    def collect_timeline(self) -> list[Span]:
        """The first replica's last training step, on rank 0."""
        parts = self._world.collect(self.spans if self._replica == 0 else [])
        return [span for part in parts for span in part]

    def _run(self, batches: list[MicroBatch], loss_scale: float | None) -> Tensor:
        run = partial(self._executor.run, batches, self._transfers)
        if not self._reference:
            return run(loss_scale)
        references: dict[int, Tensor] = {}
        with self._reference.in_place():
            run(None, lambda index, losses: references.setdefault(index, losses).sum())
        return run(loss_scale, lambda i, losses: preference_loss(losses, references[i], self._beta))
