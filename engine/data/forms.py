"""The forms that a row may take, and which of its tokens each one supervises."""

import json
from typing import Any, NamedTuple

import numpy as np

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


class BadRow(Exception):
    """What is wrong with a row. The caller adds where it is."""


class Tokens(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray
    """Unshifted, as in transformers."""
    is_prose: bool = False
    """Whether a long row is split into windows, not cut."""


def encode(row: Any, tokenizer: Any | None, train_on_inputs: bool) -> Tokens:
    """Recognises the row's form from its columns. Other columns are ignored."""
    if not isinstance(row, dict):
        raise BadRow(f"a row must be a JSON object, not {type(row).__name__}")
    columns = _fields(row)
    if "input_ids" in columns:
        return _tokenised(columns)
    if not columns.keys() & {"messages", "instruction", "text"}:
        raise BadRow(
            f"the columns with a value are {list(columns)}, but a row needs instruction and "
            "output, or messages, or text, or input_ids"
        )
    if tokenizer is None:
        raise BadRow("the model has no tokenizer, so rows must hold input_ids")
    if "messages" in columns:
        text, spans = _conversation(columns, tokenizer)
        return _tokens(tokenizer, text, None if train_on_inputs else spans, is_template=True)
    if "instruction" in columns:
        given = _text(columns, "input") if "input" in columns else ""
        template = ALPACA_PROMPT_WITH_INPUT if given.strip() else ALPACA_PROMPT
        prompt = template.format(instruction=_text(columns, "instruction"), input=given)
        text = prompt + _text(columns, "output")
        return _tokens(tokenizer, text, None if train_on_inputs else [(len(prompt), len(text))])
    text = _text(columns, "text")
    if not text.strip():
        return Tokens(np.empty(0, np.int64), np.empty(0, np.int64))
    return _tokens(tokenizer, text, None)._replace(is_prose=True)


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """Null counts as absent: the Hub gives every record the fields that any of them has."""
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def _text(columns: dict[str, Any], name: str) -> str:
    if name not in columns:
        raise BadRow(f"{name} is missing")
    if isinstance(columns[name], list | dict):
        raise BadRow(f"{name} must be text, not {type(columns[name]).__name__}")
    return str(columns[name])


def _tokenised(columns: dict[str, Any]) -> Tokens:
    def integers(name: str) -> np.ndarray:
        values = columns.get(name, columns["input_ids"])
        if not isinstance(values, list) or not set(map(type, values)) <= {int}:
            raise BadRow(f"{name} must be a list of integers")
        if len(values) != len(columns["input_ids"]):
            raise BadRow(f"{name} has {len(values)} values, input_ids {len(columns['input_ids'])}")
        try:
            return np.array(values, np.int64)
        except OverflowError:
            raise BadRow(f"{name} holds a number that is no token id") from None

    input_ids, labels = integers("input_ids"), integers("labels")
    if "attention_mask" in columns:  # padding is no part of the example
        real = integers("attention_mask") != 0
        return Tokens(input_ids[real], labels[real])
    return Tokens(input_ids, labels)


def _conversation(columns: dict[str, Any], tokenizer: Any) -> tuple[str, list[tuple[int, int]]]:
    """The conversation's text, and where the assistant's turns lie in it, end tokens included.

    A turn starts where the template's generation prompt ends, so it needs no generation tags.
    """
    if not isinstance(columns["messages"], list):
        raise BadRow("messages must be a list of objects with a role and a content")
    messages = [_turn(turn, number) for number, turn in enumerate(columns["messages"], 1)]
    tools = columns.get("tools") or None
    if not tokenizer.chat_template:
        raise BadRow("messages need a chat template, and the model's tokenizer has none")

    def render(count: int, prompt: bool = False) -> str:
        try:
            return str(
                tokenizer.apply_chat_template(
                    messages[:count],
                    tools=json.loads(tools) if isinstance(tools, str) else tools,
                    add_generation_prompt=prompt,
                    tokenize=False,
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the chat template failed: {error}") from None

    whole, spans = render(len(messages)), []
    for index, turn in enumerate(messages):
        if turn["role"] == "assistant" and index:
            before, through = render(index, prompt=True), render(index + 1).rstrip()
            if not (whole.startswith(through) and through.startswith(before.rstrip())):
                raise BadRow(
                    f"the chat template rewrites earlier turns, so message {index + 1} cannot be "
                    "found in its text; give this row as input_ids and labels"
                )
            spans.append((len(before), len(through)))
    return whole, spans


def _turn(turn: Any, number: int) -> dict[str, Any]:
    """A checked message. A template would print whatever else it is given, such as `None`."""
    fields = _fields(turn) if isinstance(turn, dict) else {}
    if "role" not in fields or not fields.keys() & {"content", "tool_calls"}:
        raise BadRow(f"message {number} must be an object with a role and a content")
    try:
        content = _text(fields, "content") if "content" in fields else ""
        return fields | {"role": _text(fields, "role").strip().lower(), "content": content}
    except BadRow as fault:
        raise BadRow(f"in message {number}, {fault}") from None


def _tokens(
    tokenizer: Any, text: str, spans: list[tuple[int, int]] | None, is_template: bool = False
) -> Tokens:
    """Supervises the tokens that overlap `spans`, or all of them.

    A template writes its own special tokens. Other text gets the tokenizer's, and an end token.
    """
    if not is_template:
        text = text.removesuffix(tokenizer.eos_token or "")
    has_start = is_template or bool(tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    try:
        encoded = tokenizer(
            text, add_special_tokens=not has_start, return_offsets_mapping=True, verbose=False
        )
    except (TypeError, UnicodeError):
        raise BadRow("the text holds half of a surrogate pair, which is not Unicode") from None
    input_ids = np.array(encoded["input_ids"], np.int64)
    supervised = np.full(len(input_ids), spans is None)
    starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
    for start, end in spans or ():
        supervised |= (ends > start) & (starts < end)
    if not is_template and tokenizer.eos_token_id is not None:
        kept = len(input_ids) - (input_ids[-1:].tolist() == [tokenizer.eos_token_id])
        input_ids = np.append(input_ids[:kept], tokenizer.eos_token_id)
        supervised = np.append(supervised[:kept], True)
    return Tokens(input_ids, np.where(supervised, input_ids, IGNORED))
