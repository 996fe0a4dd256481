"""Tensors that wait in host memory, and have their storage on the card only around their use.

The tensors themselves stay where autograd and the compiled layers expect them. Their storage is
shrunk to nothing, and grown and filled again on a stream beside the one that computes.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..kernels.host import pinned


@cache
def _copy_stream(device: torch.device, lasting: bool) -> torch.cuda.Stream:
    """Weights have their own: the link runs both ways at once, so activations need not queue."""
    return torch.cuda.Stream(device)


class Stowed:
    """Starts the copy to the host. `release` then frees the card's memory."""

    def __init__(self, tensors: Iterable[Tensor], lasting: bool) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._device = device = self._storages[0].device
        self._stream = _copy_stream(device, lasting) if device.type == "cuda" else None
        sizes = [storage.nbytes() for storage in self._storages]
        if lasting:
            host = pinned(sum(sizes), self._device)
        else:  # torch's pinned memory is pooled, and knows when a copy has finished with it
            host = torch.empty(
                sum(sizes), dtype=torch.uint8, pin_memory=self._device.type == "cuda"
            )
        self._host = host.split(sizes)
        self._copied: Any = None
        self._is_here = True
        self._copy(lambda here, away: away.copy_(here, non_blocking=True))

    def fetch(self) -> None:
        """Starts the copy back, unless they are here or on their way."""
        if not self._is_here:
            for storage, away in zip(self._storages, self._host, strict=True):
                storage.resize_(len(away))
            self._is_here = True
            self._copy(lambda here, away: here.copy_(away, non_blocking=True))

    def wait(self) -> None:
        """The computing stream waits for the last copy. The host does not."""
        if self._copied is not None:
            torch.cuda.current_stream(self._device).wait_event(self._copied)
            self._copied = None

    def release(self) -> None:
        self.wait()
        for storage in self._storages:
            storage.resize_(0)
        self._is_here = False

    def _copy(self, copy: Callable[[Tensor, Tensor], Any]) -> None:
        stream = self._stream
        if stream:  # queued kernels may still be using this memory, as these tensors' or as others'
            stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            for storage, away in zip(self._storages, self._host, strict=True):
                copy(torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage), away)
        self._copied = stream and stream.record_event()
