"""The forms that a row may take, and which of its tokens each one supervises."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from . import chat
from .fields import BadRow, fields_of, parsed, text_of

IGNORED = -100
"""The label of a token that is not supervised."""

ALPACA_PROMPT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes "
    "the request.\n\n### Instruction:\n{instruction}\n\n### Response:\n"
)
ALPACA_PROMPT_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further "
    "context. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
)
"""Stanford Alpaca's two prompts."""

Spans = list[tuple[int, int]]


class Passage(NamedTuple):
    """A row that is a piece of a longer text."""

    text: str
    is_first: bool
    is_last: bool


class Text(NamedTuple):
    """A row before tokenising."""

    text: str
    answers: Spans | None
    """Where the answers lie in it. None for prose, all of which is supervised."""
    adds_start: bool
    """Whether it gets the tokenizer's own special tokens. A template writes them itself."""
    adds_end: bool


class Tokens(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray
    """Unshifted, as in transformers."""
    answer_ends: Sequence[int] | None = ()
    """Where a long row is best cut. None for prose, which is split into windows."""


_NOTHING = Tokens(np.empty(0, np.int64), np.empty(0, np.int64))


def recognise(row: Any, tokenizer: Any | None, names: Mapping[str, str]) -> Text | Tokens:
    """Tells the row's form from its columns, renamed by `names`. Other columns are ignored."""
    if not isinstance(row, dict | Passage):
        raise BadRow(f"a row must be a JSON object, not {type(row).__name__}")
    columns = {"text": row.text} if isinstance(row, Passage) else _renamed(fields_of(row), names)
    if "input_ids" in columns:
        return _tokenised(columns)
    if {"chosen", "rejected"} <= columns.keys() and "messages" not in columns:
        raise BadRow("preference pairs are not supported")
    if not columns.keys() & {"messages", "conversations", "instruction", "completion", "text"}:
        raise BadRow(
            f"the columns with a value are {list(columns)}, but a row needs instruction and "
            "output, or prompt and completion, or messages, conversations, text or input_ids. "
            "Map yours with dataset_columns"
        )
    if tokenizer is None:
        raise BadRow("the model has no tokenizer, so rows must hold input_ids")
    if name := next((name for name in ("messages", "conversations") if name in columns), None):
        return _conversation(columns, [], chat.read_messages(columns[name], name), tokenizer)
    if "instruction" in columns:
        given = text_of(columns, "input") if "input" in columns else ""
        template = ALPACA_PROMPT_WITH_INPUT if given.strip() else ALPACA_PROMPT
        prompt = template.format(instruction=text_of(columns, "instruction"), input=given)
        return _plain(tokenizer, prompt, text_of(columns, "output"))
    if isinstance(columns.get("completion"), list):
        turns = (chat.read_messages(columns.get(name), name) for name in ("prompt", "completion"))
        return _conversation(columns, next(turns), next(turns), tokenizer)
    if "completion" in columns:
        return _plain(tokenizer, text_of(columns, "prompt"), text_of(columns, "completion"))
    prose = _plain(tokenizer, None, text_of(columns, "text"))
    if isinstance(row, Passage) and isinstance(prose, Text):
        return prose._replace(adds_start=prose.adds_start and row.is_first, adds_end=row.is_last)
    return prose


def tokenise(rows: Sequence[Text | Tokens], tokenizer: Any, train_on_inputs: bool) -> list[Tokens]:
    """Many at once, which the tokenizer spreads over the cores."""
    done = {index: row for index, row in enumerate(rows) if isinstance(row, Tokens)}
    for adds_start in (False, True):
        own = {
            i: r for i, r in enumerate(rows) if isinstance(r, Text) and r.adds_start == adds_start
        }
        if own:
            encoded = tokenizer(
                [row.text for row in own.values()],
                add_special_tokens=adds_start,
                return_offsets_mapping=True,
                return_attention_mask=False,
                verbose=False,
            )
            end = tokenizer.eos_token_id
            each = zip(own.items(), encoded["input_ids"], encoded["offset_mapping"], strict=True)
            for (index, row), ids, offsets in each:
                done[index] = _labelled(row, ids, offsets, end, train_on_inputs)
    return [done[index] for index in range(len(rows))]


def _renamed(columns: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """A mapped form wins over one that the row's other columns happen to make."""
    mapped = {ours: columns[theirs] for theirs, ours in names.items() if theirs in columns}
    rivals = {"messages", "conversations", "instruction", "input_ids"}
    if mapped.keys() & {"prompt", "completion", "text", *rivals}:
        columns = {name: value for name, value in columns.items() if name not in rivals}
    return columns | mapped


def _plain(tokenizer: Any, prompt: str | None, answer: str) -> Text | Tokens:
    """With no `prompt`, prose. A blank answer would teach the model to say nothing."""
    answer = answer.removesuffix(tokenizer.eos_token or "")
    if not answer.strip():
        return _NOTHING
    text = _checked((prompt or "") + answer)
    has_start = bool(tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    return Text(text, None if prompt is None else [(len(prompt), len(text))], not has_start, True)


def _conversation(
    columns: dict[str, Any], prompt: list[chat.Message], turns: list[chat.Message], tokenizer: Any
) -> Text:
    if columns.get("system") and all(turn["role"] != "system" for turn in prompt + turns):
        prompt = [{"role": "system", "content": text_of(columns, "system")}, *prompt]
    text, answers = chat.render(prompt + turns, columns.get("tools"), tokenizer, len(prompt))
    return Text(_checked(text), answers, False, False)


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise BadRow("the text holds half of a surrogate pair, which is not Unicode") from None
    return text


def _tokenised(columns: dict[str, Any]) -> Tokens:
    count = len(ids) if isinstance(ids := parsed(columns["input_ids"]), list) else 0

    def integers(name: str) -> np.ndarray:
        values = parsed(columns.get(name, ids))
        if not isinstance(values, list) or not set(map(type, values)) <= {int}:
            raise BadRow(f"{name} must be a list of integers")
        if len(values) != count:
            raise BadRow(f"{name} has {len(values)} values, input_ids {count}")
        try:
            return np.array(values, np.int64)
        except OverflowError:
            raise BadRow(f"{name} holds a number that is no token id") from None

    input_ids, labels = integers("input_ids"), integers("labels")
    if "attention_mask" in columns:  # padding is no part of the example
        real = integers("attention_mask") != 0
        return Tokens(input_ids[real], labels[real])
    return Tokens(input_ids, labels)


def _labelled(
    row: Text, ids: list[int], offsets: Spans, end_id: int | None, train_on_inputs: bool
) -> Tokens:
    """Supervises the tokens that overlap an answer, or all of them."""
    if end_id is not None and (row.adds_start or row.adds_end):
        if len(ids) > 1 and ids[-1] == end_id:  # the tokenizer added it
            ids, offsets = ids[:-1], offsets[:-1]
        if row.adds_end:  # it counts as the last character
            ids, offsets = [*ids, end_id], [*offsets, (len(row.text) - 1, len(row.text))]
    input_ids = np.array(ids, np.int64)
    if row.answers is None:
        return Tokens(input_ids, input_ids, None)
    labels, ends = np.full(len(ids), IGNORED), []
    for start, end in row.answers:
        first = bisect_right(offsets, start, key=itemgetter(1))
        ends.append(bisect_left(offsets, end, key=itemgetter(0)))
        labels[first : ends[-1]] = input_ids[first : ends[-1]]
    return Tokens(input_ids, input_ids if train_on_inputs else labels, ends)
