"""The naive split against each pipelined schedule, one example to a micro-batch.

Ranks get a card each, or share one over NCCL, or take a share of the CPU's cores. Unless they share
one, a stock DeepSpeed pipeline and FSDP run beside them; on cards, transformers' device_map too.
"""

import json
import tempfile
from pathlib import Path

import torch

from . import peer, ranks, results, side_by_side
from .turns import Command, add_sharing_option, in_turn, training
from .workloads import write_checkpoint, write_config, write_rows


def main() -> None:
    num_cards = torch.cuda.device_count()
    parser = results.command_line(__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--shape", default="8b" if num_cards else "small")
    parser.add_argument("--length", type=int, default=2048 if num_cards else 256)
    parser.add_argument("--micro_batches", type=int, default=16)
    parser.add_argument("--steps", type=int, default=4 if num_cards else 6)
    parser.add_argument("--schedules", nargs="+", default=["gpipe", "1f1b", "interleaved", "v"])
    add_sharing_option(parser)
    args = parser.parse_args()

    shared = "ranks on one card" if num_cards else "CPU ranks"
    where = "cards" if num_cards >= args.ranks else shared
    with tempfile.TemporaryDirectory() as scratch:
        model = write_config(Path(scratch, "model"), args.shape)
        num_rows = args.micro_batches * args.steps
        rows = write_rows(Path(scratch, "rows.jsonl"), num_rows, args.length, args.shape)
        common = {
            "model_name_or_path": model,
            "random_weights": True,
            "dataset_name": rows,
            "max_length": args.length,
            "batch_size": args.micro_batches,
            "micro_batch_tokens": args.length,
            "max_steps": args.steps,
            "num_stages": args.ranks,
            "recompute": "none",
        }
        names = ["naive", *args.schedules]
        traces = {name: Path(scratch, f"{name}.json") for name in names}
        runs = [
            common | {"schedule": n, "output_dir": Path(scratch, n), "trace": traces[n]}
            for n in names
        ]
        if args.room:
            list(
                in_turn(
                    [training(run, args.ranks, 8 * args.ranks + 8, True) for run in runs], args.room
                )
            )
        elif num_cards:
            ranks.train_each(args.ranks, runs, gpu=True)
        else:
            list(side_by_side.train(args.ranks, runs, args.steps))
        found = [{"label": name, **ranks.outcome(Path(scratch, name))} for name in names]
        title = f"{args.shape} shape on {args.ranks} {where}, {args.micro_batches} micro-batches"
        results.save_steps(args.output / f"overlap_{args.ranks}_steps.png", title, traces)
        peers = dict.fromkeys(peer.ON_RANKS, args.ranks) if num_cards in (0, args.ranks) else {}
        if peers:
            write_checkpoint(model, args.shape, "cpu")
        for name, count in (peers | ({"device_map": 1} if num_cards == args.ranks else {})).items():
            # FSDP gathers the weights for each micro-batch, and so gains from larger ones.
            sizes = (1, args.micro_batches // args.ranks)[: 1 + (name == "fsdp")]
            settings = [f"none:{size}" for size in sizes]
            arguments = peer.command(name, model, rows, args.micro_batches, settings, {})
            ((_, output),) = in_turn([Command(arguments, count)])
            found += json.loads((output or "[]").splitlines()[-1])
    for result in found:
        result["note"] = f"{result['tokens_per_second'] / found[0]['tokens_per_second']:.2f}x"
    results.save_rates(args.output / f"overlap_{args.ranks}", title, found)
    results.show(found)


if __name__ == "__main__":
    main()
