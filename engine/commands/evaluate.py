"""`evaluate`: the loss on a data set, and the accuracy on MMLU."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..config import UseOptions
from ..data.dataset import prepare, stored_rows
from ..data.examples import Examples
from ..data.micro_batches import MicroBatcher
from ..data.mmlu import read_questions
from ..data.steps import Steps
from ..data.templates import TEMPLATE_FILE
from ..errors import UserError
from ..reporting.progress import open_console, printable, working
from ..runtime.scoring import STRIDE, score
from ..runtime.world import World
from .arguments import parse_for_rank
from .using import Pipeline, run_file, source_of, with_runs_base


def run(arguments: Sequence[str], world: World) -> None:
    with world.agreeing():
        given = with_runs_base(parse_for_rank(UseOptions, arguments, "evaluate", world.size))
        if file := run_file(given.get("adapter"), TEMPLATE_FILE):
            given.setdefault("prompt_template_name", str(file))
        if file_name := given.pop("validation_file", None):
            given.update(dataset_name=file_name, dataset_mix=[], val_set_size=0)
        options = UseOptions(**given)
        if not options.mmlu and not options.datasets():
            raise UserError("evaluate needs dataset_name, or mmlu, or both.")
    console = open_console(quiet=world.rank != 0 or options.json)
    pipeline, parts = Pipeline(world, options, console), dict[str, Examples]()
    with working(console, "Reading the inputs") as advance, world.agreeing():
        job = pipeline.job(options, source_of(options), shuffle=False, max_steps=None)
        inputs = job.source.tokenizer, job.shape.vocabulary
        if mix := stored_rows(options, not options.val_set_size):
            dataset = prepare(mix, *inputs, job.options, advance)
            data = dataset.validation if options.val_set_size else dataset.train
            parts["data"] = data.unpaired()
        if options.mmlu:
            parts["mmlu"] = (questions := read_questions(job.options, *inputs)).examples
        *others, main = parts.values()
        steps = Steps(main, STRIDE, replace(job.options, num_train_epochs=1))
        job.workload = steps.workload(job.shape, (others or [main])[0], job.may_share)

    executor, transfers, profile = pipeline.load(job)
    batcher, losses = MicroBatcher.of(executor.plan, profile, 0, 0), {}
    for name, examples in parts.items():
        with (
            working(console, "Scoring", len(examples)) as advance,
            world.sentinel.watching(executor.doing),
        ):
            losses[name] = score(world, executor, transfers, batcher, examples, advance)

    result: dict[str, Any] = {}
    if mix:
        # Of pairs, the chosen answers count, and how often they are the likelier ones.
        chosen = slice(None, None, 1 + data.are_pairs)
        loss = losses["data"][chosen].sum() / parts["data"].supervised[chosen].sum()
        result = {"loss": loss, "perplexity": math.exp(min(loss, 700))}
        result |= {"num_cut_rows": (cut := dataset.num_cut_rows)}
        result |= {"num_dropped_rows": (dropped := dataset.num_dropped_rows)}
        console.print(f"{cut} rows cut at max_length, {dropped} dropped with nothing to score")
        if data.are_pairs:
            result["chosen_is_likelier"] = (losses["data"][::2] < losses["data"][1::2]).mean()
    if options.mmlu:
        result |= questions.result(losses["mmlu"])
    if options.json and world.rank == 0:
        print(json.dumps(result))
    for subject, accuracy in result.get("subjects", {}).items():
        console.print(f"{accuracy:6.1%}  {printable(subject)}")
    for name, value in result.items():
        if isinstance(value, float):
            console.print(f"{name.replace('_', ' ')} {value:.4f}")
