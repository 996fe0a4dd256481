"""From launch to the first step of the 8B shape in 24 GiB: with empty caches, then full ones.

Also loading alone, beside stock `from_pretrained`, each in a process of its own.
"""

import json
import os
import re
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from engine.commands.job import Job
from engine.config import Options
from engine.model.stages import Decoder, Embedding, Head

from . import peer, ranks, results
from .turns import Command, in_turn
from .workloads import checkpoint_in, write_rows

CACHES = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def launch(model: Path, scratch: Path, label: str) -> dict[str, Any]:
    """The seconds until the plan is printed and the first step has ended; and a save's pause."""
    rows = write_rows(scratch / "rows.jsonl", 16, 2048, "8b")
    options = {"model_name_or_path": model, "dataset_name": rows, "output_dir": scratch / label}
    flags = ranks.flags(options | {"batch_size": 16, "max_steps": 1, "max_memory": "24GiB"})
    caches = {name: str(scratch / name) for name in CACHES} | {"PYTHONUNBUFFERED": "1"}
    found: dict[str, Any] = {"label": label}
    start = time.perf_counter()
    (rank,) = ranks.start(1, ["launch/train.py", *flags], True, caches, stdout=subprocess.PIPE)
    for line in rank.stdout:
        for name, words in (("plan_seconds", b"Projected"), ("first_step_seconds", b"step 1/")):
            if line.startswith(words):
                found[name] = time.perf_counter() - start
        if paused := re.search(rb"paused for ([\d.]+) s", line):
            found["save_pause_seconds"] = float(paused[1])
    rank.wait()
    return found


def load(label: str, model: Path) -> dict[str, Any]:
    """The time, and the rise of the host memory that is no mapped file."""
    process, peak, done = psutil.Process(), 0, threading.Event()

    def private_bytes() -> int:
        return int((memory := process.memory_info()).rss - memory.shared)

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, private_bytes())

    card = torch.zeros(1, device="cuda" if torch.cuda.is_available() else "cpu").device
    input()
    peer.wait_for_turn()
    before, start = private_bytes(), time.perf_counter()
    threading.Thread(target=watch).start()
    if label == "stagetune":
        job = Job(Options(model_name_or_path=str(model)), 1, "bfloat16", None)
        loader = job.loader(card, job.weights)
        layers = (Decoder(loader, index, False) for index in range(job.shape.num_layers))
        _ = [Embedding(loader), *layers, Head(loader)]
    else:
        peer.load_base(str(model), {"": 0})
    torch.get_device_module(card).synchronize()
    done.set()
    return {"label": label, "seconds": time.perf_counter() - start, "host_bytes": peak - before}


def main() -> None:
    parser = results.command_line(__doc__)
    parser.add_argument("--models", type=Path, help="a folder that keeps the random checkpoints")
    parser.add_argument("--load", nargs=2, help="time one loader on one folder, and nothing else")
    args = parser.parse_args()
    if args.load:
        print(json.dumps(load(args.load[0], Path(args.load[1]))))
        return
    with tempfile.TemporaryDirectory() as scratch:
        model = checkpoint_in(args.models or Path(scratch), "8b")
        os.sync()
        found = []
        for label in ("cold", "warm"):
            found.append(launch(model, Path(scratch), label))
            print(found[-1])
        loaders = ("stagetune", "from_pretrained")
        commands = [Command(["-m", __spec__.name, "--load", x, str(model)]) for x in loaders]
        found += [json.loads(out.splitlines()[-1]) for _, out in in_turn(commands) if out]
    results.save(args.output / "start_up.json", found)
    print(*found[2:], sep="\n")


if __name__ == "__main__":
    main()
