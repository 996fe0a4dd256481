"""One GPU: stagetune beside its peers, on the same weights and rows.

FSDP and the stock DeepSpeed pipeline run as one rank, which shows what a card does under them
before it waits for any other. Each workload gets a JSON file and a plot. Most run a slice of the
model's layers, with the whole embedding and head, and leave our layout to the planner.
"""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engine.planning import catalogue
from engine.planning.memory import ALLOCATOR_SHARE

from . import peer, ranks, results
from .turns import Command, add_sharing_option, in_turn, training
from .workloads import checkpoint_in, stored_as, tokenise, write_config, write_rows

PEERS = {"unsloth": "unsloth", "liger": "liger_kernel", "transformers": "peft"}
PEERS |= dict.fromkeys(peer.ON_RANKS, "liger_kernel")


@dataclass
class Workload:
    shape: str = "8b-slice"
    length: int = 2048
    batch_size: int = 16
    num_steps: int = 4
    peer_settings: tuple[str, ...] = ("none:4", "none:8")
    adapter: dict[str, Any] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)
    tensor_gib: tuple[int, ...] = (20,)
    """The limits on allocated memory under which we run."""
    data: Path | None = None
    gib: float = 14
    """About what a peer takes of the card to get ready."""
    peers: tuple[str, ...] = tuple(PEERS)
    stored: dict[str, Any] | None = None
    """The settings of a quantized checkpoint, whose weights are then made as they load."""


def of_family(name: str, *peer_settings: str) -> Workload:
    return Workload(
        f"{name}-slice",
        peer_settings=peer_settings,
        tensor_gib=(12,),
        gib=30,
        peers=("transformers",),
    )


WORKLOADS = {
    "reference": Workload("8b", peer_settings=("full:4", "none:4"), tensor_gib=(36, 9), gib=44),
    "512-token-rows": Workload(
        length=512, peer_settings=("none:1",), layout={"micro_batch_tokens": 512}
    ),
    "70b": Workload("70b-slice"),
    "1b": Workload("1b"),
    "rank-128": Workload(adapter={"lora_r": 128}),
    "dropout": Workload(adapter={"lora_dropout": 0.05}),
    "16384-token-examples": Workload(length=16384, batch_size=2, peer_settings=("none:1",), gib=20),
    "gptq": Workload("8b", tensor_gib=(36,), peers=(), stored=stored_as("gptq", 4)),
    "awq": Workload("8b", tensor_gib=(36,), peers=(), stored=stored_as("awq", 4)),
    "mistral": of_family("mistral", "none:4", "none:8"),
    "qwen3": of_family("qwen3", "none:2", "none:4"),
    "gemma2": of_family("gemma2", "none:1", "none:2"),
    "qwen3_moe": of_family("qwen3_moe", "none:2", "none:4"),
}  # fmt: skip


class Run(NamedTuple):
    workload: str
    label: str
    command: Command
    folder: Path | None
    """Where ours leaves its metrics. A peer prints its results."""


def runs_of(name: str, workload: Workload, args: Any, scratch: Path) -> Iterator[Run]:
    if workload.stored:
        model = write_config(scratch / name, workload.shape, **workload.stored)
    else:
        model = checkpoint_in(args.models or scratch, workload.shape)
    rows, num_rows = scratch / f"{name}.jsonl", workload.batch_size * workload.num_steps
    if workload.data:
        tokenise(workload.data, args.tokenizer, rows, num_rows, workload.length)
    else:
        write_rows(rows, num_rows, workload.length, workload.shape)
    common = {
        "model_name_or_path": model,
        "dataset_name": rows,
        "max_length": workload.length,
        "batch_size": workload.batch_size,
        "max_steps": workload.num_steps,
        "shuffle": False,
        "random_weights": bool(workload.stored),
    } | workload.adapter | workload.layout  # fmt: skip
    for trainer in args.trainers:
        if trainer in PEERS and trainer not in workload.peers:
            continue
        if trainer in PEERS and find_spec(PEERS[trainer]):
            settings = workload.batch_size, workload.peer_settings, workload.adapter
            arguments = peer.command(trainer, model, rows, *settings)
            yield Run(name, trainer, Command(arguments, gib=workload.gib), None)
        elif trainer in PEERS:
            print(f"{trainer} is not installed, and is left out.")
        for gib in () if trainer in PEERS else workload.tensor_gib:
            folder = scratch / f"{name}-{trainer}-{gib}"
            options = common | {"matmul": trainer, "output_dir": folder} | within(gib)
            label = f"stagetune, {trainer}, within {gib} GiB"
            yield Run(name, label, training(options, 1, gib + 3, args.room > 0), folder)


def within(gib: int) -> dict[str, int]:
    """The option that holds our tensors to so many GiB."""
    context = catalogue.context_bytes(catalogue.short_name(torch.cuda.get_device_name()), False)
    return {"max_memory": int(gib * 2**30 * (1 + ALLOCATOR_SHARE)) + context}


def main() -> None:
    trainers = ["exact", *PEERS, "int8", "fp8"]
    parser = results.command_line(__doc__)
    parser.add_argument("--workloads", nargs="*", default=["reference"], choices=list(WORKLOADS))
    parser.add_argument("--data", nargs="*", default=[], type=Path, help="real files, as workloads")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trainers", nargs="+", default=trainers, choices=trainers)
    parser.add_argument("--models", type=Path, help="a folder that keeps the random checkpoints")
    add_sharing_option(parser)
    args = parser.parse_args()
    chosen = {name: WORKLOADS[name] for name in args.workloads}
    for file in args.data:
        settings = ("none:8", "none:16", "none:32")
        chosen[file.stem] = Workload(num_steps=6, batch_size=32, peer_settings=settings, data=file)
    found: dict[str, list[dict[str, Any]]] = {name: [] for name in chosen}
    with tempfile.TemporaryDirectory() as scratch:
        runs = [run for each in chosen.items() for run in runs_of(*each, args, Path(scratch))]
        for index, output in in_turn([run.command for run in runs], args.room):
            run = runs[index]
            if output is None:
                print(f"{run.workload}: {run.label} failed.")
                continue
            ours = run.folder and [{"label": run.label, **ranks.outcome(run.folder)}]
            new = ours or json.loads(output.splitlines()[-1])
            new = [each | {"note": f"{each['peak_bytes'] / 2**30:.1f} GiB"} for each in new]
            results.show(new, f"{run.workload}: ")
            found[run.workload] += new
            card, shape = torch.cuda.get_device_name(), chosen[run.workload].shape
            title = f"{run.workload}: {shape}, NF4, on one {card}"
            results.save_rates(
                args.output / f"single_gpu_{run.workload}", title, found[run.workload]
            )


if __name__ == "__main__":
    main()
