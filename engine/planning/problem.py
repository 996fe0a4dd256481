"""A layout with everything fixed but the partition: what a partitioner is given."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property, partial
from itertools import chain
from typing import NamedTuple

from .memory import ALLOCATOR_SHARE, UNEVEN_ALLOCATOR_SHARE, Chunk, Footprint
from .offload import RESIDENT, Allowance, Level, Offload, Saving, savings
from .passes import pass_seconds
from .profiles import Card, Profile
from .rows import Rows, Seconds
from .schedules import Schedule, in_flight
from .simulator import Durations, Simulator, Span, simulator
from .workload import Workload

Counts = Sequence[int]
"""A partition: the number of decoder layers in each chunk, in model order."""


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
    host_bytes: int
    """What it offloads."""

    @property
    def num_offloaded(self) -> int:
        return sum(chunk.offload.num_layers for chunk in self.chunks)


class Problem:
    """Chunk 0 also holds the embedding, and the last chunk the head."""

    def __init__(
        self,
        workload: Workload,
        profile: Profile,
        schedule: Schedule,
        rows: Rows,
        recompute: str,
        allowance: Allowance,
    ) -> None:
        self.model, self.link = workload.model, profile.link
        self.schedule, self.rows, self.recompute = schedule, rows, recompute
        self.allowance, self._paired = allowance, workload.paired
        self._even_rows = workload.shortest == workload.longest
        self._reserve = (
            ALLOCATOR_SHARE if self._even_rows or rows.graphs else UNEVEN_ALLOCATOR_SHARE
        )
        self.num_layers = workload.model.num_layers
        self.num_stages, self.num_chunks = schedule.num_stages, len(schedule.placement)
        width = rows.num_replicas
        self.cards: list[Sequence[Card]] = [
            profile.cards[stage * width : (stage + 1) * width] for stage in range(self.num_stages)
        ]
        """Each stage's cards, one per replica. The slowest and the smallest of them count."""
        turns = self.num_chunks == self.num_stages and schedule.name != "gpipe"
        self._passes = partial(pass_seconds, turns)
        self._loads: dict[tuple[int, ...], Load] = {}
        self._steps: dict[tuple[int, ...], float] = {}
        self._last_saving: dict[int, int] = {}

    def load(self, stage: int, counts: Counts) -> Load:
        """The stage recomputes and offloads as little as lets it fit."""
        key = (stage, *[counts[chunk] for chunk in self._chunks[stage]])
        if key not in self._loads:
            self._loads[key] = self._fastest_fit(stage, counts)
        return self._loads[key]

    def loads(self, counts: Counts) -> list[Load]:
        return [self.load(stage, counts) for stage in range(self.num_stages)]

    def fits(self, counts: Counts) -> bool:
        return not self.excess_bytes(counts)

    def excess_bytes(self, counts: Counts) -> int:
        """By how much the fullest card or host overflows."""
        loads = self.loads(counts)
        return max(self.host_excess_bytes(loads), *(load.excess_bytes for load in loads))

    def host_excess_bytes(self, loads: Sequence[Load]) -> int:
        taken: Counter[int] = Counter()
        excess = 0
        for load, cards in zip(loads, self.cards, strict=True):
            for card in cards if load.host_bytes else ():
                taken[card.machine] += load.host_bytes
                if card.host_bytes is not None:
                    excess = max(excess, taken[card.machine] - card.host_bytes)
        return excess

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
        pace = self.pace(counts)
        durations = [[pace * seconds for seconds in row] for row in self._durations(counts)]
        return self._simulator(0).spans(durations)

    def pace(self, counts: Counts) -> float:
        """What the cards' timings come to in the typical step."""
        return self._pace(counts, self._simulator(0).seconds(self._durations(counts)))

    def step_seconds(self, counts: Counts) -> float:
        """The simulated step, with a pair's reference pass, the reduction and the optimizer."""
        if (key := tuple(counts)) not in self._steps:
            durations = self._durations(key)
            ends = [
                self._simulator(num_frozen).seconds(durations)
                for num_frozen in (0, self.num_chunks)[: 1 + self._paired]
            ]
            self._steps[key] = sum(ends) * self._pace(key, ends[0])
        return self._steps[key] + self._update_seconds(key)

    def least_seconds(self, counts: Counts) -> float:
        """A bound on `step_seconds` that needs no simulation.

        A stage waits for the first row to reach it, does its work, and its last row then returns.
        """
        loads, chunks = self.loads(counts), self.chunks(counts)
        if self.schedule.name == "naive":
            return (bound := sum(load.seconds for load in loads)) * self._pace(counts, bound)
        bound = waited = 0.0
        for chunk, stage in zip(chunks, self.schedule.placement[: self.num_stages], strict=False):
            bound = max(bound, waited + loads[stage].seconds)
            rows = self._seconds[stage][0]
            waited += self._passes(chunk, rows[0])[0] + self._passes(chunk, rows[-1])[1]
        return bound * self._pace(counts, bound) + self._update_seconds(counts)

    def _simulator(self, num_frozen_chunks: int) -> Simulator:
        return simulator(self.schedule, len(self.rows.tokens), num_frozen_chunks)

    def _durations(self, counts: Counts) -> Durations:
        chunks = list(zip(self.chunks(counts), self.schedule.placement, strict=True))
        token_bytes = self.model.hidden * self.model.value_bytes

        def of_row(row: int) -> list[float]:
            passes = (self._passes(chunk, self._seconds[stage][0][row]) for chunk, stage in chunks)
            return [*chain(*passes), self.link.seconds(self.rows.tokens[row] * token_bytes)]

        sizes = list(zip(self.rows.tokens, self.rows.supervised, strict=True))
        one_of_each = {size: row for row, size in enumerate(sizes)}
        by_size = {size: of_row(row) for size, row in one_of_each.items()}
        return [by_size[size] for size in sizes]

    def _pace(self, counts: Counts, seconds: float) -> float:
        """What a step's time comes to, given that a CPU rank gains speed while others wait."""
        ranks, alone = self.num_stages * self.rows.num_replicas, self.cards[0][0].timings.alone
        if alone == 1 or ranks == 1:
            return 1.0
        busy = self.rows.num_replicas * sum(load.seconds for load in self.loads(counts))
        return 1 - (1 - alone) * (ranks - max(1, busy / seconds)) / (ranks - 1)

    @cached_property
    def _chunks(self) -> list[list[int]]:
        return [self.schedule.chunks_of(stage) for stage in range(self.num_stages)]

    @cached_property
    def _seconds(self) -> list[tuple[list[Seconds], Seconds]]:
        return [
            max((self.rows.seconds(c.timings) for c in cards), key=lambda s: s[1].backward)
            for cards in self.cards
        ]

    @cached_property
    def _memory(self) -> list[tuple[Card, Footprint, set[tuple[int, ...]]]]:
        return [
            (
                min(cards, key=lambda card: card.memory_bytes - card.context_bytes),
                Footprint(
                    self.model, self.rows.largest, all(c.fast for c in cards), self.rows.most_keys
                ),
                moments,
            )
            for cards, moments in zip(
                self.cards, in_flight(self.schedule, self.rows.most), strict=True
            )
        ]

    def _fastest_fit(self, stage: int, counts: Counts) -> Load:
        most = min(self.allowance.most, Level.EMBEDDING if self.rows.graphs else Level.LAYERS)
        total = sum(counts[chunk] for chunk in self._chunks[stage])
        steps = savings(total, self.recompute, self.allowance.least, most)

        @cache
        def load(index: int) -> Load:
            return self._load(stage, counts, steps[index])

        def fits(index: int) -> bool:
            return index == len(steps) - 1 or not load(index).excess_bytes

        # Partitioners ask about neighbouring counts, so the last answer is close to this one.
        index = min(len(steps) - 1, self._last_saving.get(stage, 0))
        if stage not in self._last_saving and not fits(0):
            index = bisect_left(range(len(steps)), True, key=fits)
        while index and fits(index) and fits(index - 1):
            index -= 1
        while not fits(index):
            index += 1
        self._last_saving[stage] = index
        return load(index)

    def _load(self, stage: int, counts: Counts, saving: Saving) -> Load:
        card, footprint, moments = self._memory[stage]
        chunks = self._cut(stage, counts, saving)
        seconds = sum(sum(self._passes(chunk, self._seconds[stage][1])) for chunk in chunks)
        if self.rows.graphs:
            working = footprint.replaying(chunks, moments, self._even_rows)
        else:
            working = footprint.working(chunks, moments, self.rows.most_full)
        weights = footprint.weights(chunks)
        other_rows = (self.rows.most - 1) * (self.num_stages > 1)
        tensors = weights + footprint.beside_weights(chunks, working, other_rows)
        peak = tensors + footprint.holes(chunks, int(self._reserve * tensors)) + card.context_bytes
        host = footprint.on_host(chunks, moments) if any(any(c.offload) for c in chunks) else 0
        return Load(chunks, seconds, weights, tensors, peak, max(0, peak - card.memory_bytes), host)

    def _cut(self, stage: int, counts: Counts, saving: Saving) -> tuple[Chunk, ...]:
        """The stage's chunks. The earlier one holds its rows longer, so it recomputes first."""
        level, num_recomputed, num_offloaded = saving
        given, chunks = self.allowance.parts, []
        for chunk in self._chunks[stage]:
            count, is_first, is_last = counts[chunk], chunk == 0, chunk == self.num_chunks - 1
            recomputed, offload = min(count, num_recomputed), RESIDENT
            num_recomputed -= recomputed
            if given or level > Level.EMBEDDING or (level and is_first):
                before = sum(counts[:chunk])
                fixed = sum(before < part <= before + count for part in given)
                more = min(count - fixed, num_offloaded)
                num_offloaded -= more
                offload = Offload(
                    is_first and (0 in given or (level > Level.NONE and self._frees_embedding)),
                    level >= Level.ACTIVATIONS,
                    level >= Level.OPTIMIZER and self.model.optimizer_bytes > 0,
                    fixed + more,
                    is_last and self.num_layers + 1 in given,
                )
            chunks.append(Chunk(count, recomputed, is_first, is_last, offload))
        return tuple(chunks)

    @cached_property
    def _frees_embedding(self) -> bool:
        """Not if the head needs the same table on the same card, or the host lacks the room."""
        first, last = self.schedule.placement[0], self.schedule.placement[-1]
        shared = (
            self.model.tied and first == last and self.num_layers + 1 not in self.allowance.parts
        )
        room = self.cards[first][0].host_bytes
        return not shared and (
            room is None or room >= self.model.table_bytes * self.rows.num_replicas
        )

    def _update_seconds(self, counts: Counts) -> float:
        model, replicas, seconds = self.model, self.rows.num_replicas, []
        reduction = (
            model.adapter_weights * 8 * (replicas - 1) / replicas / self.link.bytes_per_second
        )
        for cards, load in zip(self.cards, self.loads(counts), strict=True):
            timings, away = cards[0].timings, load.chunks[0].offload.optimizer
            state = (
                2 * model.adapter_weights * model.optimizer_bytes / timings.host_bytes_per_second
            )
            layers = sum(chunk.num_layers for chunk in load.chunks)
            seconds.append(layers * (timings.update + reduction + away * state))
        return max(seconds)
