"""Runs commands one at a time, while the next few already import their libraries.

As a module, it makes a script of ours such a command: python -m benchmarks.turns SCRIPT [...]
"""

import runpy
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from engine.commands.main import prepare_libraries

from . import ranks

AHEAD = 3


class Command(NamedTuple):
    """Python's arguments. The program must read its input to the end before it uses the GPU."""

    arguments: Sequence[str]
    num_ranks: int = 1
    folder: Path = ranks.ROOT


def training(options: dict[str, Any], num_ranks: int = 1, old_card: bool = False) -> Command:
    """launch/train.py. As on an `old_card`, it has no Triton, and no cuDNN or flash attention."""
    script = ["--old_card"] * old_card + ["launch/train.py", *ranks.flags(options)]
    return Command(["-m", __spec__.name, *script], num_ranks)


def in_turn(commands: Sequence[Command]) -> Iterator[str | None]:
    """Each one's output, or None if it failed."""

    def start(command: Command) -> tuple[list[Any], IO[str]]:
        output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        streams = {"stdin": subprocess.PIPE, "stdout": output, "cwd": command.folder}
        return ranks.start(command.num_ranks, command.arguments, True, **streams), output

    upcoming = map(start, commands)
    started = deque(islice(upcoming, AHEAD))
    try:
        while started:
            started.extend(islice(upcoming, 1))
            processes, output = started.popleft()
            for process in processes:
                process.stdin.close()
            with output:
                failed = any(ranks.wait(processes))
                output.seek(0)
                yield None if failed else output.read()
    finally:
        for processes, _ in started:
            for process in processes:
                process.kill()


if __name__ == "__main__":
    prepare_libraries()
    import torch._inductor.compile_fx

    import engine.commands.train  # noqa: F401
    from engine.kernels import support

    del sys.argv[0]
    if sys.argv[0] == "--old_card":
        del sys.argv[0]
        support.find_spec = lambda name: None  # type: ignore[assignment, misc]
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.backends.cuda.enable_flash_sdp(False)
    sys.stdin.read()
    runpy.run_path(sys.argv[0], run_name="__main__")
