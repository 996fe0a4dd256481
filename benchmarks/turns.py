"""Times commands one after another on one GPU, while the next ones get ready.

A command reads a line of input before it takes any of the card's memory. When it has loaded and
compiled, it prints READY and reads a second line; all others are then frozen until it has ended.

As a module, this makes a script of ours such a command: python -m benchmarks.turns SCRIPT [...]
"""

import runpy
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from engine.commands.main import prepare_libraries

from . import ranks
from .peer import READY, wait_for_turn

AHEAD = 4
"""The commands that import their libraries before the card has room for them."""


class Command(NamedTuple):
    arguments: Sequence[str]
    """Python's."""
    num_ranks: int = 1
    gib: float = 0
    """What it takes of the card to get ready."""


def training(
    options: dict[str, Any], num_ranks: int, gib: float, shares: bool, old_card: bool = False
) -> Command:
    """launch/train.py. If it `shares` the card while it plans, it plans from the catalogue."""
    marks = ["--catalogue"] * shares + ["--old_card"] * old_card
    arguments = ["-m", __spec__.name, *marks, "launch/train.py", *ranks.flags(options)]
    return Command(arguments, num_ranks, gib=gib)


def add_sharing_option(parser: Any) -> None:
    text = "GiB of the card in which several runs may get ready at once, to save time"
    parser.add_argument("--room", type=float, default=0, help=text)


class _Run:
    def __init__(self, index: int, command: Command) -> None:
        self.index, self.gib, self.has_room = index, command.gib, False
        self._output = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        streams = {"stdin": subprocess.PIPE, "stdout": self._output}
        self.ranks = ranks.start(command.num_ranks, command.arguments, True, bufsize=0, **streams)

    @property
    def text(self) -> str:
        return Path(self._output.name).read_text()

    def is_due(self) -> bool:
        ended = any(rank.poll() is not None for rank in self.ranks)
        return ended or self.text.count(READY) == len(self.ranks)

    def proceed(self) -> None:
        self.has_room = True
        for rank in self.ranks:
            with suppress(BrokenPipeError):
                rank.stdin.write(b"\n")

    def tell(self, verb: str) -> None:
        for rank in self.ranks:
            with suppress(psutil.NoSuchProcess):
                for each in ((top := psutil.Process(rank.pid)), *top.children(recursive=True)):
                    getattr(each, verb)()


def in_turn(commands: Sequence[Command], room_gib: float = 0) -> Iterator[tuple[int, str | None]]:
    """Each one's index, and its output or None if it failed, as they end."""
    upcoming, live = deque(enumerate(commands)), list[_Run]()
    try:
        while upcoming or live:
            while upcoming and sum(not run.has_room for run in live) < AHEAD:
                live.append(_Run(*upcoming.popleft()))
            for run in live:
                taken = [other.gib for other in live if other.has_room]
                if not run.has_room and (not taken or sum(taken) + run.gib < room_gib):
                    run.proceed()
            # Ranks that were frozen within a transfer would go on spinning on the card.
            can_freeze = all(r.is_due() for r in live if r.has_room and len(r.ranks) > 1)
            if can_freeze and (due := next(filter(_Run.is_due, live), None)):
                live.remove(due)
                yield due.index, _alone(due, [run for run in live if run.has_room])
            time.sleep(0.05)
    finally:
        for run in live:
            run.tell("kill")


def _alone(run: _Run, others: list[_Run]) -> str | None:
    for other in others:
        other.tell("suspend")
    run.proceed()
    failed = any(ranks.wait(run.ranks))
    for other in others:
        other.tell("resume")
    return None if failed else run.text


def _be_a_command() -> None:
    prepare_libraries()
    import torch._inductor.compile_fx  # noqa: F401

    from engine.commands import layout, loop, train  # noqa: F401
    from engine.planning import catalogue

    from .old_card import pretend_old_card

    def estimate(world: Any, profile: Any, loader: Any, workload: Any, options: Any) -> Any:
        return profile.with_timings(catalogue.estimate([c.name for c in profile.cards], workload))

    def run_in_turn(self: loop.Loop, run: Any = loop.Loop.run) -> None:
        wait_for_turn()
        run(self)

    loop.Loop.run = run_in_turn  # type: ignore[method-assign]
    del sys.argv[0]
    while sys.argv[0].startswith("--"):
        if sys.argv.pop(0) == "--catalogue":
            layout.measure = estimate  # type: ignore[assignment]
        else:
            pretend_old_card(True)
    input()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _be_a_command()
