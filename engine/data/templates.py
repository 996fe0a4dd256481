"""How rows become prompts: what the options choose, and what is saved with the run."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..config import Options
from ..errors import UserError, first_line

TEMPLATE_FILE = "prompt_template.json"


@dataclass(frozen=True)
class Instructions:
    """The prompts of Alpaca rows, under alpaca-lora's names. The defaults are Stanford Alpaca's."""

    prompt_no_input: str = (
        "Below is an instruction that describes a task. Write a response that appropriately "
        "completes the request.\n\n### Instruction:\n{instruction}\n\n### Response:\n"
    )
    prompt_input: str = (
        "Below is an instruction that describes a task, paired with an input that provides further "
        "context. Write a response that appropriately completes the request.\n\n"
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
    )

    def prompt(self, instruction: str, given: str = "") -> str:
        template = self.prompt_input if given.strip() else self.prompt_no_input
        return template.format(instruction=instruction, input=given)


def instructions_of(options: Options) -> Instructions:
    """As in alpaca-lora, a name stands for a file in ./templates."""
    name = options.prompt_template_name
    places = (Path(name).expanduser(), Path("templates", f"{name}.json"))
    if file := next((place for place in places if place.is_file()), None):
        return read_template(file)[0]
    if name != "alpaca":
        raise UserError(f"prompt_template_name: there is no file {name}, nor {places[1]}.")
    return Instructions()


def read_template(file: Path) -> tuple[Instructions, dict[str, Any]]:
    """Its prompts, and all that it holds."""
    try:
        stored = json.loads(file.read_bytes())
        found = Instructions(stored["prompt_no_input"], stored["prompt_input"])
        found.prompt("", ""), found.prompt("", "x")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{file} must be JSON with the texts prompt_no_input and prompt_input, in which only "
            f"{{instruction}} and {{input}} stand in braces ({error!r})."
        ) from None
    return found, stored


def template_text(instructions: Instructions, form: str, end_token_id: int) -> str:
    """With the form of most rows, and the token with which most answers end."""
    found = {"form": form, "end_token_id": end_token_id if end_token_id >= 0 else None}
    return json.dumps(found | asdict(instructions), indent=1)


def with_chat_template(tokenizer: Any | None, options: Options) -> Any | None:
    """The tokenizer, which from now on has the template that the options name, if they name one."""
    if tokenizer is not None and (file := options.chat_template_path):
        try:
            tokenizer.chat_template = Path(file).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"chat_template_path: cannot read {file}: {first_line(error)}"
            ) from None
    return tokenizer
