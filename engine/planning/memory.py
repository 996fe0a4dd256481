"""The bytes that a stage's tensors take at their peak."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..config import EXPANDED_EXPERTS_BYTES, HEAD_CHUNK_TOKENS, HEAD_SLICE_ROWS
from .offload import Offload
from .workload import ModelShape

SENDS_PER_LINK = 2
"""The tensors that may be on their way over one link. A further send waits for the oldest."""
IN_TRANSIT = 2
"""The offloaded layers, and likewise activations, on a card at once: one in use, and the next."""
LIBRARY_BYTES = 128 * 2**20
"""cuBLAS workspaces and small tensors."""
GRAPH_BYTES = 128 * 2**20
"""CUDA graphs themselves, and cuBLAS workspaces for the stream that captures them."""
POOL_BYTES = 48 * 2**20
"""What a graph's memory pool loses to whole pages."""
ALLOCATOR_SHARE = 0.055
"""What the allocator holds beyond the tensors, as a share of them."""
UNEVEN_ALLOCATOR_SHARE = 0.08
"""The same where rows differ in length and have no pools of their own, and so leave holes."""
FETCHING_HOLE_BYTES = 256 * 2**20
"""The most that offloaded layers add to that, as they come and go among activations."""

Moments = Collection[Sequence[int]]
"""The rows in flight in each of a stage's chunks, whenever the stage is fullest."""


class Chunk(NamedTuple):
    num_layers: int
    num_recomputed: int
    has_embedding: bool
    has_head: bool
    offload: Offload = Offload()


