"""A layout with everything fixed but the partition: what a partitioner is given."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from .memory import ALLOCATOR_SHARE, Chunk, Footprint
from .packing import pack, padded
from .profiles import Card, Profile, Timings
from .schedules import Pass, Schedule, in_flight, program
from .simulator import Span, simulate
from .workload import Workload

Counts = Sequence[int]
"""A partition: the number of decoder layers in each chunk, in model order."""


class Seconds(NamedTuple):
    """What the parts of the model take over one row, or over several."""

    forward: float
    backward: float
    recomputed_backward: float
    embedding: float
    head_forward: float
    head_backward: float


class Rows:
    """The typical step's micro-batches on its busiest replica, and what they cost on each card."""

    def __init__(
        self, workload: Workload, profile: Profile, tokens: int, num_replicas: int, graphs: bool
    ) -> None:
        self.target_tokens, self.num_replicas, self.graphs = tokens, num_replicas, graphs
        lengths, span = workload.lengths, workload.model.attention_span
        pad = partial(padded, multiple=profile.row_multiple, bucketed=graphs)
        rows = pack(lengths, tokens, num_replicas, span)[0]
        self.tokens = [pad(sum(lengths[i] for i in row)) for row in rows]
        self.supervised = [sum(workload.supervised[i] for i in row) for row in rows]
        self.largest = pad(workload.largest_row(tokens))
        self.most = max(len(rows), len(pack(workload.heaviest, tokens, num_replicas, span)[0]))
        # A lighter step may pack into one row more, for which graphs would need a slot.
        self.most += graphs and workload.shortest < workload.longest
        self.most_full = (sum(workload.heaviest) + self.most * profile.row_multiple) / self.largest
        """How many rows of the largest size a step's tokens would fill."""
        self._seconds: dict[Timings, tuple[list[Seconds], Seconds]] = {}

    def seconds(self, t: Timings) -> tuple[list[Seconds], Seconds]:
        """For each row, and for all together."""
        if t not in self._seconds:
            curves = (t.forward, t.backward, t.recomputed_backward)
            layer = list(zip(curves, (0, 0, 0) if self.graphs else t.launch, strict=True))
            each = [
                Seconds._make(
                    [max(t.at(curve, tokens), launch) for curve, launch in layer]
                    + [t.at(t.embedding, tokens)]
                    + [t.at(curve, supervised) for curve in (t.head_forward, t.head_backward)]
                )
                for tokens, supervised in zip(self.tokens, self.supervised, strict=True)
            ]
            self._seconds[t] = each, Seconds(*map(sum, zip(*each, strict=True)))
        return self._seconds[t]


class Load(NamedTuple):
    """A stage under a partition."""

    chunks: tuple[Chunk, ...]
    seconds: float
    """The time it computes in a step."""
    weight_bytes: int
    tensor_bytes: int
    """The peak of all its tensors."""
    peak_bytes: int
    """The same with the allocator's reserve and the CUDA context."""
    excess_bytes: int
    """By how much that overflows its card; 0 if it fits."""


