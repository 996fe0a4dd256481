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
from .readers import Placed


@dataclass(frozen=True)
class Dataset:
    train: Examples
    validation: Examples
    num_cut_rows: int
    num_dropped_rows: int
    fingerprint: str
    """Of the training rows' examples, before any are held out."""


def prepare(
    rows: Iterable[Placed],
    tokenizer: Any | None,
    vocabulary: int,
    options: Options,
    advance: Callable[[int], None] = lambda count: None,
) -> Dataset:
    """`advance` is told how many more rows have been tokenised."""

    def load(option: str, rows: Iterable[Placed]) -> tuple[Examples, Index]:
        write = partial(
            write_examples,
            rows=rows, tokenizer=tokenizer, vocabulary=vocabulary, options=options, advance=advance,
        )  # fmt: skip
        if isinstance(rows, StoredRows):
            examples, index = cached(_key(rows, tokenizer, vocabulary, options), write)
        else:
            with tempfile.TemporaryFile() as file:
                index = write(file)
                examples = Examples.in_file(file, index)
        name, num_dropped = getattr(options, option), index.num_dropped_rows
        if not len(examples) and not num_dropped:
            raise UserError(f"{option}: {name} holds no rows.")
        if not len(examples):
            raise UserError(
                f"{option}: none of the {num_dropped} rows of {name} has a supervised token "
                f"within max_length {options.max_length}."
            )
        return examples, index

    examples, index = load("dataset_name", rows)
    if options.validation_file:
        validation, other = load("validation_file", StoredRows(options, "validation_file"))
        num_cut = index.num_cut_rows + other.num_cut_rows
        num_dropped = index.num_dropped_rows + other.num_dropped_rows
        return Dataset(examples, validation, num_cut, num_dropped, index.digest)

    num_rows = int(index.rows[-1]) + 1
    if (num_held := count_or_share(options.val_set_size, num_rows)) >= num_rows:
        raise UserError(
            f"val_set_size holds out {num_held} of {num_rows} usable rows, leaving none."
        )
    # Whole rows are held out, so the windows of one text never fall on both sides.
    held = np.isin(index.rows, np.random.default_rng(options.seed).permutation(num_rows)[:num_held])
    return Dataset(examples.only(~held), examples.only(held), *index[3:])


def _key(rows: StoredRows, tokenizer: Any | None, vocabulary: int, options: Options) -> str:
    """A digest of all that decides the examples, this package's own code included."""
    parts = [rows.fingerprint(), vocabulary, options.max_length, options.train_on_inputs]
    parts += [options.column_names()]
    parts += [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    if tokenizer is not None:
        parts += [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template]
        parts += [tokenizer.bos_token, tokenizer.eos_token]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
