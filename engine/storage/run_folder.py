"""A run's output folder."""

import fcntl
import os
from collections.abc import Callable
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ..config import Options
from ..disk import check_room, nearest_existing
from ..errors import UserError
from ..model.adapter_config import CONFIG_FILE, WEIGHTS_FILE
from .checkpoints import (
    Checkpoint,
    Damaged,
    RunState,
    checkpoints_in,
    read_checkpoint,
    write_adapter_weights,
    write_checkpoint,
)
from .files import remove, whole, writing
from .metrics_file import MetricsFile

CONFIG_NAME = "resolved_config.yaml"
PLAN_FILE = "plan.json"
SMALL_FILES_BYTES = 2**25
"""Room for a tokenizer and the reports."""
_RESULTS = (WEIGHTS_FILE, "adapter_model.bin", "config.json")
"""Files that mark a finished run or a model, neither of which is ever overwritten."""


class RunFolder:
    """The adapter's weights are written last, whole or not at all: they mark a finished run."""

    metrics: MetricsFile

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self._lock: int | None = None
        self._damaged: list[Path] = []
        self._check_unused()
        nearest = nearest_existing(self.path)  # the folder is made late, once weights have loaded
        if not nearest.is_dir():
            raise UserError(f"output_dir: {nearest} is a file, not a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"output_dir: you may not write to {nearest.absolute()}.")
        if nearest == self.path:
            self._take()

    def newest_checkpoint(self, say: Callable[[str], None]) -> Checkpoint | None:
        """The newest that is whole."""
        for _, path in checkpoints_in(self.path):
            try:
                return read_checkpoint(path)
            except Damaged as fault:
                say(f"{path} is damaged, and is not used: {fault}.")
                self._damaged.append(path)
        return None

    def check_room(self, adapter_bytes: int, checkpoint_bytes: int, most_checkpoints: int) -> None:
        there = sum(1 for _ in checkpoints_in(self.path)) - len(self._damaged)
        needed = max(1, most_checkpoints - there) * checkpoint_bytes + adapter_bytes
        needed += min(SMALL_FILES_BYTES, needed)
        cure = "Free some, or choose another output_dir or a lower save_total_limit."
        check_room(self.path, needed, "The checkpoints and the adapter need", cure)

    def begin(self, options: Options, tokenizer: Any, reports: dict[str, str], step: int) -> None:
        """Takes the folder, and writes everything that is known before the step after `step`."""
        if self._lock is None:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
            self._take()
            if next(checkpoints_in(self.path), None):
                raise UserError(f"output_dir: another run has written to {self.path} meanwhile.")
        self._check_unused()
        with writing(self.path):
            for path in self._damaged:  # out of the way, but not destroyed
                names = (path.with_name(f"damaged-{n}-{path.name}") for n in count(1))
                path.rename(next(name for name in names if not name.exists()))
            for leftover in self.path.glob(".checkpoint-*.partial"):
                remove(leftover)
        resolved = yaml.safe_dump(asdict(options), sort_keys=False)
        for name, text in (reports | {CONFIG_NAME: resolved}).items():
            self.write(name, text)
        self.metrics = MetricsFile(self.path / "metrics.jsonl", step)
        if tokenizer is not None:
            try:
                tokenizer.save_pretrained(self.path)
            except Exception as error:  # the tokenizers library raises nothing narrower
                raise UserError(f"Cannot write the tokenizer to {self.path}: {error}") from None

    def write(self, name: str, text: str) -> None:
        with whole(self.path / name) as file:
            file.write_text(text, encoding="utf-8")

    def save_checkpoint(
        self, state: RunState, config: str, limit: int, arrays: dict[str, np.ndarray]
    ) -> str:
        """Old ones go only once the new one is whole."""
        path = self.path / f"checkpoint-{state.step}"
        self.metrics.make_durable()
        if not path.exists():
            write_checkpoint(path, state, config, arrays)
        steps = dict(checkpoints_in(self.path))
        losses = [(self.metrics.eval_losses.get(step), step) for step in steps]
        best = min((each for each in losses if each[0] is not None), default=(0, None))[1]
        with writing(self.path):
            for step, old in list(steps.items())[limit:]:
                if step != best:  # renamed first, so that no half of one is left under its name
                    remove(old.rename(old.with_name(f".{old.name}.partial")))
        return str(path)

    def save_adapter(self, config: str, arrays: dict[str, np.ndarray]) -> str:
        self.metrics.make_durable()
        self.write(CONFIG_FILE, config)
        with whole(self.path / WEIGHTS_FILE) as file:
            write_adapter_weights(file, arrays)
        return str(self.path)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _take(self) -> None:
        with writing(self.path):
            self._lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise UserError(f"output_dir: another run is writing to {self.path}.") from None

    def _check_unused(self) -> None:
        with writing(self.path):
            for name in _RESULTS:
                if (self.path / name).exists():
                    raise UserError(
                        f"output_dir: {self.path} already holds {name}. Choose another folder, or "
                        "remove this one."
                    )
