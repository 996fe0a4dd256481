"""CPU ranks that start in an instant, forked from a process that has done the imports."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest.mock import patch

from engine.commands.main import free_port, prepare_libraries, run_rank

PRELOADED = [__name__]
"""The modules that the server imports."""
_CONTEXT = multiprocessing.get_context("forkserver")
_SERVER = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parents[1]), "FORKS": "1"}


class Rank:
    """Like a `Popen`."""

    def __init__(self, *arguments: object) -> None:
        self._process = _CONTEXT.Process(target=_run, args=arguments)
        paths = [_SERVER["PYTHONPATH"], *filter(None, [os.environ.get("PYTHONPATH")])]
        with patch.dict(os.environ, _SERVER | {"PYTHONPATH": os.pathsep.join(paths)}):
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int | None:
        self._process.join(timeout)
        return self.poll()


def start(
    num_ranks: int,
    command: str,
    runs: Sequence[Sequence[str]],
    log: Path | None = None,
    prepare: Callable[[], None] | None = None,
) -> list[Rank]:
    """Each runs `prepare`, then the command once for each command line. All write to `log`."""
    _CONTEXT.set_forkserver_preload(PRELOADED)
    env = os.environ | {"WORLD_SIZE": str(num_ranks), "MASTER_PORT": str(free_port())}
    env["CUDA_VISIBLE_DEVICES"] = ""
    return [
        Rank(env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, command, runs, log, prepare)
        for rank in range(num_ranks)
    ]


def _run(
    env: dict[str, str],
    command: str,
    runs: Sequence[Sequence[str]],
    log: Path | None,
    prepare: Callable[[], None] | None,
) -> None:
    os.environ.clear()
    os.environ.update(env)
    if log:
        sys.stdout = sys.stderr = log.open("a", buffering=1)
        for stream in (1, 2):
            os.dup2(sys.stdout.fileno(), stream)
    if prepare:
        prepare()
    run_rank(command, *runs)


if os.environ.pop("FORKS", None):  # this is the server
    prepare_libraries()
    import transformers.models.llama.modeling_llama  # noqa: F401

    import engine.commands.train  # noqa: F401
