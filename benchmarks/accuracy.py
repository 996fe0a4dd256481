"""What 8-bit matmuls cost on a real model and real rows.

Each mode trains from the same start, and is validated with exact matmuls. Gradients are compared on
8 examples: with a new adapter, and with the one that the exact run trained.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from . import ranks, results

MODES = ("exact", "int8", "fp8")
ONE_GRADIENT = {
    "optim": "sgd",
    "learning_rate": 1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "batch_size": 8,
    "max_steps": 1,
}


def flattened(folder: Path) -> torch.Tensor:
    tensors = load_file(folder / "adapter_model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()


def main() -> None:
    parser = results.command_line(__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    common = {
        "model_name_or_path": args.model,
        "dataset_name": args.data,
        "micro_batch_tokens": 4096,
    }
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        runs: dict[str, dict[str, Any]] = {"new": ONE_GRADIENT | {"learning_rate": 0}}
        for mode in MODES:
            runs[mode] = {"matmul": mode, "max_steps": 100, "batch_size": 2, "val_set_size": 64}
            for start in ("new", "exact"):
                runs[f"{mode}-{start}"] = ONE_GRADIENT | {
                    "matmul": mode,
                    "init_adapter": root / start,
                }
        each = [common | run | {"output_dir": root / name} for name, run in runs.items()]
        ranks.train_each(1, each, gpu=torch.cuda.is_available())

        def cosine(mode: str, start: str) -> float:
            ours, exact = (
                flattened(root / f"{m}-{start}") - flattened(root / start) for m in (mode, "exact")
            )
            return torch.cosine_similarity(ours, exact, dim=0).item()

        found = [
            {
                "label": mode,
                "cosine_new": cosine(mode, "new"),
                "cosine_trained": cosine(mode, "exact"),
                "eval_loss": ranks.metrics(root / mode)[-1]["eval_loss"],
            }
            for mode in MODES
        ]
    results.save(args.output / "accuracy.json", found)
    print(*found, sep="\n")


if __name__ == "__main__":
    main()
