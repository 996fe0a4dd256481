"""Each command as a user starts it, at a usual size and at ten times that, with empty caches.

Time is the whole command's, imports included. Memory is the peak of its largest process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from . import ranks, results
from .workloads import write_checkpoint, write_config, write_jsonl, write_rows

Line = tuple[str, dict[str, Any]]
"""A command and its options."""


def cases(scratch: Path, args: Any) -> dict[str, tuple[int, Callable[[int], Line]]]:
    """By what grows: its usual size, and the command line for a size."""
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    big = {"model_name_or_path": write_config(scratch / "8b", "8b"), "gpus": "2xrtx3090"}
    tokenizer.save_pretrained(scratch / "8b")
    real = json.loads(args.data.read_bytes())
    questions = list(map(json.loads, args.mmlu.read_text().splitlines()))

    @cache
    def model(shape: str = "tiny", layers: int = 4) -> dict[str, Any]:
        folder = scratch / f"{shape}-{layers}"
        write_checkpoint(folder, shape, "cpu", num_hidden_layers=layers, vocab_size=len(tokenizer))
        tokenizer.save_pretrained(folder)
        return {"model_name_or_path": folder}

    @cache
    def adapted(layers: int) -> dict[str, Any]:
        base = AutoModelForCausalLM.from_pretrained(model("small", layers)["model_name_or_path"])
        adapter = get_peft_model(base, LoraConfig(target_modules="all-linear"))
        adapter.save_pretrained(folder := scratch / f"adapter-{layers}")
        return {"adapter": folder}

    def repeated(rows: list[Any], count: int) -> Path:
        numbered = enumerate(islice(cycle(rows), count))  # so that none shares all its tokens
        return write_jsonl(
            scratch / "rows.jsonl", (r | {"input": f"{n}{r['input']}"} for n, r in numbered)
        )

    def train(rows: int = 8, length: int = 64, **options: Any) -> Line:
        given = {
            "model_name_or_path": write_config(scratch / "plain", "tiny"),
            "random_weights": True,
        }
        given = options.pop("model", given) | {"num_gpus": 2, "max_length": length, "max_steps": 2}
        given["dataset_name"] = write_rows(scratch / "ids.jsonl", rows, length, "tiny")
        return "train", given | {"batch_size": 8, "num_stages": 2} | options

    def generate(prompts: int, tokens: int) -> Line:
        (file := scratch / "prompts.txt").write_text("".join(f"{n}?\n" for n in range(prompts)))
        return "generate", model() | {"prompts_file": file, "max_new_tokens": tokens, "num_gpus": 2}

    def deep(layers: int) -> dict[str, Any]:
        folder = write_config(scratch / "deep", "1b", num_hidden_layers=layers)
        return {"model_name_or_path": folder, "gpus": "8xrtx3090"}

    def on_rows(command: str, option: str, rows: list[Any], **more: Any) -> Callable[[int], Line]:
        return lambda count: (command, model() | more | {option: repeated(rows, count)})

    return {
        "plan, rows": (10_000, on_rows("plan", "dataset_name", real, **big)),
        "plan, batch_size": (128, lambda n: ("plan", big | {"batch_size": n})),
        "plan, cards": (4, lambda n: ("plan", big | {"gpus": f"{n}xrtx3090", "batch_size": 256})),
        "plan, layers": (32, lambda n: ("plan", deep(n))),
        "preview, rows": (10_000, on_rows("preview", "dataset_name", real)),
        "train, steps": (100, lambda n: train(max_steps=n)),
        "train, batch_size": (128, lambda n: train(n, batch_size=n)),
        "train, example length": (1_024, lambda n: train(length=n)),
        "train, layers": (16, lambda n: train(model=model("small", n), batch_size=2)),
        "evaluate, rows": (100, on_rows("evaluate", "dataset_name", real, num_gpus=2)),
        "evaluate, questions": (500, on_rows("evaluate", "mmlu", questions, num_gpus=2)),
        "generate, tokens": (256, lambda n: generate(1, n)),
        "generate, prompts": (32, lambda n: generate(n, 16)),
        "merge, layers": (16, lambda n: ("merge", adapted(n) | {"quantization": "nf4"})),
        "export, layers": (16, lambda n: ("export", adapted(n))),
    }  # fmt: skip


def timed(command: str, options: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = [sys.executable, "-m", "engine", command, *ranks.flags(options)]
        env, start = os.environ | {"XDG_CACHE_HOME": folder}, time.perf_counter()
        process, peak = psutil.Popen(arguments, cwd=folder, env=env, stdout=subprocess.DEVNULL), 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                everyone = process, *process.children(recursive=True)
                peak = max(peak, *(each.memory_info().rss for each in everyone))
            time.sleep(0.1)
        seconds = time.perf_counter() - start
    if process.returncode:
        raise RuntimeError(f"{arguments} failed")
    return {"seconds": seconds, "peak_bytes": peak}


def main() -> None:
    parser = results.command_line(__doc__)
    parser.add_argument("data", type=Path, help="a JSON array of Alpaca rows")
    parser.add_argument("mmlu", type=Path, help="a file of questions in QLoRA's form")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", default=[""], help="the cases with these in the name")
    args, found = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for label, (usual, line) in cases(Path(scratch), args).items():
            for size in (usual, 10 * usual) if any(part in label for part in args.only) else ():
                found.append({"label": label, "size": size, **(cost := timed(*line(size)))})
                print(
                    f"{label} {size:,}: {cost['seconds']:.1f} s, {cost['peak_bytes'] >> 20:,} MiB",
                    flush=True,
                )
    results.save(args.output / "commands.json", found)


if __name__ == "__main__":
    main()
