"""Rows become examples that fit `max_length`, for training or validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..config import Options, count_or_share
from ..errors import UserError
from .files import Rows
from .forms import IGNORED, BadRow, Tokens, encode

Example = np.ndarray
"""(2, tokens) int32: the ids, and the unshifted labels."""


class Examples:
    def __init__(self, examples: Sequence[Example]) -> None:
        self._examples = examples
        self.lengths = np.array([example.shape[1] for example in examples], np.int64)
        self.supervised = np.array(list(map(_num_supervised, examples)), np.int64)

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        return self._examples[index]


@dataclass(frozen=True)
class Dataset:
    train: Examples
    validation: Examples
    num_cut_rows: int
    num_dropped_rows: int
    """Rows with no supervised token within `max_length`."""


def prepare(rows: Rows, tokenizer: Any | None, vocabulary: int, options: Options) -> Dataset:
    by_row: list[list[Example]] = []
    num_cut = num_dropped = 0
    for place, row in rows:
        try:
            tokens = encode(row, tokenizer, options.train_on_inputs)
            _check_ids(tokens, vocabulary)
        except BadRow as fault:
            raise UserError(f"{place}: {fault}.") from None
        whole, limit = np.array(tokens[:2], np.int32), options.max_length
        starts = range(0, whole.shape[1] if tokens.is_prose else 1, limit)
        windows = [whole[:, start : start + limit].copy() for start in starts]
        if examples := list(filter(_num_supervised, windows)):
            by_row.append(examples)
            num_cut += whole.shape[1] > limit and not tokens.is_prose
        else:
            num_dropped += 1

    if not by_row and not num_dropped:
        raise UserError(f"dataset_name: {options.dataset_name} holds no rows.")
    if not by_row:
        raise UserError(
            f"dataset_name: none of the {num_dropped} rows of {options.dataset_name} has a "
            f"supervised token within max_length {options.max_length}."
        )
    num_held = count_or_share(options.val_set_size, len(by_row))
    if num_held >= len(by_row):
        raise UserError(
            f"val_set_size holds out {num_held} of {len(by_row)} usable rows, leaving none."
        )
    # Whole rows are held out, so the windows of one text never fall on both sides.
    held = set(np.random.default_rng(options.seed).permutation(len(by_row))[:num_held].tolist())
    train, validation = (
        Examples([e for index, row in enumerate(by_row) if (index in held) == side for e in row])
        for side in (False, True)
    )
    return Dataset(train, validation, num_cut, num_dropped)


def _num_supervised(example: Example) -> int:
    return int(np.count_nonzero(example[1, 1:] != IGNORED))  # nothing predicts the first token


def _check_ids(tokens: Tokens, vocabulary: int) -> None:
    ids = np.concatenate([tokens.input_ids, tokens.labels[tokens.labels != IGNORED]])
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if len(outside):
        raise BadRow(f"token id {outside[0]} is outside the model's vocabulary of {vocabulary}")
