"""What stands in for a stock layer's experts: their matrices quantized, with adapters."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ..kernels.experts import ExpertMatmul, Move, route
from ..kernels.stacks import Stack
from .linear import Frozen, Lora


class ExpertMatrices(Frozen):
    """One matrix of every expert, under one adapter that is laid out as peft has it."""

    def __init__(self, stack: Stack, parts: Sequence[Tensor], lora: Lora | None) -> None:
        super().__init__(stack, parts)
        self.count, self.lora = len(parts[0]), lora

    def forward(self, x: Tensor, bounds: Tensor) -> Any:
        a = b = None
        if lora := self.lora:
            a, b = split_adapter(lora.a.to(x.dtype), (lora.b * lora.scale).to(x.dtype), self.count)
        return ExpertMatmul.apply(x, a, b, bounds, self.stack, *self.parts())


class Experts(nn.Module):
    def __init__(
        self, gate_up: ExpertMatrices, down: ExpertMatrices, activation: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.gate_up, self.down, self.activation = gate_up, down, activation

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Any:
        """`chosen` and `weights` are the frozen router's: (tokens, experts per token)."""
        order, places, bounds = route(chosen, self.gate_up.count)
        gate, up = self.gate_up(Move.apply(hidden, order, places, False), bounds).chunk(2, dim=1)
        # Weighted before the last matmul, whose output then no gradient needs.
        shares = weights.float().flatten().index_select(0, order)[:, None].to(hidden.dtype)
        return Move.apply(
            self.down(self.activation(gate) * up * shares, bounds), order, places, True
        )


def split_adapter(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As (experts, rank, in) and (experts, out, rank)."""
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1).contiguous()
