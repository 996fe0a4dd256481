"""Readers of the text formats. They hold a few rows at a time, and know each one's line."""

import csv
import json
import re
from collections.abc import Iterator, Set
from itertools import count, islice, product
from pathlib import Path
from typing import Any, TextIO

from ..errors import UserError
from .forms import Passage

Placed = tuple[str, Any]
"""Where a row came from, and the row."""

MOST_ROW_CHARACTERS = 2**23
PASSAGE_CHARACTERS = 2**17
TITLE_LINES = 20
"""How far down a table's header may stand."""

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
"""An empty cell of a data frame arrives as NaN, which must not become the text "nan"."""
_SPACE = re.compile(r"\s*")


def json_rows(stream: TextIO, file: Path) -> Iterator[Placed]:
    """A JSON array or JSON Lines, whatever the suffix: `.json` is in common use for both."""
    is_array = stream.read(4096).lstrip().startswith("[")
    stream.seek(0)
    if is_array:
        yield from _array_rows(stream, file)
        return
    for number, line in enumerate(_lines(stream, file), 1):
        if line.strip():
            row, end = _decode(line, _skip_space(line, 0), file, number)
            if line[end:].strip():
                raise _not_json(file, number, "Extra data")
            yield f"{file}, line {number}", row


def csv_rows(stream: TextIO, file: Path, known: Set[str]) -> Iterator[Placed]:
    """The header is the first line that, under some separator, names a `known` column."""
    csv.field_size_limit(MOST_ROW_CHARACTERS)
    top = list(islice(_lines(stream, file), TITLE_LINES))
    tries = (
        (index, separator, line.replace('"', "").lower().split(separator))
        for (index, line), separator in product(enumerate(top), ",;\t|")
    )
    headers = ((i, -len(cells), s) for i, s, cells in tries if known & set(map(str.strip, cells)))
    first = min(headers, default=None)
    if first is None:
        raise UserError(
            f"{file} starts {''.join(top).strip()[:120]!r}, and has no column among "
            f"{', '.join(sorted(known))}. Map yours, as in --dataset_columns output=Answer."
        )
    skipped, _, separator = first
    stream.seek(0)
    lines = islice(_lines(stream, file), skipped, None)
    is_spaced = f"{separator} " in top[skipped]  # then such spaces are no part of a cell
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    number = skipped + 1
    try:
        names = [name.strip().lower() for name in next(reader)]
        if twice := [name for name in known if names.count(name) > 1]:
            raise UserError(f"{file}, line {number}: two columns are called {twice[0]}.")
        number = skipped + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells[len(names) :])):
                raise UserError(
                    f"{file}, line {number}: {len(cells)} cells stand under {len(names)} columns. "
                    f"A cell that holds {separator!r} needs quotes."
                )
            if any(map(str.strip, cells)):
                yield f"{file}, line {number}", dict(zip(names, cells, strict=False))
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file}, line {number}: a cell's quotes do not match: {error}.") from None


def passages(stream: TextIO, file: Path) -> Iterator[Placed]:
    """One text, in pieces that end with a line."""

    def read() -> str:
        return stream.read(PASSAGE_CHARACTERS) + stream.readline(PASSAGE_CHARACTERS)

    text, line, is_first = read(), 1, True
    while text:
        following = read()
        yield f"{file}, from line {line}", Passage(text, is_first, not following)
        text, line, is_first = following, line + text.count("\n"), False


def _array_rows(stream: TextIO, file: Path) -> Iterator[Placed]:
    text, at, line, counted = "", 0, 1, 0

    def next_character() -> str:
        """Moves past white space, with the longest allowed row's worth of text in view."""
        nonlocal text, at, line, counted
        while True:
            at = _skip_space(text, at)
            line, counted = line + text.count("\n", counted, at), at
            if len(text) - at > MOST_ROW_CHARACTERS or not (
                more := stream.read(MOST_ROW_CHARACTERS)
            ):
                return text[at : at + 1]
            text, at, counted = text[at:] + more, 0, 0

    next_character()
    at += 1
    for number in count(1):
        if next_character() == "]":
            break
        row, at = _decode(text, at, file, line)
        yield f"{file}, line {line}, row {number}", row
        if (following := next_character()) not in (",", "]"):
            raise _not_json(file, line, "Expecting ',' or ']'")
        at += following == ","
    at += 1
    if next_character():
        raise _not_json(file, line, "Extra data")


def _lines(stream: TextIO, file: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MOST_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MOST_ROW_CHARACTERS:
            raise _too_long(file, number)
        yield line


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _decode(text: str, start: int, file: Path, line: int) -> tuple[Any, int]:
    """The value that starts there, on that line, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        reached = len(text) if error.msg.startswith("Unterminated") else error.pos
        if reached - start > MOST_ROW_CHARACTERS:
            raise _too_long(file, line) from None
        last = min(error.pos, len(text) - 1)
        raise _not_json(file, line + text.count("\n", start, last), error.msg) from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{file}, from line {line}: cannot be read: {error}") from None
    if end - start > MOST_ROW_CHARACTERS:
        raise _too_long(file, line)
    return value, end


def _not_json(file: Path, line: int, fault: str) -> UserError:
    return UserError(
        f"{file}, line {line}: not valid JSON: {fault}. The file must be a JSON array of rows, or "
        "hold one JSON object on each line."
    )


def _too_long(file: Path, line: int) -> UserError:
    return UserError(f"{file}, line {line}: a row may have {MOST_ROW_CHARACTERS:,} characters.")
