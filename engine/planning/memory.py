"""The bytes that a stage's tensors take at their peak."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .workload import ModelShape

HEAD_CHUNK_TOKENS = 1024
"""The tokens whose logits the head holds at once."""
SENDS_PER_LINK = 2
"""The tensors that may be on their way over one link. A further send waits for the oldest."""
LIBRARY_BYTES = 96 * 2**20
"""cuBLAS workspaces, the rotary table and other small tensors."""
ALLOCATOR_SHARE = 0.03
"""What the allocator holds beyond the tensors, as a share of them."""


class Chunk(NamedTuple):
    num_layers: int
    num_recomputed: int
    has_embedding: bool
    has_head: bool


class Footprint:
    """Sizes for rows of `tokens` tokens, on the compiled path or the plain one."""

    def __init__(self, model: ModelShape, tokens: int, fast: bool) -> None:
        self.model = model
        value = model.value_bytes
        hidden, mlp, query, key = (
            width * tokens * value
            for width in (model.hidden, model.mlp, model.query_width, model.key_width)
        )
        hidden32 = model.hidden * tokens * 4
        dropped = (5 * hidden + query + mlp) * model.dropout
        # The gate and up matrices, expanded together, are the largest matrix in use.
        stacked = 2 * model.mlp * model.hidden * value
        expanded = 0 if model.quantization == "none" else stacked
        logits = min(tokens, HEAD_CHUNK_TOKENS) * model.vocabulary

        self.hidden = hidden
        self.least = hidden + model.adapter_ranks * tokens * value
        """What a recomputed layer keeps: its input, and the adapters' narrow products."""
        self.layer = model.layer_bytes + model.adapter_weights * 4 * (2 + model.optimizer_states)
        """A layer's weights, adapters, gradients and optimizer state."""
        self.loading = 2 * stacked
        if fast:  # the input, and the outputs of matmuls and attention
            self.kept = self.least + hidden + 2 * query + 2 * key + 2 * mlp + query // 32
            self.workspace = max(3 * mlp, expanded + mlp + hidden) + hidden + dropped
            logits *= value
        else:
            self.kept = 2 * hidden32 + 2 * hidden + 5 * query + 4 * mlp + dropped * 3 // 2
            self.workspace = 4 * mlp + 3 * expanded // 2 + hidden + 6 * mlp * model.dropout
            logits *= value if value == 4 else value + 4
        self.head_kept = hidden32 + hidden
        self.head_workspace = max(logits + 2 * hidden, 4 * hidden32 + hidden)

    def weights(self, chunks: Sequence[Chunk]) -> int:
        """What stays on the card between steps."""
        tables = sum(chunk.has_embedding + chunk.has_head for chunk in chunks)
        tables = min(tables, 1) if self.model.tied else tables
        return tables * self.model.table_bytes + self.layer * sum(c.num_layers for c in chunks)

    def peak(self, chunks: Sequence[Chunk], moments: Iterable[Sequence[int]], linked: bool) -> int:
        """`moments` counts the rows in flight in each chunk, whenever the stage is fullest."""
        held, workspace = [], 0
        for layers, recomputed, _, has_head in chunks:
            ends = self.head_kept if has_head else 0
            inside = (layers - recomputed) * self.kept + recomputed * self.least
            held.append(inside + self.hidden + ends)
            if has_head:
                workspace = max(workspace, self.head_workspace)
            if layers:
                # The recomputed layers come first, so each reuses the room of one that kept.
                workspace = max(workspace, self.workspace + self.kept * (recomputed == layers))
        rows = max(sum(map(int.__mul__, moment, held)) for moment in moments)
        transfers = linked * (len(chunks) + 1) * SENDS_PER_LINK * self.hidden
        working = max(rows + workspace + transfers, self.loading)
        return self.weights(chunks) + working + LIBRARY_BYTES
