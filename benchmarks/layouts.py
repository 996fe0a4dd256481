"""The planner against real ranks: its predictions, and its choice beside layouts picked by hand.

The planner has only timed single layers, so it was fitted to none of these layouts. It times them
anew before each run, and the whole list runs several times over, so that a slow spell of
the machine does not fall on one layout.
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

from . import ranks, results
from .workloads import write_config, write_rows

LENGTH, BATCH_SIZE = 256, 16
LAYOUTS: dict[str, dict[str, Any]] = {
    "uniform": {"partition": "uniform", "schedule": "1f1b"},
    "auto partition": {"schedule": "1f1b"},
    "auto pipeline": {"num_stages": 2},
    "auto": {},
    "1f1b 5,3": {"partition": "5,3", "schedule": "1f1b", "micro_batch_tokens": LENGTH},
    "1f1b 6,2": {"partition": "6,2", "schedule": "1f1b", "micro_batch_tokens": LENGTH},
    "1f1b 5,3, long rows": {"partition": "5,3", "micro_batch_tokens": 2 * LENGTH},
    "1f1b 8,0, recomputed": {"partition": "8,0", "recompute": "full"},
    "gpipe 5,3": {"partition": "5,3", "schedule": "gpipe", "micro_batch_tokens": LENGTH},
    "interleaved 3,3,2,0": {"partition": "3,3,2,0", "schedule": "interleaved"},
    "v 3,3,2,0": {"partition": "3,3,2,0", "schedule": "v"},
    "v 2,3,3,0": {"partition": "2,3,3,0", "schedule": "v"},
    "naive 4,4": {"partition": "4,4", "schedule": "naive"},
    "replicas, short rows": {"num_stages": 1, "micro_batch_tokens": LENGTH},
    "replicas, long rows": {"num_stages": 1, "micro_batch_tokens": 4 * LENGTH},
}


def main() -> None:
    parser = results.command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        common = {
            "model_name_or_path": write_config(Path(scratch, "model"), "heavy-head"),
            "dataset_name": write_rows(Path(scratch, "rows"), BATCH_SIZE, LENGTH, "heavy-head"),
            "random_weights": True,
            "batch_size": BATCH_SIZE,
            "max_steps": 3,
        }
        outcomes: dict[str, list[dict[str, Any]]] = {label: [] for label in LAYOUTS}
        for turn in range(args.rounds):
            folders = {label: Path(scratch, str(turn), label) for label in LAYOUTS}
            runs = [common | LAYOUTS[label] | {"output_dir": folders[label]} for label in LAYOUTS]
            ranks.train_each(2, runs, gpu=torch.cuda.device_count() > 1, times_anew=True)
            for label, folder in folders.items():
                outcomes[label].append(ranks.outcome(folder))
    found = []
    for label, each in outcomes.items():
        rates = [outcome["tokens_per_second"] for outcome in each]
        errors = [one["plan"]["step_seconds"] / one["step_seconds"] - 1 for one in each]
        found.append(
            {
                "label": label,
                "tokens_per_second": statistics.median(rates),
                "note": f"predicted time {statistics.median(errors):+.1%}",
                "rates": rates,
                "errors": errors,
                "plan": each[-1]["plan"],
            }
        )
    results.save_rates(args.output / "layouts", "8 layers and a heavy head on 2 ranks", found)
    results.show(found)


if __name__ == "__main__":
    main()
