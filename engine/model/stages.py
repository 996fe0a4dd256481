"""The model as tuple-in, tuple-out pipeline layers.

Each layer takes `(x, *row)`, where x is token ids or the hidden state, (1, tokens, ...), and the
row is integers. The last one returns each sequence's summed loss.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..kernels.attention import MAX_HEAD_DIM
from ..kernels.head import Projection, head_losses
from ..kernels.support import has_fast_path
from .adapters import tensor_name
from .execution import run_layer, run_norm
from .linear import Lora, StackedLinear
from .loading import Loader
from .row import Row
from .stowing import Stowed


class Embedding(nn.Module):
    """An offloaded table is read in place: a row needs only its own tokens of it."""

    def __init__(self, loader: Loader, offloaded: bool = False) -> None:
        super().__init__()
        self.embedding = loader.embedding(offloaded)

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        input_ids, *row = inputs
        return (self.embedding(input_ids), *row)


class Decoder(nn.Module):
    rotary_table: Tensor

    def __init__(
        self, loader: Loader, index: int, recompute: bool, offloaded: bool = False
    ) -> None:
        super().__init__()
        self.layer = loader.decoder_layer(index)
        self.register_buffer("rotary_table", loader.rotary_table, persistent=False)
        self.recompute = recompute
        self.trainable = bool(adapter_parameters(self))
        head_dim = self.rotary_table.shape[-1]
        self.fast = (
            has_fast_path(loader.device, loader.dtype)
            and head_dim % 8 == 0
            and head_dim <= MAX_HEAD_DIM
        )
        self.stowed = None
        """The frozen matrices of an offloaded layer, which runs only within `Fetching`."""
        if offloaded:
            stacks = (each for each in self.modules() if isinstance(each, StackedLinear))
            self.stowed = Stowed((part for each in stacks for part in each.parts()), lasting=True)
            self.stowed.release()

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, row = inputs[0], Row(*inputs[1:])
        if self.trainable and torch.is_grad_enabled() and not hidden.requires_grad:
            # The first adapted layer then runs the same compiled graph as the others.
            hidden = hidden.detach().requires_grad_()
        hidden = run_layer(self.layer, hidden, self.rotary_table, row, self.fast, self.recompute)
        return (hidden, *row)


class Head(nn.Module):
    """The final norm, the head and the loss, on supervised tokens only."""

    def __init__(self, loader: Loader, offloaded: bool = False) -> None:
        super().__init__()
        self.norm = loader.norm()
        self.weight, self.offloaded = loader.table(loader.architecture.head, offloaded), offloaded
        self.fast = has_fast_path(loader.device, loader.dtype)

    def forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
        hidden, row = inputs[0], Row(*inputs[1:])
        chosen = run_norm(self.norm, hidden, row.supervised, self.fast)
        head = Projection(self.weight, on_host=self.offloaded)
        losses = head_losses(chosen, head, row.targets).index_select(0, row.picks)
        # In float64, where a difference of running sums loses nothing.
        running = functional.pad(losses.double().cumsum(0), (1, 0))
        return running.index_select(0, row.pick_bounds).diff()


def run_layers(layers: Iterable[nn.Module], x: Tensor, row: Row) -> Tensor:
    """The hidden state after these layers, or after the head, each sequence's loss."""
    outputs: tuple[Tensor, ...] | Tensor = (x, *row)
    for layer in layers:
        outputs = layer(outputs)
    return outputs[0] if isinstance(outputs, tuple) else outputs


def adapter_slots(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Under peft's name for each trained tensor inside `module`, its owner and its attribute."""
    return {
        tensor_name(lora.path, matrix): (lora, matrix.lower())
        for lora in module.modules()
        if isinstance(lora, Lora)
        for matrix in "AB"
    }


def adapter_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: getattr(*slot) for name, slot in adapter_slots(module).items()}
