"""How long planning takes after imports: 80 layers on 8 cards, baseline and advice included.

Each case has a process of its own, so that it finds no schedule cached by another.
"""

import gc
import multiprocessing
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

from engine.commands.job import Job
from engine.config import Options
from engine.planning import catalogue

from . import results
from .workloads import write_config

CARDS = ("8xrtx3090", "8xh100", "8xrtx3060", "8xrtx2060", "4xrtx4090,4xrtx3060")
BATCH_SIZES = (32, 128, 512)


def timed(model: str, gpus: str, batch_size: int) -> dict[str, Any]:
    job = Job(Options(model_name_or_path=model, batch_size=batch_size), 8, "float16", None)
    gc.freeze()  # as the commands do after their imports
    start = time.perf_counter()
    report = job.plan(catalogue.estimate(catalogue.card_names(gpus), job.workload))
    seconds = time.perf_counter() - start
    print(f"{gpus:<22} batch_size {batch_size:<4} {seconds:.2f} s", flush=True)
    return {"gpus": gpus, "seconds": seconds, "plan": report.to_json()}


def main() -> None:
    args = results.command_line(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cases = product([str(write_config(Path(scratch), "70b"))], CARDS, BATCH_SIZES)
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            found = pool.starmap(timed, cases, chunksize=1)
    results.save(args.output / "planning.json", found)


if __name__ == "__main__":
    main()
