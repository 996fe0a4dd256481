"""Writing that survives a power cut, and says what went wrong."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import save_file

from ..errors import UserError, first_line


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"Cannot write to {path}: {reason}.") from None


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Yields where to write a file or folder, which then becomes `path` at once, or vanishes."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        remove(partial)
        try:
            yield partial
            for each in (*(partial.iterdir() if partial.is_dir() else ()), partial):
                sync(each)
            partial.replace(path)
            sync(path.parent)
        finally:
            remove(partial)


def save_arrays(file: Path, arrays: dict[str, Any], save: Callable[..., None] = save_file) -> None:
    """As safetensors, with the permissions of any other new file; the library's are private."""
    file.touch()
    mode = file.stat().st_mode
    save(arrays, file, metadata={"format": "pt"})
    file.chmod(mode)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_report(file: str, text: str) -> None:
    """A file that the user asked for by name."""
    path = Path(file).expanduser()
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
