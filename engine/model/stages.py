"""The model as tuple-in, tuple-out pipeline layers.

Each layer takes `(x, *row)`, where x is token ids or the hidden state, (1, tokens, ...), and the
row is integers. The last one returns each sequence's summed loss.
"""

from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..config import HEAD_CHUNK_TOKENS
from ..kernels.attention import MAX_HEAD_DIM
from ..kernels.head import Projection, head_losses
from ..kernels.support import has_fast_path
from .architecture import COMPILED, Architecture
from .execution import run_layer, run_norm
from .linear import Frozen
from .loading import Loader
from .row import Row
from .stowing import Stowed
from .trained import Slot, Trained, trained_logits, trained_losses


def compiles(architecture: Architecture) -> bool:
    """Whether its layers take the fast path on a card that has one."""
    width = architecture.head_dim
    return architecture.config.model_type in COMPILED and width % 8 == 0 and width <= MAX_HEAD_DIM


class Embedding(nn.Module):
    """An offloaded table is read in place: a row needs only its own tokens of it."""

    def __init__(self, loader: Loader, offloaded: bool = False) -> None:
        super().__init__()
        self.entry = loader.entry(offloaded)

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        input_ids, *row = inputs
        return (self.entry(input_ids, Row(*row).positions), *row)


class Decoder(nn.Module):
    def __init__(
        self, loader: Loader, index: int, recompute: bool, offloaded: bool = False
    ) -> None:
        super().__init__()
        self.layer = loader.decoder_layer(index)
        self.rotary = loader.rotary(index)
        self.recompute = recompute
        self.trainable = bool(adapter_parameters(self))
        self.fast = has_fast_path(loader.device, loader.dtype) and compiles(loader.architecture)
        self.stowed = None
        """The frozen matrices of an offloaded layer, which runs only within `Fetching`."""
        if offloaded:
            stacks = (m for m in self.modules() if isinstance(m, Frozen))
            self.stowed = Stowed((part for each in stacks for part in each.parts()), lasting=True)
            self.stowed.release()

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, row = inputs[0], Row(*inputs[1:])
        if self.trainable and torch.is_grad_enabled() and not hidden.requires_grad:
            # The first adapted layer then runs the same compiled graph as the others.
            hidden = hidden.detach().requires_grad_()
        table = self.rotary.table(row) if self.rotary else None
        hidden = run_layer(self.layer, hidden, table, row, self.fast, self.recompute)
        return (hidden, *row)


class Head(nn.Module):
    """The final norm, the head and the loss, on supervised tokens only."""

    def __init__(self, loader: Loader, offloaded: bool = False) -> None:
        super().__init__()
        self.norm = loader.norm()
        model = loader.architecture
        self.fast = has_fast_path(loader.device, loader.dtype) and compiles(model)
        self.whole, self.tokens = None, None
        if model.head in loader.adapters.saved:
            self.whole, self.weight, self.bias = loader.whole_head(), None, None
        else:
            self.weight, self.bias = loader.table(model.head, offloaded), loader.bias(model.head)
            self.tokens = loader.token_rows(model.head, self.weight)
        self._how = *model.logit_shaping, offloaded
        self._room: Tensor | None = None

    def keep_room(self, most_tokens: int) -> None:
        """For the logits. Once freed, a row in transit could split it, and another be needed."""
        if not (self.whole or self.tokens):
            self._room = self._projection().new_room(most_tokens)

    def logits(self, hidden: Tensor, chosen: Tensor) -> Tensor:
        """Of the chosen tokens, in float32."""
        normed, head = run_norm(self.norm, hidden, chosen, False).detach(), self._projection()
        return trained_logits(normed, head, self.tokens) if self.tokens else head.logits(normed)

    def forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
        hidden, row, head = inputs[0], Row(*inputs[1:]), self._projection()
        chosen = run_norm(self.norm, hidden, row.supervised, self.fast)
        if self.whole or self.tokens:
            losses = trained_losses(chosen, head, self.tokens, row.targets)
        else:
            losses = head_losses(chosen, head, row.targets)
        return by_sequence(losses, row)

    def _projection(self) -> Projection:
        own = self.whole.cast() if self.whole else {"weight": self.weight, "bias": self.bias}
        return Projection(own["weight"], own.get("bias"), *self._how, self._room)  # type: ignore[arg-type]


def by_sequence(values: Tensor, row: Row) -> Tensor:
    """The supervised tokens' values, summed in float64, where running sums lose nothing."""
    running = functional.pad(values.index_select(0, row.picks).double().cumsum(0), (1, 0))
    return running.index_select(0, row.pick_bounds).diff()


class Judging(nn.Module):
    """Gives each sequence's loss, beside how many of its targets are not the likeliest token."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head

    def forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
        hidden, row = inputs[0], Row(*inputs[1:])
        chunks = row.supervised.split(HEAD_CHUNK_TOKENS // 8)  # these logits are in float32
        likeliest = torch.cat([self.head.logits(hidden, each).argmax(dim=1) for each in chunks])
        return torch.stack([self.head(inputs), by_sequence(likeliest != row.targets, row)], dim=1)


def run_layers(layers: Iterable[nn.Module], x: Tensor, row: Row) -> Tensor:
    """The hidden state after these layers, or after the head, each sequence's loss."""
    outputs: tuple[Tensor, ...] | Tensor = (x, *row)
    for layer in layers:
        outputs = layer(outputs)
    return outputs[0] if isinstance(outputs, tuple) else outputs


def adapter_slots(module: nn.Module) -> dict[str, Slot]:
    """Every trained tensor inside `module`, under peft's name for it."""
    return dict(chain(*(each.slots() for each in module.modules() if isinstance(each, Trained))))


def adapter_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: getattr(*slot) for name, slot in adapter_slots(module).items()}
