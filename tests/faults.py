"""Faults that a rank gives itself. As a module: python -m tests.faults FAULT COMMAND [...]"""

import errno
import os
import sys
import time

from engine.commands.main import prepare_libraries, run_rank


def is_rank(rank):
    return os.environ["RANK"] == str(rank)


def wrap(owner, name, before):
    """`before` gets the count of the call, from 1, and its arguments."""
    original, calls = getattr(owner, name), []

    def wrapped(*arguments, **keywords):
        calls.append(None)
        before(len(calls), *arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, wrapped)


def in_step(step, action, rank=1):
    from engine.runtime.executor import Executor

    wrap(Executor, "run", lambda count, *_: count == step and is_rank(rank) and action())


def slow_third_step():
    in_step(3, lambda: print("in step 3", flush=True) or time.sleep(3600))


def crash_in_third_step():
    in_step(3, lambda: 1 / 0)


def link_stalls_in_third_step():
    from engine.runtime.transfers import Transfers

    in_step(3, lambda: setattr(Transfers, "send", lambda *_: None), rank=0)


def damaged_link():
    import torch.distributed as dist

    wrap(dist, "send", lambda _, tensor, *__: is_rank(2) and tensor[7:9].zero_())


def stalled_link():
    import torch.distributed as dist

    wrap(dist, "send", lambda *_: is_rank(1) and time.sleep(3600))


def stalled_peer_copies():
    if not os.environ.get("NCCL_P2P_DISABLE"):
        stalled_link()


def slow_everywhere():
    """Each of these takes longer than a stall_seconds of 1."""
    from engine.commands import job
    from engine.model.loading import Loader
    from engine.storage import run_folder

    def compile_slowly():
        """Like a compiler, it is in other code at every moment."""
        for number in range(50):
            exec(f"time.sleep(0.05); place = {number}")

    wrap(job, "prepare", lambda *_: is_rank(1) and time.sleep(2.5))
    wrap(Loader, "norm", lambda count, *_: is_rank(1) and time.sleep(2.5))
    wrap(run_folder, "write_checkpoint", lambda count, *_: count == 1 and time.sleep(2.5))
    in_step(2, compile_slowly)


def disk_fills(first, last):
    """From one write of a checkpoint's weights to another, nothing can be written."""
    from engine.storage import checkpoints, metrics_file
    from engine.storage.files import writing

    is_full = []

    def write(count, file, *_):
        is_full[:] = [True] * (first <= count <= last)
        if is_full:
            file.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def flush(count, metrics):
        if is_full and count % 2:
            with writing(metrics._path):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    wrap(checkpoints, "save_arrays", write)
    wrap(metrics_file.MetricsFile, "_flush", flush)


def bad_gradients_from(step):
    from engine.runtime.optimizer import Updater

    def spoil(count, updater, *_):
        if count >= step and is_rank(0):
            updater._parameters[0].grad[0, 0] = float("nan")

    wrap(Updater, "reduce", spoil)


def crash_after_a_skipped_step():
    bad_gradients_from(3)
    in_step(4, lambda: 1 / 0)


def hopeful_planner():
    """It believes that activations take half of what they do."""
    from engine.planning.memory import Footprint

    working = Footprint.working
    Footprint.working = lambda *arguments: working(*arguments) // 2


if __name__ == "__main__":
    prepare_libraries()
    globals()[sys.argv[1]]()
    run_rank(sys.argv[2], sys.argv[3:])
