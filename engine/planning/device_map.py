"""Reads transformers' `device_map` and `max_memory` as people write them."""

import re
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError
from .schedules import Schedule

AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")
_HOST = -1
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def read_device_map(
    value: str | dict[str, Any] | None, parts: list[str]
) -> tuple[Schedule, tuple[int, ...], frozenset[int]] | None:
    """The chunks' places and layer counts and the parts on `cpu`; None if the planner is to choose.

    `parts` holds the paths of the embedding, each decoder layer and the head. The final norm goes
    with the head, wherever the map puts it. A part on `cpu` runs on the GPU of the part before it.
    """
    if value is None or value in AUTOMATIC:
        return None
    entries = {
        re.sub(r"^base_model(\.model(\.|$)|$)", "", str(path)): _device(path, device)
        for path, device in _mapping(value).items()
    }
    layers = parts[1].rsplit(".", 1)[0]
    for path in entries:
        if _within(path, layers) and path != layers and not any(_within(path, p) for p in parts):
            raise UserError(f"device_map: there is no {path}; the model ends at {parts[-2]}.")
    devices = [_device_of(part, entries) for part in parts]
    on_host = frozenset(index for index, device in enumerate(devices) if device == _HOST)
    devices[0] = next((device for device in devices if device != _HOST), 0)
    for index in sorted(on_host - {0}):
        devices[index] = devices[index - 1]

    # A map that returns to its first card only for the head is a v with empty chunks on the way.
    runs = [(device, len(list(run))) for device, run in groupby(devices)]
    order = tuple(dict.fromkeys(devices))
    if sorted(order) != list(range(len(order))):
        raise UserError(
            f"device_map uses GPUs {sorted(order)}. Number them from 0 with no gaps, and choose "
            "the cards with the launcher: deepspeed --include localhost:2,3."
        )
    for name in ("1f1b", "v", "interleaved"):
        schedule, left, counts = Schedule.over(name, order), runs.copy(), []
        for stage in schedule.placement:
            counts.append(left.pop(0)[1] if left and left[0][0] == stage else 0)
        if not left and counts[-1]:
            counts[0] -= 1  # the embedding
            counts[-1] -= 1  # the head
            return schedule, tuple(counts), on_host
    raise UserError(
        f"device_map visits GPUs in the order {[device for device, _ in runs]}. A pipeline visits "
        "each GPU once, or twice: in the same order again (interleaved), or there and back (v)."
    )


def read_max_memory(
    value: str | dict[Any, Any] | None, num_gpus: int
) -> tuple[list[int | None], int | None]:
    """Bytes for each GPU and for the host, or None where there is no limit."""
    if value is None:
        return [None] * num_gpus, None
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        sizes = re.findall(r"[\d.]+\s*[A-Za-z]*|[^\s,]+", value)
        if len(sizes) not in (1, num_gpus):
            raise UserError(f"max_memory has {len(sizes)} sizes for {num_gpus} GPUs.")
        return [_size(size) for size in sizes * (num_gpus // len(sizes))], None
    limits: list[int | None] = [None] * num_gpus
    given = _mapping(value, "max_memory")
    for key, size in given.items():
        if key in ("cpu", "disk"):  # nothing goes to disk
            continue
        gpu = re.fullmatch(r"(?:cuda:)?(\d+)", str(key))
        if not gpu or int(gpu[1]) >= num_gpus:
            raise UserError(f"max_memory names {key!r}, but the GPUs are 0 to {num_gpus - 1}.")
        limits[int(gpu[1])] = _size(str(size))
    # People write a cpu entry of 0 to keep everything on the cards.
    return limits, max(1, _size(str(given["cpu"]), True)) if "cpu" in given else None


def _size(text: str, may_be_zero: bool = False) -> int:
    size = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|b)?", text.strip().lower())
    if not size:
        raise UserError(f"max_memory: {text!r} is not a size such as 24GiB.")
    num_bytes = int(float(size[1]) * (1024 if size[3] else 1000) ** _UNITS[size[2] or ""])
    if num_bytes < 2**20 and (num_bytes or not may_be_zero):
        raise UserError(f"max_memory: {text} is too small or lacks a unit; write {size[1]}GiB.")
    return num_bytes


def _mapping(value: str | dict[Any, Any], option: str = "device_map") -> dict[Any, Any]:
    """YAML reads JSON and Python's dict literals too."""
    if isinstance(value, dict):
        return value
    spaced = re.sub(r"([{,]\s*\d+):", r"\1: ", value)  # YAML wants a space after a bare key
    try:
        found = yaml.safe_load(spaced if "{" in value else Path(value).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(
            f"{option} is neither a mapping nor a file that holds one: {error}"
        ) from None
    if not isinstance(found, dict):
        raise UserError(f"{option}: {value} does not hold a mapping.")
    return found


def _device(path: str, device: Any) -> int:
    if gpu := re.fullmatch(r"(?:cuda:)?(\d+)|cuda", str(device)):
        return int(gpu[1] or 0)
    if device == "cpu":
        return _HOST
    raise UserError(
        f"device_map puts {path or 'the model'} on {device!r}, but every part must be on a GPU, "
        "such as 0 or cuda:0, or on cpu."
    )


def _within(path: str, ancestor: str) -> bool:
    return not ancestor or f"{path}.".startswith(f"{ancestor}.")


def _device_of(part: str, entries: dict[str, int]) -> int:
    covering = sorted((path for path in entries if _within(part, path)), key=len)[-1:]
    devices = {entries[path] for path in entries if _within(path, part) or path in covering}
    if not devices:
        raise UserError(f"device_map has no entry for {part}.")
    if len(devices) > 1:
        names = " and ".join("cpu" if each == _HOST else f"GPU {each}" for each in sorted(devices))
        raise UserError(f"device_map splits {part} over {names}; it must stay whole.")
    return devices.pop()
