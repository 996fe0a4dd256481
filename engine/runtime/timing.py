"""Times one decoder layer, the embedding, the head and the optimizer on this rank's device."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from ..config import Options
from ..data.micro_batches import stand_in_row
from ..model.loading import Loader
from ..model.replay import Replayed
from ..model.stages import Decoder, Embedding, Head, adapter_parameters, run_layers
from ..planning.profiles import Timings
from ..planning.workload import Workload
from .executor import to_device
from .meter import Meter
from .optimizer import make_optimizer
from .world import World

POINT_SECONDS = 0.35
"""The most time spent on repeats of one point, once it has had the least of them."""
LEAST_REPEATS = 3
LINEAR_SECONDS = 0.8
"""Once one repeat takes this long, longer rows are worked out from the shorter ones."""
LAYERS_IN_A_ROW = 4
TUNING_TOKENS = 4096
"""Kernels are tuned for the length that is compiled first."""
PROBE_BYTES = 2**26

Probe = Callable[[], Sequence[Any]]
"""Does some work, and returns the meter's marks around its parts."""
Times = tuple[float, ...]
"""The seconds between one mark and the next."""


def time_model(
    world: World, loader: Loader, workload: Workload, sizes: list[int], options: Options
) -> Timings:
    """At rows of `sizes` tokens. Every rank must call this, with a loader of random weights."""
    model, meter, recompute = workload.model, Meter(world.device), options.recompute == "full"
    (embedding,) = _curves(sizes, partial(_time_embedding, loader, Embedding(loader)), world)
    index = loader.adapters.weights_per_layer.index(model.adapter_weights)
    layer, head = Decoder(loader, index, recompute), Head(loader)
    passes = partial(_passes, loader, workload, head)
    in_a_row: list[nn.Module] = [layer] * LAYERS_IN_A_ROW
    launch: Times = (0.0, 0.0, 0.0, 0.0)

    def timed(layers: list[nn.Module], tokens: int) -> Times:
        return _repeat(meter, passes(layers, tokens), meter.on_gpu)

    if layer.fast:
        with suppress(torch.OutOfMemoryError):
            timed([layer], min(sizes[-1], TUNING_TOKENS))
        launch = timed(in_a_row, min(sizes[0], 64))
    host_lags = layer.fast and model.replays and options.cuda_graphs != "none"

    def time_row(tokens: int) -> Times:
        nonlocal host_lags
        times = timed([Replayed(in_a_row, tokens)] if host_lags else in_a_row, tokens)
        host_lags = host_lags and times[0] < launch[0]
        return times

    forward, head_forward, head_backward, backward = _curves(sizes, time_row, world)

    alone = 1.0
    if not meter.on_gpu and world.size > 1:
        alone = _share_alone(world, meter, passes(in_a_row, sizes[min(1, len(sizes) - 1)]))

    def of_one_layer(forward: Any, backward: Any) -> tuple[Any, ...]:
        """Its three passes. Compiling both backward ones to time them would double the wait."""
        forward, backward = np.array([forward, backward]) / LAYERS_IN_A_ROW
        again = forward * (1 - model.last_matmul_share * layer.fast)
        kept = np.maximum(backward - again * recompute, backward / 2)
        return forward.tolist(), kept.tolist(), (kept + again).tolist()

    optimizer = make_optimizer(adapter_parameters(layer), options)
    assert optimizer is not None
    here = torch.empty(PROBE_BYTES, dtype=torch.uint8, device=world.device)
    away = torch.zeros(PROBE_BYTES, dtype=torch.uint8, pin_memory=meter.on_gpu)

    def update_and_copy() -> Sequence[Any]:
        start = meter.mark()
        optimizer.step()
        middle = meter.mark()
        here.copy_(away, non_blocking=True)
        return start, middle, meter.mark()

    update, copy = _repeat(meter, update_and_copy, False)
    forward, kept, recomputed = map(tuple, of_one_layer(forward, backward))
    if meter.on_gpu and not layer.fast and not recompute:
        # Uncompiled, recomputing gives the host work that the card may have to wait for.
        layer.recompute = True
        there, _, _, back = _curves(sizes, time_row, None)  # a newer card's rank is not here
        both = np.add(there, back) / LAYERS_IN_A_ROW
        recomputed = tuple(np.maximum(both - forward, kept).tolist())
    return Timings(
        tuple(sizes), forward, kept, recomputed, embedding, head_forward, head_backward,
        update, of_one_layer(launch[0], launch[3]), PROBE_BYTES / copy, alone,
    )  # fmt: skip


