"""A run's output folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import yaml
from safetensors.torch import save
from torch import Tensor

from ..config import Options
from ..errors import UserError
from ..model.adapters import WEIGHTS_FILE, Adapters
from ..model.source import Source

METRICS_FILE = "metrics.jsonl"
_RESULTS = (WEIGHTS_FILE, "adapter_model.bin", "config.json")
"""Files that mark a finished run or a model, neither of which is ever overwritten."""


class RunFolder:
    """The adapter's weights are written last, whole or not at all: they mark a finished run."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self._lock: int | None = None
        self._check_unused()
        self._check_writable()

    def begin(self, options: Options, source: Source, reports: dict[str, str]) -> None:
        """Takes the folder, and writes everything that is known before the first step."""
        with _writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"output_dir: another run is writing to {self.path}.") from None
            self._check_unused()
            resolved = asdict(replace(options, model_revision=source.revision))
            files = reports | {"resolved_config.yaml": yaml.safe_dump(resolved, sort_keys=False)}
            for name, text in (files | {METRICS_FILE: ""}).items():
                (self.path / name).write_text(text, encoding="utf-8")
            if source.tokenizer is not None:
                source.tokenizer.save_pretrained(self.path)

    def log(self, line: str) -> None:
        with _writing(self.path), (self.path / METRICS_FILE).open("a") as metrics:
            metrics.write(line)

    def save_adapter(self, tensors: dict[str, Tensor], adapters: Adapters, source: Source) -> None:
        config = replace(
            adapters.config, base_model_name_or_path=source.name, revision=source.revision
        )
        partial = self.path / f"{WEIGHTS_FILE}.partial"
        with _writing(self.path):
            config.save_pretrained(str(self.path))
            with partial.open("wb") as file:
                file.write(save(tensors, metadata={"format": "pt"}))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / WEIGHTS_FILE)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _check_unused(self) -> None:
        with _writing(self.path):
            for name in _RESULTS:
                if (self.path / name).exists():
                    raise UserError(
                        f"output_dir: {self.path} already holds {name}. Choose another folder, or "
                        "remove this one."
                    )

    def _check_writable(self) -> None:
        """The folder is made only once the weights have loaded, which is late to learn this."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir():
            raise UserError(f"output_dir: {nearest} is a file, not a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"output_dir: you may not write to {nearest.absolute()}.")


def write_report(file: str, text: str) -> None:
    """A file that the user asked for by name."""
    path = Path(file).expanduser()
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}.") from None
