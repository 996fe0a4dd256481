"""Pinned host memory, which a card can copy from while it computes, or read in place.

On the CPU these are ordinary tensors, so that offloading runs the same code there.
"""

import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from ..errors import UserError

STAGING_BYTES = 2**25


def pinned(num_bytes: int, device: torch.device) -> Tensor:
    """Zeroed bytes. torch's own pinned tensors would take up to twice their size."""
    if device.type != "cuda":
        return torch.zeros(num_bytes, dtype=torch.uint8)
    pages = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
    with suppress(OSError):  # huge pages are far quicker to pin, where the kernel has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    host, cuda = torch.frombuffer(pages, dtype=torch.uint8), torch.cuda.cudart()
    if status := int(cuda.cudaHostRegister(address := host.data_ptr(), num_bytes, 0)):
        raise UserError(
            f"offload: the driver would not pin more host memory (CUDA error {status}). Free some, "
            "or bound it with a cpu entry in max_memory."
        )
    unpin = weakref.finalize(
        host.untyped_storage(), lambda _: cuda.cudaHostUnregister(address), pages
    )
    unpin.atexit = False
    return host


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on `device`. The driver would stage it with one core, and torch does so with all."""
    if device.type != "cuda":
        return tensor.clone()
    out, count = tensor.new_empty(tensor.shape, device=device), STAGING_BYTES // tensor.itemsize
    for piece, target in zip(tensor.flatten().split(count), out.view(-1).split(count), strict=True):
        staged = piece.pin_memory()
        torch.cuda.current_stream(device).synchronize()  # or pieces pile up behind a slow bus
        target.copy_(staged, non_blocking=True)
    return out


class _DeviceView:
    def __init__(self, host: Tensor) -> None:
        self._host = host
        self.__cuda_array_interface__ = {
            "shape": host.shape, "typestr": "|u1", "data": (host.data_ptr(), False), "version": 2,
        }  # fmt: skip


def mapped(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy in host memory that kernels take for one on `device`. Each read crosses the bus."""
    host = pinned(tensor.nbytes, device)
    host.view(tensor.dtype).view(tensor.shape).copy_(tensor)
    view = torch.as_tensor(_DeviceView(host), device=device) if device.type == "cuda" else host
    return view.view(tensor.dtype).view(tensor.shape)
