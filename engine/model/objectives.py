"""From the summed cross-entropy of each sequence in a row to the row's share of the loss."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn import functional

from ..kernels.host import mapped
from .stages import Decoder, adapter_slots


def preference_loss(losses: Tensor, reference: Tensor, beta: float) -> Tensor:
    """DPO, summed over pairs. Each chosen sequence stands before its rejected one."""
    chosen, rejected = (reference - losses).view(-1, 2).unbind(dim=1)
    return -functional.logsigmoid(beta * (chosen - rejected)).sum()


class Reference:
    """The model as it started: the same frozen weights, and the first adapters in host memory."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = [each.layer for each in module.modules() if isinstance(each, Decoder)]
        self._slots = list(adapter_slots(module).values())
        now = (getattr(*slot) for slot in self._slots)
        self._others = [nn.Parameter(mapped(each.detach(), each.device)) for each in now]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Without dropout. The trained tensors are only set aside, and can be saved meanwhile."""
        modes = [layer.training for layer in self._layers]
        self._swap([False] * len(modes))
        try:
            yield
        finally:
            self._swap(modes)

    def _swap(self, modes: list[bool]) -> None:
        for index, (owner, name) in enumerate(self._slots):
            other, self._others[index] = self._others[index], getattr(owner, name)
            setattr(owner, name, other)
        for layer, mode in zip(self._layers, modes, strict=True):
            layer.training = mode  # not its linears', which keep training's precision
