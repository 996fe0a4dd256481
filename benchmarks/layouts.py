"""The planner against real ranks: its predictions, and its choice beside layouts picked by hand.

The planner has only timed single layers, so it was fitted to none of these layouts. A shared host's
speed drifts by more than the planner errs, and its other tenants only ever add time. So the list
runs many times over, in a new order each round, and a time is the lower quartile: of a layout's
steps, and of its plans under every timing made. Each run's own error is saved beside them.
"""

import random
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engine.commands.job import Job
from engine.config import Options
from engine.data.dataset import stored_rows
from engine.planning.planner import replay
from engine.planning.profiles import Profile, Timings, read_profile

from . import ranks, results
from .workloads import write_config, write_rows

LENGTH, BATCH_SIZE = 128, 16
SHORT, LONG = {"micro_batch_tokens": LENGTH}, {"micro_batch_tokens": 4 * LENGTH}
LAYOUTS: dict[str, dict[str, Any]] = {
    "auto partition": {"schedule": "1f1b"},
    "uniform": {"partition": "uniform", "schedule": "1f1b"},
    "1f1b 5,3": {"partition": "5,3", "schedule": "1f1b"} | SHORT,
    "1f1b 6,2": {"partition": "6,2", "schedule": "1f1b"} | SHORT,
    "1f1b 5,3, long rows": {"partition": "5,3"} | LONG,
    "auto pipeline": {"num_stages": 2},
    "1f1b 8,0, recomputed": {"partition": "8,0", "recompute": "full"},
    "gpipe 5,3": {"partition": "5,3", "schedule": "gpipe"} | SHORT,
    "interleaved 3,3,2,0": {"partition": "3,3,2,0", "schedule": "interleaved"},
    "v 3,3,2,0": {"partition": "3,3,2,0", "schedule": "v"},
    "auto": {},
    "replicas, long rows": {"num_stages": 1} | LONG,
    "replicas, short rows": {"num_stages": 1} | SHORT,
    "v 2,3,3,0": {"partition": "2,3,3,0", "schedule": "v"},
    "naive 4,4": {"partition": "4,4", "schedule": "naive"},
}
"""Those that start with auto time the layers. The others plan from the last such profile."""


def run_rounds(common: dict[str, Any], count: int, folder: Path) -> dict[str, list[Any]]:
    """The options of each layout's runs. Each run has ranks of its own, as a user's has."""
    runs: dict[str, list[Any]] = {label: [] for label in LAYOUTS}
    order, draw, profile = list(LAYOUTS), random.Random(0), ""
    for turn in range(count):
        for label in order:
            run = common | LAYOUTS[label] | {"output_dir": str(folder / str(turn) / label)}
            if label.startswith("auto"):
                profile = str(Path(run["output_dir"], "profile.json"))
            else:
                run["profile"] = profile
            ranks.train_each(2, [run], gpu=torch.cuda.device_count() > 1, times_anew=True)
            runs[label].append(run)
        draw.shuffle(order)
    return runs


def profile_of(run: dict[str, Any]) -> Profile:
    return read_profile(Path(run["output_dir"], "profile.json"))


def predictions(run: dict[str, Any], timings: list[Timings]) -> Iterator[float]:
    """The step of the plan that the run made, under each of the timings."""
    options, own = Options(**run), profile_of(run)
    job = Job(options, 2, own.model.dtype, stored_rows(options))
    plan = job.plan(own, compares=False).plan
    for each in timings:
        other = replace(own, cards=tuple(replace(card, timings=each) for card in own.cards))
        yield replay(plan, job.workload, other, options.recompute)


def summary(label: str, runs: list[dict[str, Any]], timings: list[Timings]) -> dict[str, Any]:
    outcomes = [ranks.outcome(Path(run["output_dir"])) for run in runs]
    measured = [each["step_seconds"] for each in outcomes]
    predicted = [list(predictions(run, timings)) for run in runs]
    seconds = np.quantile(measured, 0.25)
    return {
        "label": label,
        "tokens_per_second": LENGTH * BATCH_SIZE / seconds,
        "note": f"predicted time {np.quantile(predicted, 0.25) / seconds - 1:+.1%}",
        "step_seconds": measured,
        "predicted_seconds": predicted,
        "own_errors": [e["plan"]["step_seconds"] / e["step_seconds"] - 1 for e in outcomes],
        "plans": [each["plan"] for each in outcomes],
    }


def main() -> None:
    parser = results.command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        common = {
            "model_name_or_path": str(write_config(scratch / "model", "heavy-head")),
            "dataset_name": str(write_rows(scratch / "rows", BATCH_SIZE, LENGTH, "heavy-head")),
            "random_weights": True,
            "batch_size": BATCH_SIZE,
            "max_steps": 2,
        }
        runs = run_rounds(common, args.rounds, scratch)
        timed = (run for each in runs.values() for run in each if "profile" not in run)
        timings = [profile_of(run).cards[0].timings for run in timed]
        found = [summary(label, each, timings) for label, each in runs.items()]
    results.save_rates(args.output / "layouts", "8 layers and a heavy head on 2 ranks", found)
    results.show(found)


if __name__ == "__main__":
    main()
