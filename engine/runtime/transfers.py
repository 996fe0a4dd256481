"""Moves hidden states and their gradients between stages while they compute."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..planning.memory import SENDS_PER_LINK
from .world import STEP_PATIENCE


class Transfers:
    """Messages from one stage to another are matched by their order."""

    def __init__(self, ranks: Sequence[int], allocate: Callable[[int], Tensor]) -> None:
        """`ranks` has each stage's rank, and `allocate` makes room for so many tokens."""
        self._ranks, self._allocate, self._rank = ranks, allocate, dist.get_rank()
        # A pair's transfers within a group queue on one stream. With a group for each direction, a
        # send never stands behind a receive that is still waiting.
        self._downward = dist.new_group(timeout=STEP_PATIENCE)
        self._sends: defaultdict[int, deque[tuple[Any, Tensor]]] = defaultdict(deque)
        self._receives: dict[Hashable, tuple[Any, Tensor]] = {}

    def send(self, tensor: Tensor, stage: int) -> None:
        rank, pending = self._ranks[stage], self._sends[stage]
        if len(pending) == SENDS_PER_LINK:
            pending.popleft()[0].wait()
        tensor = tensor.detach().contiguous()
        pending.append((dist.isend(tensor, rank, self._group(self._rank, rank)), tensor))

    def receive(self, key: Hashable, tokens: int, stage: int) -> None:
        rank, buffer = self._ranks[stage], self._allocate(tokens)
        self._receives[key] = dist.irecv(buffer, rank, self._group(rank, self._rank)), buffer

    def take(self, key: Hashable) -> Tensor:
        """What was received under `key`. On a GPU the stream waits for it, not the host."""
        work, buffer = self._receives.pop(key)
        work.wait()
        return buffer

    def finish(self) -> None:
        for pending in self._sends.values():
            while pending:
                pending.popleft()[0].wait()

    def _group(self, sender: int, receiver: int) -> Any:
        return self._downward if receiver < sender else None


class NoNeighbours:
    """For a stage that runs alone: noise arrives, and what is sent is held for as long."""

    def __init__(self, allocate: Callable[[int], Tensor]) -> None:
        self._allocate = allocate
        self._received: dict[Hashable, Tensor] = {}
        self._sent: dict[int, deque[Tensor]] = {}

    def send(self, tensor: Tensor, stage: int) -> None:
        self._sent.setdefault(stage, deque(maxlen=SENDS_PER_LINK)).append(tensor.detach())

    def receive(self, key: Hashable, tokens: int, stage: int) -> None:
        self._received[key] = self._allocate(tokens).normal_()

    def take(self, key: Hashable) -> Tensor:
        return self._received.pop(key)

    def finish(self) -> None:
        self._sent.clear()
