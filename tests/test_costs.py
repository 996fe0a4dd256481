"""The cost model's parts, apart from any layout."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.commands.job import Job
from engine.config import Options
from engine.data.dataset import stored_rows
from engine.planning.memory import ALLOCATOR_SHARE, Chunk, Footprint
from engine.planning.offload import Offload, spread
from engine.planning.passes import pass_seconds
from engine.planning.rows import Seconds
from engine.runtime import timing
from engine.runtime.meter import Meter

from .plans import llama


@given(st.integers(1, 6), st.integers(1, 5), st.floats(0.1, 8), st.booleans())
def test_a_pass_waits_for_its_weights_as_it_would_layer_by_layer(count, gap, copy, turns):
    layers = range(count * gap)
    away = spread(layers, count, frozenset())
    now, arrival = 0, 0 if turns else copy
    for layer in layers:
        if layer in away:
            now = max(now, arrival)
            arrival = now + copy
        now += 1
    chunk = Chunk(len(layers), 0, False, False, Offload(num_layers=count))
    assert pass_seconds(turns, chunk, Seconds(1, 2, 3, 0, 0, 0, copy, 0, 0))[0] == pytest.approx(
        now
    )


@given(st.sampled_from([512, 2048, 4096, 8192]), st.integers(128, 8192), st.integers(1, 12))
def test_offloading_one_more_layer_never_takes_more_memory(hidden, tokens, num_layers):
    footprint = Footprint(llama(num_layers, hidden, 3 * hidden), tokens, True)

    def peak(count):
        chunks = [Chunk(num_layers, num_layers, False, False, Offload(num_layers=count))]
        tensors = footprint.weights(chunks) + footprint.beside_weights(chunks, 0, 0)
        return tensors + footprint.holes(chunks, int(ALLOCATOR_SHARE * tensors))

    peaks = list(map(peak, range(num_layers + 1)))
    assert peaks == sorted(peaks, reverse=True)


def test_a_row_too_long_to_time_pays_the_fixed_part_once():
    points = [(10 + tokens / 10, 2) for tokens in (32, 128, 512)]
    assert timing._extended(points, [32, 128, 512, 2048]) == pytest.approx((214.8, 2))
    assert timing._extended([(8, 2)], [32, 128]) == pytest.approx((32, 8))


def test_an_old_card_times_more_but_meets_the_other_ranks_as_often(files, monkeypatch):
    options = Options(model_name_or_path=str(files.untied), dataset_name=str(files.rows))
    job, cpu = Job(options, 1, "float32", stored_rows(options)), torch.device("cpu")
    clock, zeros = Meter(cpu), torch.zeros
    monkeypatch.setattr(timing, "POINT_SECONDS", 0)
    monkeypatch.setattr(
        torch, "zeros", lambda *size, pin_memory=False, **more: zeros(*size, **more)
    )
    monkeypatch.setattr(timing, "_repeat", repeat := Mock(wraps=timing._repeat))

    def counts(on_gpu):
        meter = SimpleNamespace(on_gpu=on_gpu, mark=clock.mark, seconds=clock.seconds)
        monkeypatch.setattr(timing, "Meter", lambda _: meter)
        repeat.reset_mock()
        world = Mock(device=cpu, size=1)
        timing.time_model(world, job.loader(cpu, None), job.workload, [8, 16], options)
        return repeat.call_count, world.barrier.call_count

    (timed, met), (timed_if_old, met_if_old) = counts(False), counts(True)
    assert timed_if_old > timed
    assert met_if_old == met
