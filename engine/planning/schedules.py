"""Schedules: pure functions from counts to each stage's instructions.

A schedule gives every pass a tick, later than the tick of the pass that feeds it, and each stage
runs its passes in the order of their ticks. That alone makes the order free of deadlock, for any
number of micro-batches. Below, digits are forward passes and letters backward ones, of four
micro-batches on two stages; a prime marks a stage's second chunk.

    naive        0     a 1     b 2     c 3     d
                   0 a     1 b     2 c     3 d
    gpipe        0 1 2 3     a b c d
                   0 1 2 3 a b c d
    1f1b         0 1   a 2 b 3 c   d
                   0 a 1 b 2 c 3 d
    interleaved  0 1 0'1'  a'2 b'3 a 2'b 3'c'  d'c d        chunks on stages 0 1 0 1
                   0 1 0'a'1'b'2 a 3 b 2'c'3'd'c d
    v            0 1   0'a'2 1'b'3 a 2'c'b 3'd'c   d        chunks on stages 0 1 1 0
                   0 0'1 1'a'2 a 2'b'3 b 3'c'c d'd
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

CHUNKS_PER_STAGE = {"naive": 1, "gpipe": 1, "1f1b": 1, "interleaved": 2, "v": 2}


class Pass(NamedTuple):
    """One micro-batch through one chunk of layers, in one direction."""

    micro_batch: int
    chunk: int
    backward: bool


class Action(Enum):
    COMPUTE = "compute"
    SEND = "send"
    RECEIVE = "receive"


class Instruction(NamedTuple):
    """Compute `work`, or start the transfer of its input to or from the stage `peer`."""

    action: Action
    work: Pass
    peer: int

    def describe(self, stage: int) -> str:
        """In words, as that stage's instruction."""
        micro_batch, chunk, backward = self.work
        work = f"micro-batch {micro_batch} {'backward' if backward else 'forward'} in chunk {chunk}"
        if self.action is Action.COMPUTE:
            return f"computing {work}"
        if self.action is Action.SEND:
            return f"sending stage {self.peer} the input of {work}"
        return f"waiting for the input of {work}" + f" from stage {self.peer}" * (
            self.peer != stage
        )


Program = tuple[tuple[Instruction, ...], ...]
"""Each stage's instructions for one step."""


