"""What shared prefixes gain: the same steps with share_prefixes on and off, on a GPU or CPU ranks.

The first rows have a common prefix of 400 tokens and 48 of their own. Real files may be added.
"""

import random
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from . import ranks, results
from .turns import add_sharing_option, in_turn, training
from .workloads import write_config, write_jsonl


def write_prefixed_rows(file: Path, num_rows: int) -> Path:
    draw, ids = random.Random(0), range(4, 2048)
    prefix = draw.choices(ids, k=400)
    own = [draw.choices(ids, k=48) for _ in range(num_rows)]
    rows = ({"input_ids": prefix + each, "labels": [-100] * 400 + each} for each in own)
    return write_jsonl(file, rows)


def rate(folder: Path) -> float:
    """Over all steps after the first, since real steps differ."""
    steps = ranks.metrics(folder)[1:]
    return sum(line["num_tokens"] for line in steps) / sum(line["step_seconds"] for line in steps)


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = results.command_line(__doc__)
    parser.add_argument("--data", nargs="*", default=[], type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", default="8b-slice" if has_gpu else "small")
    parser.add_argument("--steps", type=int, default=6 if has_gpu else 3)
    add_sharing_option(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        model = write_config(scratch / "model", args.shape)
        if args.data:
            AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(model)
        files = [write_prefixed_rows(scratch / "400+48.jsonl", 32 * args.steps), *args.data]
        common: dict[str, Any] = {"model_name_or_path": model, "random_weights": True}
        common |= {"max_steps": args.steps} | ({"max_memory": "12GiB"} if has_gpu else {})
        runs = [
            common
            | {"dataset_name": file.resolve(), "share_prefixes": on}
            | {"output_dir": scratch / f"{file.name}-{on}"}
            for file, on in product(files, (True, False))
        ]
        if has_gpu:
            list(in_turn([training(run, 1, 12, args.room > 0) for run in runs], args.room))
        else:
            ranks.train_each(2, runs, gpu=False)
        found = []
        for file in files:
            on, off = (scratch / f"{file.name}-{each}" for each in (True, False))
            result = {"label": file.name, **ranks.outcome(on), "tokens_per_second": rate(on)}
            shares = "shared" if result["plan"]["share_prefixes"] else "not shared"
            found.append(result | {"note": f"{rate(on) / rate(off):.2f}x, {shares}"})
            results.show(found[-1:])
    results.save_rates(args.output / "sharing", f"Shared prefixes, {args.shape} shape", found)


if __name__ == "__main__":
    main()
