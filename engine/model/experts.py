"""What stands in for a stock layer's experts: their matrices quantized, with adapters."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..kernels.matmul import lora_matmul
from ..kernels.stacks import Stack
from .linear import Lora


class ExpertMatrices(nn.Module):
    """One matrix of every expert, under one adapter that is laid out as peft has it."""

    def __init__(self, stack: Stack, each: list[list[Tensor]], lora: Lora | None) -> None:
        super().__init__()
        self.stack, self.each, self.lora = stack, each, lora

    def parts(self) -> list[Tensor]:
        return [part for own in self.each for part in own]

    def forward(self, inputs: dict[int, Tensor]) -> dict[int, Tensor]:
        """From the tokens of each expert that has any."""
        count, dtype = len(self.each), next(iter(inputs.values())).dtype
        adapters: Sequence[tuple[list[Tensor], Tensor] | None] = [None] * count
        if lora := self.lora:
            each_a, each_b = split_adapter(lora.a.to(dtype), (lora.b * lora.scale).to(dtype), count)
            adapters = [([a], b) for a, b in zip(each_a, each_b, strict=True)]
        return {
            e: lora_matmul(x, self.stack, self.each[e], adapters[e])[0] for e, x in inputs.items()
        }


class Experts(nn.Module):
    def __init__(
        self, gate_up: ExpertMatrices, down: ExpertMatrices, activation: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.gate_up, self.down, self.activation = gate_up, down, activation

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are the frozen router's: (tokens, experts per token)."""
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.gate_up.each)).tolist()
        groups = hidden.index_select(0, order // chosen.shape[1]).split(counts)
        both = self.gate_up({expert: x for expert, x in enumerate(groups) if len(x)})
        halves = {expert: y.chunk(2, dim=1) for expert, y in both.items()}
        outputs = self.down({e: self.activation(gate) * up for e, (gate, up) in halves.items()})
        by_token = torch.cat(list(outputs.values())).index_select(0, order.argsort())
        mixed = by_token.unflatten(0, chosen.shape) * weights[..., None].to(hidden.dtype)
        return mixed.sum(dim=1)


def split_adapter(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As (experts, rank, in) and (experts, out, rank)."""
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1).contiguous()
