"""Runs on CPU ranks that take their steps in turn, so that a host's drift is the same to all."""

import multiprocessing
import random
import signal
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import psutil

from . import forks, ranks

PATIENCE_SECONDS = 600
"""For a launch, or for one step."""


def train(num_ranks: int, runs: Sequence[dict[str, Any]], num_steps: int) -> Iterator[None]:
    """Each has ranks of its own, which all wait whenever this yields: after each timed step."""
    live, draw = [], random.Random(0)
    try:
        for run in runs:
            barrier = multiprocessing.get_context("forkserver").Barrier(num_ranks + 1)
            line = ranks.flags(run | {"max_steps": num_steps})
            own = forks.start(num_ranks, "train", [line], prepare=partial(_take_turns, barrier))
            live.append((barrier, own))
            barrier.wait(PATIENCE_SECONDS)
            _tell(own, signal.SIGSTOP)  # a waiting rank's threads would take 2% of a core
        for step in range(2, num_steps + 1):
            for barrier, own in draw.sample(live, len(live)):
                _tell(own, signal.SIGCONT)
                barrier.wait(PATIENCE_SECONDS)
                barrier.wait(PATIENCE_SECONDS)
                if step < num_steps:
                    _tell(own, signal.SIGSTOP)
                else:
                    ranks.check(ranks.wait(own))
                yield
    finally:
        for _, own in live:
            for rank in own:
                rank.kill()


def _tell(own: Sequence[forks.Rank], number: signal.Signals) -> None:
    for rank in own:
        psutil.Process(rank.pid).send_signal(number)


def _take_turns(barrier: Any) -> None:
    from engine.commands.loop import Loop

    def step_in_turn(self: Loop, step: int, run: Any = Loop._step) -> Any:
        if step > 1:
            barrier.wait()
        record = run(self, step)
        barrier.wait()
        return record

    Loop._step = step_in_turn  # type: ignore[method-assign]
