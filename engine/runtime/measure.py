"""Profiles the real cards and links, and remembers the result."""

import hashlib
import statistics
from contextlib import suppress
from dataclasses import asdict, astuple, replace

import numpy as np
import psutil
import torch
import torch.distributed as dist

from ..config import Options, cache_folder
from ..errors import UserError
from ..kernels.support import has_fast_path
from ..model.loading import Loader
from ..planning import catalogue
from ..planning.profiles import Card, Link, Profile, Timings, read_profile
from ..planning.workload import ModelShape, Workload
from .meter import Meter
from .timing import time_model
from .world import World

GPU_TOKENS = (256, 512, 1024, 2048, 4096, 8192)
CPU_TOKENS = (32, 128, 256, 512, 1024, 2048)
HOST_MARGIN_BYTES = 2 * 2**30
OPEN_CONTEXT_BYTES = 2**28
"""The least that the CUDA context has already taken out of a card's free memory."""


def survey(world: World, model: ModelShape) -> Profile:
    """The ranks' cards and free memory, with no real timings: enough to tell what fits."""
    fast = has_fast_path(world.device, getattr(torch, model.dtype))
    context = psutil.Process().memory_info().rss
    name, memory = "cpu", world.free_bytes() + context
    if world.device.type == "cuda":
        name = catalogue.short_name(torch.cuda.get_device_name())
        memory = world.free_bytes() + OPEN_CONTEXT_BYTES
        context = catalogue.context_bytes(name, world.size > 1)
    even = Timings((1,), *[(1.0,)] * 6, update=0, launch=(0, 0, 0))  # type: ignore[arg-type, misc]
    # Pinned memory cannot be swapped out, so the system and the ranks themselves keep a margin.
    host = psutil.virtual_memory().available - world.local_size * HOST_MARGIN_BYTES
    machine = world.rank - world.local_rank if world.local_size < world.size else 0
    cards = world.gather(Card(name, memory, context, fast, even, machine, max(1, host)))
    return Profile(model, tuple(cards), Link(1e9, 0), measured=False)


def measure(
    world: World, surveyed: Profile, loader: Loader, workload: Workload, options: Options
) -> Profile:
    """`surveyed` with timings. `loader` must give random weights."""
    fixed = options.micro_batch_tokens
    most = workload.largest_row(GPU_TOKENS[-1] if fixed == "auto" else fixed)
    grid = GPU_TOKENS if world.device.type == "cuda" else CPU_TOKENS
    sizes = [size for size in grid if size < most]
    sizes.append(most if fixed != "auto" or most > grid[-1] else grid[len(sizes)])

    names = [card.name for card in surveyed.cards]
    how = (options.recompute == "full", options.cuda_graphs == "none")
    what = (astuple(workload.model), workload.example_tokens, sizes, how)
    where = (names, world.local_size, torch.get_num_threads(), torch.__version__)
    file = cache_folder() / f"{hashlib.sha256(repr((what, where)).encode()).hexdigest()[:24]}.json"
    cached = None
    if world.rank == 0:
        with suppress(UserError):  # not there, or damaged
            cached = read_profile(file)
    if (profile := world.share(cached)) is None:
        timings = world.gather(time_model(world, loader, workload, sizes, options))
        # Like cards get like timings, so that noise does not skew the partition.
        mean = {n: _mean([t for t, m in zip(timings, names, strict=True) if m == n]) for n in names}
        cards = tuple(replace(card, timings=mean[card.name]) for card in surveyed.cards)
        profile = Profile(workload.model, cards, _time_links(world), measured=True)
        if world.rank == 0:
            with suppress(OSError):  # the next run measures again
                file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                file.write_text(profile.to_json())
    return surveyed.with_timings(profile)


def _mean(timings: list[Timings]) -> Timings:
    stored = list(map(asdict, timings))
    means = {key: np.mean([each[key] for each in stored], axis=0) for key in stored[0]}
    return Timings.from_json(means)


def _time_links(world: World) -> Link:
    """Round trips of a small and a large message between each rank and the next."""
    meter, small, large = Meter(world.device), 2**10, 2**23
    seconds = dict.fromkeys((small, large), 0.0)
    for parity in (0, 1):
        leads = world.rank % 2 == parity
        peer = world.rank + (1 if leads else -1)
        for size in seconds if 0 <= peer < world.size else ():
            message, trips = torch.zeros(size, dtype=torch.uint8, device=world.device), []
            for _ in range(5):
                start = meter.mark()
                for transfer in (dist.send, dist.recv)[:: 1 if leads else -1]:
                    transfer(message, peer)
                trips.append(meter.seconds(start, meter.mark()) / 2)
            seconds[size] = max(seconds[size], statistics.median(trips))
    latency, bulk = np.max(world.gather(list(seconds.values())), axis=0).tolist()
    return Link(large / max(bulk - latency, 1e-5), latency)
