"""The bytes that a stage's tensors take at their peak."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..config import HEAD_CHUNK_TOKENS
from .workload import ModelShape

SENDS_PER_LINK = 2
"""The tensors that may be on their way over one link. A further send waits for the oldest."""
LIBRARY_BYTES = 128 * 2**20
"""cuBLAS workspaces, the rotary table and other small tensors."""
GRAPH_BYTES = 128 * 2**20
"""CUDA graphs themselves, and cuBLAS workspaces for the stream that captures them."""
POOL_BYTES = 48 * 2**20
"""What a graph's memory pool loses to whole pages."""
ALLOCATOR_SHARE = 0.055
"""What the allocator holds beyond the tensors, as a share of them."""

Moments = Collection[Sequence[int]]
"""The rows in flight in each of a stage's chunks, whenever the stage is fullest."""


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
        self.layer = model.layer_bytes + int(model.adapter_weights * (8 + model.optimizer_bytes))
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

    def working(self, chunks: Sequence[Chunk], moments: Moments, most_rows: float) -> int:
        """Activations and workspace. No chunk holds more tokens than `most_rows` full rows have."""
        held = list(map(self._held, chunks))
        rows = max(
            sum(min(count, most_rows) * size for count, size in zip(moment, held, strict=True))
            for moment in moments
        )
        head = self.head_workspace * any(chunk.has_head for chunk in chunks)
        return int(rows) + max(head, *map(self._workspace, chunks))

    def replaying(self, chunks: Sequence[Chunk], moments: Moments) -> int:
        """The same under CUDA graphs, where each row in flight keeps a pool with a workspace."""
        slots = map(max, zip(*moments, strict=True))
        extra = 3 * self.hidden + POOL_BYTES
        pools = sum(
            count * (self._held(c) + (self._workspace(c) + extra) * (c.num_layers > 0))
            for count, c in zip(slots, chunks, strict=True)
        )
        head = self.head_workspace * any(chunk.has_head for chunk in chunks)
        warm_up = (self.workspace + self.kept) * any(chunk.num_layers for chunk in chunks)
        return pools + max(head, warm_up) + GRAPH_BYTES * (warm_up > 0)

    def beside_weights(self, chunks: Sequence[Chunk], working: int, linked: bool) -> int:
        transfers = linked * (len(chunks) + 1) * SENDS_PER_LINK * self.hidden
        loading = self.loading * any(chunk.num_layers for chunk in chunks)
        return max(working + transfers, loading) + LIBRARY_BYTES

    def _held(self, chunk: Chunk) -> int:
        """What a row in flight leaves in a chunk."""
        layers, recomputed, _, has_head = chunk
        inside = (layers - recomputed) * self.kept + recomputed * self.least
        return inside + self.hidden + self.head_kept * has_head

    def _workspace(self, chunk: Chunk) -> int:
        # The recomputed layers come first, so each reuses the room of one that kept.
        layers, recomputed, *_ = chunk
        return self.workspace + (self.kept - self.least) * (recomputed == layers) if layers else 0
