"""The cost model against one GPU: each stage of a layout runs alone, on its own instructions.

A stage's busy time and peak memory are measured. The step's time is projected, by playing the
measured passes through the simulator with the catalogue's link.
"""

import gc
import os
import random
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # as train sets it

import torch

from engine.commands.job import Job
from engine.config import Options
from engine.data.micro_batches import MicroBatcher
from engine.planning import catalogue
from engine.planning.planner import Plan, replay
from engine.planning.profiles import Link, Profile
from engine.planning.schedules import Action, Pass
from engine.planning.simulator import simulator
from engine.runtime.measure import measure, survey
from engine.runtime.meter import Meter
from engine.runtime.pipeline import chunk_specs
from engine.runtime.sentinel import Sentinel
from engine.runtime.stage import Stage
from engine.runtime.transfers import NoNeighbours
from engine.runtime.world import World

from . import results
from .old_card import pretend_old_card
from .workloads import write_config

GRAPHS: dict[str, Any] = {"cuda_graphs": "full"}
OLD = "old card"
"""A case with this in its name runs as on one."""
# shape, stages, example length (0: from 64 to 1,024, a third of each unsupervised), options
CASES: dict[str, tuple[str, int, int, dict[str, Any]]] = {
    "8b, 2 x 36 GiB, 16 rows": (
        "8b", 2, 2048, {"max_memory": "36GiB", "batch_size": 64, "micro_batch_tokens": 8192}
    ),
    "8b, 2 x 9 GiB, 16 rows": (
        "8b", 2, 2048, {"max_memory": "9GiB", "batch_size": 32, "micro_batch_tokens": 4096}
    ),
    "8b, gpipe, 20,12": (
        "8b", 2, 2048, {"schedule": "gpipe", "partition": "20,12", "recompute": "full"}
        | {"micro_batch_tokens": 6144},
    ),
    "13b int8, head alone": (
        "13b", 2, 1024, {"quantization": "int8", "partition": "40,0", "batch_size": 8}
    ),
    "7b, r=128, dropout, float16, mixed lengths": (
        "7b", 2, 0, {"lora_r": 128, "lora_dropout": 0.05, "dtype": "float16", "batch_size": 48}
        | {"max_memory": "16GiB"},
    ),
    "8b, 3 stages, short rows": ("8b", 3, 0, {"batch_size": 12, "micro_batch_tokens": 1280}),
    "8b, v, short equal rows": (
        "8b", 2, 256, {"schedule": "v", "batch_size": 24, "micro_batch_tokens": 768}
    ),
    "8b, 1f1b, 512-token rows": (
        "8b", 2, 512, {"schedule": "1f1b", "batch_size": 12, "micro_batch_tokens": 512} | GRAPHS
    ),
    "8b, 16,16,0": ("8b", 3, 2048, {"partition": "16,16,0", "batch_size": 6}),
    "8b, interleaved, graphs": (
        "8b", 2, 512, {"schedule": "interleaved", "micro_batch_tokens": 1024} | GRAPHS
    ),
    "1b, 8,8,0": ("1b", 3, 1024, {"partition": "8,8,0", "micro_batch_tokens": 3072}),
    "70b, 4 x 24 GiB, auto": ("70b", 4, 2048, {"max_memory": "24GiB", "batch_size": 6}),
    "1b, r=64, dropout": ("1b", 2, 0, {"lora_r": 64, "lora_dropout": 0.05, "batch_size": 128}),
    "wide vocabulary, head alone": (
        "wide-vocabulary", 3, 1536, {"partition": "21,21,0", "batch_size": 8, "max_memory": "16GiB"}
    ),
    "gemma2, head alone": ("gemma2-slice", 3, 2048, {"partition": "4,4,0"}),
    "13b int8, 12 + 6 GB, offloaded": (
        "13b", 2, 2048, {"quantization": "int8", "max_memory": "11.3GiB,5.6GiB", "batch_size": 3}
        | {"schedule": "v", "partition": "15,6,5,14", "micro_batch_tokens": 4096},
    ),
    "7b, r=128, dropout, float16, old card": (
        "7b", 2, 2048, {"lora_r": 128, "lora_dropout": 0.05, "dtype": "float16", "batch_size": 4}
        | {"max_memory": "15.5GiB", "schedule": "1f1b", "partition": "19,13"},
    ),
    "8b, old card, mixed lengths": (
        "8b", 2, 0, {"dtype": "float16", "max_memory": "10GiB", "batch_size": 24}
    ),
    "1b, 3 small stages": ("1b", 3, 1024, {"partition": "6,6,4", "recompute": "full"}),
    "experts, 2 small stages": ("qwen3_moe-slice", 2, 2048, {"batch_size": 6}),
    "13b, old card, 2 x 7 GiB": (
        "13b", 2, 1024, {"dtype": "float16", "max_memory": "7GiB", "batch_size": 8}
    ),
    "7b int8, 5 + 3.9 GiB": (
        "7b", 2, 1536, {"quantization": "int8", "max_memory": "5GiB,3.9GiB", "batch_size": 12}
    ),
    "8b int8, gpipe, 2 x 5 GiB": (
        "8b", 2, 1024, {"quantization": "int8", "schedule": "gpipe", "max_memory": "5GiB"}
        | {"batch_size": 8},
    ),
    "7b 16-bit, v, 2 x 5.6 GiB": (
        "7b", 2, 2048, {"quantization": "none", "schedule": "v", "max_memory": "5.6GiB"}
        | {"batch_size": 6},
    ),
    "13b, 2 x 4.1 GiB, mixed lengths": (
        "13b", 2, 0, {"max_memory": "4.1GiB", "batch_size": 24}
    ),
    # The model was fitted to none of the rest.
    "unfitted: 13b int8, 7 + 5 GiB, mixed lengths": (
        "13b", 2, 0, {"quantization": "int8", "max_memory": "7GiB,5GiB", "batch_size": 32}
    ),
    "unfitted: 8b 16-bit, 2 x 8 GiB": (
        "8b", 2, 1024, {"quantization": "none", "max_memory": "8GiB", "schedule": "1f1b"}
    ),
    "unfitted: 7b, 2 x 3.5 GiB": ("7b", 2, 2048, {"max_memory": "3.5GiB", "batch_size": 8}),
    "unfitted: 7b, old card, 3 x 4 GiB": (
        "7b", 3, 768, {"dtype": "float16", "max_memory": "4GiB", "batch_size": 12}
    ),
    "unfitted: qwen3 experts, 2 x 20 GiB": (
        "qwen3_moe", 2, 1024, {"max_memory": "20GiB", "batch_size": 24}
    ),
    "unfitted: mixtral, mixed lengths": (
        "mixtral-slice", 2, 0, {"max_memory": "12GiB", "batch_size": 48}
    ),
    "unfitted: 8b, graphs, 3 x 8 GiB": (
        "8b", 3, 1024, GRAPHS | {"max_memory": "8GiB", "micro_batch_tokens": 3072, "batch_size": 18}
    ),
    "unfitted: 13b int8, graphs, gpipe": (
        "13b", 2, 384, GRAPHS | {"quantization": "int8", "schedule": "gpipe", "batch_size": 8}
        | {"micro_batch_tokens": 768},
    ),
    "unfitted: 1b, graphs, mixed lengths": (
        "1b", 2, 0, GRAPHS | {"schedule": "1f1b", "batch_size": 40, "micro_batch_tokens": 2560}
    ),
    "unfitted: qwen3, head alone, mixed lengths": (
        "qwen3-slice", 2, 0, {"partition": "8,0", "batch_size": 32, "micro_batch_tokens": 2560}
    ),
    "unfitted: 8b, 12 + 8 GiB, mixed lengths": (
        "8b", 2, 0, {"max_memory": "12GiB,8GiB", "batch_size": 64}
    ),
}  # fmt: skip


