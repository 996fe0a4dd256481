"""The memory model against peaks that `benchmarks.stages_alone` measured on the 8B shape."""

import pytest

from engine.planning.catalogue import context_bytes
from engine.planning.planner import make_plan
from engine.planning.request import Request

from .plans import job, llama

MIB = 2**20
CONTEXT_MIB = 850


@pytest.mark.parametrize(
    ("schedule", "partition", "batch_size", "length", "row", "reserved_mib"),
    [
        ("v", (8, 8, 8, 8), 24, 256, 768, (11608, 9448)),
        ("1f1b", (17, 15), 12, 512, 512, (6932, 4362)),
        ("1f1b", (16, 16, 0), 6, 2048, 2048, (21850, 13498, 1742)),
    ],
)
def test_a_plan_with_cuda_graphs_covers_the_measured_peak_by_a_tenth_at_most(
    schedule, partition, batch_size, length, row, reserved_mib
):
    stages = len(reserved_mib)
    workload, profile = job(llama(), f"{stages}xh100", batch_size, length)
    request = Request(stages, schedule, partition, micro_batch_tokens=row, cuda_graphs="full")
    alone = context_bytes("h100", linked=False)  # the stages ran without NCCL
    loads = make_plan(workload, profile, request).loads
    for load, card, reserved in zip(loads, profile.cards, reserved_mib, strict=True):
        peak = load.peak_bytes - card.context_bytes + alone
        assert 1 <= peak / MIB / (reserved + CONTEXT_MIB) <= 1.1
