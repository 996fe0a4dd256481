"""Runs a stage's instructions, whichever schedule wrote them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.micro_batches import MicroBatch
from ..model.row import Row
from ..model.stages import run_layers
from ..planning.planner import Plan
from ..planning.schedules import Action, Instruction, Pass, program
from ..planning.simulator import Span
from .meter import Meter
from .transfers import NoNeighbours, Transfers

Objective = Callable[[int, Tensor], Tensor]
"""From a micro-batch's number and the loss of each of its sequences to one number."""


def to_device(batch: MicroBatch, device: torch.device) -> tuple[Tensor, Row]:
    """The token ids and their row. Copies from pinned memory do not make the host wait."""

    def upload(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return (
            tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
        )

    tensors = {name: upload(array) for name, array in batch._asdict().items() if name != "examples"}
    return tensors.pop("input_ids"), Row(host_bounds=torch.from_numpy(batch.bounds), **tensors)


@dataclass
class Executor:
    """Only the hidden state and its gradient travel: every stage has the micro-batches itself."""

    plan: Plan
    stage: int
    chunks: dict[int, list[nn.Module]]
    device: torch.device
    num_frozen_chunks: int
    """The chunks before the first adapter, which need no backward pass."""

    def __post_init__(self) -> None:
        self._meter = Meter(self.device)
        self._marks: list[tuple[Instruction, Any, Any]] = []
        self._origin: Any = None
        self._current: Instruction | None = None

    def run(
        self,
        batches: Sequence[MicroBatch],
        transfers: Transfers | NoNeighbours,
        loss_scale: float | None,
        objective: Objective = lambda _, losses: losses.sum(),
    ) -> Tensor:
        """The summed objective on the stage that holds the head, and 0 on the others.

        With a `loss_scale`, the gradient of that multiple of the sum is added to the adapters'.
        """
        schedule, meter = self.plan.schedule, self._meter
        num_frozen = len(schedule.placement) if loss_scale is None else self.num_frozen_chunks
        self._marks, self._origin = [], meter.mark()

        total = torch.zeros((), dtype=torch.float64, device=self.device)
        rows = [to_device(batch, self.device) for batch in batches]
        inputs: dict[Pass, Tensor] = {Pass(m, 0, False): ids for m, (ids, _) in enumerate(rows)}
        graphs: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

        def compute(work: Pass, value: Tensor) -> Tensor | None:
            """From a pass's input to that of the pass after it."""
            micro_batch, chunk, backward = work
            if backward:
                leaf, output = graphs.pop((micro_batch, chunk))
                output.backward(value)
                return leaf.grad
            leaf = value.detach().requires_grad_(chunk > num_frozen)
            with torch.set_grad_enabled(chunk >= num_frozen):
                output = run_layers(self.chunks[chunk], leaf, rows[micro_batch][1])
                if chunk == len(schedule.placement) - 1:
                    output = objective(micro_batch, output)
            if chunk >= num_frozen:
                graphs[micro_batch, chunk] = leaf, output
            if chunk < len(schedule.placement) - 1:
                return output
            total.add_(output.detach())
            return torch.full_like(output, loss_scale or 0)

        for instruction in program(schedule, len(batches), num_frozen)[self.stage]:
            action, work, peer = self._current = instruction
            if action is Action.SEND:
                transfers.send(inputs.pop(work), peer)
            elif action is Action.RECEIVE:
                transfers.receive(work, len(batches[work.micro_batch].positions), peer)
            else:
                value = inputs.pop(work) if work in inputs else self._await(transfers, work)
                start = meter.mark()
                result = compute(work, value)
                self._marks.append((instruction, start, meter.mark()))
                if result is not None and (taker := schedule.after(work, num_frozen)):
                    inputs[taker] = result
                del value, result
        transfers.finish()
        self._current = None
        return total

    def doing(self) -> str:
        """The instruction that the device is at, which on a GPU is behind the host's."""
        marks = list(self._marks)
        index = bisect_left(marks, True, key=lambda mark: not self._meter.has_passed(mark[2]))
        instruction = marks[index][0] if index < len(marks) else self._current
        return instruction.describe(self.stage) if instruction else "the sums that end a step"

    def spans(self) -> list[Span]:
        """The last run's passes, and its waits for their inputs."""
        stage, since = self.stage, self._meter.seconds
        return [
            Span(stage, instruction, since(self._origin, start), since(self._origin, end))
            for instruction, start, end in self._marks
        ]

    def _await(self, transfers: Transfers | NoNeighbours, work: Pass) -> Tensor:
        start = self._meter.mark()
        computing, self._current = self._current, Instruction(Action.RECEIVE, work, self.stage)
        value = transfers.take(work)
        self._marks.append((self._current, start, self._meter.mark()))
        self._current = computing
        return value
