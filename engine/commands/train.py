"""`train`, as each rank runs it."""

import json
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from ..config import LaunchOptions, Options
from ..data.files import StoredRows
from ..data.readers import Placed
from ..errors import UserError
from ..reporting import timeline
from ..reporting.metrics import StepRecord, training_line, validation_line
from ..reporting.progress import StepProgress, open_console, working
from ..runtime.trainer import Trainer
from ..runtime.world import World
from ..storage.run_folder import RunFolder, write_report
from . import demo
from .arguments import parse
from .job import Job, choose_dtype
from .layout import lay_out

MOST_SKIPPED_STEPS = 25
"""Steps in a row that may be skipped before the run is given up."""


def run(arguments: Sequence[str], world: World) -> None:
    console = open_console(quiet=world.rank != 0)
    with world.agreeing():
        given = parse(LaunchOptions, arguments, "stagetune train")
        if given.pop("num_gpus", None) not in (None, world.size):
            raise UserError(
                f"num_gpus differs from the {world.size} ranks that were started. Give it to the "
                "launcher, as in: deepspeed --num_gpus 2 launch/train.py"
            )
        is_demo = not given.get("model_name_or_path") and not given.get("dataset_name")
        options = demo.options(given) if is_demo else _complete(Options(**given))
    rows = demo.rows() if is_demo else StoredRows(options)
    train(options, rows, world, console)
    if is_demo and not options.random_weights:
        console.print(demo.usage(options))


def train(options: Options, rows: Iterable[Placed], world: World, console: Console) -> None:
    world.claim_device()
    capability = world.least_capability()
    with working(console, "Reading the inputs") as advance, world.agreeing():
        folder = RunFolder(str(options.output_dir)) if world.rank == 0 else None
        job = Job(options, world.size, choose_dtype(options, capability), rows, advance)
        if not options.random_weights:
            job.source.shards  # noqa: B018  (fails now if the model has no weights)
    assert job.data
    dataset, steps = job.data

    report, module, stage = lay_out(job, world, console)
    trainer = Trainer(world, module, stage, report.profile, steps, options)

    with closing(folder) if folder else nullcontext():
        with world.agreeing():
            if folder:
                plan_json = json.dumps(report.to_json(), indent=1)
                files = {"plan.json": plan_json, "profile.json": report.profile.to_json()}
                folder.begin(options, job.source, files)

        recent: deque[StepRecord] = deque(maxlen=101)
        num_skipped = 0
        with StepProgress(console, steps.total) as progress:
            for step in range(1, steps.total + 1):
                record, lines = trainer.train(step), ""
                recent.append(record)
                logged = _is_due(step, options.logging_steps, steps.total) or record.skipped
                progress.advance(record, logged)
                if logged:
                    lines += training_line(record)
                interval = options.eval_steps or steps.per_epoch
                if len(dataset.validation) and _is_due(step, interval, steps.total):
                    loss = trainer.evaluate(dataset.validation)
                    console.print(f"step {step}: validation loss {loss:.4f}")
                    lines += validation_line(step, loss)
                with world.agreeing():
                    if folder:
                        folder.log(lines)
                num_skipped = num_skipped + 1 if record.skipped else 0
                if num_skipped == min(MOST_SKIPPED_STEPS, steps.total):
                    raise UserError(
                        f"{num_skipped} steps in a row had a loss or gradient that was not finite. "
                        "Try a lower learning_rate or a wider dtype, and check the model's weights."
                    )

        report.show_outcome(console, list(recent)[len(recent) > 1 :])
        tensors = {} if options.random_weights else trainer.collect_adapter()
        spans = trainer.collect_timeline()
        with world.agreeing():
            if folder and tensors:
                folder.save_adapter(tensors, job.adapters, job.source)
                console.print(f"The adapter is in {folder.path}")
            if folder and options.trace:
                write_report(options.trace, timeline.trace(spans))


def _complete(options: Options) -> Options:
    """Checks that both inputs are named, and names the output after them."""
    model, dataset = options.model_name_or_path, options.dataset_name
    if not model or not dataset:
        missing = "dataset_name" if model else "model_name_or_path"
        raise UserError(
            f"{missing} is missing. Give both a model and a data set, or neither for the demo."
        )
    name = f"{Path(model).resolve().name}-{Path(dataset).resolve().stem}"
    return replace(options, output_dir=options.output_dir or str(Path("runs", name)))


def _is_due(step: int, interval: int, last: int) -> bool:
    return step % interval == 0 or step == last
