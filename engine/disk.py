"""Whether a disk has room, asked before anything is written to it."""

import shutil
from pathlib import Path

from .errors import UserError


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def free_bytes(path: Path) -> int:
    """On the disk where `path` is or would be."""
    return shutil.disk_usage(nearest_existing(path)).free


def check_room(path: Path, num_bytes: int, what: str, cure: str) -> None:
    if num_bytes > (free := free_bytes(path)):
        raise UserError(
            f"{what} {_size(num_bytes)} in {path}, which has {_size(free)} free. {cure}"
        )


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
