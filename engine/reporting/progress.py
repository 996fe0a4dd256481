"""The terminal: a live bar, or plain lines when output is piped."""

import re
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TextColumn,
    TimeElapsedColumn,
)
from rich.text import Text

from .metrics import StepRecord

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def open_console(quiet: bool = False) -> Console:
    """A console that prints users' text as it is."""
    return Console(quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """With control characters spelled out, since a terminal would obey them."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def notifier(console: Console) -> Callable[[str], None]:
    """Prints from any thread, and never fails: what is reported matters more than the report."""

    def say(text: str) -> None:
        with suppress(OSError, SystemExit):  # rich exits on a broken pipe
            console.print(text)

    return say


class _Count(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.completed:,.0f}" if task.completed else "")


@contextmanager
def working(
    console: Console, words: str, total: int | None = None
) -> Iterator[Callable[..., None]]:
    """A bar that a terminal shows meanwhile. Calling what this yields advances it."""
    if not console.is_terminal or console.quiet:
        yield lambda count=1: None
        return
    columns = (TextColumn(words), BarColumn(bar_width=14), _Count(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        yield partial(bar.advance, bar.add_task("", total=total))


class StepProgress:
    def __init__(self, console: Console, num_steps: int) -> None:
        self._console, self._num_steps = console, num_steps
        self._recent: deque[StepRecord] = deque(maxlen=20)
        self._count = 0
        self._is_live = console.is_terminal and not console.quiet
        columns = (MofNCompleteColumn(), BarColumn(bar_width=14), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=console, disable=not self._is_live)
        self._task = self._bar.add_task("", total=num_steps)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def advance(self, record: StepRecord, logged: bool) -> None:
        self._count += 1
        if self._count == 2:
            self._recent.clear()  # the first step's time is mostly warm-up
        self._recent.append(record)
        seconds = statistics.fmean(each.step_seconds for each in self._recent)
        rate = statistics.fmean(each.num_tokens for each in self._recent) / seconds
        memory = max(rank.peak_reserved_bytes for rank in record.ranks) / 2**30
        left = timedelta(seconds=round(seconds * (self._num_steps - record.step)))
        status = f"loss {record.loss:.4f}  {rate:,.0f} tokens/s  {memory:.1f} GiB  ETA {left}"
        self._bar.update(self._task, completed=record.step, description=status)
        if record.skipped:
            self._console.print(f"step {record.step} skipped: its loss or gradient is not finite")
        elif logged and not self._is_live:
            self._console.print(f"step {record.step}/{self._num_steps}  {status}")
