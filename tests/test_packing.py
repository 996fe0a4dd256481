from math import ceil

from hypothesis import given
from hypothesis import strategies as st

from engine.planning.packing import pack, padded
from engine.planning.workload import Workload

from .plans import llama

steps = st.lists(st.integers(1, 3000), min_size=1, max_size=80)
targets = st.integers(16, 8192)
replicas = st.integers(1, 5)


@given(steps, targets, replicas)
def test_each_example_lands_in_one_row_that_is_within_the_target(lengths, target, num_replicas):
    shares = pack(lengths, target, num_replicas, 15_000)
    rows = [row for share in shares for row in share]
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert all(len(row) == 1 or 0 < sum(lengths[i] for i in row) <= target for row in rows)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(steps, targets, replicas)
def test_rows_differ_by_no_more_than_one_example(lengths, target, num_replicas):
    costs = [length + length**2 / 15_000 for length in lengths]
    rows = [row for share in pack(lengths, target, num_replicas, 15_000) for row in share]
    totals = [sum(costs[index] for index in row) for row in rows]
    assert max(totals) - min(totals) <= max(costs) + 1e-6


@given(st.integers(1, 20_000))
def test_buckets_waste_little_and_never_overtake_a_longer_row(tokens):
    bucket = padded(tokens, 16, True)
    assert tokens <= bucket <= max(tokens + 31, tokens * 9 / 8)
    assert bucket <= padded(tokens + 1, 16, True)
    assert bucket == padded(bucket, 16, True)


@given(steps)
def test_layers_are_timed_on_examples_that_the_model_can_take(lengths):
    each = tuple(lengths)
    assert 0 < Workload(llama(), each, each, each, max(each), min(each)).example_tokens <= max(each)


@given(steps, targets)
def test_there_are_few_more_rows_than_the_tokens_need(lengths, target):
    (rows,) = pack(lengths, target, 1, 15_000)
    assert len(rows) <= 2 * ceil(sum(min(length, target) for length in lengths) / target)


@given(steps, targets, replicas)
def test_no_row_is_larger_than_the_one_that_memory_is_planned_for(lengths, target, num_replicas):
    each = tuple(lengths)
    planned = Workload(llama(), each, each, each, max(each), min(each)).largest_row(target)
    rows = [row for share in pack(lengths, target, num_replicas, 15_000) for row in share]
    assert max(sum(lengths[index] for index in row) for row in rows) <= planned