class Problem:
    """Chunk 0 also holds the embedding, and the last chunk the head."""

    def __init__(
        self, workload: Workload, profile: Profile, schedule: Schedule, rows: Rows, recompute: str
    ) -> None:
        self.model, self.link = workload.model, profile.link
        self.schedule, self.rows, self.recompute = schedule, rows, recompute
        self.num_layers = workload.model.num_layers
        self.num_stages, self.num_chunks = schedule.num_stages, len(schedule.placement)
        width = rows.num_replicas
        self.cards: list[Sequence[Card]] = [
            profile.cards[stage * width : (stage + 1) * width] for stage in range(self.num_stages)
        ]
        """Each stage's cards, one per replica. The slowest and the smallest of them count."""
        self._loads: dict[tuple[int, ...], Load] = {}
        self._last_recomputed = [0] * self.num_stages

    def load(self, stage: int, counts: Counts) -> Load:
        """With `recompute` auto, the stage recomputes as few layers as let it fit."""
        key = (stage, *[counts[chunk] for chunk in self._chunks[stage]])
        if key not in self._loads:
            self._loads[key] = self._least_recomputed(stage, key[1:])
        return self._loads[key]

    def loads(self, counts: Counts) -> list[Load]:
        return [self.load(stage, counts) for stage in range(self.num_stages)]

    def fits(self, counts: Counts) -> bool:
        return not any(load.excess_bytes for load in self.loads(counts))

    def chunks(self, counts: Counts) -> list[Chunk]:
        """In model order."""
        return [
            self.load(stage, counts).chunks[self._chunks[stage].index(chunk)]
            for chunk, stage in enumerate(self.schedule.placement)
        ]

    def layer_seconds(self, stage: int) -> float:
        """What a step spends on one decoder layer there, without recomputation."""
        total = self._seconds[stage][1]
        return total.forward + total.backward

    def head_seconds(self) -> float:
        total = self._seconds[self.schedule.placement[-1]][1]
        return total.head_forward + total.head_backward

    def simulate(self, counts: Counts) -> list[Span]:
        """The passes and transfers of the typical step."""
        table = [
            [_pass_seconds(chunk, row) for row in self._seconds[stage][0]]
            for chunk, stage in zip(self.chunks(counts), self.schedule.placement, strict=True)
        ]
        row_bytes = self.model.hidden * self.model.value_bytes
        transfers = [self.link.seconds(tokens * row_bytes) for tokens in self.rows.tokens]

        def compute_seconds(work: Pass) -> float:
            return table[work.chunk][work.micro_batch][work.backward]

        instructions = program(self.schedule, len(transfers))
        return simulate(instructions, compute_seconds, lambda work: transfers[work.micro_batch])

    def step_seconds(self, counts: Counts) -> float:
        """The simulated step, with the gradients' reduction and the optimizer."""
        return max(span.end for span in self.simulate(counts)) + self._update_seconds(counts)

    def least_seconds(self, counts: Counts) -> float:
        """A bound on `step_seconds` that needs no simulation.

        A stage waits for the first row to reach it, does its work, and its last row then returns.
        """
        loads, chunks = self.loads(counts), self.chunks(counts)
        if self.schedule.name == "naive":
            return sum(load.seconds for load in loads)
        bound = waited = 0.0
        for chunk, stage in zip(chunks, self.schedule.placement[: self.num_stages], strict=False):
            bound = max(bound, waited + loads[stage].seconds)
            rows = self._seconds[stage][0]
            waited += _pass_seconds(chunk, rows[0])[0] + _pass_seconds(chunk, rows[-1])[1]
        return bound + self._update_seconds(counts)

    @cached_property
    def _chunks(self) -> list[list[int]]:
        return [self.schedule.chunks_of(stage) for stage in range(self.num_stages)]

    @cached_property
    def _seconds(self) -> list[tuple[list[Seconds], Seconds]]:
        return [
            max((self.rows.seconds(card.timings) for card in cards), key=lambda s: s[1].backward)
            for cards in self.cards
        ]

    @cached_property
    def _memory(self) -> list[tuple[Card, Footprint, set[tuple[int, ...]]]]:
        return [
            (
                min(cards, key=lambda card: card.memory_bytes - card.context_bytes),
                Footprint(self.model, self.rows.largest, all(card.fast for card in cards)),
                moments,
            )
            for cards, moments in zip(
                self.cards, in_flight(self.schedule, self.rows.most), strict=True
            )
        ]

    def _least_recomputed(self, stage: int, own: tuple[int, ...]) -> Load:
        total = sum(own)
        if self.recompute != "auto":
            return self._load(stage, own, total if self.recompute == "full" else 0)
        # Partitioners ask about neighbouring counts, so the last answer is close to this one.
        count = min(total, self._last_recomputed[stage])
        load = self._load(stage, own, count)
        while count and not load.excess_bytes:
            if (fewer := self._load(stage, own, count - 1)).excess_bytes:
                break
            load, count = fewer, count - 1
        while count < total and load.excess_bytes:
            count += 1
            load = self._load(stage, own, count)
        self._last_recomputed[stage] = count
        return load

    def _load(self, stage: int, own: tuple[int, ...], num_recomputed: int) -> Load:
        card, footprint, moments = self._memory[stage]
        chunks, seconds = [], 0.0
        # The earlier chunk holds its rows longer, so it recomputes first.
        for chunk, count in zip(self._chunks[stage], own, strict=True):
            recomputed = min(count, num_recomputed)
            num_recomputed -= recomputed
            chunks.append(Chunk(count, recomputed, chunk == 0, chunk == self.num_chunks - 1))
            seconds += sum(_pass_seconds(chunks[-1], self._seconds[stage][1]))
        if self.rows.graphs:
            working = footprint.replaying(chunks, moments)
        else:
            working = footprint.working(chunks, moments, self.rows.most_full)
        weights = footprint.weights(chunks)
        tensors = weights + footprint.beside_weights(chunks, working, self.num_stages > 1)
        peak = int(tensors * (1 + ALLOCATOR_SHARE)) + card.context_bytes
        return Load(
            tuple(chunks), seconds, weights, tensors, peak, max(0, peak - card.memory_bytes)
        )

    def _update_seconds(self, counts: Counts) -> float:
        replicas = self.rows.num_replicas
        gradients = self.model.adapter_weights * 4 * 2 * (replicas - 1) / replicas
        return max(
            sum(counts[chunk] for chunk in chunks)
            * (cards[0].timings.update + gradients / self.link.bytes_per_second)
            for cards, chunks in zip(self.cards, self._chunks, strict=True)
        )


def _pass_seconds(chunk: Chunk, row: Seconds) -> tuple[float, float]:
    """The forward and the backward pass."""
    layers, recomputed, has_embedding, has_head = chunk
    return (
        layers * row.forward + has_embedding * row.embedding + has_head * row.head_forward,
        (layers - recomputed) * row.backward
        + recomputed * row.recomputed_backward
        + has_head * row.head_backward,
    )
