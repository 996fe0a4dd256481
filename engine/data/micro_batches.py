"""Lays a step's examples end to end in rows, where those that start alike may share tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np

from ..planning.packing import pack, pack_shared, padded
from ..planning.planner import Plan
from ..planning.profiles import Profile
from .examples import Example, Examples
from .forms import IGNORED
from .prefixes import common_length, in_prefix_order


class MicroBatch(NamedTuple):
    """One row. After the first two, the fields are those of the model's `Row`."""

    examples: np.ndarray
    input_ids: np.ndarray
    positions: np.ndarray
    dropout_keys: np.ndarray
    keys: np.ndarray
    bounds: np.ndarray
    supervised: np.ndarray
    targets: np.ndarray
    picks: np.ndarray
    pick_bounds: np.ndarray


@dataclass(frozen=True)
class MicroBatcher:
    row_tokens: int
    row_multiple: int = 1
    bucketed: bool = False
    attention_span: float = inf
    num_replicas: int = 1
    replica: int = 0
    seed: int = 0
    most_keys: int = 0
    """The most tokens that a row's examples may have unshared; 0 shares nothing."""

    @classmethod
    def of(cls, plan: Plan, profile: Profile, replica: int, seed: int) -> "MicroBatcher":
        rows = plan.micro_batch_tokens, profile.row_multiple, plan.cuda_graphs
        span = profile.model.attention_span
        return cls(*rows, span, plan.num_replicas, replica, seed, plan.most_keys)

    def rows(self, examples: Examples, indices: np.ndarray, step: int) -> list[MicroBatch]:
        """This replica's share of these examples."""
        if self.most_keys:
            indices, prefixes = in_prefix_order(examples, indices)
            rows = pack_shared(prefixes, self.row_tokens, self.most_keys, self.num_replicas)
        else:
            lengths = examples.lengths[indices].tolist()
            rows = pack(lengths, self.row_tokens, self.num_replicas, self.attention_span)
        return [self.row(examples, indices[row], step) for row in rows[self.replica]]

    def row(self, examples: Examples, indices: np.ndarray, step: int) -> MicroBatch:
        sequences = [each for index in indices for each in examples.sequences(index)]
        places, segments = self._lay_out(sequences)
        tokens = sum(own for own, _ in segments)
        size = padded(tokens, self.row_multiple, self.bucketed)
        input_ids, positions = np.zeros((2, size), np.int64)
        keys, predictions = np.zeros(size, np.int32), []
        noise = _noise(self.seed, step, max(map(len, places)))
        for (ids, labels), own in zip(sequences, places, strict=True):
            input_ids[own], positions[own], keys[own] = ids, range(len(own)), _hashed(ids, noise)
            counted = np.flatnonzero(labels[1:] != IGNORED)
            predictions.append(own[counted] << 32 | labels[1:][counted])
        # The filler is a sequence of its own, so nothing sees it, and is not supervised.
        segments += [(size - tokens, np.arange(tokens, size))] * (size > tokens)
        lengths = [(0, 0), *((own, len(seen)) for own, seen in segments)]
        distinct, picks = np.unique(np.concatenate(predictions), return_inverse=True)
        return MicroBatch(
            indices,
            input_ids[None],
            positions,
            keys,
            np.concatenate([seen for _, seen in segments]),
            np.cumsum(lengths, axis=0, dtype=np.int32).T.copy(),
            distinct >> 32,
            distinct & (2**32 - 1),
            picks,
            np.cumsum([0, *map(len, predictions)]),
        )

    def _lay_out(
        self, sequences: Sequence[Example]
    ) -> tuple[list[np.ndarray], list[tuple[int, np.ndarray]]]:
        """Where each one's tokens lie; and in row order, how many are new, beside those places."""
        order = list(range(len(sequences)))
        if self.most_keys:  # then each shares the most with the one just before it
            order.sort(key=lambda index: sequences[index][0].tobytes())
        places, segments, end = [np.arange(0)] * len(order), [], 0
        for before, index in zip([None, *order], order, strict=False):
            ids, shared = sequences[index][0], np.arange(0)
            if self.most_keys and before is not None:
                shared = places[before][: common_length(ids, sequences[before][0])]
            start, end = end, end + len(ids) - len(shared)
            places[index] = np.concatenate([shared, np.arange(start, end)])
            segments += [(end - start, places[index])] * (end > start)
        return places, segments


def stand_in_row(tokens: int, example_tokens: int, num_keys: int = 0) -> MicroBatch:
    """A row of examples of that length, every token supervised, to time or try out layers.

    With more keys than tokens, its examples see the first token again and again.
    """
    whole, rest = divmod(tokens, example_tokens)
    lengths = [example_tokens] * whole + [rest] * (rest > 0)
    examples = Examples.of([np.ones((2, length), np.int32) for length in lengths])
    (row,) = MicroBatcher(tokens).rows(examples, np.arange(len(lengths)), 0)
    more = max(0, num_keys - tokens) // len(lengths)
    keys = np.insert(row.keys, row.bounds[1, :-1].repeat(more), 0)
    row.bounds[1] += more * np.arange(len(lengths) + 1, dtype=np.int32)
    return row._replace(keys=keys)


def dropout_keys(seed: int, step: int, ids: np.ndarray) -> np.ndarray:
    """A random int32 for each token, from it and those before it: sharing does not change it."""
    return _hashed(ids, _noise(seed, step, len(ids)))


def _noise(seed: int, step: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, step]).integers(0, 2**64, length, np.uint64)


def _hashed(ids: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return (np.cumsum((ids.astype(np.uint64) + 1) * noise[: len(ids)]) >> 32).astype(np.int32)
