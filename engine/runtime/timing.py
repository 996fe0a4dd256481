"""Times one decoder layer, the embedding, the head and the optimizer on this rank's device."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..config import Options
from ..data.examples import Examples
from ..data.micro_batches import MicroBatcher
from ..model.loading import Loader
from ..model.replay import with_graphs
from ..model.stages import Decoder, Embedding, Head, run_layers
from ..planning.profiles import Timings
from ..planning.workload import Workload
from .executor import to_device
from .meter import Meter
from .optimizer import make_optimizer
from .world import World

POINT_SECONDS = 0.25
"""The most time spent on repeats of one point."""
LINEAR_SECONDS = 0.4
"""Once one repeat takes this long, time is taken to be proportional to tokens."""
LAYERS_IN_A_ROW = 4

Passes = tuple[float, float]
"""Seconds forward, and backward."""
Curves = list[tuple[float, ...]]
"""The forward and the backward time at each size."""


def time_model(
    world: World, loader: Loader, workload: Workload, sizes: list[int], options: Options
) -> Timings:
    """At rows of `sizes` tokens. Every rank must call this, with a loader of random weights."""
    model, meter, recompute = workload.model, Meter(world.device), options.recompute == "full"
    timed = partial(_time_layers, loader, workload)
    layer = Decoder(
        loader, loader.adapters.weights_per_layer.index(model.adapter_weights), recompute
    )
    launch = (0.0, 0.0)
    if layer.fast:
        with suppress(torch.OutOfMemoryError):
            timed(layer, 1, min(sizes[-1], 4096))  # kernels are tuned for the length compiled first
        launch = timed(layer, LAYERS_IN_A_ROW, min(sizes[0], 64))
    host_lags = layer.fast and options.cuda_graphs != "none"

    def time_decoder(tokens: int) -> Passes:
        nonlocal host_lags
        passes = timed(layer, LAYERS_IN_A_ROW, tokens, host_lags)
        host_lags = host_lags and passes[0] < launch[0]
        return passes

    forward, backward = _curves(world, sizes, time_decoder, LAYERS_IN_A_ROW)

    def both_kinds(forward: Any, backward: Any) -> tuple[Any, Any]:
        """Backward, kept and recomputed. Compiling both only to time them would double the wait."""
        again = np.array(forward) * (1 - model.last_matmul_share * layer.fast)
        kept = np.maximum(backward - again * recompute, np.array(backward) / 2)
        return kept.tolist(), (kept + again).tolist()

    optimizer = make_optimizer([p for p in layer.parameters() if p.requires_grad], options)
    assert optimizer is not None

    def update() -> tuple[Any, ...]:
        start = meter.mark()
        optimizer.step()
        return start, meter.mark(), meter.mark()

    update_seconds = _repeat(meter, update, False)[0]
    kept, recomputed = map(tuple, both_kinds(forward, backward))
    head_forward, head_backward = _curves(world, sizes, partial(timed, Head(loader), 1))
    embedding, _ = _curves(world, sizes, partial(timed, Embedding(loader), 1))
    return Timings(
        tuple(sizes), forward, kept, recomputed, embedding, head_forward, head_backward,
        update_seconds, (launch[0], *both_kinds(*launch)),
    )  # fmt: skip


def _time_layers(
    loader: Loader,
    workload: Workload,
    layer: nn.Module,
    count: int,
    tokens: int,
    graphs: bool = False,
) -> Passes:
    """The time of one of `count` layers in a row."""
    whole, rest = divmod(tokens, workload.example_tokens)
    lengths = [workload.example_tokens] * whole + [rest] * (rest > 0)
    examples = Examples.of_ones(lengths)
    batcher = MicroBatcher(tokens, 1, False, workload.model.attention_span, 1, 0, 0)
    input_ids, row = to_device(batcher.rows(examples, np.arange(len(lengths)), 0)[0], loader.device)
    hidden = torch.randn(1, tokens, workload.model.hidden, device=loader.device, dtype=loader.dtype)
    layers = with_graphs([layer] * count, tokens) if graphs else [layer] * count
    meter, embeds = Meter(loader.device), isinstance(layer, Embedding)

    def once() -> tuple[Any, ...]:
        first = input_ids if embeds else hidden.detach().requires_grad_()
        start = meter.mark()
        output = run_layers(layers, first, row)
        middle = meter.mark()
        if output.requires_grad:
            output.backward(hidden if output.dim() else None)
        return start, middle, meter.mark()

    forward, backward = _repeat(meter, once, meter.on_gpu and not embeds)
    return forward / count, backward / count


def _curves(
    world: World, sizes: list[int], timed: Callable[[int], Passes], count: int = 1
) -> Curves:
    points: list[Passes] = []
    for index, tokens in enumerate(sizes):
        world.barrier()  # ranks that share a host slow each other, as they will in training
        point = None
        if not points or count * sum(points[-1]) < LINEAR_SECONDS:
            with suppress(*[torch.OutOfMemoryError] * bool(points)):
                point = timed(tokens)
        if point is None:
            growth = tokens / sizes[index - 1]
            point = points[-1][0] * growth, points[-1][1] * growth
        points.append(point)
    return list(zip(*points, strict=True))


def _repeat(meter: Meter, once: Callable[[], tuple[Any, ...]], settle: bool) -> Passes:
    """Median times between three marks. With `settle`, a GPU works until its clock comes down."""
    once()
    deadline, marks = time.perf_counter() + POINT_SECONDS, [once()]
    while time.perf_counter() < deadline and (settle or len(marks) < 9):
        marks.append(once())
        meter.seconds(*marks[-2][1:])  # the host may run ahead, as in training, but only so far
    samples = [(meter.seconds(a, b), meter.seconds(b, c)) for a, b, c in marks[len(marks) // 3 :]]
    forward, backward = map(statistics.median, zip(*samples, strict=True))
    return forward, backward
