"""How long planning takes after imports: 80 layers on 8 cards, baseline and advice included."""

import tempfile
import time
from itertools import product
from pathlib import Path

from engine.commands.job import Job
from engine.config import Options
from engine.planning import catalogue

from . import results
from .workloads import write_config

CARDS = ("8xrtx3090", "8xh100", "8xrtx3060", "8xrtx2060", "4xrtx4090,4xrtx3060")
BATCH_SIZES = (32, 128, 512)


def main() -> None:
    args, found = results.command_line(__doc__).parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        model = str(write_config(Path(scratch), "70b"))
        for gpus, batch_size in product(CARDS, BATCH_SIZES):
            job = Job(Options(model_name_or_path=model, batch_size=batch_size), 8, "float16", None)
            start = time.perf_counter()
            report = job.plan(catalogue.estimate(catalogue.card_names(gpus), job.workload))
            seconds = time.perf_counter() - start
            found.append({"gpus": gpus, "seconds": seconds, "plan": report.to_json()})
            print(f"{gpus:<22} batch_size {batch_size:<4} {seconds:.2f} s")
    results.save(args.output / "planning.json", found)


if __name__ == "__main__":
    main()
