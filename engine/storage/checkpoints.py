"""Checkpoints: a peft adapter, with the optimizer's state by name and the run's position beside it.

Nothing in one depends on the layout. `state.json` holds a digest of every file, itself included.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from ..errors import UserError
from ..model.adapter_config import CONFIG_FILE, WEIGHTS_FILE
from .files import save_arrays, whole

FORMAT_VERSION = 1
STATE_FILE, OPTIMIZER_FILE = "state.json", "optimizer.safetensors"
STATE_MARK = ":"
"""Stands between a parameter's name and that of a part of its optimizer state."""
_TENSOR_FILES = (WEIGHTS_FILE, OPTIMIZER_FILE)


@dataclass(frozen=True)
class RunState:
    """The order of the data, dropout and the learning rate all follow from these."""

    step: int
    loss_scale: float
    num_good_steps: int
    num_gpus: int
    """At the run's first launch."""
    model_commit: str | None
    settings: dict[str, Any]
    """Everything that decides the result, the seed and the inputs' fingerprints included."""


class Damaged(Exception):
    """Why a folder is not a whole checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: RunState

    def arrays(self, parameters: set[str]) -> dict[str, np.ndarray]:
        """These parameters, and their optimizer state."""
        found: dict[str, np.ndarray] = {}
        for file in _TENSOR_FILES:
            with safe_open(self.path / file, "np") as stored:
                names = [n for n in stored.keys() if n.partition(STATE_MARK)[0] in parameters]  # noqa: SIM118
                found |= {name: stored.get_tensor(name) for name in names}
        return found


def write_adapter_weights(file: Path, arrays: dict[str, np.ndarray]) -> None:
    adapter = {name: array for name, array in arrays.items() if STATE_MARK not in name}
    save_arrays(file, adapter)


def write_checkpoint(
    path: Path, state: RunState, config: str, arrays: dict[str, np.ndarray]
) -> None:
    with whole(path) as folder:
        folder.mkdir()
        (folder / CONFIG_FILE).write_text(config, encoding="utf-8")
        write_adapter_weights(folder / WEIGHTS_FILE, arrays)
        save_arrays(folder / OPTIMIZER_FILE, {n: a for n, a in arrays.items() if STATE_MARK in n})
        digests = {name: _file_digest(folder / name) for name in (CONFIG_FILE, *_TENSOR_FILES)}
        stored = {"format_version": FORMAT_VERSION, **asdict(state), "files": digests}
        (folder / STATE_FILE).write_text(json.dumps(stored | {"digest": _digest(stored)}, indent=1))


def read_checkpoint(path: Path) -> Checkpoint:
    """Raises `Damaged` unless every byte is as it was written."""
    try:
        stored = json.loads((path / STATE_FILE).read_bytes())
        if stored.pop("digest") != _digest(stored):
            raise Damaged(f"{STATE_FILE} was altered")
        if stored.pop("format_version") > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer stagetune.")
        digests = stored.pop("files")
        for name in (CONFIG_FILE, *_TENSOR_FILES):
            if _file_digest(path / name) != digests[name]:
                raise Damaged(f"{name} was cut short or altered")
        return Checkpoint(path, RunState(**stored))
    except FileNotFoundError as error:
        raise Damaged(f"it has no {Path(error.filename).name}") from None
    except OSError as error:  # it may well be whole, so it must not be set aside
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{STATE_FILE} was cut short or altered") from None


def checkpoints_in(folder: Path) -> Iterator[tuple[int, Path]]:
    """Each one's step and folder, the newest first."""
    names = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*"))
    return iter(sorted(((int(n[1]), folder / n[0]) for n in names if n), reverse=True))


def _digest(stored: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()


def _file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
