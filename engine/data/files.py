"""From a file, a folder or a Hub name to rows, each with the place that it came from."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line

Rows = Iterator[tuple[str, Any]]

SUFFIXES = (".json", ".jsonl", ".ndjson")
_FILE_LIKE = (*SUFFIXES, ".csv", ".tsv", ".txt", ".parquet", ".gz")
_HELD_OUT = re.compile(r"(?<![a-z])(test|validation|valid|val|dev|eval)(?![a-z])")
"""A word in the name of a file that a folder keeps for evaluation."""
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
"""An empty cell of a data frame arrives as NaN, which must not become the text "nan"."""


def read_rows(name: str) -> Rows:
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        for file in _files_in(path):
            yield from _file_rows(file)
    elif os.path.exists(path):
        yield from _file_rows(path)
    elif re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and path.suffix.lower() not in _FILE_LIKE:
        yield from _hub_rows(name)
    else:
        raise UserError(f"dataset_name: there is no file or folder {name}.")


def _files_in(folder: Path) -> list[Path]:
    """The training files. Hidden ones are no data: macOS and editors leave them there."""
    try:
        files = sorted(
            file
            for file in folder.iterdir()
            if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")
        )
    except OSError as error:
        raise UserError(f"dataset_name: cannot read {folder}: {error.strerror}.") from None
    if not files:
        raise UserError(f"dataset_name: the folder {folder} holds no JSON or JSON Lines file.")
    return [file for file in files if not _HELD_OUT.search(file.stem.lower())] or files


def _file_rows(file: Path) -> Rows:
    """A JSON array or JSON Lines, whatever the suffix: `.json` is in common use for both."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"dataset_name: cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UserError(
            f"{file} is not UTF-8 text (see byte {error.start}); save it as such."
        ) from None
    if re.match(r"\s*\[", text):
        for number, row in enumerate(_parse(text, file, 1), 1):
            yield f"{file}, row {number}", row
    else:
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield f"{file}, line {number}", _parse(line, file, number)


def _parse(text: str, file: Path, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {first_line + error.lineno - 1}: not valid JSON: {error.msg}. The file "
            "must be a JSON array of rows, or hold one JSON object on each line."
        ) from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{file}, from line {first_line}: cannot be read: {error}") from None


def _hub_rows(name: str) -> Rows:
    import datasets  # slow to import, and only the Hub needs it

    try:
        rows = datasets.load_dataset(name, split="train")
    except Exception as error:  # of many unrelated types
        raise UserError(
            f"dataset_name: {name} is not a file or folder, and the Hub did not give its train "
            f"split: {first_line(error)}"
        ) from None
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", row
