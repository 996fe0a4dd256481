"""Partitioners and schedules compared in the simulator, on the catalogue's cards. Needs no GPU.

Every micro-batch is one example of 2,048 tokens, and every layer is recomputed. A layout's score is
its rate over the sum of the rates that its cards would have alone, given memory enough.
"""

import json
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from engine.commands.job import Job
from engine.config import Options
from engine.planning import catalogue
from engine.planning.offload import Allowance, Level
from engine.planning.partitioners import BUILT_IN
from engine.planning.planner import make_plan
from engine.planning.request import Request
from engine.planning.schedules import CHUNKS_PER_STAGE
from engine.planning.workload import ModelShape, Workload

from . import results
from .workloads import write_config

LENGTH, NUM_MICRO_BATCHES = 2048, 32
CARDS = {
    "8b": {"equal": ("rtx3090",), "unequal": ("rtx4090", "rtx3060")},
    "70b": {"equal": ("rtxa6000",), "unequal": ("l40s", "rtx3090")},
    "wide-vocabulary": {"equal": ("rtx3090",), "unequal": ("rtx4090", "rtx3060")},
}
"""Unequal cards alternate along the pipeline."""
PARTITIONERS = ("uniform", "bytes", "time", "minmax", "search")
DEEP = (("1f1b", "uniform"), ("1f1b", "minmax"), ("interleaved", "minmax"), ("v", "minmax"))


@cache
def model(shape: str) -> ModelShape:
    with tempfile.TemporaryDirectory() as scratch:
        options = Options(model_name_or_path=str(write_config(Path(scratch), shape)))
        return Job(options, 1, "bfloat16", None).shape


def score(shape: str, names: list[str], schedule: str, partitioner: str, rows: int) -> float | None:
    """None if the layout does not fit."""
    workload = Workload.of_full_rows(model(shape), rows, LENGTH)

    def plan(cards: list[str], memory: int | None) -> Any:
        count = len(cards)
        fixed = tuple(range(count)), LENGTH, "full", "none", Allowance(Level.NONE)
        request = Request(count, schedule, BUILT_IN[partitioner], *fixed)
        profile = catalogue.estimate(cards, workload).with_memory([memory] * count)
        return make_plan(workload, profile, request)

    found, alone = plan(names, None), {n: plan([n], 2**50).tokens_per_second for n in set(names)}
    return found.tokens_per_second / sum(map(alone.__getitem__, names)) if found.fits else None


def compare(
    file: Path, counts: list[int], series: list[Any], scorer: Callable[[str, list[str], Any], Any]
) -> dict[str, Any]:
    """A panel for each shape and kind of machine, with a group of bars for each count of cards."""
    figure, found = Figure(figsize=(12, 6), layout="constrained"), {}
    panels = figure.subplots(2, len(CARDS), sharey=True)
    for column, (shape, machines) in enumerate(CARDS.items()):
        for axes, kinds in zip(panels[:, column], machines.values(), strict=True):
            title, width = f"{shape} on {' + '.join(kinds)}", 0.85 / len(series)
            for index, entry in enumerate(series):
                label = entry if isinstance(entry, str) else ", ".join(entry)
                scores = [scorer(shape, list(kinds * count)[:count], entry) for count in counts]
                found[f"{title}: {label}"] = dict(zip(counts, scores, strict=True))
                places = [n + (index - (len(series) - 1) / 2) * width for n in range(len(counts))]
                bars = axes.bar(places, [each or 0 for each in scores], width, label=label)
                marks = [f"{100 * each:.0f}" if each else "x" for each in scores]
                axes.bar_label(bars, marks, fontsize=8 if len(counts) < 4 else 6)
            axes.set(title=title, xticks=range(len(counts)), xticklabels=counts, ylim=(0, 1.05))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(series))
    figure.supxlabel("cards (x: does not fit)")
    figure.supylabel("share of the cards' summed rate, simulated")
    figure.savefig(file, dpi=90)
    return found


def main() -> None:
    folder = results.command_line(__doc__).parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    found = {
        "partitioners": compare(
            folder / "partitioners.png",
            [2, 4, 8],
            list(PARTITIONERS),
            lambda shape, names, each: score(shape, names, "1f1b", each, NUM_MICRO_BATCHES),
        ),
        "schedules": compare(
            folder / "schedules.png",
            [2, 4, 8],
            list(CHUNKS_PER_STAGE),
            lambda shape, names, each: score(shape, names, each, "search", NUM_MICRO_BATCHES),
        ),
        "depth": compare(
            folder / "depth.png",
            [4, 8, 16, 32, 64],
            list(DEEP),
            lambda shape, names, each: score(shape, names, each[0], each[1], 4 * len(names)),
        ),
    }
    (folder / "study.json").write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
