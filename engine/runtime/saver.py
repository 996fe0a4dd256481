"""Brings every stage's tensors to rank 0 and has them written, while training goes on."""

import threading
import time
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .world import PATIENCE, World

SAVE_SECONDS = 15 * 60
MOST_RETRY_SECONDS = 60

Arrays = dict[str, np.ndarray]
Layout = list[tuple[str, str, tuple[int, ...], int]]
"""Each tensor's name, type, shape and offset in one buffer."""


class Saver:
    """All ranks call `start` and `wait` alike. The pause is one copy to host memory."""

    def __init__(self, world: World, save_steps: int | None, say: Callable[[str], None]) -> None:
        self._world, self._save_steps, self._say = world, save_steps, say
        self._group = dist.new_group(backend="gloo", timeout=PATIENCE)
        self._thread = threading.Thread()
        self._due = time.monotonic() + SAVE_SECONDS
        self._num_failures = 0
        self.saved_step: int | None = None
        self.fault: str | None = None
        """Why the last save failed."""

    def is_due(self, step: int) -> bool:
        """Rank 0's word counts, since it goes by its clock."""
        by_clock = (self.fault or not self._save_steps) and not self._thread.is_alive()
        by_count = self._save_steps and step % self._save_steps == 0
        return self._world.share(bool(by_count or (by_clock and time.monotonic() >= self._due)))

    def start(
        self, step: int, tensors: Mapping[str, Tensor], write: Callable[[Arrays], str]
    ) -> None:
        """`write` runs on rank 0, and returns the name of what it wrote."""
        self.wait()
        began = time.perf_counter()
        snapshot = _snapshot(tensors)
        arguments = (step, *snapshot, write, time.perf_counter() - began)
        self._thread = threading.Thread(target=self._save, args=arguments, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        with self._world.sentinel.watching(None):
            if self._thread.is_alive():
                self._thread.join()

    def _save(
        self,
        step: int,
        layout: Layout,
        buffer: Tensor,
        write: Callable[[Arrays], str],
        pause: float,
    ) -> None:
        rank = self._world.rank
        fault: list[str | None] = [None]
        try:
            everyone: list[Any] = [None] * self._world.size * (rank == 0)
            dist.gather_object((layout, len(buffer)), everyone or None, 0, self._group)
            if rank and len(buffer):
                dist.send(buffer, 0, self._group)
            arrays: Arrays = {}
            for peer, (theirs, size) in enumerate(everyone):
                part = torch.empty(size, dtype=torch.uint8) if peer else buffer
                if peer and size:
                    dist.recv(part, peer, self._group)
                arrays |= _views(theirs, part)
            if rank == 0:
                try:
                    self._say(f"Saved {write(arrays)}; training paused for {pause:.2f} s.")
                except Exception as error:  # whatever it is, the other ranks must hear
                    fault[0] = str(error) or repr(error)
                    self._say(f"Step {step} is not saved, and saving will be tried again. {error}")
            dist.broadcast_object_list(fault, 0, self._group)
        except RuntimeError as error:  # a rank has gone, which the sentinel reports
            fault[0] = str(error)
        self.fault, self._num_failures = fault[0], (self._num_failures + 1) * bool(fault[0])
        self.saved_step = self.saved_step if self.fault else step
        retry = min(MOST_RETRY_SECONDS, 2 ** (self._num_failures - 1) - 1)
        self._due = time.monotonic() + (retry if self.fault else SAVE_SECONDS)


def _snapshot(tensors: Mapping[str, Tensor]) -> tuple[Layout, Tensor]:
    layout, size = [], 0
    for name, tensor in tensors.items():
        layout.append((name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), size))
        size += -(-tensor.nbytes // 8) * 8
    buffer = torch.from_numpy(np.empty(size, np.uint8))  # numpy asks for huge pages
    card = next((tensor.device for tensor in tensors.values() if tensor.is_cuda), None)
    if card:
        torch.cuda.set_device(card)  # a side thread would open a context on card 0
    # A stream from another pool than those that may be in an abandoned step. Updates have ended.
    with torch.cuda.stream(torch.cuda.Stream(card, priority=-1) if card else None):
        for tensor, view in zip(tensors.values(), _views(layout, buffer).values(), strict=True):
            torch.from_numpy(view).copy_(tensor.detach())
    return layout, buffer


def _views(layout: Layout, buffer: Tensor) -> Arrays:
    return {
        name: np.frombuffer(buffer.numpy(), dtype, prod(shape), offset).reshape(shape)
        for name, dtype, shape, offset in layout
    }
