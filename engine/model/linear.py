"""What stands in for the stock layer's linear layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..kernels import eight_bit
from ..kernels.dropout import dropout
from ..kernels.matmul import Precision, lora_matmul, row_norms
from ..kernels.stacks import Stack
from .trained import Trained


class Dropout:
    """What a layer's adapters share: the rate, and during a training call, the row's keys."""

    def __init__(self, share: float) -> None:
        self.share = share
        self.token_keys: Tensor | None = None


def unpooled(a: Tensor, pool: int) -> Tensor:
    """QA-LoRA's A over single inputs. As in peft, it takes each pool's mean times their number."""
    return a if pool == 1 else (a * (a.shape[1] / pool)).repeat_interleave(pool, dim=1)


class Lora(Trained):
    """The float32 adapter of one linear layer. Under DoRA it has a magnitude too."""

    channel_keys: Tensor
    magnitude: nn.Parameter

    def __init__(
        self, names: dict[str, str], a: Tensor, b: Tensor, scale: float, channel_keys: Tensor
    ) -> None:
        super().__init__(**names)
        self.register_buffer("channel_keys", channel_keys, persistent=False)
        self.a, self.b, self.scale = nn.Parameter(a), nn.Parameter(b), scale


class Frozen(nn.Module):
    """Holds the stored parts of a stack."""

    def __init__(self, stack: Stack, parts: Sequence[Tensor]) -> None:
        super().__init__()
        self.stack, self.part_names = stack, tuple(f"part_{index}" for index in range(len(parts)))
        for name, part in zip(self.part_names, parts, strict=True):
            self.register_buffer(name, part, persistent=False)

    def parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.part_names]


class StackedLinear(Frozen):
    """One or more frozen linear layers that read the same input, each with or without an adapter.

    It takes the first member's place and computes all of them. Each `Sibling` then hands out its
    share when the stock layer calls it. `matmuls` names the precision forward and backward in
    training; validation is exact, as the adapter's later use will be.
    """

    adapters: Any
    bias: Tensor | None
    scales: Tensor | None
    scales_back: Tensor | None

    def __init__(
        self,
        stack: Stack,
        parts: Sequence[Tensor],
        bias: Tensor | None,
        adapters: Sequence[Lora],
        dropout: Dropout,
        matmuls: tuple[str, str],
        dtype: torch.dtype,
    ) -> None:
        super().__init__(stack, parts)
        self.dropout = dropout
        self.adapters = nn.ModuleList(adapters)
        self.register_buffer("bias", bias, persistent=False)
        self.is_dora = any("magnitude" in lora.names for lora in adapters)
        self.outputs: list[Tensor | None] = [None] * len(stack.widths)

        self.matmuls = matmuls if eight_bit.suits(self.stack) else ("exact", "exact")
        weight = self.stack.expand(parts, dtype) if self.matmuls != ("exact", "exact") else None
        for name, matmul in zip(("scales", "scales_back"), self.matmuls, strict=True):
            scales = None
            if weight is not None and matmul != "exact":
                scales = eight_bit.row_scales(weight if name == "scales" else weight.T, matmul)
            self.register_buffer(name, scales, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        parts, is_batch, dropped = self.parts(), x.dim() == 3, []
        x = x.squeeze(0) if is_batch else x
        if (keys := self.dropout.token_keys) is not None:
            dropped = [dropout(x, keys, a.channel_keys, self.dropout.share) for a in self.adapters]
        forward = Precision(self.matmuls[0], self.scales) if self.training else Precision()
        backward = Precision(self.matmuls[1], self.scales_back)
        ys = lora_matmul(x, self.stack, parts, self._lora(x.dtype), dropped, forward, backward)
        if self.is_dora:
            scaled = zip(ys, self.members(), self.norms(x.dtype), strict=True)
            ys = tuple((y * (d.magnitude / n)).to(y.dtype) if d else y for y, d, n in scaled)
        if self.bias is not None:
            ys = tuple(map(torch.add, ys, self.bias.split(self.stack.widths)))
        first, *others = (y[None] if is_batch else y for y in ys)
        for member, output in enumerate(others, 1):
            self.outputs[member] = output
        return first

    def members(self) -> list[Lora | None]:
        """Each one's adapter."""
        adapters = iter(self.adapters)
        return [next(adapters) if rank else None for rank in self.stack.ranks]

    def norms(self, dtype: torch.dtype) -> Sequence[Tensor]:
        """Of the rows of each member's adapted matrix. DoRA passes no gradient through them."""
        each_a, b = self._lora(dtype)  # type: ignore[misc]
        found: Tensor = row_norms(self.parts(), torch.cat(each_a).detach(), b.detach(), *self.stack)
        return found.split(list(self.stack.widths))

    def _lora(self, dtype: torch.dtype) -> tuple[list[Tensor], Tensor] | None:
        if not self.adapters:
            return None
        each_a, blocks = [], []
        before, total = 0, sum(self.stack.ranks)
        for width, lora in zip(self.stack.widths, self.members(), strict=True):
            if lora is not None:
                rank, pool = lora.a.shape[0], self.stack.columns // lora.a.shape[1]
                each_a.append(unpooled(lora.a, pool).to(dtype))
                b = (lora.b * lora.scale).to(dtype)
                blocks.append(functional.pad(b, (before, total - before - rank)))
                before += rank
            else:
                blocks.append(self.adapters[0].b.new_zeros(width, total, dtype=dtype))
        return each_a, torch.cat(blocks)


class Sibling(nn.Module):
    """A later member of a `StackedLinear`, which has already computed its output."""

    def __init__(self, stacked: StackedLinear, member: int) -> None:
        super().__init__()
        self.outputs, self.member = stacked.outputs, member

    def forward(self, x: Tensor) -> Tensor:
        output, self.outputs[self.member] = self.outputs[self.member], None
        assert output is not None, "the stock layer called a sibling before the first member"
        return output