def make_job(
    folder: Path, shape: str, num_stages: int, length: int, changes: dict[str, Any]
) -> Job:
    settings: dict[str, Any] = {"batch_size": 16, "num_stages": num_stages, "shuffle": False}
    settings |= changes
    options = Options(model_name_or_path=str(write_config(folder, shape)), **settings)
    draw, rows = random.Random(0), []
    for _ in range(settings["batch_size"]):
        ids = draw.choices(range(2048), k=length or draw.randint(64, 1024))
        prompt = 0 if length else len(ids) // 3
        rows.append(("", {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}))
    return Job(options, num_stages, changes.get("dtype", "bfloat16"), [(rows, 1)])


def run_stage(job: Job, plan: Plan, stage: int, batches: Any, device: torch.device) -> Any:
    """The seconds of each pass and of the update, and the peak memory."""
    meter = Meter(device)
    meter.reset_peak()
    specs = chunk_specs(loader := job.loader(device, None), plan)
    chunks = {c: [spec.build() for spec in specs[c]] for c in plan.schedule.chunks_of(stage)}
    alone = Stage(loader, plan, stage, chunks, job.options)
    executor, optimizer = alone.executor, alone.optimizer
    alone.try_out(job.workload)  # as a run does: memory is planned for the fullest step
    rounds = []
    # The first rounds warm up and capture. A short step follows the host's jitter, so is repeated.
    for _ in range(1 + plan.cuda_graphs + (3 if plan.step_seconds < 2 else 1)):
        executor.run(batches, NoNeighbours(alone.allocate), 1.0)
        start = meter.mark()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        update = meter.seconds(start, meter.mark())
        computed = (s for s in executor.spans() if s.instruction.action is Action.COMPUTE)
        rounds.append(({s.instruction.work: s.end - s.start for s in computed}, update))
    timed = sorted(rounds[1 + plan.cuda_graphs :], key=lambda each: sum(each[0].values()))
    return *timed[len(timed) // 2], meter.peak_bytes()


def compare(job: Job, num_stages: int, world: World) -> dict[str, Any]:
    assert job.data
    steps, loader = job.data[1], job.loader(world.device, None)
    card = measure(
        world, survey(world, job.shape, Link(1, 0)), loader, job.workload, job.options
    ).cards[0]
    del loader
    listed = catalogue.estimate([card.name] * num_stages, job.workload)
    profile = Profile(job.shape, (card,) * num_stages, listed.link, True)
    report = job.plan(profile.with_memory(job.memory_limits))
    plan = report.plan
    from_catalogue = replay(
        plan, job.workload, report.profile.with_timings(listed), job.options.recompute
    )

    batcher = MicroBatcher.of(plan, profile, 0, 0)
    batches = batcher.rows(steps.examples, steps.indices(1), 1)
    passes, updates, peaks = zip(
        *(run_stage(job, plan, stage, batches, world.device) for stage in range(num_stages)),
        strict=True,
    )
    seconds = {work: each for stage in passes for work, each in stage.items()}
    route = list(product(range(len(plan.chunks)), (False, True)))
    durations = [
        [seconds[Pass(index, *hop)] for hop in route]
        + [profile.link.seconds(2 * job.shape.hidden * len(batch.positions))]
        for index, batch in enumerate(batches)
    ]
    step_seconds = simulator(plan.schedule, len(batches)).seconds(durations) + max(updates)
    free, total = torch.cuda.mem_get_info()
    return {
        "plan": report.to_json(),
        "timings": card.timings.__dict__,
        "catalogue_step_seconds": from_catalogue,
        "projected_step_seconds": step_seconds,
        "projected_tokens_per_second": sum(job.workload.lengths) / step_seconds,
        "busy_seconds": [sum(stage.values()) for stage in passes],
        "allocated_bytes": [allocated for allocated, _ in peaks],
        "reserved_bytes": [reserved for _, reserved in peaks],
        "context_bytes": total - free - torch.cuda.memory_reserved(),
    }


def summary(found: dict[str, Any]) -> str:
    """Each ratio is the prediction over the measurement."""
    plan, step = found["plan"], found["projected_step_seconds"]
    whole = [reserved + found["context_bytes"] for reserved in found["reserved_bytes"]]

    def ratios(key: str, measured: list[float]) -> str:
        pairs = zip(plan["devices"], measured, strict=True)
        return " ".join(f"{device[key] / value:.3f}" for device, value in pairs)

    return (
        f"{plan['schedule']} {plan['partition']}, {plan['num_micro_batches']} x "
        f"{plan['micro_batch_tokens']}{' from graphs' * plan['cuda_graphs']}, "
        f"{found['projected_tokens_per_second']:,.0f} tokens/s\n"
        f"  step {plan['step_seconds'] / step:.3f} "
        f"(catalogue {found['catalogue_step_seconds'] / step:.3f}); "
        f"busy {ratios('busy_seconds', found['busy_seconds'])}\n"
        f"  memory {ratios('peak_bytes', whole)}"
    )


def main() -> None:
    parser = results.command_line(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases with these in the name")
    args = parser.parse_args()
    gc.freeze()  # as train does
    world, found = World(Sentinel()), []
    for label, (shape, num_stages, length, changes) in CASES.items():
        if any(part in label for part in args.only):
            pretend_old_card(OLD in label)
            with tempfile.TemporaryDirectory() as scratch:
                job = make_job(Path(scratch), shape, num_stages, length, changes)
            found.append({"label": label, **compare(job, num_stages, world)})
            print(f"{label}: {summary(found[-1])}")
            results.save(args.output / "stages_alone.json", found)


if __name__ == "__main__":
    main()
