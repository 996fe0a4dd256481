"""`plan`: the layout for some cards, from the model's config.json alone."""

import json

import torch

from ..config import PlanOptions
from ..data.dataset import stored_rows
from ..errors import UserError
from ..planning import catalogue
from ..planning.profiles import Profile, read_profile
from ..reporting import timeline
from ..reporting.plan import PlanReport
from ..reporting.progress import open_console, working
from ..storage.files import write_report
from .job import Job, choose_dtype


def run(options: PlanOptions) -> None:
    report = report_of(options)
    if options.trace:
        write_report(options.trace, timeline.trace(report.plan.timeline))
    if options.json:
        print(json.dumps(report.to_json()))
    else:
        report.show(open_console())


def report_of(options: PlanOptions) -> PlanReport:
    if not options.model_name_or_path:  # before the cards are asked for
        raise UserError("model_name_or_path is missing.")
    saved = read_profile(options.profile) if options.profile else None
    names = _card_names(options, saved)
    if saved:
        dtype = saved.model.dtype if options.dtype == "auto" else options.dtype
    else:
        dtype = choose_dtype(options, min(catalogue.find(name).capability for name in names))

    with working(open_console(quiet=options.json), "Reading the inputs") as advance:
        job = Job(options, len(names), dtype, stored_rows(options), advance)
    profile = saved.for_model(job.shape) if saved else catalogue.estimate(names, job.workload)
    if saved and options.gpus:
        profile = catalogue.on_cards(profile, names)
    if not options.gpus and not saved:  # one name may come in several sizes
        local = map(torch.cuda.get_device_properties, range(len(names)))
        profile = profile.with_memory([card.total_memory for card in local])
    return job.plan(profile.with_memory(job.memory_limits, job.host_limit))


def _card_names(options: PlanOptions, saved: Profile | None) -> list[str]:
    if options.gpus:
        return catalogue.card_names(options.gpus)
    if saved:
        return [card.name for card in saved.cards]
    if not torch.cuda.is_available():
        raise UserError("This machine has no GPU. Name the cards, as in --gpus rtx3090,rtx3090.")
    cards = range(torch.cuda.device_count())
    return [catalogue.short_name(torch.cuda.get_device_name(card)) for card in cards]
