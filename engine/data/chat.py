"""A conversation's text under a chat template, and where the assistant's turns lie in it."""

import json
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from .fields import BadRow, fields_of, parsed, text_of

MOST_TURNS = 1000
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}
"""ShareGPT's and Gemma's names for roles."""
_MARK = "\ue000"
"""Stands in for a turn's content. No text uses this character."""

Message = dict[str, Any]


def read_messages(turns: Any, name: str) -> list[Message]:
    """Checked messages. A template would print whatever else it is given, such as `None`."""
    if not isinstance(turns := parsed(turns), list):
        raise BadRow(f"{name} must be a list of objects with a role and a content")
    if len(turns) > MOST_TURNS:
        raise BadRow(f"a conversation may have {MOST_TURNS} messages, not {len(turns)}")
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def as_messages(value: Any, name: str) -> list[Message]:
    """One message or a list of them, checked. Nothing for plain text, even text that is JSON."""
    turns = [found] if isinstance(found := parsed(value), dict) else found
    if isinstance(value, list | dict):
        return read_messages(turns, name)
    with suppress(BadRow):
        return read_messages(turns, name)
    return []


def render(
    messages: list[Message], tools: Any, tokenizer: Any, first_supervised: int
) -> tuple[str, list[tuple[int, int]]]:
    """The text, and the span of each assistant's turn from that index on, end token included."""
    if not tokenizer.chat_template:
        raise BadRow("messages need a chat template, and the model's tokenizer has none")
    messages, tools = _suited(messages, _tools(tools), str(tokenizer.chat_template))

    def text(turns: list[Message], prompt: bool = False) -> str:
        try:
            return str(
                tokenizer.apply_chat_template(
                    turns, tools=tools, add_generation_prompt=prompt, tokenize=False
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the chat template failed: {error}") from None

    whole, spans = text(messages), []
    for index, turn in enumerate(messages):
        if turn["role"] != "assistant" or index < max(1, first_supervised):
            continue
        # A turn starts where the generation prompt ends, so the template needs no generation tags.
        before, through = text(messages[:index], True), text(messages[: index + 1]).rstrip()
        if whole.startswith(through) and through.startswith(before.rstrip()):
            spans.append((len(before), len(through)))
            continue
        # The template rewrites earlier turns. This one is what changes when it is swapped out.
        swapped = [*messages[:index], {"role": "assistant", "content": _MARK}]
        head, found, tail = text(swapped + messages[index + 1 :]).partition(_MARK)
        ending = text(swapped).partition(_MARK)[2].rstrip()
        if not (found and whole.endswith(tail) and tail.startswith(ending)):
            raise BadRow(
                f"message {index + 1} cannot be found in the chat template's text; give this row "
                "as input_ids and labels"
            )
        start = len(before if whole.startswith(before) else commonprefix([whole, head]))  # noqa: RUF071
        spans.append((start, len(whole) - len(tail) + len(ending)))
    return whole, spans


def _message(turn: Any, number: int) -> Message:
    fields = fields_of(turn) if isinstance(turn, dict) else {}
    fields = {{"from": "role", "value": "content"}.get(k, k): value for k, value in fields.items()}
    if "role" not in fields or not fields.keys() & {"content", "tool_calls"}:
        raise BadRow(f"message {number} must be an object with a role and a content")
    try:
        role = text_of(fields, "role").strip().lower()
        if role == "function_call":
            role, fields = "assistant", {"tool_calls": fields.get("content")}
        if calls := parsed(fields.pop("tool_calls", None)):
            fields["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
        content = text_of(fields, "content") if "content" in fields else ""
        return fields | {"role": ROLES.get(role, role), "content": content}
    except BadRow as fault:
        raise BadRow(f"in message {number}, {fault}") from None


def _call(call: Any) -> dict[str, Any]:
    """Arguments become an object: a template would escape JSON text a second time."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise BadRow("a tool call must be an object with a name")
    named = {"name": function["name"], "arguments": parsed(function.get("arguments")) or {}}
    return {"type": "function", "function": named} | ({"id": call["id"]} if call.get("id") else {})


def _tools(tools: Any) -> list[Any] | None:
    if not (tools := parsed(tools)):
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("tools must be a list of objects")
    return [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]


def _suited(
    messages: list[Message], tools: list[Any] | None, template: str
) -> tuple[list[Message], list[Any] | None]:
    """What a template knows nothing of is written into the turns, or it would vanish."""

    def written(items: list[Any]) -> list[str]:
        return [json.dumps(item["function"], ensure_ascii=False) for item in items]

    suited = [dict(turn) for turn in messages]
    for turn in suited if "tool_calls" not in template else ():
        parts = [turn["content"], *written(turn.pop("tool_calls", []))]
        turn["content"] = "\n".join(filter(None, parts))
        turn["role"] = "user" if turn["role"] == "tool" else turn["role"]
    if tools and suited and "tools" not in template:
        suited[0]["content"] = "\n".join(["Tools:", *written(tools), "", suited[0]["content"]])
        return suited, None
    return suited, tools
