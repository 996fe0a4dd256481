"""Reads a device's time and memory without making it wait."""

import gc
import resource
import time
from typing import Any

import torch


class Meter:
    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"

    def mark(self) -> Any:
        """The moment at which the device finishes the work queued so far."""
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: Any, end: Any) -> float:
        """The time between two marks. Waits until the second has passed."""
        if not self.on_gpu:
            return float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end) / 1000)

    def has_passed(self, mark: Any) -> bool:
        if not self.on_gpu:
            return True
        try:
            torch.cuda.set_device(mark.device)  # a side thread would open a context on card 0
            return bool(mark.query())
        except RuntimeError:  # the card has failed, which whoever uses it next will hear
            return False

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()

    def peak_bytes(self) -> tuple[int, int]:
        """The most that tensors took, and the most that the allocator held.

        On the CPU, both are the whole process's resident size.
        """
        if self.on_gpu:
            return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return resident, resident

    def reset_peak(self) -> None:
        gc.collect()
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
