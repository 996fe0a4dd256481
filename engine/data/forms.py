"""The forms that a row may take, and which of its tokens each one supervises."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from operator import itemgetter
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from . import chat
from .fields import BadRow, fields_of, parsed, text_of
from .templates import Instructions

IGNORED = -100
"""The label of a token that is not supervised."""
_TURNS = ("messages", "conversations")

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
    form: str
    """chat, alpaca or plain."""


class Tokens(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray
    """Unshifted, as in transformers."""
    answer_ends: Sequence[int] | None = ()
    """Where a long row is best cut. None for prose, which is split into windows."""


_NOTHING = Tokens(np.empty(0, np.int64), np.empty(0, np.int64))


class Pair(NamedTuple):
    """A prompt with the answer that is preferred, and the same prompt with the other."""

    chosen: Text | Tokens
    rejected: Text | Tokens


class Reader(NamedTuple):
    """Tells a row's form from its columns, renamed by `names`. Other columns are ignored."""

    tokenizer: Any
    names: Mapping[str, str] = {}
    instructions: Instructions = Instructions()

    def read(self, row: Any) -> Text | Tokens | Pair:
        if not isinstance(row, dict | Passage):
            raise BadRow(f"a row must be a JSON object, not {type(row).__name__}")
        is_passage = isinstance(row, Passage)
        columns = {"text": row.text} if is_passage else _renamed(fields_of(row), self.names)  # type: ignore[arg-type, union-attr]
        if "input_ids" in columns:
            return _tokenised(columns)
        if {"chosen_ids", "rejected_ids"} <= columns.keys():
            return Pair(*(_completed(columns, f"{side}_ids") for side in Pair._fields))
        is_pair = {"chosen", "rejected"} <= columns.keys()
        if not is_pair and not columns.keys() & {*_TURNS, "instruction", "completion", "text"}:
            raise BadRow(
                f"the columns with a value are {list(columns)}, but a row needs instruction and "
                "output, or prompt and completion, or chosen and rejected, or messages, "
                "conversations, text or input_ids. Map yours with dataset_columns"
            )
        if self.tokenizer is None:
            raise BadRow("the model has no tokenizer, so rows must hold input_ids")
        name = next((name for name in _TURNS if name in columns), None)
        turns = chat.read_messages(columns[name], name) if name else []
        # Messages that end with an answer are a conversation, whatever stands beside them.
        if is_pair and not (name == "messages" and turns and turns[-1]["role"] == "assistant"):
            return self._pair(columns, turns)
        if name:
            return self._conversation(columns, [], turns)
        if "instruction" in columns:
            return self._plain(self._instruction(columns), text_of(columns, "output"), "alpaca")
        if isinstance(columns.get("completion"), list):
            both = (
                chat.read_messages(columns.get(name), name) for name in ("prompt", "completion")
            )
            return self._conversation(columns, *both)
        if "completion" in columns:
            return self._plain(text_of(columns, "prompt"), text_of(columns, "completion"))
        prose = self._plain(None, text_of(columns, "text"))
        if isinstance(row, Passage) and isinstance(prose, Text):
            return prose._replace(
                adds_start=prose.adds_start and row.is_first, adds_end=row.is_last
            )
        return prose

    def _pair(self, columns: dict[str, Any], turns: list[chat.Message]) -> Pair:
        """With no prompt of its own, the prompt is what both sides start with."""
        prompt = chat.as_messages(columns.get("prompt"), "prompt")
        sides = [chat.as_messages(columns[side], side) for side in Pair._fields]
        if not (turns or prompt or any(sides)):
            texts = [text_of(columns, side) for side in Pair._fields]
            if "instruction" in columns:
                return Pair(*(self._plain(self._instruction(columns), t, "alpaca") for t in texts))
            if "prompt" in columns:
                return Pair(*(self._plain(text_of(columns, "prompt"), text) for text in texts))
            start = commonprefix(texts).rstrip(" ")  # noqa: RUF071
            return Pair(*(self._plain(start, text[len(start) :]) for text in texts))

        answers = [
            found or [{"role": "assistant", "content": text_of(columns, side)}]
            for found, side in zip(sides, Pair._fields, strict=True)
        ]
        if all(answer[0]["role"] != "assistant" for answer in answers):  # they hold the prompt
            count = len(commonprefix([list(map(repr, answer[:-1])) for answer in answers]))  # noqa: RUF071
            turns, prompt, answers = answers[0][:count], [], [each[count:] for each in answers]
        elif not (turns or prompt):
            turns = [{"role": "user", "content": text_of(columns, "prompt")}]
        found = [self._conversation(columns, turns or prompt, answer) for answer in answers]
        # As in TRL, all that follows the prompt counts, the template's last line break included.
        return Pair(
            *(
                t._replace(answers=[(a, len(t.text)) for a, _ in (t.answers or [])[:1]])
                for t in found
            )
        )

    def _instruction(self, columns: dict[str, Any]) -> str:
        given = text_of(columns, "input") if "input" in columns else ""
        return self.instructions.prompt(text_of(columns, "instruction"), given)

    def _plain(self, prompt: str | None, answer: str, form: str = "plain") -> Text | Tokens:
        """With no `prompt`, prose. A blank answer would teach the model to say nothing."""
        start = self.tokenizer.bos_token
        answer = answer.removesuffix(self.tokenizer.eos_token or "")
        if not answer.strip():
            return _NOTHING
        text = _checked((prompt or "") + answer)
        answers = None if prompt is None else [(len(prompt), len(text))]
        return Text(text, answers, not (start and text.startswith(start)), True, form)

    def _conversation(
        self, columns: dict[str, Any], prompt: list[chat.Message], turns: list[chat.Message]
    ) -> Text:
        if columns.get("system") and all(turn["role"] != "system" for turn in prompt + turns):
            prompt = [{"role": "system", "content": text_of(columns, "system")}, *prompt]
        text, answers = chat.render(
            prompt + turns, columns.get("tools"), self.tokenizer, len(prompt)
        )
        return Text(_checked(text), answers, False, False, "chat")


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
    rivals = {*_TURNS, "instruction", "input_ids"}
    if mapped.keys() & {"prompt", "completion", "text", *rivals}:
        rivals |= {"chosen"} if mapped.keys() & {"completion", "text", "output"} else set()
        columns = {name: value for name, value in columns.items() if name not in rivals}
    return columns | mapped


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


def _completed(columns: dict[str, Any], name: str) -> Tokens:
    prompt, answer = (
        _tokenised({"input_ids": columns.get(n, [])})[0] for n in ("prompt_ids", name)
    )
    labels = np.concatenate([np.full_like(prompt, IGNORED), answer])
    return Tokens(np.concatenate([prompt, answer]), labels)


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
