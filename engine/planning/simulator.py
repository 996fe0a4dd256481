"""Plays the executor's own instruction lists against predicted durations."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from .schedules import Action, Instruction, Pass, Program, Schedule, program

Durations = Sequence[Sequence[float]]
"""For each micro-batch: each chunk's forward and backward pass in turn, then one transfer."""
_TRANSFER = -1


class Span(NamedTuple):
    """When a stage computed a pass or received its input, in seconds from the step's start."""

    stage: int
    instruction: Instruction
    start: float
    end: float


class Simulator:
    """What waits for what does not depend on the durations, so it is worked out once.

    An event is a pass or a transfer, numbered from 1; 0 is the step's start. A pass waits for its
    stage's last pass and for its input. A transfer runs beside compute, once both ends have started
    it and its link is free.
    """

    def __init__(self, lists: Program) -> None:
        self._events: list[tuple[int, Instruction]] = []
        self._waits: list[tuple[int, int, int, int, int]] = []
        """Three earlier events, and the place of this one's duration."""
        latest, cursors = [0] * len(lists), [0] * len(lists)
        sent: dict[Pass, int] = {}
        posted: dict[Pass, tuple[Instruction, int]] = {}
        on_link: dict[tuple[int, int], int] = {}
        events, waits, send, receive = self._events, self._waits, Action.SEND, Action.RECEIVE
        while cursors != list(map(len, lists)):
            before = cursors.copy()
            for stage, instructions in enumerate(lists):
                last, cursor = latest[stage], cursors[stage]
                while cursor < len(instructions):
                    instruction = action, work, _ = instructions[cursor]
                    if action is send:
                        sent[work] = last
                    elif action is receive:
                        posted[work] = instruction, last
                    else:
                        arrival, (micro_batch, chunk, backward) = 0, work
                        if work in posted:
                            if work not in sent:
                                break
                            transfer, ready = posted[work]
                            free = on_link.get(link := (transfer.peer, stage), 0)
                            events.append((stage, transfer))
                            waits.append((sent[work], ready, free, micro_batch, _TRANSFER))
                            arrival = on_link[link] = len(events)
                        events.append((stage, instruction))
                        waits.append((last, arrival, 0, micro_batch, 2 * chunk + backward))
                        last = len(events)
                    cursor += 1
                latest[stage], cursors[stage] = last, cursor
            assert cursors != before, "the program deadlocks"

    def seconds(self, durations: Durations) -> float:
        """The step's length."""
        return max(self._ends(durations))

    def spans(self, durations: Durations) -> list[Span]:
        ends = self._ends(durations)
        return [
            Span(*event, max(ends[a], ends[b], ends[c]), end)
            for event, (a, b, c, _, _), end in zip(self._events, self._waits, ends[1:], strict=True)
        ]

    def _ends(self, durations: Durations) -> list[float]:
        ends = [0.0]
        for a, b, c, micro_batch, place in self._waits:
            start = ends[a] if ends[a] > ends[b] else ends[b]  # `max` takes twice as long
            ends.append((start if start > ends[c] else ends[c]) + durations[micro_batch][place])
        return ends


@lru_cache(maxsize=32)
def simulator(schedule: Schedule, num_micro_batches: int, num_frozen_chunks: int = 0) -> Simulator:
    return Simulator(program(schedule, num_micro_batches, num_frozen_chunks))


def busy_seconds(spans: list[Span], stage: int) -> float:
    """How long a stage computes."""
    return sum(
        span.end - span.start
        for span in spans
        if span.stage == stage and span.instruction.action is Action.COMPUTE
    )
