"""Plays the executor's own instruction lists against predicted durations."""

from collections.abc import Callable
from typing import NamedTuple

from .schedules import Action, Instruction, Pass, Program


class Span(NamedTuple):
    """When a stage computed a pass or received its input, in seconds from the step's start."""

    stage: int
    instruction: Instruction
    start: float
    end: float


def simulate(
    program: Program,
    compute_seconds: Callable[[Pass], float],
    transfer_seconds: Callable[[Pass], float],
) -> list[Span]:
    """A transfer runs beside compute, once both ends have started it and its link is free."""
    clocks, cursors = [0.0] * len(program), [0] * len(program)
    sent: dict[Pass, float] = {}
    expected: dict[Pass, tuple[Instruction, float]] = {}
    link_free: dict[tuple[int, int], float] = {}
    spans: list[Span] = []
    send, receive_action, new = Action.SEND, Action.RECEIVE, tuple.__new__  # this loop is hot
    while cursors != [len(instructions) for instructions in program]:
        before = cursors.copy()
        for stage, instructions in enumerate(program):
            clock, cursor = clocks[stage], cursors[stage]
            while cursor < len(instructions):
                instruction = action, work, _ = instructions[cursor]
                if action is send:
                    sent[work] = clock
                elif action is receive_action:
                    expected[work] = instruction, clock
                else:
                    if work in expected:
                        if work not in sent:
                            break
                        receive, posted = expected[work]
                        link = receive.peer, stage
                        start = max(sent[work], posted, link_free.get(link, 0.0))
                        arrival = link_free[link] = start + transfer_seconds(work)
                        spans.append(new(Span, (stage, receive, start, arrival)))
                        clock = max(clock, arrival)
                    start, clock = clock, clock + compute_seconds(work)
                    spans.append(new(Span, (stage, instruction, start, clock)))
                cursor += 1
            clocks[stage], cursors[stage] = clock, cursor
        assert cursors != before, "the program deadlocks"
    return spans


def busy_seconds(spans: list[Span], stage: int) -> float:
    """How long a stage computes."""
    return sum(
        span.end - span.start
        for span in spans
        if span.stage == stage and span.instruction.action is Action.COMPUTE
    )
