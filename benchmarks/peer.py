"""Times one other trainer, in a process of its own because Liger and Unsloth patch transformers.

Prints a JSON list with an entry for each `--setting RECOMPUTE:EXAMPLES_PER_MICRO_BATCH`.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTER: dict[str, Any] = {"lora_alpha": 32, "target_modules": PROJECTIONS}
READY = "ready to be timed"


def wait_for_turn() -> None:
    import torch

    torch.cuda.empty_cache()
    print(READY, flush=True)
    input()


def load_unsloth(folder: str, adapter: dict[str, Any], length: int) -> tuple[Any, Any]:
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    from unsloth import FastLanguageModel

    input()  # until the card has room
    model, _ = FastLanguageModel.from_pretrained(folder, max_seq_length=length, load_in_4bit=True)
    model = FastLanguageModel.get_peft_model(model, use_gradient_checkpointing="unsloth", **adapter)
    return model, lambda on: FastLanguageModel.for_training(model, use_gradient_checkpointing=on)


def load_base(folder: str, device_map: Any) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=nf4, device_map=device_map
    )


def load_stock(
    folder: str, adapter: dict[str, Any], liger: bool, device_map: Any
) -> tuple[Any, Any]:
    from peft import LoraConfig, get_peft_model

    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    input()  # until the card has room
    base = load_base(folder, device_map)
    if getattr(base.config, "num_experts", 0):
        matrices = ["experts.gate_up_proj", "experts.down_proj"]
        adapter = adapter | {"target_modules": PROJECTIONS[:4], "target_parameters": matrices}
    # 16-bit adapters spare peft a float32 copy of every input: its fastest setting.
    model = get_peft_model(
        base, LoraConfig(task_type="CAUSAL_LM", **adapter), autocast_adapter_dtype=False
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()

    def set_recompute(on: bool) -> None:
        if on:
            base.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            base.gradient_checkpointing_disable()

    return model.train(), set_recompute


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
            ).cuda()
            for key, filler in (("input_ids", 0), ("labels", -100))
        }
        for start in range(0, len(rows), size)
    ]


def time_steps(model: Any, rows: list[Any], batch_size: int, per_micro_batch: int) -> Any:
    import torch

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    torch.cuda.reset_peak_memory_stats()
    rates = []
    for first in range(0, len(rows), batch_size):
        step = rows[first : first + batch_size]
        batches = micro_batches(step, per_micro_batch)
        start = time.perf_counter()
        for batch in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(**batch, use_cache=False).loss
            (loss / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for card in range(torch.cuda.device_count()):
            torch.cuda.synchronize(card)
        rates.append(sum(len(row["input_ids"]) for row in step) / (time.perf_counter() - start))
    return {
        "tokens_per_second": statistics.median(rates[1:]),
        "spread": [min(rates[1:]), max(rates[1:])],
        "peak_bytes": torch.cuda.max_memory_allocated(),
    }


def command(
    name: str,
    model: Path,
    rows: Path,
    batch_size: int,
    settings: Sequence[str],
    adapter: dict[str, Any],
) -> tuple[list[str], int, Path]:
    """A `Command`: this file, run beside the model, where Unsloth may leave its cache."""
    arguments = [__file__, name, str(model), str(rows), f"--batch_size={batch_size}"]
    arguments += [f"--setting={setting}" for setting in settings]
    arguments += [f"--{option}={value}" for option, value in adapter.items()]
    return arguments, 1, model.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=["transformers", "device_map", "liger", "unsloth"])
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
        model, set_recompute = load_unsloth(args.model, adapter, longest)
    else:
        device_map = "balanced" if args.trainer == "device_map" else {"": 0}
        model, set_recompute = load_stock(args.model, adapter, args.trainer == "liger", device_map)
    import torch  # only now: Unsloth must be imported first

    # cuDNN's attention would build a plan for each new length.
    torch.backends.cuda.enable_cudnn_sdp(len({len(row["input_ids"]) for row in rows[:16]}) == 1)
    recompute, size = args.setting[0].split(":")
    set_recompute(recompute == "full")
    with suppress(torch.OutOfMemoryError):  # compiles
        time_steps(model, rows[: int(size)] * 2, int(size), int(size))
    wait_for_turn()

    results = []
    for setting in args.setting:
        recompute, size = setting.split(":")
        set_recompute(recompute == "full")
        label = f"{args.trainer}, recompute {recompute}, {size} at a time"
        try:
            results.append({"label": label, **time_steps(model, rows, args.batch_size, int(size))})
        except torch.OutOfMemoryError:
            print(f"{label} does not fit.", file=sys.stderr)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
