"""`evaluate`: the loss on a data set, the accuracy on MMLU, and lm-eval's tasks."""

import json
import math
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from rich.console import Console

from ..config import EvaluateOptions
from ..data.dataset import prepare, stored_rows
from ..data.examples import Examples
from ..data.mmlu import read_questions
from ..data.templates import TEMPLATE_FILE
from ..errors import UserError
from ..reporting.progress import open_console, printable, working
from ..runtime.world import World
from .arguments import parse_for_rank
from .inputs import open_model, run_file, with_runs_base
from .using import Pipeline


def run(arguments: Sequence[str], world: World) -> None:
    with world.agreeing():
        given = with_runs_base(parse_for_rank(EvaluateOptions, arguments, "evaluate", world.size))
        if file := run_file(given.get("adapter"), TEMPLATE_FILE):
            given.setdefault("prompt_template_name", str(file))
        if file_name := given.pop("validation_file", None):
            given.update(dataset_name=file_name, dataset_mix=[], val_set_size=0)
        options = EvaluateOptions(**given)
        if not (options.mmlu or options.datasets() or options.tasks):
            raise UserError("evaluate needs dataset_name, mmlu or tasks.")
        if options.tasks and not find_spec("lm_eval"):
            raise UserError("tasks: lm-eval is not installed. Try: pip install lm_eval")
        model = open_model(options)
    console = open_console(quiet=world.rank != 0 or options.json)
    pipeline = Pipeline(world, options, model, console)
    result = _scored(pipeline, options, console) if options.mmlu or options.datasets() else {}
    if options.tasks:
        from .harness import run_tasks

        result["tasks"] = run_tasks(pipeline, options)

    if options.json and world.rank == 0:
        print(json.dumps(result))
    for subject, accuracy in result.get("subjects", {}).items():
        console.print(f"{accuracy:6.1%}  {printable(subject)}")
    for task, values in {"": result, **result.get("tasks", {})}.items():
        for name, value in values.items():
            if isinstance(value, float):
                console.print(printable(f"{task} {name.replace('_', ' ')} {value:.4f}".lstrip()))


def _scored(pipeline: Pipeline, options: EvaluateOptions, console: Console) -> dict[str, Any]:
    parts: dict[str, Examples] = {}
    with working(console, "Reading the inputs") as advance, pipeline.world.agreeing():
        job = pipeline.job(options.max_length)
        inputs = job.source.tokenizer, job.shape.vocabulary
        if mix := stored_rows(options, not options.val_set_size):
            dataset = prepare(mix, *inputs, job.options, advance)
            data = dataset.validation if options.val_set_size else dataset.train
            parts["data"] = data.unpaired()
        if options.mmlu:
            parts["mmlu"] = (questions := read_questions(job.options, *inputs)).examples
    losses = dict(zip(parts, pipeline.scores(job, list(parts.values())), strict=True))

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
    return result