class Footprint:
    """Sizes for rows of `tokens` tokens, on the compiled path or the plain one."""

    def __init__(self, model: ModelShape, tokens: int, fast: bool, keys: int = 0) -> None:
        """Where examples share tokens, `keys` is how many they have unshared."""
        self.model = model
        value = model.value_bytes
        hidden, mlp, query, key = (
            width * tokens * value
            for width in (model.hidden, model.mlp, model.query_width, model.key_width)
        )
        hidden32 = model.hidden * tokens * 4
        dropped = (5 * hidden + query + mlp) * model.dropout
        # The gate and up matrices, expanded together, are the largest matrix in use.
        wide = 1 + model.gated
        stacked = wide * model.mlp * model.hidden * value
        expanded = 0 if model.quantization == "none" else stacked
        logits = min(tokens, HEAD_CHUNK_TOKENS) * model.vocabulary

        self.hidden, self.logits = hidden, logits * value
        self.least = hidden + model.adapter_ranks * tokens * value
        """What a recomputed layer keeps: its input, and the adapters' narrow products."""
        self.state = int(model.adapter_weights * model.optimizer_bytes)
        self.layer = model.layer_bytes + 8 * model.adapter_weights + self.state + model.cache_bytes
        """A layer's weights, adapters, gradients and optimizer state."""
        self.loading = 4 * model.mlp * model.hidden * value
        self.pool = 2 * hidden + POOL_BYTES + max(stacked, 2 * mlp) // 5
        """What a graph's pool adds to its tensors: two buffers, and its largest tensor's holes."""
        if fast:  # the input, and the outputs of matmuls and attention
            self.kept = self.least + hidden + 2 * query + 2 * key + wide * mlp + query // 32
            self.kept += 2 * hidden * model.normed_outputs  # the MLP's, and about as much in holes
            self.workspace = max(3 * mlp, expanded + mlp + hidden) + 2 * hidden + dropped
            self.workspace = max(self.workspace, 12 * keys * model.key_width + 6 * query)
            self.head_kept = 2 * hidden
            self.head_workspace = max(self.logits + hidden, 2 * hidden)
        else:
            # Adapters keep their inputs, or under dropout a copy and a mask each; and their casts.
            adapters = dropped + dropped // value if model.dropout else 2 * hidden + mlp
            adapters += self.least - hidden + 3 * value * model.adapter_weights // 2
            self.kept = 2 * hidden32 + 5 * query + 3 * mlp + adapters
            self.kept += 2 * hidden32 * model.normed_outputs
            self.kept += (query + key) * 4 // value * model.normed_keys
            hashes = 3 * 4 * mlp // value * model.dropout
            self.workspace = max(2 * mlp, 3 * expanded // 2, hashes) + mlp + hidden
            self.kept += 2 * max(0, keys - tokens) * model.query_width * value
            self.workspace += 2 * keys * model.query_width * value
            logits *= value if value == 4 else value + 4
            self.head_kept = hidden32 + hidden
            self.head_workspace = max(logits + 2 * hidden, 4 * hidden32 + hidden)
        if copies := model.active_experts * hidden:  # of the tokens, for their experts
            self.kept += 0 if fast else copies + mlp
            experts = min(EXPANDED_EXPERTS_BYTES, value * model.idle_weights) * (expanded > 0)
            self.workspace = max(self.workspace, experts + mlp + hidden) + copies * (3 - 2 * fast)
            self.workspace += 2 * value * model.adapter_weights
        if model.dora:  # each matmul's output is kept, and scaled into a copy
            self.kept += hidden if fast else 3 * (2 * hidden + query + 2 * key + 2 * mlp)
            self.workspace += 2 * mlp
        if model.head_weights:  # autograd's logits; and the head cast, its gradient, and their sum
            self.head_workspace += 14 * min(tokens, HEAD_CHUNK_TOKENS) * model.vocabulary
            self.head_workspace += (4 + 2 * value) * model.head_weights
            self.head_kept += value * model.head_weights
        self.workspace = max(self.workspace, (4 + value) * model.embedding_weights)

    def weights(self, chunks: Sequence[Chunk]) -> int:
        """What stays on the card between steps."""
        tables = total = 0
        for layers, _, has_embedding, has_head, away in chunks:
            tables += has_embedding - away.embedding + has_head - away.head
            total += layers * (self.layer - self.state * away.optimizer)
            trained = (
                has_embedding * self.model.embedding_weights + has_head * self.model.head_weights
            )
            total += int(trained * (8 + self.model.optimizer_bytes * (not away.optimizer)))
            total -= away.num_layers * self.model.layer_bytes
        return total + self._tables(tables)

    def on_host(self, chunks: Sequence[Chunk], moments: Moments) -> int:
        """The pinned host memory that the stage takes."""
        tables = total = 0
        for (layers, *_, away), rows in zip(chunks, _most_rows(moments), strict=True):
            tables += away.embedding + away.head
            total += away.num_layers * self.model.layer_bytes + away.optimizer * layers * self.state
            if away.activations and layers:  # torch pins in powers of two
                total += rows * (layers - 1) * 2 ** (self.hidden - 1).bit_length()
        return total + self._tables(tables)

    def working(self, chunks: Sequence[Chunk], moments: Moments, most_rows: float) -> int:
        """Activations and workspace. No chunk holds more tokens than `most_rows` full rows have."""
        held = list(map(self._held, chunks))
        rows = max(
            sum(min(count, most_rows) * size for count, size in zip(moment, held, strict=True))
            for moment in moments
        )
        head = self.head_workspace * any(chunk.has_head for chunk in chunks)
        return int(rows) + max(head, *map(self._workspace, chunks))

    def replaying(self, chunks: Sequence[Chunk], moments: Moments, even_rows: bool) -> int:
        """The same under CUDA graphs, where each row in flight keeps a pool with a workspace.

        A row of a new length first runs outside the pools, a layer at a time, as validation does.
        """
        pools = sum(
            count * (self._held(c) + (self._workspace(c) + self.pool) * (c.num_layers > 0))
            for count, c in zip(_most_rows(moments), chunks, strict=True)
        )
        head = self.head_workspace * any(chunk.has_head for chunk in chunks)
        if not any(chunk.num_layers for chunk in chunks):
            return pools + head
        return pools + max(head, self.workspace + self.kept * (not even_rows)) + GRAPH_BYTES

    def beside_weights(self, chunks: Sequence[Chunk], working: int, other_rows: int) -> int:
        """`other_rows` may be on their way to and from the stage while it works on one."""
        transfers = (len(chunks) + 1) * min(SENDS_PER_LINK, other_rows) * self.hidden
        has_layers = any(chunk.num_layers for chunk in chunks)
        # A row in transit can split the freed logits' room. A head alone never frees it.
        if other_rows and chunks[-1].has_head and has_layers:
            working = max(working, 2 * self.logits)
        fetched = (
            min(IN_TRANSIT, sum(c.offload.num_layers for c in chunks)) * self.model.layer_bytes
        )
        if chunks[-1].offload.head:
            rows = min(HEAD_SLICE_ROWS, self.model.vocabulary) + 2 * HEAD_CHUNK_TOKENS
            fetched += 2 * rows * self.model.hidden * self.model.value_bytes
        return max(working + transfers, self.loading * has_layers) + fetched + LIBRARY_BYTES

    def holes(self, chunks: Sequence[Chunk], usual: int) -> int:
        """What the allocator loses: even in a small stage, as its largest tensors come and go."""
        count = sum(chunk.num_layers > 0 for chunk in chunks)
        head = 3 * self.logits // 4 * chunks[-1].has_head
        # Offloading one more layer must never take more room than it frees.
        moving = min(1.5, max(0, sum(c.offload.num_layers for c in chunks) - IN_TRANSIT))
        usual += min(FETCHING_HOLE_BYTES, int(moving * self.model.layer_bytes))
        return max(usual, count and max(head, count * 2 * self.workspace // 5))

    def _tables(self, count: int) -> int:
        return (min(count, 1) if self.model.tied else count) * self.model.table_bytes

    def _held(self, chunk: Chunk) -> int:
        """What a row in flight leaves in a chunk."""
        layers, recomputed, _, has_head, away = chunk
        inside = (layers - recomputed) * self.kept + recomputed * self.least
        inside -= away.activations * max(0, layers - 1) * self.hidden
        return inside + self.hidden + self.head_kept * has_head

    def _workspace(self, chunk: Chunk) -> int:
        # The recomputed layers come first, so each reuses the room of one that kept.
        layers, recomputed, _, _, away = chunk
        if not layers:
            return 0
        fetched = away.activations * min(IN_TRANSIT, layers - 1) * self.hidden
        return self.workspace + fetched + (self.kept - self.least) * (recomputed == layers)


def _most_rows(moments: Moments) -> list[int]:
    """The most that each chunk ever holds."""
    return list(map(max, zip(*moments, strict=True)))
