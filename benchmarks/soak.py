"""Kills a run again and again with SIGKILL, and compares what it ends with to an unbroken run.

A life ends at a random moment after its first step, or as soon as a save has begun; one rank is
killed, or all. The run is soaked twice: on one layout, and on a new layout for each life.
"""

import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from . import forks, ranks, results
from .workloads import write_checkpoint, write_rows

STEPS_PER_KILL = 4
LAYOUTS: list[tuple[int, dict[str, Any]]] = [
    (2, {"partition": "3,1", "schedule": "1f1b"}),
    (1, {"micro_batch_tokens": 4096, "recompute": "full"}),
    (2, {"num_stages": 1}),
    (2, {"partition": "1,1,2,0", "schedule": "v", "offload": "full"}),
    (3, {"partition": "2,1,1", "schedule": "gpipe"}),
    (4, {"partition": "2,2"}),
]


def soak(
    options: dict[str, Any], layouts: Sequence[Any], num_kills: int, folder: Path
) -> dict[str, int]:
    """Runs to the end, and counts the kills."""
    draw, log = random.Random(num_kills), folder.with_suffix(".log")
    counts = {"kills": 0, "in_a_save": 0}
    while True:
        num_ranks, layout = draw.choice(layouts)
        log.write_text("")
        flags = ranks.flags(options | layout | {"output_dir": folder})
        started = forks.start(num_ranks, "train", [flags], log)
        if counts["kills"] < num_kills:
            while " tokens/s  " not in log.read_text() and started[0].poll() is None:
                time.sleep(0.005)
            deadline, at_save = time.monotonic() + draw.uniform(0, 0.2), draw.random() < 0.5
            while time.monotonic() < deadline:
                if at_save and any(folder.glob(".*.partial")):
                    break
            for rank in started if draw.random() < 0.5 else [draw.choice(started)]:
                rank.kill()
            counts["in_a_save"] += any(folder.glob(".*.partial"))
            counts["kills"] += 1
        codes = ranks.wait(started)
        if (folder / "adapter_model.safetensors").exists():
            return counts
        if -9 not in codes:
            raise RuntimeError(log.read_text())


def compare(num_kills: int, scratch: Path) -> list[dict[str, Any]]:
    options = {
        "model_name_or_path": write_checkpoint(scratch / "model", "tiny", "cpu"),
        "dataset_name": write_rows(scratch / "rows.jsonl", 23, 48, "tiny"),
        "batch_size": 4,
        "micro_batch_tokens": 48,
        "max_steps": STEPS_PER_KILL * num_kills + 8,
        "lora_dropout": 0.1,
        "val_set_size": 2,
        "eval_steps": 3,
        "save_steps": 1,
    }
    soak(options, LAYOUTS[:1], 0, unbroken := scratch / "unbroken")
    expected, found = load_file(unbroken / "adapter_model.safetensors"), []
    for label, layouts in (("one layout", LAYOUTS[:1]), ("changing layouts", LAYOUTS)):
        counts = soak(options, layouts, num_kills, folder := scratch / label)
        tensors = load_file(folder / "adapter_model.safetensors")
        errors = ((tensors[n] - expected[n]).norm() / expected[n].norm() for n in expected)
        ours, theirs = (
            [(x["step"], "loss" in x) for x in ranks.metrics(f)] for f in (folder, unbroken)
        )
        found.append(
            {"label": label, **counts, "error": max(errors).item(), "same_lines": ours == theirs}
        )
    return found


def main() -> None:
    parser = results.command_line(__doc__)
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        found = compare(args.kills, Path(scratch))
    results.save(args.output / "soak.json", found)
    print(*found, sep="\n")


if __name__ == "__main__":
    main()
