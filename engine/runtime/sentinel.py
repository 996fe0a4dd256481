"""Ends a run from outside its main thread, which may be deep in a step or waiting for ever.

A signal, a launcher that has gone, a crash, a lost rank and a stall all take one way out: tell the
other ranks, save the last finished step if all of them still answer, say why, and exit.
This module imports no torch, so that it stands guard while torch loads.
"""

import os
import re
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from typing import Any, NoReturn

import psutil

from ..config import Options
from .gate import Gate
from .pulse import TICK_SECONDS, Beat, Pulse, Watchdog, whereabouts

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ANSWER_SECONDS = 8
"""How long a stopping rank waits for the others to join it."""
LEAVE_SECONDS = 28
"""The most that stopping may take. Launchers kill a rank after 30."""
_LAUNCHER = re.compile(r"deepspeed(\.launcher\.\w+)?|ds|torchrun|torch\.distributed\.(run|launch)")


class Sentinel:
    def __init__(self) -> None:
        """Call this from the main thread."""
        self.patience: float = Options.stall_seconds
        self.gate = Gate()
        self.rescue: Callable[[], str] | None = None
        """Saves what can be saved once the gate has closed, and says what it did."""
        self._rank, self._local = int(os.environ.get("RANK", "0")), range(0)
        self._pulse: Pulse | None = None
        self._doing: Callable[[], str] | None = None
        self._stop: tuple[float, int, str] | None = None
        self._updates: int | None = None
        self._counter, self._launchers = count(1), _launchers()

        # The interpreter runs a handler only once the main thread returns to it, but it writes the
        # signal to this pipe at once.
        self._signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        heeded = [each for each in SIGNALS if signal.getsignal(each) != signal.SIG_IGN]  # nohup
        for each in heeded:
            signal.signal(each, lambda *_: None)
        os.register_at_fork(after_in_child=lambda: _stand_down(heeded))
        threading.Thread(target=self._guard, daemon=True).start()

    def connect(self, store: Any, size: int, local: range) -> None:
        """`local` holds the ranks of this machine."""
        self._local, self._watchdog = local, Watchdog(size)
        self._pulse = Pulse(store, self._rank, size, self._beat)

    @contextmanager
    def watching(self, doing: Callable[[], str] | None) -> Iterator[None]:
        """Meanwhile, standing still counts as a stall; or with None, it does not."""
        before, self._doing = self._doing, doing
        try:
            yield
        finally:
            self._doing = before

    def fail(self, message: str) -> NoReturn:
        """For the main thread, after an error that the other ranks know nothing of."""
        self._decide(1, f"rank {self._rank} failed: {message}")
        while True:
            time.sleep(LEAVE_SECONDS)

    def _beat(self) -> Beat:
        doing = self._doing
        mine = doing and doing(), *whereabouts(), self._stop, self._updates
        return Beat(next(self._counter), os.getpid(), *mine)

    def _decide(self, status: int, reason: str) -> None:
        self._stop = self._stop or (time.time(), status, reason)

    def _guard(self) -> None:
        while not self._stop:
            if select.select([self._signals], [], [], TICK_SECONDS)[0]:
                for number in set(os.read(self._signals, 64)) & set(SIGNALS):
                    self._decide(128 + number, f"stopped by {signal.Signals(number).name}.")
            elif not all(map(_is_alive, self._launchers)):
                self._decide(1, "stopped, because the launcher has ended.")
            elif self._pulse:
                self._judge(self._pulse.beats)
        threading.Timer(LEAVE_SECONDS, self._leave, ["Saving took too long."]).start()
        try:
            self._wind_up()
        except Exception as error:
            self._leave(f"Saving failed: {error}")

    def _judge(self, beats: list[Beat]) -> None:
        self._watchdog.tick(beats)
        if stops := [beat.stop for beat in beats if beat.stop]:
            self._stop = self._stop or min(stops)
        elif self._dead() or self._watchdog.silent(self.patience):
            self._decide(1, "the ranks lost touch.")
        elif self._watchdog.stalled(self.patience) and not self._watchdog.silent(self.patience / 2):
            places = (f"\n  rank {r}: {beat.doing}\n{beat.stack}" for r, beat in enumerate(beats))
            self._decide(
                1,
                f"no rank has moved for {self.patience:g} s. A card or a link has stalled; "
                f"stagetune doctor checks them.{''.join(places)}",
            )

    def _wind_up(self) -> NoReturn:
        assert self._stop
        if not (pulse := self._pulse):
            self._leave("", speaks=self._rank == 0)
        self._updates = self.gate.close()
        deadline = time.monotonic() + ANSWER_SECONDS
        while absent := [r for r, beat in enumerate(pulse.beats) if beat.updates is None]:
            if (dead := self._dead()) or time.monotonic() > deadline:
                # If this rank is not heard either, it is the first one's store that is silent.
                self._leave_without(dead or ([0] if self._rank in absent else absent), bool(dead))
            time.sleep(TICK_SECONDS / 4)
        self._stop = min(beat.stop for beat in pulse.beats if beat.stop)
        if not self.rescue:
            self._leave("")
        self.gate.settle(max(beat.updates or 0 for beat in pulse.beats))
        self._leave(self.rescue())

    def _dead(self) -> list[int]:
        pids = [(rank, self._pulse.beats[rank].pid) for rank in self._local if self._pulse]
        return [rank for rank, pid in pids if pid and not _is_alive(pid)]

    def _leave_without(self, lost: list[int], is_dead: bool) -> NoReturn:
        assert self._pulse
        beat = self._pulse.beats[lost[0]]
        what = "was killed, perhaps for want of host memory" if is_dead else "has stopped answering"
        last = f" It was last at: {beat.doing or 'start-up or saving'}\n{beat.stack}"
        self._stop = (0, 1, f"rank {lost[0]} {what}.{last}")
        speaks = self._rank == min(set(self._local) - set(lost), default=self._rank)
        self._leave("The same command goes on from the last checkpoint.", speaks, lost)

    def _leave(self, more: str, speaks: bool | None = None, lost: Any = ()) -> NoReturn:
        _, status, reason = self._stop or (0, 1, "")
        if self._rank == self._local.start if speaks is None else speaks:
            space = "\n" if "\n" in reason else " "
            text = f"error: {reason.rstrip()}{space}{more}".rstrip()
            with suppress(OSError):  # the terminal may have closed
                if os.isatty(1):  # a progress bar would be drawn again, below the message
                    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                cursor = "\x1b[?25h\n" * os.isatty(2)  # and it hides this
                os.write(2, f"{cursor}{text}\n".encode())
        if self._pulse:
            time.sleep(3 * TICK_SECONDS)  # the others may not have heard the last beats yet
            for rank in set(lost) & set(self._local) - {self._rank}:
                with suppress(ProcessLookupError):  # a stopped process heeds no other signal
                    if pid := self._pulse.beats[rank].pid:
                        os.kill(pid, signal.SIGKILL)
        os._exit(status)


def _stand_down(signals: list[signal.Signals]) -> None:
    signal.set_wakeup_fd(-1)
    for each in signals:
        signal.signal(each, signal.SIG_DFL)


def _launchers() -> list[int]:
    """The launcher's processes above this one. DeepSpeed's first one passes no signal on."""

    def is_launcher(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return any(_LAUNCHER.fullmatch(os.path.basename(w)) for w in process.cmdline()[1:4])
        return False

    return [each.pid for each in takewhile(is_launcher, psutil.Process().parents()[:2])]


def _is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False
