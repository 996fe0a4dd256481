"""metrics.jsonl, which holds each step once however often the run was stopped or the disk full."""

import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import UserError
from .files import sync, whole, writing


class MetricsFile:
    def __init__(self, path: Path, step: int) -> None:
        """Drops the lines after `step`, whose steps will be run again."""
        self._path, self._waiting, self._lock = path, b"", threading.Lock()
        self.eval_losses: dict[int, float | None] = {}
        with whole(path) as new, new.open("wb") as kept:
            for line in path.read_bytes().splitlines(True) if step and path.exists() else ():
                with suppress(ValueError, KeyError, TypeError):  # torn by a power cut
                    if (values := json.loads(line))["step"] <= step and line.endswith(b"\n"):
                        self._note(values)
                        kept.write(line)
            self._size = kept.tell()

    def add(self, values: dict[str, Any]) -> None:
        """A line that cannot be written now waits for the next."""
        self._note(values)
        with self._lock:
            self._waiting += f"{json.dumps(values)}\n".encode()
        with suppress(UserError):
            self._flush()

    def make_durable(self) -> None:
        self._flush()
        with writing(self._path):
            sync(self._path)

    def read(self) -> list[dict[str, Any]]:
        with self._path.open("rb") as file:
            return [{k: v for k, v in json.loads(line).items() if k != "ranks"} for line in file]

    def best_step(self) -> int | None:
        losses = [(loss, step) for step, loss in list(self.eval_losses.items()) if loss is not None]
        return min(losses)[1] if losses else None

    def _note(self, values: dict[str, Any]) -> None:
        if "loss" not in values:
            self.eval_losses[values["step"]] = values.get("eval_loss")

    def _flush(self) -> None:
        with self._lock, writing(self._path):
            with self._path.open("r+b") as file:
                file.seek(self._size)  # over whatever a failed write left
                file.write(self._waiting)
            self._size, self._waiting = self._size + len(self._waiting), b""
