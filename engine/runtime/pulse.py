"""What the ranks tell each other several times a second, whatever their main threads are doing."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

TICK_SECONDS = 0.2
STACK_FRAMES = 8


class Beat(NamedTuple):
    count: int  # type: ignore[assignment]
    pid: int
    doing: str | None = None
    """The instruction at hand, or None in work that may take any time, such as loading."""
    stack: str = ""
    position: int = 0
    """Changes whenever the rank's Python code moves on."""
    stop: tuple[float, int, str] | None = None
    """When it decided to stop, with which exit status, and why."""
    updates: int | None = None
    """How many updates it has begun, once it begins no more."""


class Pulse:
    """Swaps beats through a store. It has a thread, since a stopped host never answers."""

    def __init__(self, store: Any, rank: int, size: int, own: Callable[[], Beat]) -> None:
        self._store, self._rank, self._own = store, rank, own
        self.beats: list[Beat] = [Beat(0, 0)] * size
        threading.Thread(target=self._swap, daemon=True).start()

    def _swap(self) -> None:
        keys = [f"pulse/{rank}" for rank in range(len(self.beats))]
        with suppress(RuntimeError):  # the store has gone, which shows as silence
            while True:
                self._store.set(keys[self._rank], json.dumps(self._own()))
                self.beats = [Beat(*json.loads(each)) for each in self._store.multi_get(keys)]
                time.sleep(TICK_SECONDS)


def whereabouts() -> tuple[str, int]:
    """The main thread's innermost frames; and a number for where it, and autograd, are."""
    main = threading.main_thread().ident or 0
    idle = {each.ident for each in threading.enumerate() if not each.name.startswith("Dummy")}
    # No frame is kept in a variable: its tensors would outlive its call, and fill the card.
    stacks = {
        ident: [(frame.f_code, line, frame.f_lasti) for frame, line in walk_stack(innermost)]
        for ident, innermost in sys._current_frames().items()
        if ident == main or ident not in idle
    }
    lines = [
        f"    {os.path.join(*Path(code.co_filename).parts[-2:])}:{line} in {code.co_name}"
        for code, line, _ in stacks[main][:STACK_FRAMES]
    ]
    return "\n".join(lines), hash(tuple(stack[0] for stack in stacks.values()))


class Watchdog:
    """Counts ticks, not seconds, so that a machine that slept or was suspended raises no alarm."""

    def __init__(self, size: int) -> None:
        self._last: list[Beat] = [Beat(0, 0)] * size
        self._silent, self._still = [0] * size, 0

    def tick(self, beats: list[Beat]) -> None:
        pairs = list(zip(beats, self._last, strict=True))
        self._silent = [
            (n + 1) * (a.count == b.count) for n, (a, b) in zip(self._silent, pairs, strict=True)
        ]
        stuck = all(new.doing and new[2:5] == old[2:5] for new, old in pairs)
        self._still, self._last = (self._still + 1) * stuck, beats

    def silent(self, seconds: float) -> list[int]:
        """The ranks that have not been heard for so long."""
        return [rank for rank, ticks in enumerate(self._silent) if ticks * TICK_SECONDS > seconds]

    def stalled(self, seconds: float) -> bool:
        """Whether every rank has stood at one instruction for so long."""
        return self._still * TICK_SECONDS > seconds
