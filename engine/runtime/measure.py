"""Profiles the real cards, and remembers the result."""

import hashlib
from contextlib import suppress
from dataclasses import asdict, astuple, replace

import numpy as np
import psutil
import torch

from ..config import Options, cache_folder
from ..errors import UserError
from ..kernels.support import has_fast_path
from ..model.loading import Loader
from ..planning import catalogue
from ..planning.profiles import Card, Link, Profile, Timings, read_profile
from ..planning.workload import ModelShape, Workload
from .timing import time_model
from .world import World

GPU_TOKENS = (256, 512, 1024, 2048, 4096, 8192)
CPU_TOKENS = (32, 128, 256, 512, 1024, 2048)
HOST_MARGIN_BYTES = 2 * 2**30
OPEN_CONTEXT_BYTES = 2**28
"""The least that the CUDA context has already taken out of a card's free memory."""


def survey(world: World, model: ModelShape, link: Link) -> Profile:
    """The ranks' cards and free memory, with no real timings: enough to tell what fits."""
    fast = has_fast_path(world.device, getattr(torch, model.dtype)) and model.compiles
    context = psutil.Process().memory_info().rss
    name, memory = "cpu", world.free_bytes() + context
    if world.device.type == "cuda":
        name = catalogue.short_name(torch.cuda.get_device_name())
        memory = world.free_bytes() + OPEN_CONTEXT_BYTES
        context = catalogue.context_bytes(name, world.size > 1)
    even = Timings((1,), *[(1.0,)] * 6, update=0, launch=(0, 0, 0))  # type: ignore[arg-type, misc]
    # Pinned memory cannot be swapped out, so the system and the ranks themselves keep a margin.
    host = psutil.virtual_memory().available - world.local_size * HOST_MARGIN_BYTES
    cards = world.gather(Card(name, memory, context, fast, even, world.machine, max(1, host)))
    return Profile(model, tuple(cards), link, measured=False)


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
    fast = [card.fast for card in surveyed.cards]
    where = (names, fast, world.local_size, torch.get_num_threads(), torch.__version__)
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
        profile = Profile(workload.model, cards, surveyed.link, measured=True)
        if world.rank == 0:
            with suppress(OSError):  # the next run measures again
                file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                file.write_text(profile.to_json())
    return surveyed.with_timings(profile)


def _mean(timings: list[Timings]) -> Timings:
    stored = list(map(asdict, timings))
    means = {key: np.mean([each[key] for each in stored], axis=0) for key in stored[0]}
    return Timings.from_json(means)