def _time_embedding(loader: Loader, embedding: Embedding, tokens: int) -> Times:
    input_ids, row = to_device(stand_in_row(tokens, loader.architecture.max_length), loader.device)
    meter = Meter(loader.device)

    def once() -> Sequence[Any]:
        start = meter.mark()
        run_layers([embedding], input_ids, row)
        return start, meter.mark()

    return _repeat(meter, once, False)


def _passes(
    loader: Loader, workload: Workload, head: Head, layers: list[nn.Module], tokens: int
) -> Probe:
    """The layers forward, the head both ways, and the layers backward.

    In training too each of them finds the caches, and a card's clock, as the others left them.
    """
    _, row = to_device(stand_in_row(tokens, workload.example_tokens), loader.device)
    hidden = torch.randn(1, tokens, workload.model.hidden, device=loader.device, dtype=loader.dtype)
    meter = Meter(loader.device)

    def once() -> Sequence[Any]:
        marks = [meter.mark()]
        output = run_layers(layers, hidden.detach().requires_grad_(), row)
        marks.append(meter.mark())
        loss = run_layers([head], last := output.detach().requires_grad_(), row)
        marks.append(meter.mark())
        loss.sum().backward()
        marks.append(meter.mark())
        output.backward(last.grad)
        return [*marks, meter.mark()]

    return once


def _share_alone(world: World, meter: Meter, once: Probe) -> float:
    """Rank 0's time while the others rest, over its time while they work.

    The two take turns, since a host's speed may drift by more than they differ.
    """
    start, shares = time.perf_counter(), list[float]()
    while world.share(not shares or time.perf_counter() - start < 8 * POINT_SECONDS):
        first, *_, last = once()
        world.barrier()
        again, *_, end = once() if world.rank == 0 else (first, last)
        shares.append(meter.seconds(again, end) / meter.seconds(first, last))
    return world.share(min(1.0, statistics.median(shares)))


def _curves(sizes: list[int], timed: Callable[[int], Times], world: World | None) -> list[Times]:
    """Each of the times, at each size. With a `world`, every rank must call this."""
    points: list[Times] = []
    for index, tokens in enumerate(sizes):
        if world:
            world.barrier()  # ranks that share a host slow each other, as they will in training
        point = None
        if not points or sum(points[-1]) < LINEAR_SECONDS:
            with suppress(*[torch.OutOfMemoryError] * bool(points)):
                point = timed(tokens)
        points.append(point or _extended(points, sizes[: index + 1]))
    return list(zip(*points, strict=True))


def _extended(points: list[Times], sizes: list[int]) -> Times:
    """At the last size, on a line: part of a pass, such as expanding weights, does not grow."""
    first, start = (points[0], sizes[0]) if len(points) > 1 else (0.0, 0)
    rise = np.maximum(0, np.subtract(points[-1], first)) / (sizes[-2] - start)
    return tuple((points[-1] + rise * (sizes[-1] - sizes[-2])).tolist())


def _repeat(meter: Meter, once: Probe, settle: bool) -> Times:
    """Median times between the marks. With `settle`, a GPU works until its clock comes down."""
    once()
    start, marks = time.perf_counter(), [once()]
    while settle or len(marks) < 9:
        spent = time.perf_counter() - start
        if spent > POINT_SECONDS * (1 if len(marks) >= LEAST_REPEATS else 4):
            break
        marks.append(once())
        meter.seconds(*marks[-2][-2:])  # the host may run ahead, as in training, but only so far
    samples = [[meter.seconds(*pair) for pair in pairwise(m)] for m in marks[len(marks) // 3 :]]
    return tuple(map(statistics.median, zip(*samples, strict=True)))
