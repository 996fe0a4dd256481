"""Keeps tokenised examples on disk, for all the ranks of a machine and for later runs."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from zipfile import BadZipFile

import numpy as np

from ..config import cache_folder
from ..errors import UserError
from .examples import Examples, Index

MOST_BYTES = 20 * 2**30
"""Past this, the data sets that were used longest ago are removed."""


def cached(key: str, write: Callable[[BinaryIO], Index]) -> tuple[Examples, Index]:
    """The first rank to come calls `write`, and the others wait for it."""
    entry = cache_folder() / "data" / key
    try:
        entry.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry.parent.mkdir(mode=0o700, exist_ok=True)
        entry.mkdir(exist_ok=True)
        with _locked(entry, fcntl.LOCK_EX):
            if (index := _read_index(entry)) is None:
                index = _write(entry, write)
                _prune(entry)
            os.utime(entry)
            with (entry / "tokens").open("rb") as file:
                return Examples.in_file(file, index), index
    except OSError as error:
        raise UserError(
            f"Cannot keep the tokenised data in {entry.parent}: {error.strerror}. XDG_CACHE_HOME "
            "names another place for it."
        ) from None


def _read_index(entry: Path) -> Index | None:
    """None if the entry is absent or damaged."""
    with (
        suppress(OSError, ValueError, EOFError, BadZipFile),
        np.load(entry / "index.npz") as stored,
    ):
        index = Index._make(v if v.ndim else v.item() for v in map(stored.get, Index._fields))
        if (entry / "tokens").stat().st_size == 8 * index.lengths.sum():
            return index
    return None


def _write(entry: Path, write: Callable[[BinaryIO], Index]) -> Index:
    """The index comes last, and marks the tokens as whole."""
    for name in ("index.npz", "tokens"):  # another run may have the old tokens mapped
        (entry / name).unlink(missing_ok=True)
    try:
        with (entry / "tokens").open("wb") as file:
            index = write(file)
            os.fsync(file.fileno())
    except BaseException:
        (entry / "tokens").unlink(missing_ok=True)
        raise
    np.savez(entry / "index.npz", **index._asdict())
    return index


def _prune(newest: Path) -> None:
    total = 0
    with suppress(FileNotFoundError):  # another run is pruning too
        for entry in sorted(newest.parent.iterdir(), key=lambda each: -each.stat().st_mtime):
            total += sum(file.stat().st_size for file in entry.iterdir())
            if total > MOST_BYTES and entry != newest:
                with suppress(BlockingIOError), _locked(entry, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(entry)


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
