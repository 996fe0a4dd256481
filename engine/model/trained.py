"""What learns beside the adapters: whole norms and tables, and single tokens' rows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..config import HEAD_CHUNK_TOKENS
from ..kernels.head import Projection, shaped

Slot = tuple[nn.Module, str]
"""A trained tensor's owner, and its name there."""


class Trained(nn.Module):
    """Holds float32 parameters that are saved under peft's names."""

    def __init__(self, **names: str) -> None:
        """From each parameter's attribute to that name."""
        super().__init__()
        self.names = names

    def slots(self) -> Iterator[tuple[str, Slot]]:
        return ((name, (self, attribute)) for attribute, name in self.names.items())


class Whole(Trained):
    """A stock module with all its parameters trained. It sees them in the type that it had."""

    def __init__(self, module: nn.Module, values: dict[str, tuple[str, Tensor]]) -> None:
        """`values` has peft's name and the starting value for each of its parameters."""
        super().__init__(**{attribute: name for attribute, (name, _) in values.items()})
        self.module, self.dtype = module, next(module.parameters()).dtype
        for attribute, (_, value) in values.items():
            self.register_parameter(attribute, nn.Parameter(value))
            delattr(module, attribute)

    def cast(self) -> dict[str, Tensor]:
        return {attribute: getattr(self, attribute).to(self.dtype) for attribute in self.names}

    def forward(self, x: Tensor) -> Tensor:
        for attribute, value in self.cast().items():
            setattr(self.module, attribute, value.view_as(value))  # a plain tensor, not a parameter
        y: Tensor = self.module(x)
        for attribute in self.names:
            setattr(self.module, attribute, None)
        return y


class TokenRows(Trained):
    """Take the place of some rows of a frozen table."""

    ids: Tensor

    def __init__(self, name: str, ids: list[int], values: Tensor) -> None:
        super().__init__(rows=name)
        self.rows = nn.Parameter(values)
        self.register_buffer("ids", torch.tensor(ids, device=values.device), persistent=False)


class PatchedEmbedding(nn.Module):
    def __init__(self, frozen: Any, tokens: TokenRows) -> None:
        super().__init__()
        self.frozen, self.tokens = frozen, tokens

    def forward(self, input_ids: Tensor) -> Tensor:
        found = self.frozen(input_ids)
        is_trained, places = input_ids[..., None].eq(self.tokens.ids).max(dim=-1)
        own = functional.embedding(places, self.tokens.rows).to(found.dtype)
        own = own * torch.as_tensor(getattr(self.frozen, "embed_scale", 1)).to(found.dtype)
        if self.frozen.padding_idx is not None:  # as in a stock embedding, it teaches nothing
            own = torch.where(input_ids.eq(self.frozen.padding_idx)[..., None], own.detach(), own)
        return torch.where(is_trained[..., None], own, found)


def trained_logits(hidden: Tensor, head: Projection, tokens: TokenRows | None) -> Tensor:
    """In float32, with a gradient for the head."""
    raw = functional.linear(hidden, head.weight)
    if tokens is not None:
        raw = raw.index_copy(1, tokens.ids, functional.linear(hidden, tokens.rows.to(hidden.dtype)))
    return shaped((raw if head.bias is None else raw + head.bias).float(), head.scale, head.cap)


def trained_losses(
    hidden: Tensor, head: Projection, tokens: TokenRows | None, targets: Tensor
) -> Tensor:
    """Each token's cross-entropy. A chunk's logits are computed again for the backward pass."""

    def losses(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = trained_logits(hidden, head, tokens)
        return functional.cross_entropy(logits, targets, reduction="none")

    chunks = zip(hidden.split(HEAD_CHUNK_TOKENS), targets.split(HEAD_CHUNK_TOKENS), strict=True)
    return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])


def is_untrained(table: Tensor, token: int) -> bool:
    """Whether a head's row was never learned: it is next to nothing, or the twin of a neighbour."""
    row = table[token].float()
    others = torch.cat([table[max(0, token - 16) : token], table[token + 1 : token + 17]]).float()
    typical = table[:: 1 + len(table) // 256].float().norm(dim=1).median()
    # Tuning for chat takes SmolLM2's end of turn from 0.9999 to 0.991; GPT-2's unused have 0.998.
    return bool(row.norm() < typical / 20 or torch.cosine_similarity(others, row).max() > 0.995)
