"""Rows become examples that fit `max_length`, end to end in a file that is mapped into memory."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import BinaryIO, NamedTuple

import numpy as np

from ..config import Options
from ..errors import UserError
from .fields import BadRow
from .forms import IGNORED, Pair, Reader, Text, Tokens, tokenise
from .readers import Placed

BATCH_ROWS, BATCH_CHARACTERS = 1024, 2**21
"""The most that is tokenised at once."""

Example = np.ndarray
"""(2, tokens) int32: the ids, and the unshifted labels."""
Piece = tuple[np.ndarray, int]
"""An example as it is stored, (tokens, 2), and its split."""


class Index(NamedTuple):
    """What is known of a file of examples without reading it."""

    lengths: np.ndarray
    supervised: np.ndarray
    splits: np.ndarray
    """Where in a preference pair the rejected sequence starts; 0 in other examples."""
    rows: np.ndarray
    """For each example, its row, counted among those that were not dropped."""
    num_cut_rows: int
    num_dropped_rows: int
    """Rows with no supervised token within `max_length`, and pairs whose sides are then alike."""
    digest: str
    """Of the examples themselves."""
    form: str
    end_token_id: int
    """The form of most rows, and the token with which most answers end; -1 if there is none."""


@dataclass(frozen=True)
class Examples:
    stores: tuple[np.ndarray, ...]
    """For each data set, (all tokens, 2): each one's id and label."""
    owners: np.ndarray
    """Each example's store."""
    starts: np.ndarray
    lengths: np.ndarray
    supervised: np.ndarray
    splits: np.ndarray

    @classmethod
    def in_file(cls, file: BinaryIO, index: Index) -> "Examples":
        lengths, total = index.lengths, int(index.lengths.sum())
        tokens = np.memmap(file, np.int32, "r", shape=(total, 2)) if total else np.empty((0, 2))
        return cls((tokens,), lengths * 0, np.cumsum(lengths) - lengths, *index[:3])

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Examples":
        """In memory."""
        lengths, tokens = np.array([each.shape[1] for each in examples]), np.hstack(examples).T
        counts = np.array([_num_supervised(each.T) for each in examples])
        return cls(
            (tokens,), lengths * 0, np.cumsum(lengths) - lengths, lengths, counts, lengths * 0
        )

    @classmethod
    def joined(cls, each: Sequence["Examples"]) -> "Examples":
        """Each of these must have one store."""
        owners = np.repeat(range(len(each)), list(map(len, each)))
        arrays = zip(*((e.starts, e.lengths, e.supervised, e.splits) for e in each), strict=True)
        return cls(tuple(e.stores[0] for e in each), owners, *map(np.concatenate, arrays))

    @property
    def are_pairs(self) -> bool:
        return bool(self.splits[:1].any())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        tokens = self.stores[self.owners[index]]
        return np.asarray(tokens[self.starts[index] :][: self.lengths[index]].T)

    def sequences(self, index: int) -> list[Example]:
        """The example; or of a pair, the chosen sequence and the rejected one."""
        return np.hsplit(self[index], [split] if (split := self.splits[index]) else 1)

    def unpaired(self) -> "Examples":
        """Each sequence as an example of its own."""
        if not self.are_pairs:
            return self
        starts = np.stack([self.starts, self.starts + self.splits], axis=1).ravel()
        lengths = np.stack([self.splits, self.lengths - self.splits], axis=1).ravel()
        each = (sequence for index in range(len(self)) for sequence in self.sequences(index))
        counts = np.array([_num_supervised(sequence.T) for sequence in each])
        return Examples(self.stores, self.owners.repeat(2), starts, lengths, counts, lengths * 0)

    def weight(self, indices: np.ndarray) -> int:
        """What their summed loss is divided by: the count of pairs, or of supervised tokens."""
        return len(indices) if self.are_pairs else int(self.supervised[indices].sum())

    def only(self, chosen: np.ndarray) -> "Examples":
        arrays = self.owners, self.starts, self.lengths, self.supervised, self.splits
        return Examples(self.stores, *(each[chosen] for each in arrays))


