"""Runs decoder layers whose weights or saved inputs are offloaded, fetching each ahead of use."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from .stages import Decoder
from .stowing import Stowed


class Ferry:
    """Keeps at most two of a stage's offloaded layers on the card: one in use, and the next."""

    def __init__(self) -> None:
        self._here: list[Stowed] = []

    def use(self, now: Stowed | None, later: Stowed | None) -> None:
        wanted = [each for each in (now, later) if each]
        if not wanted:
            return
        for each in self._here:
            if each not in wanted:
                each.release()
        self._here = wanted
        for each in wanted:
            each.fetch()
        if now:
            now.wait()


class Fetching(nn.Module):
    """Stands in for consecutive decoder layers."""

    def __init__(self, layers: Sequence[Decoder], ferry: Ferry, stows_inputs: bool) -> None:
        super().__init__()
        self.layers, self._ferry, self._stows_inputs = nn.ModuleList(layers), ferry, stows_inputs
        self._weights = [layer.stowed for layer in layers]
        self._after, self._before = _latest(self._weights[::-1])[::-1], _latest(self._weights)

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        saved: dict[int, Stowed] = {}
        for index, layer in enumerate(self.layers):
            # The first input is not ours to free: it may be on its way to another stage.
            if self._stows_inputs and index and inputs[0].requires_grad:
                saved[index] = Stowed(inputs[:1], lasting=False)
            self._ferry.use(self._weights[index], self._after[index])
            inputs = layer(inputs)
            if index in saved:
                saved[index].release()
            if inputs[0].requires_grad:
                inputs[0].register_hook(partial(self._before_backward, index, saved))
        return inputs

    def _before_backward(self, index: int, saved: dict[int, Stowed], _: Tensor) -> None:
        if own := saved.pop(index, None):  # autograd now frees it with the layer's other tensors
            own.fetch()
            own.wait()
        if index - 1 in saved:
            saved[index - 1].fetch()
        self._ferry.use(self._weights[index], self._before[index])


def _latest(weights: Sequence[Stowed | None]) -> list[Stowed | None]:
    """For each layer, the nearest offloaded one that comes before it."""
    found: list[Stowed | None] = [None]
    for own in weights[:-1]:
        found.append(own or found[-1])
    return found
