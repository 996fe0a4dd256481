"""Prompts a model as it was trained."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from ..config import GenerateOptions
from ..errors import UserError
from .chat import Message
from .templates import Instructions, instructions_of, read_template, with_chat_template


class Prompter:
    def __init__(
        self, tokenizer: Any, options: GenerateOptions, saved: Path | None, end_ids: Iterable[int]
    ) -> None:
        """`saved` is the run's record of its template, and `end_ids` are the model's own."""
        if tokenizer is None:
            raise UserError("model_name_or_path: the model has no tokenizer.")
        self._tokenizer = cast(Any, with_chat_template(tokenizer, options))
        self._instructions: Instructions | None
        self._instructions, stored = read_template(saved) if saved else (None, {})
        self._form = stored.get("form") or ("chat" if self._tokenizer.chat_template else "plain")
        if options.prompt_template_name != "alpaca":
            self._instructions, self._form = instructions_of(options), "alpaca"
        if options.raw or options.chat_template_path:
            self._form = "plain" if options.raw else "chat"
        trained = None if options.raw else stored.get("end_token_id")
        ends = (*end_ids, self._tokenizer.eos_token_id, trained)
        self.end_tokens: set[int] = {each for each in ends if each is not None}
        # A template may end a turn with plain text, which is no sign that the answer has ended.
        special = {i for i, t in self._tokenizer.added_tokens_decoder.items() if t.special}
        self.end_tokens -= {trained} - special - {*end_ids}

    def encode(self, turns: list[Message]) -> list[int]:
        """Only a chat template has a place for earlier turns."""
        tokenizer, text = self._tokenizer, turns[-1]["content"]
        if self._form == "chat":
            try:
                text = tokenizer.apply_chat_template(
                    turns, add_generation_prompt=True, tokenize=False
                )
            except Exception as error:  # a template is a program, and may raise anything
                raise UserError(f"The chat template failed: {error}") from None
        elif self._form == "alpaca" and self._instructions:
            text = self._instructions.prompt(text)
        has_start = self._form == "chat" or text.startswith(tokenizer.bos_token or "\0")
        ids: list[int] = tokenizer(text, add_special_tokens=not has_start, verbose=False)[
            "input_ids"
        ]
        if (
            len(ids) > 1
            and ids[-1] == tokenizer.eos_token_id
            and not text.endswith(tokenizer.eos_token)
        ):
            ids.pop()  # the tokenizer added it
        if not ids:
            raise UserError("The prompt is empty.")
        return ids

    def decode(self, ids: list[int]) -> str:
        kept = [each for each in ids if each not in self.end_tokens]
        return str(self._tokenizer.decode(kept, skip_special_tokens=True))
