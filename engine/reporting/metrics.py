"""The lines of metrics.jsonl."""

import math
from typing import Any, NamedTuple


class RankRecord(NamedTuple):
    busy_seconds: float
    peak_allocated_bytes: int
    peak_reserved_bytes: int


class StepRecord(NamedTuple):
    step: int
    epoch: float
    loss: float
    grad_norm: float
    learning_rate: float
    skipped: bool
    num_tokens: int
    step_seconds: float
    ranks: list[RankRecord]


def training_line(record: StepRecord) -> dict[str, Any]:
    return _finite(record._asdict() | {"ranks": [rank._asdict() for rank in record.ranks]})


def validation_line(step: int, values: dict[str, float]) -> dict[str, Any]:
    return _finite({"step": step, **values})


def _finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, so a value that is not finite is null."""
    bad = [key for key, v in values.items() if isinstance(v, float) and not math.isfinite(v)]
    return values | dict.fromkeys(bad)
