"""`generate`: one prompt, a file of prompts, or a chat."""

import json
import sys
import termios
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rich.console import Console

from ..config import GenerateOptions
from ..data.chat import Message
from ..data.prompts import Prompter
from ..data.templates import TEMPLATE_FILE
from ..errors import UserError, first_line
from ..reporting.progress import open_console, printable
from ..runtime.generation import Generator
from ..runtime.sentinel import Sentinel
from ..runtime.world import World
from .arguments import parse_for_rank
from .inputs import open_model, run_file, with_runs_base
from .using import Pipeline


def run(arguments: Sequence[str], world: World) -> None:
    with world.agreeing():
        given = parse_for_rank(GenerateOptions, arguments, "generate", world.size)
        options = GenerateOptions(**with_runs_base(given))
        texts, model = _texts(options), open_model(options)
        template = run_file(options.adapter, TEMPLATE_FILE)
        prompter = Prompter(model.source.tokenizer, options, template, model.source.end_token_ids())
        prompts = [prompter.encode([{"role": "user", "content": text}]) for text in texts]
    console = open_console(quiet=world.rank != 0 or options.json)
    pipeline = Pipeline(world, options, model, console)
    generator = pipeline.generator(options, prompts, prompter.end_tokens)
    if len(prompts) == 1 and not options.json:
        _stream(generator, prompter, prompts[0], console)
    elif prompts:
        _answer_all(generator, prompter, prompts, console)
    else:
        _chat(generator, prompter, console)


def _texts(options: GenerateOptions) -> list[str]:
    if options.prompt is not None and options.prompts_file:
        raise UserError("Give prompt or prompts_file, but not both.")
    if not options.prompts_file:
        if options.json and options.prompt is None:
            raise UserError("json needs a prompt or a prompts_file.")
        return [] if options.prompt is None else [options.prompt]
    try:
        text = Path(options.prompts_file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"prompts_file: {first_line(error)}") from None
    if not (lines := [line for line in text.split("\n") if line.strip()]):
        raise UserError(f"prompts_file: {options.prompts_file} is empty.")
    return lines


def _stream(generator: Generator, prompter: Prompter, ids: list[int], console: Console) -> str:
    shown = ""
    for _, new, has_ended in generator.tokens([ids]):
        text = prompter.decode(new)
        if has_ended or not text.endswith("\ufffd"):  # the rest of a character is still to come
            console.print(printable(text[len(shown) :]), end="\n" * has_ended)
            shown = text
    return shown


def _answer_all(
    generator: Generator, prompter: Prompter, prompts: list[list[int]], console: Console
) -> None:
    """In the prompts' order, each as soon as it and those before it have ended."""
    ended, turn = dict[int, list[int]](), 0
    for index, new, has_ended in generator.tokens(prompts):
        ended |= {index: new} if has_ended else {}
        while turn in ended:
            text = prompter.decode(ids := ended.pop(turn))
            turn += 1
            console.print(f"{turn}. {printable(text)}")
            if generator.options.json and generator.world.rank == 0:
                print(json.dumps({"text": text, "token_ids": ids}))


def _chat(generator: Generator, prompter: Prompter, console: Console) -> None:
    """When the conversation outgrows its room, its oldest turns are forgotten."""
    world, turns = generator.world, list[Message]()
    room = max(generator.lane_tokens - generator.options.max_new_tokens, generator.lane_tokens // 2)
    console.print("Type a message. An empty line starts afresh, and Ctrl-D ends.", style="dim")
    if world.rank == 0 and sys.stdin.isatty():
        _edit_lines(world.sentinel)
    while (line := world.share(_typed() if world.rank == 0 else None)) is not None:
        turns = [*turns, {"role": "user", "content": line.strip()}] if line.strip() else []
        while turns and len(ids := prompter.encode(turns)) > room:
            del turns[:2]
            if not turns:
                console.print(f"That is longer than the {room} tokens that max_length allows.")
        if turns:
            turns.append(
                {"role": "assistant", "content": _stream(generator, prompter, ids, console)}
            )
    console.print()


def _edit_lines(sentinel: Sentinel) -> None:
    """Gives the arrow keys their meaning. On Ctrl-C, readline gets no chance to turn echo on."""
    with suppress(ImportError):
        import readline  # noqa: F401
    modes = termios.tcgetattr(sys.stdin)

    def restore() -> str:
        with suppress(termios.error):  # the terminal may have closed
            termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
        return ""

    sentinel.rescue = restore


def _typed() -> str | None:
    try:
        return input("> ")
    except EOFError:
        return None
