"""What stands in for the decoder layers and the head while text is generated.

In such a row, `keys` holds the cache slot of every token that a sequence has had so far, `picks`
the slots of the row's own tokens, and `supervised` each sequence's last token.
"""

from torch import Tensor, nn

from .execution import run_cached_layer
from .row import Row
from .stages import Decoder, Head


class Remembering(nn.Module):
    """A decoder layer with a cache of keys and values."""

    def __init__(self, decoder: Decoder, num_slots: int) -> None:
        super().__init__()
        self.decoder, self.stowed, self._num_slots = decoder, decoder.stowed, num_slots
        self._cache: Tensor | None = None

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, row, decoder = inputs[0], Row(*inputs[1:]), self.decoder

        def remember(k: Tensor, v: Tensor) -> Tensor:
            if self._cache is None:
                self._cache = k.new_empty(2, self._num_slots, *k.shape[1:])
            self._cache[0, row.picks], self._cache[1, row.picks] = k, v
            return self._cache[:, row.keys]

        table = decoder.rotary.table(row) if decoder.rotary else None
        return (run_cached_layer(decoder.layer, hidden, table, row, decoder.fast, remember), *row)


class Predicting(nn.Module):
    """Gives the logits of what follows each sequence."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head

    def forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
        return self.head.logits(inputs[0], Row(*inputs[1:]).supervised)
