"""Five-shot MMLU scoring and greedy decoding on one GPU, beside stock transformers + bitsandbytes.

Each side runs in a process of its own, and is timed on a second pass over the same inputs.
"""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from engine.commands import using
from engine.commands.main import run_rank
from engine.runtime.generation import Generator

from . import peer, ranks, results
from .turns import Command, add_sharing_option, in_turn
from .workloads import checkpoint_in, write_jsonl

NUM_SHOTS, NEW_TOKENS, BATCH_SIZES = 5, 96, (1, 16)
PROMPTS = [
    f"Tell me about the number {10 + n}, and about the first people who wrote it down."
    for n in range(max(BATCH_SIZES))
]


def write_five_shot(zero_shot: Path, file: Path, count: int) -> Path:
    """A subject's first questions, solved, go before each of its others."""
    subjects, rows = defaultdict(list), []
    for row in map(json.loads, zero_shot.read_text().splitlines()):
        subjects[row["subject"]].append(row)
    for each in subjects.values():
        title, _, _ = each[0]["input"].partition("\n\n")
        shots = "".join(f"{r['input'].removeprefix(title)} {r['output']}" for r in each[:NUM_SHOTS])
        rows += [
            row | {"input": title + shots + row["input"].removeprefix(title)}
            for row in each[NUM_SHOTS:]
        ]
    return write_jsonl(file, rows[:count])


def report(label: str, passes: dict[str, Callable[[], int]]) -> None:
    """Each pass returns its number of tokens."""
    found = []
    for run in passes.values():
        run()
    peer.wait_for_turn()
    for name, run in passes.items():
        start = time.perf_counter()
        rate = run() / (time.perf_counter() - start)
        found.append({"label": f"{name}: {label}", "tokens_per_second": rate})
    print(f"\nRESULTS {json.dumps(found)}", flush=True)


def stock(task: str, model: str, questions: str) -> None:
    """It reads the four letters off one pass over each prompt, in batches of like length."""
    base = peer.load_base(model, {"": 0}).eval()
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [json.loads(line)["input"] for line in Path(questions).read_text().splitlines()]
    rows = [{"input_ids": ids} for ids in tokenizer(texts)["input_ids"]]

    @torch.no_grad()
    def score() -> int:
        for batch in peer.micro_batches(rows, 16):
            hidden = base.model(batch["input_ids"], use_cache=False).last_hidden_state
            last = batch["labels"].ne(-100).sum(dim=1) - 1
            base.lm_head(hidden[range(len(last)), last]).argmax(dim=1).tolist()
        return sum(len(row["input_ids"]) for row in rows)

    def decode(count: int) -> int:
        prompts = tokenizer(PROMPTS[:count], return_tensors="pt")
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        base.generate(**prompts.to("cuda"), do_sample=False, **lengths).tolist()
        return count * NEW_TOKENS

    decoding: Any = {f"decoding {n} at once": partial(decode, n) for n in BATCH_SIZES}
    report("transformers", {"MMLU": score} if task == "evaluate" else decoding)


def ours(task: str, model: str, questions: str) -> None:
    """The command itself, with its scoring or its generating timed."""

    def timed_score(*arguments: Any, score: Any = using.score) -> Any:
        prompts = int((arguments[4].lengths - arguments[4].supervised)[::4].sum())
        report("stagetune", {"MMLU": lambda: prompts * bool(len(score(*arguments)))})
        return torch.zeros(len(arguments[4])).numpy()

    def timed_tokens(self: Generator, prompts: Any, tokens: Any = Generator.tokens) -> Any:
        def decode(count: int) -> int:
            return len(list(tokens(self, prompts[:count])))

        report("stagetune", {f"decoding {n} at once": partial(decode, n) for n in BATCH_SIZES})
        return []

    using.score, Generator.tokens = timed_score, timed_tokens  # type: ignore[assignment, method-assign]
    options: dict[str, Any] = {"mmlu": questions}
    if task == "generate":
        file = Path(questions).with_name("prompts.txt")
        file.write_text("\n".join(PROMPTS))
        options = {
            "prompts_file": file,
            "raw": True,
            "temperature": 0,
            "max_new_tokens": NEW_TOKENS,
        }
    run_rank(task, ranks.flags(options | {"model_name_or_path": model, "max_memory": "20GiB"}))


def main() -> None:
    parser = results.command_line(__doc__)
    parser.add_argument("mmlu", help="a file of zero-shot questions in QLoRA's form")
    parser.add_argument("--questions", type=int, default=256)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--models", type=Path, help="a folder that keeps the random checkpoints")
    parser.add_argument("--one", nargs=3, help="time one side on one task and model, and no more")
    add_sharing_option(parser)
    args = parser.parse_args()
    if args.one:
        input()  # until the card has room
        (ours if args.one[0] == "ours" else stock)(args.one[1], args.one[2], args.mmlu)
        return
    with tempfile.TemporaryDirectory() as scratch:
        AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(model := Path(scratch, "m"))
        for file in checkpoint_in(args.models or Path(scratch), "8b").absolute().iterdir():
            if not file.name.startswith("tokenizer"):
                (model / file.name).symlink_to(file)
        questions = write_five_shot(Path(args.mmlu), Path(scratch, "q.jsonl"), args.questions)
        commands = [
            Command(["-m", __spec__.name, str(questions), "--one", side, task, str(model)], gib=12)
            for task, side in product(("evaluate", "generate"), ("ours", "stock"))
        ]
        outputs = (output for _, output in in_turn(commands, args.room) if output)
        lines = (output.partition("\nRESULTS ")[2].splitlines()[0] for output in outputs)
        found = sorted((x for line in lines for x in json.loads(line)), key=lambda x: x["label"])
    for own, theirs in zip(found[::2], found[1::2], strict=True):
        own["note"] = f"{own['tokens_per_second'] / theirs['tokens_per_second']:.2f}x"
        theirs["note"] = "1x"
    results.show(found)
    results.save_rates(args.output / "inference", "8B shape, NF4", found)


if __name__ == "__main__":
    main()
