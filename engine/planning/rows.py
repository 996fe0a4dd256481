"""The ways to cut a step into micro-batches, and what each costs on a card."""

from collections.abc import Iterator
from functools import cache, partial
from math import ceil
from typing import NamedTuple

from ..config import HEAD_CHUNK_TOKENS
from .packing import pack, pack_shared, padded
from .profiles import Profile, Timings
from .workload import Workload

MOST_ROW_TOKENS = 16384
"""Longer rows gain nothing, and take memory."""
KEY_PRICE = 0.01
"""Where tokens are shared, what gathering one key costs, as a share of a token's way through."""
UNEVEN_PRICE = 0.06
"""What rows of equal examples lose with the attention kernel that only they get."""
LEAST_SAVING = 0.04
"""Sharing is tried if it saves this share of a typical step's tokens."""


class Seconds(NamedTuple):
    """What the parts of the model take over one row, or over several."""

    forward: float
    backward: float
    recomputed_backward: float
    embedding: float
    head_forward: float
    head_backward: float
    layer_copy: float
    """From host memory, like the next two."""
    hidden_copy: float
    head_copy: float


class Rows:
    """The typical step's micro-batches on its busiest replica."""

    def __init__(
        self,
        workload: Workload,
        profile: Profile,
        tokens: int,
        num_replicas: int,
        graphs: bool = False,
        shared: bool = False,
    ) -> None:
        self.target_tokens, self.num_replicas, self.graphs = tokens, num_replicas, graphs
        lengths, span, prefixes = workload.lengths, workload.model.attention_span, workload.prefixes
        pad = partial(padded, multiple=profile.row_multiple, bucketed=graphs)
        self.largest = pad(workload.largest_row(tokens, shared))
        self.most = len(pack(workload.heaviest, tokens, num_replicas, span)[0])
        self.most_keys, self._price = 0, 1.0
        if shared and prefixes:
            spread = sum(lengths) / prefixes.tokens(range(len(lengths)))
            self.most_keys = min(ceil(1.5 * spread) * self.largest, pad(sum(workload.heaviest)))
            self.most_keys = max(self.most_keys, self.largest)
            self._price += KEY_PRICE * spread + UNEVEN_PRICE * (
                workload.shortest == workload.longest
            )
            self.most *= 2  # runs of neighbours fill rows less well, in a step that shares nothing
            rows = pack_shared(prefixes, tokens, self.most_keys, num_replicas)[0]
            self.tokens = [pad(prefixes.tokens(row)) for row in rows]
        else:
            rows = pack(lengths, tokens, num_replicas, span)[0]
            self.tokens = [pad(sum(lengths[i] for i in row)) for row in rows]
        counts = (sum(workload.supervised[i] for i in row) for row in rows)
        self.supervised = list(map(min, counts, self.tokens))
        # A lighter step may pack into one row more, for which graphs would need a slot.
        self.most = max(len(rows), self.most) + (graphs and workload.shortest < workload.longest)
        self.most_full = (sum(workload.heaviest) + self.most * profile.row_multiple) / self.largest
        """How many rows of the largest size a step's tokens would fill."""
        self._model = workload.model
        self._seconds: dict[Timings, tuple[list[Seconds], Seconds]] = {}

    def seconds(self, t: Timings) -> tuple[list[Seconds], Seconds]:
        """For each row, and for all together."""
        if t not in self._seconds:
            curves = (t.forward, t.backward, t.recomputed_backward)
            layer = list(zip(curves, (0, 0, 0) if self.graphs else t.launch, strict=True))

            @cache
            def of_row(tokens: int, supervised: int) -> Seconds:
                passes = [self._price * max(t.at(curve, tokens), least) for curve, least in layer]
                passes += [t.at(t.embedding, tokens)]
                passes += [t.at(curve, supervised) for curve in (t.head_forward, t.head_backward)]
                copies = [n / t.host_bytes_per_second for n in self._copies(tokens, supervised)]
                return Seconds(*passes, *copies)

            each = list(map(of_row, self.tokens, self.supervised))
            self._seconds[t] = each, Seconds(*map(sum, zip(*each, strict=True)))
        return self._seconds[t]

    def _copies(self, tokens: int, supervised: int) -> tuple[int, int, int]:
        """Bytes. An offloaded head comes over twice for each chunk of tokens."""
        model = self._model
        head = 2 * ceil(supervised / HEAD_CHUNK_TOKENS) * model.table_bytes
        return model.layer_bytes, tokens * model.hidden * model.value_bytes, head


def packings(
    workload: Workload,
    profile: Profile,
    replicas: int,
    fixed_tokens: int | None,
    cuda_graphs: str,
    leanest_only: bool,
) -> Iterator[Rows]:
    """At each size worth a try: plain, from CUDA graphs where the host would lag, and shared."""
    can_replay = workload.model.replays and all(card.fast for card in profile.cards)
    wanted, prefixes = cuda_graphs if can_replay else "none", workload.prefixes
    saving = prefixes and 1 - prefixes.tokens(range(len(prefixes.alone))) / sum(prefixes.lengths)
    may_share = saving and saving >= LEAST_SAVING and wanted != "full" and not leanest_only
    for shared in (False, True) if may_share else (False,):
        sizes = [fixed_tokens] if fixed_tokens else _row_sizes(workload, replicas, shared)
        sizes = sizes[:1] if leanest_only else sizes[::-1]
        each = [Rows(workload, profile, size, replicas, shared=shared) for size in sizes]
        # Of the sizes that cut the typical step alike, the smallest takes the least memory.
        for rows in {tuple(rows.tokens): rows for rows in each}.values():
            if wanted != "full":
                yield rows
            timings = (card.timings for card in profile.cards)
            lags = any(t.at(t.forward, rows.tokens[0]) < t.launch[0] for t in timings)
            if wanted == "full" or (wanted == "auto" and lags and not shared):
                yield Rows(workload, profile, rows.target_tokens, replicas, graphs=True)


def _row_sizes(workload: Workload, replicas: int, shared: bool) -> list[int]:
    """From one example a row up to the whole step, in strides of about 1.4."""
    sizes = sorted(base << shift for base in (16, 24) for shift in range(11))
    shortest, step_tokens = workload.shortest, sum(workload.heaviest)
    least = max((size for size in sizes if size <= shortest), default=16)
    sizes = [size for size in sizes if least <= size <= min(MOST_ROW_TOKENS, 1.5 * step_tokens)]
    if shared:
        return sizes or [least]
    if shortest == workload.longest:
        return sorted({max(1, size // shortest) * shortest for size in sizes} | {shortest})
    return [_tightened(size, step_tokens, replicas) for size in sizes or [least]]


def _tightened(row_tokens: int, step_tokens: int, replicas: int) -> int:
    """The size that the heaviest step's rows would have. Room beyond it would only take memory."""
    count = replicas * ceil(step_tokens / row_tokens / replicas)
    return min(row_tokens, 16 * ceil(1.02 * step_tokens / count / 16))
