"""Lays a step's examples end to end in rows."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np

from ..planning.packing import pack, padded
from .examples import Examples
from .forms import IGNORED


class MicroBatch(NamedTuple):
    """One row. After `input_ids`, the fields are those of the model's `Row`."""

    input_ids: np.ndarray
    positions: np.ndarray
    dropout_keys: np.ndarray
    bounds: np.ndarray
    supervised: np.ndarray
    targets: np.ndarray


@dataclass(frozen=True)
class MicroBatcher:
    row_tokens: int
    row_multiple: int
    bucketed: bool
    attention_span: float
    num_replicas: int
    replica: int
    seed: int

    def rows(self, examples: Examples, indices: np.ndarray, step: int) -> list[MicroBatch]:
        """This replica's share of these examples."""
        lengths = examples.lengths[indices].tolist()
        rows = pack(lengths, self.row_tokens, self.num_replicas, self.attention_span)
        return [self._row(examples, indices[row].tolist(), step) for row in rows[self.replica]]

    def _row(self, examples: Examples, indices: list[int], step: int) -> MicroBatch:
        pieces = [examples[index] for index in indices]
        keys = [dropout_keys(self.seed, step, i, examples.lengths[i]) for i in indices]
        tokens = sum(map(len, keys))
        # The filler is an example of its own, so nothing sees it, and is not supervised.
        if filler := padded(tokens, self.row_multiple, self.bucketed) - tokens:
            pieces.append(np.repeat([[0], [IGNORED]], filler, axis=1))
            keys.append(np.zeros(filler, np.int32))
        lengths = list(map(len, keys))
        input_ids, labels = np.concatenate(pieces, axis=1, dtype=np.int64)
        positions = np.concatenate([np.arange(length) for length in lengths])
        predicted = np.flatnonzero((labels != IGNORED) & (positions > 0))
        positions[tokens:] = 0
        bounds = np.cumsum([0, *lengths], dtype=np.int32)
        return MicroBatch(
            input_ids[None],
            positions,
            np.concatenate(keys),
            bounds,
            predicted - 1,
            labels[predicted],
        )


def stand_in_row(tokens: int, example_tokens: int) -> MicroBatch:
    """A row of examples of that length, every token supervised, to time or try out layers."""
    whole, rest = divmod(tokens, example_tokens)
    lengths = [example_tokens] * whole + [rest] * (rest > 0)
    batcher = MicroBatcher(tokens, 1, False, inf, 1, 0, 0)
    return batcher.rows(Examples.of_ones(lengths), np.arange(len(lengths)), 0)[0]


def dropout_keys(seed: int, step: int, example: int, length: int) -> np.ndarray:
    """Random int32s for an example's tokens, whichever row they land in."""
    return np.random.default_rng([seed, step, example]).integers(-(2**31), 2**31, length, np.int32)
