"""From a job to loaded stages: measure the cards, plan, load, and try the plan out."""

from collections.abc import Callable

import torch
from rich.console import Console
from torch import nn

from ..config import Options
from ..errors import UserError
from ..kernels.support import capability
from ..planning import catalogue
from ..planning.planner import closest_fit
from ..planning.profiles import Link, Profile, read_profile
from ..reporting.plan import PlanReport
from ..reporting.progress import working
from ..runtime.links import check_links
from ..runtime.measure import measure, survey
from ..runtime.meter import Meter
from ..runtime.pipeline import ChunkedModule
from ..runtime.stage import Stage
from ..runtime.world import World
from .job import Job

Wrap = Callable[[nn.Module], nn.Module]

CAUTION = 0.92
"""After running out of memory, a card is planned for this share of the peak that was predicted."""


def take_cards(world: World, options: Options, console: Console) -> tuple[Link, float | None]:
    """The slowest link, once all are checked, and the oldest card's compute capability."""
    world.start(options.stall_seconds)
    if (checked := check_links(world)).notice:
        console.print(checked.notice, style="yellow")
    known = filter(None, world.gather(capability(world.device)))
    return checked.slowest(), min(known, default=None)


def lay_out(
    job: Job, world: World, link: Link, console: Console, wrap: Wrap | None = None
) -> tuple[PlanReport, ChunkedModule, Stage]:
    """Each plan that runs out of memory leads to a leaner one, until one holds or none is left.

    With `wrap`, which may replace each layer, the model is only to run forward. It is then neither
    timed nor tried out, and its plan is not shown.
    """
    with working(console, "Timing a layer"):
        profile = _profile(job, world, link, wrap is None)
    while True:
        with world.agreeing():  # rank 0 plans for all
            own = job.plan(profile, compares=wrap is None) if world.rank == 0 else None
        report = world.share(own)
        if not report.plan.fits:
            raise UserError(report.advice)
        if wrap is None:
            report.show(console)
        else:
            report.show_offload(console)
        _check_download(job, report, world)
        with world.agreeing():
            loaded = _load(job, report, world, console, wrap)
        failed = world.gather(loaded is None)
        if loaded and not any(failed):
            return report, *loaded
        loaded = None
        ranks = ", ".join(str(rank) for rank, has_failed in enumerate(failed) if has_failed)
        console.print(f"\nThe trial ran out of memory on rank {ranks}. Planning more cautiously.\n")
        peaks = (report.plan.loads[rank // report.plan.num_replicas] for rank in range(world.size))
        profile = profile.within(
            [
                int(CAUTION * load.peak_bytes) if has_failed else None
                for load, has_failed in zip(peaks, failed, strict=True)
            ]
        )


def _profile(job: Job, world: World, link: Link, times: bool) -> Profile:
    """A job that cannot fit is not timed, and so is refused in seconds."""
    profile = survey(world, job.shape, link).within(job.memory_limits, job.host_limit)
    limit = job.memory_limits[world.rank]
    world.limit_memory(limit and limit - profile.cards[world.rank].context_bytes)
    with world.agreeing():
        saved = job.options.profile and read_profile(job.options.profile).for_model(job.shape)
        problem, counts = closest_fit(job.workload, profile, job.request.on_cards(profile.cards))
    if not world.share(problem.fits(counts)):
        return profile
    if saved:
        return profile.with_timings(saved)
    if not times:
        names = [card.name if card.name in catalogue.CARDS else "rtx3090" for card in profile.cards]
        return profile.with_timings(catalogue.estimate(names, job.workload))
    return measure(world, profile, job.loader(world.device, None), job.workload, job.options)


def _check_download(job: Job, report: PlanReport, world: World) -> None:
    """A machine needs room for the shards of its own ranks' layers."""
    if not (weights := job.weights) or job.source.is_local:
        return
    plan, parts = report.plan, job.architecture.parts()
    chunks = plan.schedule.chunks_of(world.rank // plan.num_replicas)
    own = [parts[1 + index] for chunk in chunks for index in plan.layers(chunk)]
    own += [parts[0]] * (0 in chunks) + [parts[-1]] * (len(plan.chunks) - 1 in chunks)
    names = [name for part in own for name in weights.under(part)]
    everyone = world.gather((world.machine, [weights.stored[name] for name in names]))
    with world.agreeing():
        if world.rank == world.machine:
            job.source.check_room(
                [p for machine, each in everyone if machine == world.machine for p in each]
            )


def _load(
    job: Job, report: PlanReport, world: World, console: Console, wrap: Wrap | None
) -> tuple[ChunkedModule, Stage] | None:
    """None if this rank's card runs out of memory."""
    plan, options = report.plan, job.options
    Meter(world.device).reset_peak()
    loader = job.loader(world.device, job.weights)
    num_layers = sum(chunk.num_layers for chunk in plan.loads[0].chunks)
    try:
        with working(console, "Loading", num_layers or None) as loader.after_layer:
            module = ChunkedModule(loader, plan)
        chunks = {c: list(map(wrap, each)) if wrap else each for c, each in module.chunks.items()}
        stage = Stage(loader, plan, module.stage_id, chunks, options)
        if not wrap and world.device.type == "cuda":  # a CPU rank would be killed, not told
            with working(console, "Trying the largest micro-batches"):
                stage.try_out(job.workload)
    except torch.OutOfMemoryError:
        return None
    Meter(world.device).reset_peak()
    return module, stage