@dataclass(frozen=True)
class Schedule:
    name: str
    placement: tuple[int, ...]
    """The stage of each chunk, in model order."""
    slack: bool = False
    """Allow a tick for each transfer, which hides slow links but holds more activations."""

    @classmethod
    def over(cls, name: str, stages: tuple[int, ...], slack: bool = False) -> "Schedule":
        """The schedule whose first chunks lie on `stages`, in that order."""
        second = {"interleaved": stages, "v": stages[::-1]}.get(name, ())
        return cls(name, stages + second, slack)

    @property
    def num_stages(self) -> int:
        return len(set(self.placement))

    def chunks_of(self, stage: int) -> list[int]:
        return [chunk for chunk, owner in enumerate(self.placement) if owner == stage]

    def after(self, work: Pass, num_frozen_chunks: int) -> Pass | None:
        """The pass that takes this one's output. Frozen chunks have no backward pass."""
        if not work.backward and work.chunk < len(self.placement) - 1:
            return Pass(work.micro_batch, work.chunk + 1, False)
        chunk = work.chunk - work.backward
        return Pass(work.micro_batch, chunk, True) if chunk >= num_frozen_chunks else None

    def passes(self, num_micro_batches: int) -> list[Pass]:
        """Every pass of a step, in the order of their ticks."""
        chunks = range(len(self.placement))
        route = [(chunk, False) for chunk in chunks] + [(chunk, True) for chunk in chunks[::-1]]
        tick = self._ticks(num_micro_batches)
        order = sorted(
            (tick(m, hop), m, hop) for m in range(num_micro_batches) for hop in range(len(route))
        )
        return [Pass(m, *route[hop]) for _, m, hop in order]

    def _ticks(self, count: int) -> Callable[[int, int], int]:
        """From a micro-batch and how many passes it has behind it, to the tick."""
        stages = self.placement + self.placement[::-1]
        link = 2 if self.slack else 1
        travel = [0, *accumulate(1 if a == b else link for a, b in pairwise(stages))]
        if self.name == "naive":
            return lambda m, hop: m * len(stages) + hop
        if self.name == "gpipe":
            return lambda m, hop: hop * count + m
        if self.name != "interleaved":
            return lambda m, hop: 2 * m + travel[hop]

        # Micro-batches go round in groups of one per stage: a stage runs a whole group through one
        # chunk, and by then the first of them is back for its other chunk.
        depth = self.num_stages
        turn = 2 * depth + link * (depth - 1) + 1

        def tick(m: int, hop: int) -> int:
            lap, position = divmod(hop, depth)
            return 2 * (m + (m // depth + lap % 2) * depth) + link * position + lap // 2 * turn

        return tick


@lru_cache(maxsize=128)
def program(schedule: Schedule, num_micro_batches: int, num_frozen_chunks: int = 0) -> Program:
    """Instructions for a step. The first `num_frozen_chunks` chunks get no backward pass.

    Passes are timed as if each took one unit. Both ends of a transfer start it at the moment its
    tensor is ready, so all stages follow one global order. The lists therefore finish even if every
    transfer blocks, as it does when a driver call waits for the card to go idle.
    """
    clocks = [0] * schedule.num_stages
    ready = [0] * num_micro_batches
    computes, transfers = [], []
    for work in schedule.passes(num_micro_batches):
        if work.backward and work.chunk < num_frozen_chunks:
            continue
        stage = schedule.placement[work.chunk]
        end = max(clocks[stage], ready[work.micro_batch]) + 1
        clocks[stage] = ready[work.micro_batch] = end
        computes.append((end, stage, Instruction(Action.COMPUTE, work, stage)))
        taker = schedule.after(work, num_frozen_chunks)
        if taker and (peer := schedule.placement[taker.chunk]) != stage:
            transfers.append((end, stage, Instruction(Action.SEND, taker, peer)))
            transfers.append((end, peer, Instruction(Action.RECEIVE, taker, stage)))
            ready[work.micro_batch] += schedule.slack  # so the receive starts a pass ahead of use

    lists: list[list[Instruction]] = [[] for _ in clocks]
    for _, stage, instruction in sorted(computes + transfers, key=lambda event: event[0]):
        lists[stage].append(instruction)
    return tuple(map(tuple, lists))


def in_flight(schedule: Schedule, most_micro_batches: int) -> list[set[tuple[int, ...]]]:
    """For each stage, its fullest moments: how many micro-batches each of its chunks then holds."""
    if schedule.name == "gpipe":
        return _in_flight(schedule, most_micro_batches)
    # The others repeat themselves once they are full.
    return _in_flight(schedule, min(most_micro_batches, 5 * schedule.num_stages))


@lru_cache(maxsize=1024)
def _in_flight(schedule: Schedule, count: int) -> list[set[tuple[int, ...]]]:
    chunks = [schedule.chunks_of(stage) for stage in range(schedule.num_stages)]
    seen: list[set[tuple[int, ...]]] = [set() for _ in chunks]
    held = [0] * len(schedule.placement)
    for work in schedule.passes(count):
        held[work.chunk] += -1 if work.backward else 1
        if not work.backward:
            stage = schedule.placement[work.chunk]
            seen[stage].add(tuple([held[chunk] for chunk in chunks[stage]]))
    return [_largest(moments) for moments in seen]


def _largest(moments: set[tuple[int, ...]]) -> set[tuple[int, ...]]:
    """Those of one or two counts that no other one matches or exceeds in both."""
    kept, best = set(), -1
    for moment in sorted(moments, reverse=True):
        if moment[-1] > best:
            kept.add(moment)
            best = moment[-1]
    return kept
