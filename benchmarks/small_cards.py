"""Big models on small cards, played by ranks that share one GPU, each held to its card's memory.

Memory is as it would be on those cards. Rates are those of the one GPU, which the ranks take in
turns. The last two cases differ only in where half of the layers are kept.
"""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engine.planning import catalogue
from engine.planning.catalogue import GIB

from . import ranks, results
from .turns import add_sharing_option, in_turn, training
from .workloads import stored_as, write_config, write_rows


class Case(NamedTuple):
    shape: str
    length: int
    batch_size: int
    usable_gib: tuple[float, ...]
    options: dict[str, Any]
    old_card: bool = False
    config: dict[str, Any] | None = None


CONTEXT_CARD = "rtx3090"
"""Whose CUDA context and NCCL buffers are taken off each card's usable memory."""
HALF_ON_CPU = json.dumps({"": 0} | {f"model.layers.{index}": "cpu" for index in range(1, 32, 2)})
INT8, FLOAT16 = {"quantization": "int8"}, {"dtype": "float16"}
WIDE = FLOAT16 | {"lora_r": 128, "lora_dropout": 0.05, "partition": "19,13"}
ROWS = {"micro_batch_tokens": 4096, "recompute": "none"}
CASES = {
    "70b on 2 x 24": Case("70b", 2048, 3, (23.6,) * 2, {}),
    "30b int8 on 2 x 24": Case("30b", 512, 6, (23.6,) * 2, INT8),
    "30b int8 float16 on 3 x 22": Case("30b", 512, 6, (21.5,) * 3, INT8 | FLOAT16),
    "7b r=128 float16 on 2 x 16": Case("7b", 2048, 4, (15.7,) * 2, WIDE),
    "13b int8 on 12 + 6": Case("13b", 2048, 3, (11.6, 5.7), INT8),
    "70b on 1 x 24": Case("70b", 2048, 2, (23.6,), {}),
    "30b int8 float16 on 3 old x 22": Case("30b", 512, 6, (21.5,) * 3, INT8 | FLOAT16, True),
    "7b r=128 float16 on 2 old x 16": Case("7b", 2048, 4, (15.7,) * 2, WIDE, True),
    "70b 3-bit gptq on 2 x 24": Case("70b", 2048, 3, (23.6,) * 2, {}, config=stored_as("gptq", 3)),
    "8b resident": Case("8b", 2048, 8, (23.6,), ROWS),
    "8b half offloaded": Case("8b", 2048, 8, (23.6,), ROWS | {"device_map": HALF_ON_CPU}),
}  # fmt: skip


def caps(case: Case) -> list[int]:
    """What each rank's allocator may take."""
    context = catalogue.context_bytes(CONTEXT_CARD, len(case.usable_gib) > 1)
    return [int(gib * GIB) - context for gib in case.usable_gib]


def options_of(case: Case, folder: Path) -> dict[str, Any]:
    card = catalogue.short_name(torch.cuda.get_device_name())
    context = catalogue.context_bytes(card, len(case.usable_gib) > 1)
    return case.options | {
        "model_name_or_path": write_config(folder / "model", case.shape, **case.config or {}),
        "random_weights": True,
        "dataset_name": write_rows(folder / "rows", case.batch_size, case.length, case.shape),
        "max_length": case.length,
        "batch_size": case.batch_size,
        "max_steps": 3,
        "max_memory": ",".join(str(cap + context) for cap in caps(case)),
        "output_dir": folder / "run",
    }


def summary(result: dict[str, Any]) -> str:
    plan = result["plan"]
    lines = [
        f"{result['label']}: {plan['schedule']} {plan['partition']} x {plan['num_replicas']}, rows "
        f"of {plan['micro_batch_tokens']}, {result['tokens_per_second']:,.0f} tokens/s, "
        f"{result['num_plans']} plan(s), {result['num_skipped']} skipped"
    ]
    for device, rank, cap in zip(plan["devices"], result["ranks"], result["caps"], strict=True):
        lines.append(
            f"  {rank['peak_reserved_bytes'] / GIB:.2f} of {cap / GIB:.2f} GiB, tensors "
            f"{rank['peak_allocated_bytes'] / GIB:.2f} against {device['tensor_bytes'] / GIB:.2f}; "
            f"{len(device['recomputed_layers'])} of {len(device['layers'])} recomputed, "
            f"{len(device['offloaded_layers'])} offloaded, host {device['offloaded']}"
        )
    return "\n".join(lines)


def main() -> None:
    parser = results.command_line(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases with these in the name")
    add_sharing_option(parser)
    args, found = parser.parse_args(), []
    cases = {name: case for name, case in CASES.items() if any(part in name for part in args.only)}
    with tempfile.TemporaryDirectory() as scratch:
        commands = [
            training(
                options_of(case, Path(scratch, name)),
                len(case.usable_gib),
                sum(case.usable_gib),
                args.room > 0,
                case.old_card,
            )
            for name, case in cases.items()
        ]
        for index, output in in_turn(commands, args.room):
            name, case = list(cases.items())[index]
            if output is None:
                print(f"{name} failed.")
                continue
            run = Path(scratch, name, "run")
            result = {"label": name, "caps": caps(case), "num_plans": output.count("Projected")}
            result["num_skipped"] = sum(line["skipped"] for line in ranks.metrics(run))
            found.append(result | ranks.outcome(run))
            print(summary(found[-1]), flush=True)
            results.save(args.output / "small_cards.json", found)


if __name__ == "__main__":
    main()
