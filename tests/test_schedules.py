"""Properties of every schedule's instructions, and the simulator that reads them."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.planning.schedules import CHUNKS_PER_STAGE, Action, Pass, Schedule, in_flight, program
from engine.planning.simulator import Simulator, busy_seconds

schedules = st.builds(
    Schedule.over,
    st.sampled_from(list(CHUNKS_PER_STAGE)),
    st.integers(1, 8).flatmap(lambda depth: st.permutations(range(depth))).map(tuple),
    st.booleans(),
)
counts = st.integers(0, 40)
frozen_shares = st.sampled_from([0, 0, 0.5, 1])


def play_blocking(lists):
    """The passes in an order in which they finish if a transfer holds both ends until they meet."""
    cursors, done = [0] * len(lists), []

    def waiting(stage):
        return lists[stage][cursors[stage]] if cursors[stage] < len(lists[stage]) else None

    while any(map(waiting, range(len(lists)))):
        before = cursors.copy()
        for stage in range(len(lists)):
            action, work, peer = waiting(stage) or (None, None, None)
            if action is Action.COMPUTE:
                done.append((stage, action, work))
                cursors[stage] += 1
            elif action is Action.SEND and waiting(peer) == (Action.RECEIVE, work, stage):
                done += [(stage, action, work), (peer, Action.RECEIVE, work)]
                cursors[stage] += 1
                cursors[peer] += 1
        assert cursors != before, "deadlock"
    return done


@given(schedules, counts, frozen_shares)
def test_each_micro_batch_runs_once_each_way_on_the_stage_of_each_chunk(schedule, count, share):
    frozen = int(share * len(schedule.placement))
    found = Counter(
        (stage, work)
        for stage, instructions in enumerate(program(schedule, count, frozen))
        for action, work, _ in instructions
        if action is Action.COMPUTE
    )
    assert found == {
        (stage, Pass(m, chunk, backward)): 1
        for m in range(count)
        for chunk, stage in enumerate(schedule.placement)
        for backward in (False, True)
        if not backward or chunk >= frozen
    }


@given(schedules, counts, frozen_shares)
def test_blocking_transfers_finish_and_every_pass_finds_its_input(schedule, count, share):
    last = len(schedule.placement) - 1
    frozen = int(share * (last + 1))
    inputs = {(schedule.placement[0], Pass(m, 0, False)) for m in range(count)}
    for stage, action, work in play_blocking(program(schedule, count, frozen)):
        m, chunk, backward = work
        if action is Action.RECEIVE:
            inputs.add((stage, work))
            continue
        inputs.remove((stage, work))
        if action is Action.COMPUTE:
            following = (
                Pass(m, chunk - 1, True)
                if backward
                else Pass(m, min(chunk + 1, last), chunk == last)
            )
            if not following.backward or following.chunk >= frozen:
                inputs.add((stage, following))
    assert not inputs


@given(schedules, counts)
def test_in_flight_covers_every_moment(schedule, count):
    for stage, instructions in enumerate(program(schedule, count)):
        held = dict.fromkeys(schedule.chunks_of(stage), 0)
        for action, work, _ in instructions:
            if action is Action.COMPUTE:
                held[work.chunk] += -1 if work.backward else 1
                assert any(
                    all(map(int.__le__, held.values(), fullest))
                    for fullest in in_flight(schedule, count)[stage]
                )


def test_1f1b_spelled_out():
    def spelled(instructions):
        computed = (work for action, work, _ in instructions if action is Action.COMPUTE)
        return " ".join(f"{'FB'[work.backward]}{work.micro_batch}" for work in computed)

    assert list(map(spelled, program(Schedule.over("1f1b", (0, 1, 2)), 4))) == [
        "F0 F1 F2 B0 F3 B1 B2 B3",
        "F0 F1 B0 F2 B1 F3 B2 B3",
        "F0 B0 F1 B1 F2 B2 F3 B3",
    ]


@pytest.mark.parametrize("depth", [2, 4, 8])
@pytest.mark.parametrize("name", CHUNKS_PER_STAGE)
def test_simulated_bubbles_are_the_textbook_ones(name, depth):
    count, chunks = 16, CHUNKS_PER_STAGE[name]
    lists = program(Schedule.over(name, tuple(range(depth))), count)
    spans = Simulator(lists).spans([[0.5 / chunks] * 2 * chunks * depth + [0]] * count)
    expected = count * depth if name == "naive" else count + (depth - 1) / chunks
    assert max(span.end for span in spans) == pytest.approx(expected)
    assert [busy_seconds(spans, stage) for stage in range(depth)] == [count] * depth


def test_slack_hides_a_slow_link():
    def step(slack):
        lists = program(Schedule.over("1f1b", (0, 1), slack), 16)
        return Simulator(lists).seconds([[1, 1, 1, 1, 0.5]] * 16)

    assert step(slack=True) == 2 * 17 + 2 * 0.5  # only the first and the last transfer show
    assert step(slack=False) > step(slack=True) + 5
