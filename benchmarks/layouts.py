"""The planner against real ranks: its predictions, and its choice beside layouts picked by hand.

The planner has only timed single layers, so it was fitted to none of these layouts. A shared host's
speed drifts by more than the planner errs, so the list runs many times over in short turns. Three
runs of each round time the layers anew, and a layout's error is that of its plans under the mean of
all those timings. A run's own error, from one timing and one step, is saved beside it.
"""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from engine.commands.job import Job
from engine.config import Options
from engine.data.dataset import stored_rows
from engine.planning.planner import replay
from engine.planning.profiles import Profile, Timings, read_profile
from engine.runtime.measure import mean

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


def one_round(common: dict[str, Any], folder: Path) -> dict[str, dict[str, Any]]:
    """Each layout's options."""
    runs, profile = {}, ""
    for label, layout in LAYOUTS.items():
        runs[label] = common | layout | {"output_dir": str(folder / label)}
        if label.startswith("auto"):
            profile = str(folder / label / "profile.json")
        else:
            runs[label]["profile"] = profile
    ranks.train_each(2, list(runs.values()), gpu=torch.cuda.device_count() > 1, times_anew=True)
    return runs


def profile_of(run: dict[str, Any]) -> Profile:
    return read_profile(Path(run["output_dir"], "profile.json"))


def predicted_seconds(run: dict[str, Any], timings: Timings) -> float:
    """The step of the plan that the run made, under other timings."""
    options, own = Options(**run), profile_of(run)
    job = Job(options, 2, own.model.dtype, stored_rows(options))
    other = replace(own, cards=tuple(replace(card, timings=timings) for card in own.cards))
    return replay(job.plan(own, compares=False).plan, job.workload, other, options.recompute)


def summary(label: str, runs: list[dict[str, Any]], timings: Timings) -> dict[str, Any]:
    outcomes = [ranks.outcome(Path(run["output_dir"])) for run in runs]
    seconds = [each["step_seconds"] for each in outcomes]
    error = sum(predicted_seconds(run, timings) for run in runs) / sum(seconds) - 1
    return {
        "label": label,
        "tokens_per_second": LENGTH * BATCH_SIZE / statistics.mean(seconds),
        "note": f"predicted time {error:+.1%}",
        "step_seconds": seconds,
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
        rounds = [one_round(common, scratch / str(turn)) for turn in range(args.rounds)]
        timed = [run for each in rounds for run in each.values() if "profile" not in run]
        timings = mean([profile_of(run).cards[0].timings for run in timed])
        found = [summary(label, [each[label] for each in rounds], timings) for label in LAYOUTS]
    results.save_rates(args.output / "layouts", "8 layers and a heavy head on 2 ranks", found)
    results.show(found)


if __name__ == "__main__":
    main()
