"""Times the real layers on the real cards and links, and remembers the result."""

import hashlib
import os
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, astuple, replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import nn

from ..config import Options
from ..data.examples import Examples
from ..data.micro_batches import MicroBatcher
from ..errors import UserError
from ..kernels.support import has_fast_path
from ..model.loading import Loader
from ..model.stages import Decoder, Embedding, Head, run_layers
from ..planning import catalogue
from ..planning.profiles import Card, Link, Profile, Timings, read_profile
from ..planning.workload import ModelShape, Workload
from .executor import to_device
from .meter import Meter
from .optimizer import make_optimizer
from .world import World

GPU_TOKENS = (256, 1024, 1536, 2048, 3072, 4096, 8192)
CPU_TOKENS = (32, 128, 256, 512, 1024, 2048)
POINT_SECONDS = 0.25
"""The most time spent on repeats of one point."""
LINEAR_SECONDS = 0.1
"""Once a pass takes this long, its time is taken to be proportional to its tokens."""
LAYERS_IN_A_ROW = 4
OPEN_CONTEXT_BYTES = 2**28
"""The least that the CUDA context has already taken out of a card's free memory."""

Passes = tuple[float, float]
"""Seconds forward, and backward."""


def survey(world: World, model: ModelShape) -> Profile:
    """The ranks' cards and free memory, with no real timings: enough to tell what fits."""
    fast = has_fast_path(world.device, getattr(torch, model.dtype))
    context = psutil.Process().memory_info().rss
    name, memory = "cpu", world.free_bytes() + context
    if world.device.type == "cuda":
        name = catalogue.short_name(torch.cuda.get_device_name())
        memory, context = world.free_bytes() + OPEN_CONTEXT_BYTES, catalogue.context_bytes(name)
    even = Timings((1,), *[(1.0,)] * 6, update=0)  # type: ignore[arg-type, misc]
    cards = world.gather(Card(name, memory, context, fast, even))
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
    recompute = options.recompute == "full"

    names = [card.name for card in surveyed.cards]
    what = (astuple(workload.model), workload.example_tokens, sizes, recompute)
    where = (names, world.local_size, torch.get_num_threads(), torch.__version__)
    file = _cache_folder() / f"{hashlib.sha256(repr((what, where)).encode()).hexdigest()[:24]}.json"
    cached = None
    if world.rank == 0:
        with suppress(UserError):  # not there, or damaged
            cached = read_profile(file)
    if (profile := world.share(cached)) is None:
        timings = world.gather(_time_model(world, loader, workload, sizes, recompute, options))
        # Like cards get like timings, so that noise does not skew the partition.
        mean = {n: _mean([t for t, m in zip(timings, names, strict=True) if m == n]) for n in names}
        cards = tuple(replace(card, timings=mean[card.name]) for card in surveyed.cards)
        profile = Profile(workload.model, cards, _time_links(world), measured=True)
        if world.rank == 0:
            with suppress(OSError):  # the next run measures again
                file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                file.write_text(profile.to_json())
    return surveyed.with_timings(profile)


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stagetune")


def _mean(timings: list[Timings]) -> Timings:
    stored = list(map(asdict, timings))
    means = {key: np.mean([each[key] for each in stored], axis=0) for key in stored[0]}
    return Timings.from_json(means)


def _time_model(
    world: World,
    loader: Loader,
    workload: Workload,
    sizes: list[int],
    recompute: bool,
    options: Options,
) -> Timings:
    model, meter = workload.model, Meter(world.device)
    curve = partial(_curve, world, sizes)

    def timed(layers: list[nn.Module], tokens: int) -> Passes:
        whole, rest = divmod(tokens, workload.example_tokens)
        lengths = [workload.example_tokens] * whole + [rest] * (rest > 0)
        examples = Examples([np.ones((2, length), np.int32) for length in lengths])
        batcher = MicroBatcher(tokens, 1, model.attention_span, 1, 0, 0)
        input_ids, row = to_device(
            batcher.rows(examples, np.arange(len(lengths)), 0)[0], world.device
        )
        hidden = torch.randn(1, tokens, model.hidden, device=world.device, dtype=loader.dtype)

        def once() -> Passes:
            first = (
                input_ids if isinstance(layers[0], Embedding) else hidden.detach().requires_grad_()
            )
            start = meter.mark()
            output = run_layers(layers, first, row)
            middle = meter.mark()
            if output.requires_grad:
                output.backward(hidden if output.dim() else None)
            end = meter.mark()
            return meter.seconds(start, middle) / len(layers), meter.seconds(middle, end) / len(
                layers
            )

        return _repeat(once, meter.on_gpu and not isinstance(layers[0], Embedding))

    index = loader.adapters.weights_per_layer.index(model.adapter_weights)
    layer = Decoder(loader, index, recompute)
    if layer.fast:
        with suppress(torch.OutOfMemoryError):
            timed([layer], min(sizes[-1], 4096))  # kernels are tuned for the length compiled first
    forward, backward = curve(partial(timed, [layer] * LAYERS_IN_A_ROW))
    # Compiling the other kind of layer only to time it would double the wait.
    again = np.array(forward) * (1 - model.last_matmul_share * layer.fast)
    kept = np.maximum(backward - again * recompute, np.array(backward) / 2)

    optimizer = make_optimizer([p for p in layer.parameters() if p.requires_grad], options)
    assert optimizer is not None

    def update() -> Passes:
        start = meter.mark()
        optimizer.step()
        return meter.seconds(start, meter.mark()), 0

    update_seconds = _repeat(update, False)[0]
    del layer
    head_forward, head_backward = curve(partial(timed, [Head(loader)]))
    embedding, _ = curve(partial(timed, [Embedding(loader)]))
    return Timings(
        tuple(sizes), forward, tuple(kept.tolist()), tuple((kept + again).tolist()),
        embedding, head_forward, head_backward, update_seconds,
    )  # fmt: skip


def _curve(
    world: World, sizes: list[int], timed: Callable[[int], Passes]
) -> list[tuple[float, ...]]:
    """The forward and the backward time at each size."""
    points: list[Passes] = []
    for index, tokens in enumerate(sizes):
        world.barrier()  # ranks that share a host slow each other, as they will in training
        point = None
        if not points or sum(points[-1]) < LINEAR_SECONDS:
            with suppress(*[torch.OutOfMemoryError] * bool(points)):
                point = timed(tokens)
        if point is None:
            growth = tokens / sizes[index - 1]
            point = points[-1][0] * growth, points[-1][1] * growth
        points.append(point)
    return list(zip(*points, strict=True))


def _repeat(once: Callable[[], Passes], settle: bool) -> Passes:
    """Median times. With `settle`, a GPU is kept at it until its clock has come down."""
    once()
    deadline, samples = time.perf_counter() + POINT_SECONDS, [once()]
    while time.perf_counter() < deadline and (settle or len(samples) < 9):
        samples.append(once())
    forward, backward = map(statistics.median, zip(*samples[len(samples) // 3 :], strict=True))
    return forward, backward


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
