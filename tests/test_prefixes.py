"""Examples that start alike share their tokens, and still see only their own."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from engine.data.examples import Examples
from engine.data.micro_batches import MicroBatcher
from engine.planning.packing import Prefixes
from engine.planning.planner import make_plan
from engine.planning.request import Request

from .plans import job, llama

sequences = st.lists(st.lists(st.integers(1, 2), min_size=2, max_size=12), min_size=1, max_size=14)


@given(sequences, st.integers(2, 60), st.integers(2, 200), st.integers(1, 3))
def test_a_shared_row_holds_each_prefix_once_and_each_sequence_whole(ids, size, keys, replicas):
    examples, seen = Examples.of([np.array([each, each]) for each in ids]), []
    for replica in range(replicas):
        batcher = MicroBatcher(size, num_replicas=replicas, replica=replica, most_keys=keys)
        for row in batcher.rows(examples, np.arange(len(ids)), 1):
            own, (tokens,) = [tuple(ids[index]) for index in row.examples], row.input_ids
            seen += row.examples.tolist()
            assert len(tokens) == len({each[:n] for each in own for n in range(1, len(each) + 1)})
            assert len(own) == 1 or (len(tokens) <= size and len(row.keys) <= keys)

            history = {}
            for (start, first), (stop, last) in pairwise(row.bounds.T):
                places = row.keys[first:last]
                assert places[start - stop :].tolist() == list(range(start, stop))
                assert row.positions[places].tolist() == list(range(len(places)))
                history |= {at: tuple(tokens[places[: n + 1]]) for n, at in enumerate(places)}
            for each, (start, stop) in zip(own, pairwise(row.pick_bounds), strict=True):
                picked = row.picks[start:stop]
                found = zip(row.supervised[picked], row.targets[picked], strict=True)
                assert [(*history[at], target) for at, target in found] == [
                    each[:n] for n in range(2, len(each) + 1)
                ]
    assert sorted(seen) == list(range(len(ids)))


def test_prefixes_are_shared_only_where_that_pays():
    workload, profile = job(llama(), "2xrtx3090", batch_size=32, length=448)

    def plan(common):
        prefixes = Prefixes(workload.lengths, workload.lengths, (0,) + (common,) * 31)
        return make_plan(replace(workload, prefixes=prefixes), profile, Request())

    assert plan(400).tokens_per_second > 4 * plan(0).tokens_per_second
    assert not plan(10).most_keys
