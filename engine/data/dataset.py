"""A job's examples, for training and for validation."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..config import Options, count_or_share
from ..errors import UserError
from .cache import cached
from .examples import Examples, Index, write_examples
from .files import StoredRows
from .forms import Reader
from .readers import Placed
from .templates import instructions_of, template_text, with_chat_template

Weighted = tuple[Iterable[Placed], float]
"""Rows, and how often an epoch visits each of them."""


@dataclass(frozen=True)
class Dataset:
    train: Examples
    weights: tuple[float, ...]
    """Of each of `train`'s stores."""
    validation: Examples
    num_cut_rows: int
    num_dropped_rows: int
    fingerprint: str
    """Of the training rows' examples and weights, before any are held out."""
    template: str
    """The text of the file that records how rows became prompts."""


def stored_rows(options: Options, is_held: bool = False) -> list[Weighted]:
    """Every data set that the options name."""
    return [
        (StoredRows(options, option, name, is_held), weight)
        for option, name, weight in options.datasets()
    ]


def prepare(
    mix: list[Weighted],
    tokenizer: Any | None,
    vocabulary: int,
    options: Options,
    advance: Callable[[int], None] = lambda count: None,
) -> Dataset:
    """`advance` is told how many more rows have been tokenised."""
    tokenizer, instructions = with_chat_template(tokenizer, options), instructions_of(options)
    reader = Reader(tokenizer, options.column_names(), instructions)
    loaded = [_load(rows, reader, vocabulary, options, advance) for rows, _ in mix]
    examples = Examples.joined([each for each, _ in loaded])
    indexes = [index for _, index in loaded]
    weights = tuple(weight for _, weight in mix)
    digest = hashlib.sha256(repr([[index.digest for index in indexes], weights]).encode())
    main = indexes[np.argmax([len(i.lengths) * w for i, w in zip(indexes, weights, strict=True)])]
    if options.validation_file:
        rows = StoredRows(options, "validation_file", options.validation_file, True)
        validation, index = _load(rows, reader, vocabulary, options, advance)
        indexes.append(index)
    else:
        held = _held_out(indexes, options)
        examples, validation = examples.only(~held), examples.only(held)
    if len({bool(index.splits[0]) for index in indexes}) > 1:
        raise UserError("Some of the data sets hold preference pairs, and others do not.")
    return Dataset(
        examples,
        weights,
        validation,
        sum(index.num_cut_rows for index in indexes),
        sum(index.num_dropped_rows for index in indexes),
        digest.hexdigest(),
        template_text(instructions, main.form, main.end_token_id),
    )


def _load(
    rows: Iterable[Placed],
    reader: Reader,
    vocabulary: int,
    options: Options,
    advance: Callable[[int], None],
) -> tuple[Examples, Index]:
    write = partial(
        write_examples,
        rows=rows, reader=reader, vocabulary=vocabulary, options=options, advance=advance,
    )  # fmt: skip
    option, name = "dataset_name", options.dataset_name
    if isinstance(rows, StoredRows):
        option, name = rows.option, rows.name
        examples, index = cached(_key(rows, reader, vocabulary, options), write)
    else:
        with tempfile.TemporaryFile() as file:
            index = write(file)
            examples = Examples.in_file(file, index)
    if not len(examples) and not index.num_dropped_rows:
        raise UserError(f"{option}: {name} holds no rows.")
    if not len(examples):
        raise UserError(
            f"{option}: none of the {index.num_dropped_rows} rows of {name} has a supervised token "
            f"within max_length {options.max_length}."
        )
    return examples, index


def _held_out(indexes: list[Index], options: Options) -> np.ndarray:
    """Whole rows, before any is repeated, so that no text falls on both sides."""
    counts = np.cumsum([0, *(index.rows[-1] + 1 for index in indexes)])
    num_rows = int(counts[-1])
    if (num_held := count_or_share(options.val_set_size, num_rows)) >= num_rows:
        raise UserError(
            f"val_set_size holds out {num_held} of {num_rows} usable rows, leaving none."
        )
    rows = np.concatenate(
        [index.rows + first for index, first in zip(indexes, counts, strict=False)]
    )
    return np.isin(rows, np.random.default_rng(options.seed).permutation(num_rows)[:num_held])


def _key(rows: StoredRows, reader: Reader, vocabulary: int, options: Options) -> str:
    """A digest of all that decides the examples, this package's own code included."""
    tokenizer, *settings = reader
    parts = [rows.fingerprint(), vocabulary, options.max_length, options.train_on_inputs, settings]
    parts += [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    if tokenizer is not None:
        parts += [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template]
        parts += [tokenizer.bos_token, tokenizer.eos_token]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
