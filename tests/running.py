"""A command on forked CPU ranks, for tests that interfere with it or read what it says."""

import time
from contextlib import contextmanager

from benchmarks import forks, ranks

PATIENCE_SECONDS = 120


class Running:
    def __init__(self, started, log):
        self.ranks, self._log = started, log

    @property
    def text(self):
        return self._log.read_text()

    def until(self, words):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while words not in self.text:
            assert time.monotonic() < deadline, self.text
            assert all(rank.poll() is None for rank in self.ranks), self.text
            time.sleep(0.02)

    def statuses(self):
        """Each rank ends by itself: there is no launcher to stop it."""
        return [rank.wait(PATIENCE_SECONDS) for rank in self.ranks]

    def error(self):
        """The one message."""
        assert self.text.count("error: ") == 1, self.text
        return self.text.partition("error: ")[2]


@contextmanager
def running(num_ranks, options, folder, fault=None, command="train"):
    log = folder / f"{time.monotonic_ns()}.log"
    log.touch()
    started = forks.start(num_ranks, command, [ranks.flags(options)], log, fault)
    try:
        yield Running(started, log)
    finally:
        for rank in started:
            rank.kill()
            rank.wait()


def ended(num_ranks, options, folder, fault=None, status=0, command="train"):
    with running(num_ranks, options, folder, fault, command) as run:
        assert run.statuses() == [status] * num_ranks, run.text
    assert status == 1 or "Traceback" not in run.text
    return run
