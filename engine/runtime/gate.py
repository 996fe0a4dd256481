"""Lets another thread hold every rank between the same two updates."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf


class Gate:
    """Every rank passes through it equally often, whenever it changes what a checkpoint holds."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._begun = self._finished = 0
        self._limit, self._is_torn = inf, False

    @contextmanager
    def updating(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._begun < self._limit)
            self._begun += 1
        try:
            yield
        except BaseException:
            self._is_torn = True
            raise
        finally:
            with self._changed:
                self._finished += 1
                self._changed.notify_all()

    def close(self) -> int:
        """No further update begins. Returns how many have."""
        with self._changed:
            self._limit = self._begun
            return self._begun

    def settle(self, count: int) -> None:
        """Lets this rank catch up with the one that had begun the most, and waits until it has."""
        with self._changed:
            self._limit = count
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._finished == count)
        if self._is_torn:
            raise RuntimeError("an update was left half done")
