"""`device_map` and `max_memory`, as people write them for transformers."""

import pytest

from engine.config import Options
from engine.errors import UserError
from engine.planning.device_map import read_device_map, read_max_memory
from engine.planning.request import Request

from .plans import GIB

PARTS = ["model.embed_tokens", *(f"model.layers.{index}" for index in range(4)), "lm_head"]


def on(*devices):
    return dict(zip(PARTS, devices, strict=True))


@pytest.mark.parametrize(
    ("value", "placement", "counts"),
    [
        (on(0, 0, 0, 0, 1, 1), (0, 1), (3, 1)),
        (str(on(0, 0, 0, 0, "cuda:1", "cuda:1")), (0, 1), (3, 1)),
        (on(1, 1, 0, 0, 0, 0), (1, 0), (1, 3)),
        ({f"base_model.model.{k}": v for k, v in on(0, 0, 1, 1, 1, 1).items()}, (0, 1), (1, 3)),
        (on(0, 0, 0, 1, 1, 1) | {"model.layers.2.mlp": 1, "model.norm": 1}, (0, 1), (2, 2)),
        ({"model": 0, "lm_head": 1}, (0, 1), (4, 0)),
        ({"": 0}, (0,), (4,)),
        (on(0, 0, 0, 1, 1, 0), (0, 1, 1, 0), (2, 2, 0, 0)),
        (on(0, 0, 1, 0, 1, 1), (0, 1, 0, 1), (1, 1, 1, 1)),
    ],
)
def test_a_map_becomes_chunks(value, placement, counts):
    schedule, found, _ = read_device_map(value, PARTS)
    assert (schedule.placement, found) == (placement, counts)


def test_a_part_on_cpu_is_offloaded_by_the_gpu_before_it():
    given = on("cpu", 1, "cpu", 0, "cpu", "cpu")
    schedule, counts, on_host = read_device_map(given, PARTS)
    assert (schedule.placement, counts, on_host) == ((1, 0), (2, 2), {0, 2, 4, 5})
    with pytest.raises(UserError, match="offload none forbids"):
        Request.read(Options(device_map=given, offload="none"), PARTS, 2)


@pytest.mark.parametrize("value", ["auto", "balanced", None])
def test_an_automatic_map_leaves_the_choice_to_the_planner(value):
    assert Request.read(Options(device_map=value), PARTS, 2) == Request()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (on(0, 1, 0, 1, 0, 1), r"in the order \[0, 1, 0, 1, 0, 1\]"),
        (on(0, 0, 0, 1, 1, 1) | {"model.layers.2.mlp": 0}, "splits model.layers.2"),
        (on(0, 0, 0, 1, 1, "disk"), "puts lm_head on 'disk'"),
        (on(2, 2, 2, 3, 3, 3), "--include"),
        ({"model": 0}, "no entry for lm_head"),
        (on(0, 0, 0, 1, 1, 1) | {"model.layers.4": 1}, "there is no model.layers.4"),
    ],
)
def test_a_map_that_no_pipeline_can_follow_is_told_why(value, message):
    with pytest.raises(UserError, match=message):
        read_device_map(value, PARTS)


@pytest.mark.parametrize(
    ("value", "sizes"),
    [
        ("22GiB", [22 * GIB] * 2),
        ("22 GB, 10000MiB", [22 * 10**9, 10000 * 2**20]),
        ("{0: '10GiB', 'cpu': '30GiB'}", [10 * GIB, None]),
        ('{0:"10GiB",1:"20GiB"}', [10 * GIB, 20 * GIB]),
        ({"cuda:1": 8 * GIB}, [None, 8 * GIB]),
    ],
)
def test_max_memory_takes_units(value, sizes):
    assert read_max_memory(value, 2) == (sizes, 30 * GIB if "cpu" in value else None)


@pytest.mark.parametrize(
    ("value", "message"),
    [("24", "write 24GiB"), ("1GiB,2GiB,3GiB", "3 sizes for 2"), ({2: "1GiB"}, "GPUs are 0 to 1")],
)
def test_a_wrong_max_memory_shows_the_right_spelling(value, message):
    with pytest.raises(UserError, match=message):
        read_max_memory(value, 2)
