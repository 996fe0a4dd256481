"""What the planner knows of a job: the model's sizes, and the lengths of its examples."""

from dataclasses import dataclass
from math import log2

from .packing import Prefixes

OPTIMIZER_BYTES = {"adamw": 8, "adamw_8bit": 2.04, "sgd": 0}


@dataclass(frozen=True)
class ModelShape:
    """A decoder-only model whose layers all cost the same. Widths count values per token."""

    num_layers: int
    hidden: int
    mlp: int
    query_width: int
    key_width: int
    vocabulary: int
    tied: bool
    quantization: str
    dtype: str
    matmul: str
    layer_weights: int
    """The values in a layer's frozen matrices."""
    layer_bytes: int
    """What they take as stored."""
    adapter_weights: int
    """The trainable values in a layer; where layers differ, the most."""
    adapter_ranks: int
    """The sum of their ranks."""
    dropout: bool
    optimizer_bytes: float
    """What the optimizer keeps for each trainable value."""
    compiles: bool = True
    """Whether its layers take the fast path on a card that has one."""
    replays: bool = True
    """Whether they can then be replayed from CUDA graphs."""
    active_experts: int = 0
    """For each token. `mlp` and `layer_weights` count those, and `layer_bytes` all."""
    idle_weights: int = 0
    """The values in the other experts' matrices."""
    normed_outputs: bool = False
    """Whether the attention's and the MLP's outputs pass through norms, as their inputs do."""
    normed_keys: bool = False
    """Whether queries and keys do."""
    dora: bool = False
    embedding_weights: int = 0
    """The trainable values in the embedding, like the next in the head."""
    head_weights: int = 0
    cache_bytes: int = 0
    """What a layer keeps of keys and values while text is generated."""

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def table_bytes(self) -> int:
        """The size of the embedding, and of the head."""
        return self.vocabulary * self.hidden * self.value_bytes

    @property
    def gated(self) -> bool:
        """Whether the MLP has a third matrix."""
        return self.layer_weights > 2 * self.hidden * (self.query_width + self.key_width + self.mlp)

    @property
    def exact_weights(self) -> int:
        """The values of a layer that the forward pass does not round to 8 bits."""
        sensitive = self.layer_weights - 2 * self.hidden * self.mlp
        return {"exact": self.layer_weights, "fp8": sensitive, "int8": 0}[self.matmul]

    @property
    def last_matmul_share(self) -> float:
        """The share of a layer's forward pass that compiled recomputation skips."""
        last = self.mlp * self.hidden * (1 if self.matmul == "int8" else 2)
        return 0 if self.normed_outputs else last / (self.layer_weights + self.exact_weights)

    @property
    def attention_span(self) -> float:
        """The example length at which attention costs as much as a layer's matmuls.

        Per token, the matmuls take 4 flops a weight, there and back. Causal attention takes 7
        flops per query value and position, at about half the matmuls' rate.
        """
        return 4 * self.layer_weights / (14 * self.query_width)


@dataclass(frozen=True)
class Workload:
    model: ModelShape
    lengths: tuple[int, ...]
    """The lengths of a typical step's examples. Time is predicted for this step."""
    supervised: tuple[int, ...]
    """How many tokens of each count in the loss."""
    heaviest: tuple[int, ...]
    """The lengths in the run's step with the most tokens. Memory must hold this one."""
    longest: int
    shortest: int
    prefixes: Prefixes | None = None
    """Of the typical step, if its examples may share tokens."""
    paired: bool = False
    """Whether each example is two sequences, which also pass through the starting model."""

    @classmethod
    def of_full_rows(cls, model: ModelShape, batch_size: int, length: int) -> "Workload":
        lengths = (length,) * batch_size
        return cls(model, lengths, (length - 1,) * batch_size, lengths, length, length)

    @property
    def longest_sequence(self) -> int:
        """Or of pairs, the mean of the longest one's two."""
        return self.longest // (1 + self.paired)

    @property
    def example_tokens(self) -> int:
        """The example length at which layers are timed: that of the average token's example."""
        if self.shortest == self.longest:
            return self.longest_sequence
        mean = sum(length**2 for length in self.lengths) / sum(self.lengths) / (1 + self.paired)
        # Coarse, so that similar data shares a measurement; and never a round length, which
        # would take the attention kernel that only equal examples get.
        return min(round(2 ** (round(2 * log2(mean)) / 2)) + 1, max(1, self.longest_sequence - 1))

    def largest_row(self, row_tokens: int, shared: bool = False) -> int:
        """The most tokens that packing to `row_tokens` can put in one row."""
        if self.shortest == self.longest and not shared:
            row_tokens -= row_tokens % self.longest
        return max(self.longest, min(row_tokens, sum(self.heaviest)))
