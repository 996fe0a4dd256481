"""The entry points. They import little, so that help and misspelt options are answered at once."""

import base64
import gc
import json
import os
import random
import shutil
import socket
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NoReturn

from ..config import (
    EvaluateOptions,
    GenerateOptions,
    LaunchOptions,
    MergeOptions,
    PlanOptions,
    PreviewOptions,
    cache_folder,
)
from ..errors import UserError, first_line
from ..runtime.sentinel import Sentinel
from .arguments import parse, script_of

USAGE = """usage: stagetune COMMAND [options]

  train     fine-tune a model over several GPUs; with no options, run the demo
  plan      show the layout, memory and speed for some cards, with no GPU
  preview   show which tokens of a data set are supervised, with no weights
  evaluate  give the loss on a data set, the accuracy on MMLU, or an lm-eval score
  generate  answer a prompt, a file of prompts, or a chat
  merge     make one stock model of a base and an adapter
  export    write an adapter as plain LoRA
  doctor    check the links between the cards, and report cards, versions and disks
  clear     remove the cached timings and tokenised data

stagetune COMMAND --help lists the options."""
RANKED: dict[str, type[LaunchOptions]] = {
    "train": LaunchOptions,
    "evaluate": EvaluateOptions,
    "generate": GenerateOptions,
    "doctor": LaunchOptions,
}
"""The commands that run a rank on each card, and their options."""
_OUT_OF_MEMORY = (
    "{}\nIf no other program has taken the memory, the plan was too hopeful: try --recompute full, "
    "--cuda_graphs none or a smaller --micro_batch_tokens."
)


def main() -> None:
    """The `stagetune` command."""
    command, *arguments = sys.argv[1:] or ["--help"]
    try:
        if command in ("-h", "--help"):
            print(USAGE)
        elif command in RANKED and "RANK" in os.environ:
            run_rank(command, arguments)
        elif command in RANKED:
            _launch(command, arguments)
        elif command == "plan":
            options = PlanOptions(**parse(PlanOptions, arguments, "stagetune plan"))
            _imported(".plan").run(options)
        elif command == "preview":
            chosen = PreviewOptions(**parse(PreviewOptions, arguments, "stagetune preview"))
            _imported(".preview").run(chosen)
        elif command in ("merge", "export"):
            flags = ["--adapter"] * bool(arguments and arguments[0][:1] != "-") + arguments
            wanted = MergeOptions(**parse(MergeOptions, flags, f"stagetune {command} RUN_DIR"))
            getattr(_imported(".merge"), command)(wanted)
        elif command == "clear":
            _clear(arguments)
        else:
            raise UserError(f"There is no command {command}.\n{USAGE}")
    except UserError as error:
        _report(error)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`
        os._exit(141)


def run_rank(command: str, *runs: Sequence[str]) -> NoReturn:
    """One rank of a command, under any launcher or none. It runs once for each command line."""
    if {"-h", "--help"} & set(runs[0]):
        if os.environ.get("RANK", "0") == "0":
            parse(RANKED[command], ["--help"], script_of(command))
        sys.exit()
    sentinel, world, status = Sentinel(), None, 0
    try:
        try:
            world = _imported("..runtime.world").World(sentinel)
            for arguments in runs:
                _imported(f".{command}").run(arguments, world)
        except UserError as error:  # raised on every rank alike, once they have met
            if world is None or world.rank == 0:
                _report(error)
            status = error.exit_status
        sys.stdout.flush()
        if world:
            world.barrier()  # the launcher stops all ranks when the first one exits
    except BaseException as error:
        if type(error).__name__ == "OutOfMemoryError":  # torch may not have been imported yet
            sentinel.fail(_OUT_OF_MEMORY.format(first_line(error)))
        sentinel.fail(traceback.format_exc())
    os._exit(status)  # tearing down a process group can wait for ever on a rank that is gone


def free_port() -> int:
    """One below those that Linux hands out, or any socket could take it during the imports."""
    for port in random.SystemRandom().sample(range(20_000, 32_768), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise UserError("No port on 127.0.0.1 is free for the ranks to meet at.")


def _launch(command: str, arguments: Sequence[str]) -> None:
    """Becomes the one rank; or DeepSpeed's launcher, on the first cards and a free port."""
    kind = RANKED[command]
    wanted = kind(**parse(kind, arguments, f"stagetune {command}")).num_gpus
    visible = _imported("torch").cuda.device_count()
    count = wanted or visible or 1
    if visible and count > visible:
        raise UserError(f"num_gpus is {count}, but {visible} GPUs are visible.")
    if count == 1:
        run_rank(command, arguments)
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[:visible]
    cards = named[:count] if visible and named[0] else list(range(count))
    port = free_port()
    world = base64.urlsafe_b64encode(json.dumps({"localhost": cards}).encode()).decode()
    launcher = ["-m", "deepspeed.launcher.launch", f"--world_info={world}", f"--master_port={port}"]
    ranks = ["--log_level=error", "--no_local_rank", "--module", "engine", command, *arguments]
    # `-m` would put the working directory first, where a user's engine.py would hide this package.
    os.environ |= {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    os.execv(sys.executable, [sys.executable, *launcher, *ranks])


def _clear(arguments: Sequence[str]) -> None:
    folder = cache_folder()
    if arguments:
        print(f"usage: stagetune clear\n\nRemoves {folder}, and takes no options.")
        sys.exit(0 if arguments[0] in ("-h", "--help") else UserError.exit_status)
    try:
        if folder.exists():
            shutil.rmtree(folder)
    except OSError as error:
        raise UserError(f"Cannot remove {folder}: {first_line(error)}") from None
    print(f"Removed {folder}")


@cache
def _imported(name: str) -> Any:
    """A module that needs torch. Its objects last, so garbage collection would only slow it."""
    gc.disable()
    try:
        prepare_libraries()
        return import_module(name, __package__)
    finally:
        gc.freeze()
        gc.enable()


def prepare_libraries() -> None:
    # Rows differ in length, and fixed segments would fragment.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # Otherwise every rank warns that each pair of ranks gets a communicator, as is intended.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    import torch

    # Left to guess, DeepSpeed says what it chose on standard output.
    os.environ["DS_ACCELERATOR"] = "cuda" if torch.cuda.is_available() else "cpu"


def _report(error: UserError | str) -> None:
    print(f"error: {error}", file=sys.stderr, flush=True)
