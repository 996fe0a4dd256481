"""`train`, as each rank runs it."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

from rich.console import Console

from ..config import LaunchOptions, Options
from ..data.dataset import Weighted, stored_rows
from ..data.mmlu import read_questions
from ..data.templates import TEMPLATE_FILE
from ..errors import UserError
from ..reporting import timeline
from ..reporting.card import loss_plot, model_card
from ..reporting.progress import notifier, open_console, working
from ..reporting.trackers import Trackers, check_installed
from ..runtime.trainer import Trainer
from ..runtime.world import World
from ..storage.checkpoints import RunState
from ..storage.files import write_report
from ..storage.run_folder import PLAN_FILE, RunFolder
from . import demo, resume
from .arguments import needless_flags, parse_for_rank
from .job import Job, choose_dtype
from .layout import lay_out, take_cards
from .loop import Loop


def run(arguments: Sequence[str], world: World) -> None:
    console = open_console(quiet=world.rank != 0)
    with ExitStack() as stack:
        with world.agreeing():
            given = parse_for_rank(LaunchOptions, arguments, "train", world.size)
            is_demo = not any(map(given.get, ("model_name_or_path", "dataset_name", "dataset_mix")))
            options = demo.options(given) if is_demo else _complete(Options(**given))
            for notice in needless_flags(arguments):
                console.print(notice, style="yellow")
            options = resume.from_plain_adapter(options, notifier(console))
            folder = None
            if world.rank == 0:
                check_installed(options)
                folder = stack.enter_context(closing(RunFolder(str(options.output_dir))))
        train(
            options, [(demo.rows(), 1)] if is_demo else stored_rows(options), folder, world, console
        )
    if is_demo and not options.random_weights:
        console.print(demo.usage(options))


def train(
    given: Options, mix: list[Weighted], folder: RunFolder | None, world: World, console: Console
) -> None:
    """Only rank 0 has the `folder`, and reads or writes checkpoints."""
    link, capability = take_cards(world, given, console)
    with world.agreeing():
        start = resume.find_start(folder, given, notifier(console)) if folder else None
    state = world.share(start.state if start else None)
    options = resume.held_to(state, given)

    with working(console, "Reading the inputs") as advance, world.agreeing():
        job = Job(options, world.size, choose_dtype(options, capability), mix, advance)
        job.weights  # noqa: B018  (fails now if a tensor is missing)
        if notice := job.learn_end_token():
            console.print(notice, style="yellow")
        inputs = job.options, job.source.tokenizer, job.shape.vocabulary
        questions = read_questions(*inputs) if options.mmlu else None
        settings = resume.settings_of(job, given) if folder else {}
        is_own = bool(folder and start and start.path.parent.resolve() == folder.path.resolve())
        if start:
            resume.check_same_run(start, settings, options, is_own)
        if folder and not options.random_weights:
            _check_room(job, folder)
    assert job.data

    report, module, stage = lay_out(job, world, link, console)
    trainer = Trainer(world, module, stage, report.profile, job.data[1], options, job.may_share)
    if state:
        trainer.restore(state, start)
        console.print(f"Going on from {start and start.path}")
    state = state or RunState(0, 1.0, 0, world.size, None, settings)
    state = replace(state, model_commit=job.source.revision, settings=settings)
    trackers = None
    with world.agreeing():
        if folder:
            plan_json = json.dumps(report.to_json(), indent=1)
            files = {PLAN_FILE: plan_json, "profile.json": report.profile.to_json()}
            files[TEMPLATE_FILE] = job.data[0].template
            resolved = replace(options, model_revision=job.source.revision)
            resolved.quantization = job.options.quantization
            folder.begin(resolved, job.source.tokenizer, files, state.step * is_own)
            trackers = Trackers(options, folder.path, state.step, notifier(console))

    loop = Loop(job, trainer, world, folder, state, console, questions, trackers)
    loop.run()
    if trackers:
        trackers.close()
    if loop.recent:
        report.show_outcome(console, list(loop.recent)[len(loop.recent) > 1 :])
    spans = trainer.collect_timeline()
    with world.agreeing():
        if folder and options.trace and spans:
            write_report(options.trace, timeline.trace(spans))
            console.print(f"The last step's trace is in {options.trace}")
    if folder and not options.random_weights:
        _describe(folder, job, report.facts, notifier(console))
        console.print(f"The adapter is in {folder.path}")


def _describe(
    folder: RunFolder, job: Job, facts: dict[str, Any], say: Callable[[str], None]
) -> None:
    """The run is finished, whether or not these can be written."""
    lines, hub_name = folder.metrics.read(), None if job.source.is_local else job.source.name
    try:
        folder.write("loss.svg", loss_plot(lines))
        if not (folder.path / "README.md").exists():
            folder.write("README.md", model_card(hub_name, facts, lines))
    except UserError as error:
        say(str(error))


def _check_room(job: Job, folder: RunFolder) -> None:
    """For the checkpoints that are kept, the best one, and one more while it is written."""
    assert job.data
    options, (dataset, steps) = job.options, job.data
    count = options.save_total_limit + 1 + bool(len(dataset.validation))
    count = min(count, ceil(steps.total / (options.save_steps or 1)))
    weights = job.adapters.num_weights
    folder.check_room(4 * weights, int((4 + job.shape.optimizer_bytes) * weights), count)


def _complete(options: Options) -> Options:
    """Checks that both inputs are named, and names the output after them."""
    model = options.model_name_or_path
    dataset = next((name for _, name, _ in options.datasets()), None)
    if not model or not dataset:
        missing = "dataset_name" if model else "model_name_or_path"
        raise UserError(
            f"{missing} is missing. Give both a model and a data set, or neither for the demo."
        )
    name = f"{Path(model).resolve().name}-{Path(dataset).resolve().stem}"
    return replace(options, output_dir=options.output_dir or str(Path("runs", name)))
