"""One GPU: stagetune beside transformers + peft, Liger and Unsloth, on the same weights and rows.

Each workload gets a JSON file and a plot. All but the reference run a slice of the model's layers,
with the whole embedding and head, and leave our layout to the planner.
"""

import tempfile
import time
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from engine.planning import catalogue
from engine.planning.memory import ALLOCATOR_SHARE

from . import peer, ranks, results
from .workloads import tokenise, write_checkpoint, write_rows

NUM_STEPS = 4
PEERS = {"unsloth": "unsloth", "liger": "liger_kernel", "transformers": "peft"}


@dataclass
class Workload:
    shape: str = "8b-slice"
    length: int = 2048
    batch_size: int = 16
    peer_settings: tuple[str, ...] = ("none:4", "none:8")
    adapter: dict[str, Any] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)
    tensor_gib: tuple[int | None, ...] = (None,)
    """The limits on allocated memory under which we run."""
    data: Path | None = None


WORKLOADS = {
    "reference": Workload("8b", peer_settings=("full:4", "none:4"), tensor_gib=(36, 9)),
    "512-token-rows": Workload(
        length=512, peer_settings=("none:1",), layout={"micro_batch_tokens": 512}
    ),
    "70b": Workload("70b-slice"),
    "1b": Workload("1b"),
    "rank-128": Workload(adapter={"lora_r": 128}),
    "dropout": Workload(adapter={"lora_dropout": 0.05}),
    "16384-token-examples": Workload(length=16384, batch_size=2, peer_settings=("none:1",)),
}  # fmt: skip


def time_ours(common: dict[str, Any], matmul: str, gib: int | None, folder: Path) -> dict[str, Any]:
    options = common | {"matmul": matmul, "output_dir": folder}
    if gib:
        context = catalogue.context_bytes(catalogue.short_name(torch.cuda.get_device_name()), False)
        options["max_memory"] = int(gib * 2**30 * (1 + ALLOCATOR_SHARE)) + context
    start = time.perf_counter()
    ranks.run(1, ["launch/train.py", *ranks.flags(options)], gpu=True)
    later_steps = sum(line["step_seconds"] for line in ranks.metrics(folder)[1:])
    return {
        "label": f"stagetune, {matmul}{f', within {gib} GiB' if gib else ''}",
        "first_step_seconds": time.perf_counter() - start - later_steps,
        **ranks.outcome(folder),
    }


def compare(name: str, workload: Workload, args: Any, scratch: Path) -> None:
    model = (args.models or scratch) / workload.shape
    if not model.exists():
        write_checkpoint(model, workload.shape, "cuda")
        torch.cuda.empty_cache()
    rows, num_rows = scratch / f"{name}.jsonl", workload.batch_size * NUM_STEPS
    if workload.data:
        tokenise(workload.data, args.tokenizer, rows, num_rows, workload.length)
    else:
        write_rows(rows, num_rows, workload.length, workload.shape)
    common = {
        "model_name_or_path": model,
        "dataset_name": rows,
        "max_length": workload.length,
        "batch_size": workload.batch_size,
        "max_steps": NUM_STEPS,
        "shuffle": False,
    } | workload.adapter | workload.layout  # fmt: skip
    found: list[dict[str, Any]] = []

    def add(*more: dict[str, Any]) -> None:
        found.extend(each | {"note": f"{each['peak_bytes'] / 2**30:.1f} GiB"} for each in more)
        title = f"{name}: {workload.shape}, NF4, on one {torch.cuda.get_device_name()}"
        results.save_rates(args.output / f"single_gpu_{name}", title, found)

    for trainer in args.trainers:
        if trainer not in PEERS:
            for gib in workload.tensor_gib:
                add(time_ours(common, trainer, gib, scratch / f"{name}-{trainer}-{gib}"))
        elif find_spec(PEERS[trainer]):
            settings = workload.peer_settings
            add(
                *peer.time_peer(
                    trainer, model, rows, workload.batch_size, settings, workload.adapter
                )
            )
        else:
            print(f"{trainer} is not installed, and is left out.")
    results.show(found)


def main() -> None:
    trainers = ["exact", *PEERS, "int8", "fp8"]
    parser = results.command_line(__doc__)
    parser.add_argument("--workloads", nargs="*", default=["reference"], choices=list(WORKLOADS))
    parser.add_argument("--data", nargs="*", default=[], type=Path, help="real files, as workloads")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trainers", nargs="+", default=trainers, choices=trainers)
    parser.add_argument("--models", type=Path, help="a folder that keeps the random checkpoints")
    args = parser.parse_args()
    chosen = {name: WORKLOADS[name] for name in args.workloads}
    for file in args.data:
        settings = ("none:4", "none:8", "none:16")
        chosen[file.stem] = Workload(batch_size=32, peer_settings=settings, data=file)
    with tempfile.TemporaryDirectory() as scratch:
        for name, workload in chosen.items():
            compare(name, workload, args, Path(scratch))


if __name__ == "__main__":
    main()
