"""From a file, a folder or a Hub name to rows, each with the place that it came from."""

import hashlib
import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config import COLUMNS, Options
from ..errors import UserError, first_line
from .readers import Placed, csv_rows, json_rows, passages

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt")
_UNREADABLE = (".gz", ".zip", ".zst", ".xlsx", ".xls", ".ods")
_HELD_OUT = re.compile(r"(?<![a-z])(test|validation|valid|val|dev|eval)(?![a-z])")
"""A word in the name of a file that a folder keeps for evaluation."""


class StoredRows:
    """The rows under a name that `option` gave. Nothing is read until they are asked for."""

    def __init__(self, options: Options, option: str, name: str, is_held: bool = False) -> None:
        """`is_held` chooses a folder's held-out files."""
        self._options, self.option, self.name = options, option, name
        self._is_held = is_held

    def __iter__(self) -> Iterator[Placed]:
        if not self._files:
            yield from _numbered(self.name, self._hub)
        for file in self._files:
            yield from self._file_rows(file)

    def fingerprint(self) -> str:
        """Changes whenever the rows do."""
        if not self._files:
            return f"{self.name} {self._hub._fingerprint}"
        digests = []
        for file in self._files:
            try:
                with file.open("rb") as stream:
                    digests += [file.suffix, hashlib.file_digest(stream, "sha256").hexdigest()]
            except OSError as error:
                raise self._error(f"cannot read {file}: {error.strerror}.") from None
        return " ".join(digests)

    @cached_property
    def _files(self) -> list[Path]:
        """Empty for a Hub name."""
        path = Path(os.path.expanduser(self.name))
        if os.path.isdir(path):
            return self._files_in(path)
        if os.path.exists(path):
            if path.suffix.lower() in _UNREADABLE:
                raise self._error(f"{path} must be unpacked or saved as {', '.join(SUFFIXES)}.")
            if not path.is_file():
                raise self._error(f"{path} must be a regular file, which every rank can read.")
            return [path]
        looks_like_file = path.suffix.lower() in SUFFIXES + _UNREADABLE
        is_hub_name = not looks_like_file and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.name)
        if self.option == "validation_file" or not is_hub_name:
            raise self._error(f"there is no file or folder {self.name}.")
        return []

    def _files_in(self, folder: Path) -> list[Path]:
        """Those for this side. Hidden files are no data: macOS and editors leave them there."""
        try:
            files = sorted(
                file
                for file in folder.iterdir()
                if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")
            )
        except OSError as error:
            raise self._error(f"cannot read {folder}: {error.strerror}.") from None
        if not files:
            raise self._error(f"the folder {folder} holds no {', '.join(SUFFIXES)} file.")
        # Beside tables, a text file is a licence or a note.
        files = [file for file in files if file.suffix.lower() != ".txt"] or files
        return [
            f for f in files if bool(_HELD_OUT.search(f.stem.lower())) == self._is_held
        ] or files

    def _file_rows(self, file: Path) -> Iterator[Placed]:
        suffix = file.suffix.lower()
        try:
            if suffix == ".parquet":
                yield from _numbered(file, self._parquet_rows(file))
                return
            with file.open(encoding="utf-8-sig") as stream:
                if suffix in (".csv", ".tsv"):
                    yield from csv_rows(stream, file, COLUMNS | self._options.column_names().keys())
                else:
                    yield from (passages if suffix == ".txt" else json_rows)(stream, file)
        except OSError as error:
            raise self._error(f"cannot read {file}: {error.strerror or error}.") from None
        except UnicodeDecodeError:
            raise UserError(f"{file} is not UTF-8 text; save it as such.") from None

    def _parquet_rows(self, file: Path) -> Iterator[Any]:
        import datasets  # slow to import, and text files do not need it

        try:
            yield from datasets.IterableDataset.from_parquet(str(file))
        except ValueError as error:
            raise self._error(f"{file} is not Parquet: {first_line(error)}") from None

    @cached_property
    def _hub(self) -> Any:
        import datasets

        config, split = self._options.dataset_config, self._options.dataset_train_split
        try:
            return datasets.load_dataset(self.name, config, split=split)
        except Exception as error:  # of many unrelated types
            raise self._error(
                f"{self.name} is not a file or folder, and the Hub did not give its {split} "
                f"split: {first_line(error)}"
            ) from None

    def _error(self, message: str) -> UserError:
        return UserError(f"{self.option}: {message}")


def _numbered(origin: object, rows: Any) -> Iterator[Placed]:
    return ((f"{origin}, row {number}", row) for number, row in enumerate(rows, 1))