def write_examples(
    file: BinaryIO,
    rows: Iterable[Placed],
    reader: Reader,
    vocabulary: int,
    options: Options,
    advance: Callable[[int], None],
) -> Index:
    """`advance` is told how many more rows are done."""
    table, digest, limit = array("q"), hashlib.sha256(), options.max_length
    forms, ends = Counter({"plain": 0}), Counter({-1: 0})
    num_kept = num_cut = num_dropped = 0
    for places, batch, are_pairs in _batches(rows, reader):
        forms.update(each.form for each in batch if isinstance(each, Text))
        found = iter(tokenise(batch, reader.tokenizer, options.train_on_inputs and not are_pairs))
        for place in places:
            sides = list(islice(found, 1 + are_pairs))
            with at(place):
                wholes = [_stacked(tokens, vocabulary) for tokens in sides]
            answer_ends, count = sides[0].answer_ends, len(table)
            pieces = _paired(wholes, limit) if are_pairs else _pieces(wholes[0], answer_ends, limit)
            for piece, split in pieces:
                if num_supervised := _num_supervised(piece):
                    file.write(piece.data)
                    digest.update(piece.data)
                    table.extend((len(piece), num_supervised, split, num_kept))
            if len(table) == count:
                num_dropped += 1
                continue
            num_kept += 1
            num_cut += max(map(len, wholes)) > limit and answer_ends is not None
            if answer_ends and not are_pairs:
                ends[int(wholes[0][answer_ends[-1] - 1, 0])] += 1
        advance(len(places))
    file.flush()
    digest.update(table)
    lengths, supervised, splits, owners = np.array(table).reshape(-1, 4).T
    commonest = forms.most_common(1)[0][0], ends.most_common(1)[0][0]
    counts = num_cut, num_dropped
    return Index(lengths, supervised, splits, owners, *counts, digest.hexdigest(), *commonest)


def _batches(
    rows: Iterable[Placed], reader: Reader
) -> Iterator[tuple[list[str], list[Text | Tokens], bool]]:
    """The rows' places, their sequences, and whether each row has two."""
    places: list[str] = []
    batch: list[Text | Tokens] = []
    size, are_pairs = 0, None
    for place, row in rows:
        with at(place):
            found = reader.read(row)
            if are_pairs == (not isinstance(found, Pair)):
                raise BadRow("either every row is a preference pair, or none is")
        are_pairs = isinstance(found, Pair)
        sequences = list(found) if isinstance(found, Pair) else [found]
        places.append(place)
        batch += sequences
        size += sum(len(each[0]) for each in sequences)
        if len(places) == BATCH_ROWS or size > BATCH_CHARACTERS:
            yield places, batch, are_pairs
            places, batch, size = [], [], 0
    yield places, batch, bool(are_pairs)


@contextmanager
def at(place: str) -> Iterator[None]:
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


def _num_supervised(piece: np.ndarray) -> int:
    return int(np.count_nonzero(piece[1:, 1] != IGNORED))  # nothing predicts the first token


def _pieces(whole: np.ndarray, answer_ends: Sequence[int] | None, limit: int) -> list[Piece]:
    """Windows of prose. Anything else that is too long is cut after its last answer that fits."""
    if answer_ends is None:
        return [(whole[start : start + limit], 0) for start in range(0, len(whole), limit)]
    if len(whole) <= limit:
        return [(whole, 0)]
    return [(whole[: max((end for end in answer_ends if end <= limit), default=limit)], 0)]


def _paired(wholes: list[np.ndarray], limit: int) -> list[Piece]:
    """Nothing, if the cut leaves no difference to learn from."""
    sides = wholes[0][:limit], wholes[1][:limit]
    if np.array_equal(*sides) or not all(map(_num_supervised, sides)):
        return []
    both = np.concatenate(sides)
    both[len(sides[0]), 1] = IGNORED  # nothing predicts this first token either
    return [(both, len(sides[0]))]
