"""The planner against real ranks: its predictions, and its choice beside layouts picked by hand.

The planner has only timed single layers, so it was fitted to none of these layouts. A shared host's
speed drifts by more than the planner errs. So the layouts take their steps in turn, the layers are
timed again and again between those, and medians are compared. This takes 20 GiB of memory.
"""

import os
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from engine.commands.job import Job
from engine.config import Options
from engine.data.dataset import stored_rows
from engine.planning.planner import replay
from engine.planning.profiles import Profile, Timings, read_profile

from . import forks, ranks, results, side_by_side
from .workloads import write_config, write_rows

LENGTH, BATCH_SIZE = 128, 16
STEPS_BETWEEN_TIMINGS = 5
SHORT, LONG = {"micro_batch_tokens": LENGTH}, {"micro_batch_tokens": 4 * LENGTH}
LAYOUTS: dict[str, dict[str, Any]] = {
    "auto partition": {"schedule": "1f1b"},
    "uniform": {"partition": "uniform", "schedule": "1f1b"},
    "1f1b 5,3": {"partition": "5,3", "schedule": "1f1b"} | SHORT,
    "1f1b 5,3, long rows": {"partition": "5,3"} | LONG,
    "auto pipeline": {"num_stages": 2},
    "1f1b 8,0, recomputed": {"partition": "8,0", "recompute": "full"},
    "gpipe 5,3": {"partition": "5,3", "schedule": "gpipe"} | SHORT,
    "interleaved 3,3,2,0": {"partition": "3,3,2,0", "schedule": "interleaved"},
    "v 3,3,2,0": {"partition": "3,3,2,0", "schedule": "v"},
    "auto": {},
    "replicas, long rows": {"num_stages": 1} | LONG,
    "replicas, short rows": {"num_stages": 1} | SHORT,
    "naive 4,4": {"partition": "4,4", "schedule": "naive"},
}


def time_layers(common: dict[str, Any], file: Path) -> Profile:
    """As a run's ranks do at its launch."""
    line = ranks.flags(common | {"output_dir": file.with_suffix("")})
    ranks.check(ranks.wait(forks.start(2, "train", [line], prepare=partial(_only_time, file))))
    return read_profile(file)


def _only_time(file: Path) -> None:
    from engine.commands import layout
    from engine.runtime import measure

    def measure_and_leave(world: Any, *arguments: Any) -> None:
        profile = measure.measure(world, *arguments)
        if world.rank == 0:
            file.write_text(profile.to_json())
        world.barrier()
        os._exit(0)

    measure.cache_folder = lambda: Path(os.devnull)
    layout.measure = measure_and_leave  # type: ignore[assignment]


def launch_all(common: dict[str, Any], num_steps: int, folder: Path) -> tuple[Any, list[Timings]]:
    """Each layout's options, and the timings made between the steps. All plan from one before."""
    folder.mkdir()
    time_layers(common, profile := folder / "profile.json")
    runs = {
        label: common | layout | {"profile": str(profile), "output_dir": str(folder / label)}
        for label, layout in LAYOUTS.items()
    }
    timings = [
        time_layers(common, folder / f"{index}.json").cards[0].timings
        for index, _ in enumerate(side_by_side.train(2, list(runs.values()), num_steps))
        if index % STEPS_BETWEEN_TIMINGS == 0
    ]
    return runs, timings


def predictions(run: dict[str, Any], timings: list[Timings]) -> Iterator[float]:
    """The step of the plan that the run made, under each of the timings."""
    options, own = Options(**run), read_profile(Path(run["output_dir"], "profile.json"))
    job = Job(options, 2, own.model.dtype, stored_rows(options))
    plan = job.plan(own, compares=False).plan
    for each in timings:
        other = replace(own, cards=tuple(replace(card, timings=each) for card in own.cards))
        yield replay(plan, job.workload, other, options.recompute)


def summary(label: str, runs: list[dict[str, Any]], timings: list[Timings]) -> dict[str, Any]:
    folders = [Path(run["output_dir"]) for run in runs]
    measured = [line["step_seconds"] for each in folders for line in ranks.metrics(each)[1:]]
    predicted = [seconds for run in runs for seconds in predictions(run, timings)]
    seconds = statistics.median(measured)
    return {
        "label": label,
        "tokens_per_second": LENGTH * BATCH_SIZE / seconds,
        "note": f"predicted time {statistics.median(predicted) / seconds - 1:+.1%}",
        "step_seconds": measured,
        "predicted_seconds": predicted,
        "plans": [ranks.outcome(each)["plan"] for each in folders],
    }


def main() -> None:
    parser = results.command_line(__doc__)
    parser.add_argument("--launches", type=int, default=1)
    parser.add_argument("--steps", type=int, default=11)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        common = {
            "model_name_or_path": str(write_config(scratch / "model", "heavy-head")),
            "dataset_name": str(write_rows(scratch / "rows", BATCH_SIZE, LENGTH, "heavy-head")),
            "random_weights": True,
            "batch_size": BATCH_SIZE,
        }
        launches = [launch_all(common, args.steps, scratch / str(n)) for n in range(args.launches)]
        timings = [each for _, made in launches for each in made]
        found = [summary(name, [runs[name] for runs, _ in launches], timings) for name in LAYOUTS]
    results.save_rates(args.output / "layouts", "8 layers and a heavy head on 2 ranks", found)
    results.show(found)


if __name__ == "__main__":
    main()
