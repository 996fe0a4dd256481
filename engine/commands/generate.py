"""`generate`: one prompt, a file of prompts, or a chat."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from torch import nn

from ..config import GenerateOptions
from ..data.chat import Message
from ..data.prompts import Prompter
from ..data.templates import TEMPLATE_FILE
from ..errors import UserError, first_line
from ..model.decoding import Predicting, Remembering
from ..model.rotary import steady_length
from ..model.stages import Decoder, Head
from ..planning.workload import Workload
from ..reporting.progress import open_console, printable
from ..runtime.generation import Generator
from ..runtime.world import World
from .arguments import parse_for_rank
from .using import Pipeline, run_file, source_of, with_runs_base


def run(arguments: Sequence[str], world: World) -> None:
    with world.agreeing():
        given = parse_for_rank(GenerateOptions, arguments, "generate", world.size)
        options = GenerateOptions(**with_runs_base(given))
        texts, source = _texts(options), source_of(options)
        template = run_file(options.adapter, TEMPLATE_FILE)
        prompter = Prompter(source.tokenizer, options, template, source.end_token_ids())
        prompts = [prompter.encode([{"role": "user", "content": text}]) for text in texts]
    console = open_console(quiet=world.rank != 0 or options.json)
    pipeline = Pipeline(world, options, console)
    with world.agreeing():
        longest = max(map(len, prompts), default=options.max_length)
        job = pipeline.job(options, source, max_length=longest + options.max_new_tokens)
        lane_tokens, num_lanes = (
            steady_length(job.architecture),
            min(job.batch_size, len(texts) or 1),
        )
        job = pipeline.job(options, source, max_length=lane_tokens) if not job.is_steady else job
        if prompts and longest >= lane_tokens:
            raise UserError(f"A prompt has {longest} tokens, and the model room for {lane_tokens}.")
        if max(map(max, prompts), default=0) >= job.shape.vocabulary:
            raise UserError("A prompt holds a token that is outside the model's vocabulary.")
    num_slots, shape = num_lanes * lane_tokens, job.shape
    job.shape = replace(shape, cache_bytes=2 * num_slots * shape.key_width * shape.value_bytes)
    job.workload = Workload.of_full_rows(job.shape, num_lanes, min(longest, lane_tokens))

    def wrap(layer: nn.Module) -> nn.Module:
        if isinstance(layer, Decoder):
            return Remembering(layer, num_lanes, lane_tokens)
        return Predicting(layer) if isinstance(layer, Head) else layer

    executor, transfers, _ = pipeline.load(job, wrap)
    lanes = num_lanes, lane_tokens
    generator = Generator(world, executor, transfers, options, prompter.end_tokens, *lanes)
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
    while True:
        console.print("> ", end="")
        if not (line := world.share(sys.stdin.readline() if world.rank == 0 else None)):
            break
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
