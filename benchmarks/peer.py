"""Times one other trainer, in a process of its own because Liger and Unsloth patch transformers.

Prints a JSON list with an entry for each `--setting RECOMPUTE:EXAMPLES_PER_MICRO_BATCH`.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTER: dict[str, Any] = {"lora_alpha": 32, "target_modules": PROJECTIONS}
ON_RANKS = ("deepspeed", "fsdp")
"""The trainers that run a process for each card."""
READY = "ready to be timed"

Step = Callable[[list[dict[str, Any]]], None]
"""Makes one update from these micro-batches."""
Trainer = tuple[Step, Callable[[bool], Any]]
"""The second turns recomputation on or off."""


def wait_for_turn() -> None:
    import torch

    torch.cuda.empty_cache()
    print(READY, flush=True)
    input()


def precision() -> Any:
    """As ours: bfloat16 on a card, and float32 on the CPU."""
    import torch

    return torch.bfloat16 if torch.cuda.is_available() else torch.float32


def adamw(model: Any) -> Any:
    import torch

    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)


def accumulating(model: Any, before: Callable[[bool], Any] = lambda is_last: None) -> Step:
    import torch

    optimizer = adamw(model)

    def step(batches: list[dict[str, Any]]) -> None:
        for batch in batches:
            before(batch is batches[-1])
            with torch.autocast("cuda", torch.bfloat16, torch.cuda.is_available()):
                loss = model(**batch, use_cache=False).loss
            (loss / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def load_unsloth(folder: str, adapter: dict[str, Any], length: int) -> Trainer:
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    os.chdir(Path(folder).parent)  # where it leaves its cache
    from unsloth import FastLanguageModel

    input()  # until the card has room
    model, _ = FastLanguageModel.from_pretrained(folder, max_seq_length=length, load_in_4bit=True)
    model = FastLanguageModel.get_peft_model(model, use_gradient_checkpointing="unsloth", **adapter)
    return accumulating(model), partial(FastLanguageModel.for_training, model)


def load_base(folder: str, device_map: Any, **more: Any) -> Any:
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=precision(),
        **more,
    )
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=precision(), quantization_config=nf4, device_map=device_map
    )


def load_stock(name: str, folder: str, adapter: dict[str, Any]) -> Trainer:
    """On a card, the trainers `ON_RANKS` get Liger's kernels too."""
    import torch
    from peft import LoraConfig, get_peft_model

    from . import parallel_peers

    if name in ("liger", *ON_RANKS) and torch.cuda.is_available():
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    input()  # until the card has room
    device = parallel_peers.join_ranks() if name in ON_RANKS else 0
    # FSDP shards floats.
    storage = {"bnb_4bit_quant_storage": precision()} if name == "fsdp" else {}
    base = load_base(folder, "balanced" if name == "device_map" else {"": device}, **storage)
    if getattr(base.config, "num_experts", 0):
        matrices = ["experts.gate_up_proj", "experts.down_proj"]
        adapter = adapter | {"target_modules": PROJECTIONS[:4], "target_parameters": matrices}
    # 16-bit adapters spare peft a float32 copy of every input: its fastest setting.
    model = get_peft_model(
        base, LoraConfig(task_type="CAUSAL_LM", **adapter), autocast_adapter_dtype=False
    ).train()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(precision())

    def set_recompute(on: bool) -> None:
        if on:
            base.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            base.gradient_checkpointing_disable()

    ways = {"deepspeed": parallel_peers.pipelined, "fsdp": parallel_peers.sharded}
    return ways.get(name, accumulating)(model), set_recompute


def micro_batches(rows: list[dict[str, list[int]]], size: int) -> list[dict[str, Any]]:
    """Sorted by length and padded on the right, where a causal model needs no mask."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    rows = sorted(rows, key=lambda row: len(row["input_ids"]))
    return [
        {
            key: pad_sequence(
                [
                    torch.tensor(row.get(key, row["input_ids"]))
                    for row in rows[start : start + size]
                ],
                batch_first=True,
                padding_value=filler,
            ).to("cuda" if torch.cuda.is_available() else "cpu")
            for key, filler in (("input_ids", 0), ("labels", -100))
        }
        for start in range(0, len(rows), size)
    ]


def time_steps(step: Step, rows: list[Any], batch_size: int, per_micro_batch: int) -> Any:
    import torch

    has_card, rates = torch.cuda.is_available(), []
    if has_card:
        torch.cuda.reset_peak_memory_stats()
    for first in range(0, len(rows), batch_size):
        own = rows[first : first + batch_size]
        batches = micro_batches(own, per_micro_batch)
        start = time.perf_counter()
        step(batches)
        if has_card:  # the last of a backward pass is on the card of the first layer
            torch.cuda.synchronize()
        rates.append(sum(len(row["input_ids"]) for row in own) / (time.perf_counter() - start))
    return {
        "tokens_per_second": statistics.median(rates[1:]),
        "spread": [min(rates[1:]), max(rates[1:])],
        "peak_bytes": torch.cuda.max_memory_allocated() if has_card else None,
    }


def command(
    name: str,
    model: Path,
    rows: Path,
    batch_size: int,
    settings: Sequence[str],
    adapter: dict[str, Any],
) -> list[str]:
    """The arguments of a `Command`."""
    arguments = ["-m", __spec__.name, name, str(model.absolute()), str(rows)]
    arguments += [f"--batch_size={batch_size}", *(f"--setting={each}" for each in settings)]
    return arguments + [f"--{option}={value}" for option, value in adapter.items()]


def main() -> None:
    trainers = ["transformers", "device_map", "liger", "unsloth", *ON_RANKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=trainers)
    parser.add_argument("model")
    parser.add_argument("rows", type=Path)
    parser.add_argument("--batch_size", type=int, required=True)
    parser.add_argument("--setting", action="append", required=True)
    parser.add_argument("--lora_r", type=int, default=16)
    parser.add_argument("--lora_dropout", type=float, default=0)
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.rows.read_text().splitlines()]
    adapter = ADAPTER | {"r": args.lora_r, "lora_dropout": args.lora_dropout}
    if args.trainer == "unsloth":
        longest = max(len(row["input_ids"]) for row in rows)
        step, set_recompute = load_unsloth(args.model, adapter, longest)
    else:
        step, set_recompute = load_stock(args.trainer, args.model, adapter)
    import torch  # only now: Unsloth must be imported first

    # cuDNN's attention would build a plan for each new length.
    torch.backends.cuda.enable_cudnn_sdp(len({len(row["input_ids"]) for row in rows[:16]}) == 1)
    recompute, size = args.setting[0].split(":")
    set_recompute(recompute == "full")
    with suppress(torch.OutOfMemoryError):  # compiles
        step(micro_batches(rows[: int(size)], int(size)) * int(os.environ.get("WORLD_SIZE", 1)))
    wait_for_turn()

    results = []
    for setting in args.setting:
        recompute, size = setting.split(":")
        set_recompute(recompute == "full")
        label = f"{args.trainer}, recompute {recompute}, {size} at a time"
        try:
            results.append({"label": label, **time_steps(step, rows, args.batch_size, int(size))})
        except torch.OutOfMemoryError:
            print(f"{label} does not fit.", file=sys.stderr)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(results), flush=True)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    os._exit(0)


if __name__ == "__main__":
    main()
