"""Sends the lines of metrics.jsonl on to experiment trackers, which get numbers alone."""

import os
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..config import Options
from ..errors import UserError, first_line

Log = Callable[[dict[str, float], int], Any]
Opened = tuple[Log, Callable[[], Any]]


def check_installed(options: Options) -> None:
    for name in options.trackers():
        if not find_spec(name):
            raise UserError(f"report_to: {name} is not installed. Try: pip install {name}")


class Trackers:
    """One that fails is reported once and left out, and training goes on."""

    def __init__(self, options: Options, folder: Path, step: int, say: Callable[[str], None]):
        self._say, self._open = say, dict[str, Opened]()
        for name in options.trackers():
            try:
                self._open[name] = _start(name, options, folder, step)
            except Exception as error:  # of many unrelated types
                raise UserError(f"report_to: {name} did not start: {first_line(error)}") from None

    def log(self, line: dict[str, Any]) -> None:
        prefix = "train/" if "loss" in line else "eval/"
        numbers = {
            prefix + key.removeprefix("eval_"): float(value)
            for key, value in line.items()
            if isinstance(value, int | float) and key != "step"
        }
        self._each(lambda opened: opened[0](numbers, line["step"]))

    def close(self) -> None:
        self._each(lambda opened: opened[1]())

    def _each(self, action: Callable[[Opened], Any]) -> None:
        for name, opened in list(self._open.items()):
            try:
                action(opened)
            except Exception as error:
                del self._open[name]
                self._say(f"{name} failed, and gets no more metrics: {first_line(error)}")


def _start(name: str, options: Options, folder: Path, step: int) -> Opened:
    run_name = options.run_name or folder.resolve().name
    if name == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=5)

        def add(numbers: dict[str, float], step: int) -> None:
            for key, value in numbers.items():
                writer.add_scalar(key, value, step)

        return add, writer.close
    library = import_module(name)
    if name == "mlflow":
        library.start_run(run_name=run_name, tags={"mlflow.source.name": "stagetune"})
        return (lambda numbers, step: library.log_metrics(numbers, step=step)), library.end_run
    project, more = options.wandb_project or os.environ.get("WANDB_PROJECT", "stagetune"), {}
    if name == "wandb":  # by default it uploads the command line, paths and the terminal's output
        quiet = {
            "console": "off",
            "host": "stagetune",
            "x_disable_meta": True,
            "x_disable_stats": True,
            "disable_git": True,
            "disable_code": True,
        }
        more = {"dir": str(folder), "settings": library.Settings(**quiet)}
    run = library.init(project=project, name=run_name, **more)
    return (lambda numbers, step: run.log(numbers, step=step)), run.finish
