"""Rows become examples that fit `max_length`, end to end in a file that is mapped into memory."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..config import Options
from ..errors import UserError
from .fields import BadRow
from .forms import IGNORED, Text, Tokens, recognise, tokenise
from .readers import Placed

BATCH_ROWS, BATCH_CHARACTERS = 1024, 2**21
"""The most that is tokenised at once."""

Example = np.ndarray
"""(2, tokens) int32: the ids, and the unshifted labels."""


class Index(NamedTuple):
    """What is known of a file of examples without reading it."""

    lengths: np.ndarray
    supervised: np.ndarray
    rows: np.ndarray
    """For each example, its row, counted among those that were not dropped."""
    num_cut_rows: int
    num_dropped_rows: int
    """Rows with no supervised token within `max_length`."""
    digest: str
    """Of the examples themselves."""


@dataclass(frozen=True)
class Examples:
    tokens: np.ndarray
    """(all tokens, 2): each one's id and label."""
    starts: np.ndarray
    lengths: np.ndarray
    supervised: np.ndarray

    @classmethod
    def in_file(cls, file: BinaryIO, index: Index) -> "Examples":
        total = int(index.lengths.sum())
        tokens = np.memmap(file, np.int32, "r", shape=(total, 2)) if total else np.empty((0, 2))
        return cls(tokens, np.cumsum(index.lengths) - index.lengths, *index[:2])

    @classmethod
    def of_ones(cls, lengths: Sequence[int]) -> "Examples":
        each = np.array(lengths)
        return cls(np.ones((each.max(), 2), np.int32), each * 0, each, each - 1)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        return np.asarray(self.tokens[self.starts[index] :][: self.lengths[index]].T)

    def only(self, chosen: np.ndarray) -> "Examples":
        return Examples(
            self.tokens, self.starts[chosen], self.lengths[chosen], self.supervised[chosen]
        )


def write_examples(
    file: BinaryIO,
    rows: Iterable[Placed],
    tokenizer: Any | None,
    vocabulary: int,
    options: Options,
    advance: Callable[[int], None],
) -> Index:
    """`advance` is told how many more rows are done."""
    lengths, supervised, owners = array("q"), array("q"), array("q")
    num_kept = num_cut = num_dropped = 0
    digest = hashlib.sha256()
    for places, batch in _batches(rows, tokenizer, options):
        for place, tokens in zip(
            places, tokenise(batch, tokenizer, options.train_on_inputs), strict=True
        ):
            with _at(place):
                whole = _stacked(tokens, vocabulary)
            count = len(lengths)
            for piece in _pieces(whole, tokens.answer_ends, options.max_length):
                # Nothing predicts the first token.
                if num_supervised := np.count_nonzero(piece[1:, 1] != IGNORED):
                    file.write(piece.data)
                    digest.update(piece.data)
                    lengths.append(len(piece))
                    supervised.append(int(num_supervised))
                    owners.append(num_kept)
            if len(lengths) == count:
                num_dropped += 1
            else:
                num_kept += 1
                num_cut += len(whole) > options.max_length and tokens.answer_ends is not None
        advance(len(batch))
    file.flush()
    digest.update(lengths)
    arrays = np.array(lengths), np.array(supervised), np.array(owners)
    return Index(*arrays, num_cut, num_dropped, digest.hexdigest())


def _batches(
    rows: Iterable[Placed], tokenizer: Any | None, options: Options
) -> Iterator[tuple[list[str], list[Text | Tokens]]]:
    places: list[str] = []
    batch: list[Text | Tokens] = []
    size, names = 0, options.column_names()
    for place, row in rows:
        with _at(place):
            batch.append(recognise(row, tokenizer, names))
        places.append(place)
        size += len(batch[-1][0])
        if len(batch) == BATCH_ROWS or size > BATCH_CHARACTERS:
            yield places, batch
            places, batch, size = [], [], 0
    yield places, batch


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except BadRow as fault:
        raise UserError(f"{place}: {fault}.") from None


def _stacked(tokens: Tokens, vocabulary: int) -> np.ndarray:
    ids = np.concatenate([tokens.input_ids, tokens.labels[tokens.labels != IGNORED]])
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if len(outside):
        raise BadRow(f"token id {outside[0]} is outside the model's vocabulary of {vocabulary}")
    return np.ascontiguousarray(np.array(tokens[:2], np.int32).T)


def _pieces(whole: np.ndarray, answer_ends: Sequence[int] | None, limit: int) -> list[np.ndarray]:
    """Windows of prose. Anything else that is too long is cut after its last answer that fits."""
    if answer_ends is None:
        return [whole[start : start + limit] for start in range(0, len(whole), limit)]
    if len(whole) <= limit:
        return [whole]
    return [whole[: max((end for end in answer_ends if end <= limit), default=limit)]]
