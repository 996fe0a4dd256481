"""How long a chunk takes over a row, with its waits for what is offloaded."""

from .memory import Chunk
from .offload import RESIDENT
from .rows import Seconds


def pass_seconds(turns: bool, chunk: Chunk, row: Seconds) -> tuple[float, float]:
    """The forward and the backward pass. If a stage `turns`, each starts where the last ended."""
    layers, recomputed, has_embedding, has_head, away = chunk
    forward = layers * row.forward
    backward = (layers - recomputed) * row.backward + recomputed * row.recomputed_backward
    if away is not RESIDENT:
        # Saved inputs leave while weights arrive, but come back over the same link as they do.
        hidden = away.activations * (layers > 1) * row.hidden_copy
        inputs = (layers - 1) * hidden
        forward, backward = max(forward, inputs), max(backward, inputs)
        forward += _waits(turns, chunk, row.layer_copy, forward)
        forward += away.embedding * row.hidden_copy + away.head * row.head_copy
        backward += _waits(turns, chunk, row.layer_copy, backward - inputs) + hidden
    forward += has_embedding * row.embedding + has_head * row.head_forward
    return forward, backward + has_head * row.head_backward


def _waits(turns: bool, chunk: Chunk, copy: float, computing: float) -> float:
    """An offloaded layer is copied from when the one before it starts, or else the pass does."""
    if not (count := chunk.offload.num_layers):
        return 0
    before_first = chunk.num_layers // (2 * count) / chunk.num_layers * computing
    first = 0 if turns else max(0, copy - before_first)
    return first + (count - 1) * max(0, copy - computing / count)
