"""One GPU: launch/train.py beside transformers + peft, Liger and Unsloth, on the same weights."""

import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

from . import peer, ranks, results
from .workloads import write_checkpoint, write_rows

LENGTH, BATCH_SIZE, NUM_STEPS = 2048, 16, 4
PEERS = {"transformers": "peft", "liger": "liger_kernel", "unsloth": "unsloth"}
OURS = {
    "recompute full": {"recompute": "full", "micro_batch_tokens": 4 * LENGTH},
    "recompute none": {"recompute": "none", "micro_batch_tokens": 4 * LENGTH},
}


def main() -> None:
    parser = results.command_line(__doc__)
    parser.add_argument("--shape", default="8b")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    args = parser.parse_args()
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        model = write_checkpoint(Path(scratch, "model"), args.shape, "cuda")
        torch.cuda.empty_cache()
        rows = write_rows(Path(scratch, "rows.jsonl"), BATCH_SIZE * NUM_STEPS, LENGTH, args.shape)
        common = {"model_name_or_path": model, "dataset_name": rows, "batch_size": BATCH_SIZE}
        for label, options in OURS.items():
            folder = Path(scratch, label)
            run = common | options | {"max_steps": NUM_STEPS, "output_dir": folder}
            ranks.run(1, ["launch/train.py", *ranks.flags(run)], gpu=True)
            found.append({"label": f"stagetune, {label}", **ranks.outcome(folder)})
        for name in args.peers:
            if find_spec(PEERS[name]):
                found += peer.time_peer(name, model, rows, BATCH_SIZE, ["full:4", "none:4"])
            else:
                print(f"{name} is not installed, and is left out.")
    for result in found:
        result["note"] = f"{result['peak_bytes'] / 2**30:.1f} GiB"
    title = f"{args.shape} shape, NF4, r=16, on one {torch.cuda.get_device_name()}"
    results.save_rates(args.output / "single_gpu", title, found)


if __name__ == "__main__":
    main()
