"""Starts ranks on whatever this machine has, for the benchmarks and the tests.

Run as a module, it is one rank that trains once for each command line in a JSON file.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from engine.commands.main import free_port, run_rank

from . import forks

ROOT = Path(__file__).resolve().parents[1]


def start(
    num_ranks: int, command: Sequence[str], gpu: bool, env: Any = None, **popen: Any
) -> list[Any]:
    """`python *command` once per rank. With fewer cards than ranks, all share the first."""
    common = os.environ | (env or {})
    if num_ranks > 1:  # a lone process may be another trainer's, which these would mislead
        common |= {"WORLD_SIZE": str(num_ranks), "MASTER_PORT": str(free_port())}
    if not gpu:
        common["CUDA_VISIBLE_DEVICES"] = ""
    ranks = []
    for rank in range(num_ranks):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if num_ranks > 1 else {}
        if gpu and num_ranks > max(1, torch.cuda.device_count()):
            # NCCL refuses two ranks on one card, unless it takes them for two hosts.
            own |= {"LOCAL_RANK": "0", "NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}
        settings: dict[str, Any] = {"env": common | own, "cwd": ROOT} | popen
        ranks.append(subprocess.Popen([sys.executable, *command], **settings))
    return ranks


def wait(ranks: Sequence[Any]) -> list[int | None]:
    """Their exit statuses. If one fails, the others are stopped."""
    try:
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return codes


def run(num_ranks: int, command: Sequence[str], gpu: bool) -> None:
    check(wait(start(num_ranks, command, gpu)))


def flags(options: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items()]


def train_each(num_ranks: int, runs: Sequence[dict[str, Any]], gpu: bool) -> None:
    """One launch for all, which spares the imports between runs."""
    lines = list(map(flags, runs))
    if not gpu:
        check(wait(forks.start(num_ranks, "train", lines)))
        return
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(lines, file)
        file.flush()
        run(num_ranks, ["-m", "benchmarks.ranks", file.name], gpu)


def check(codes: list[int | None]) -> None:
    if any(codes):
        raise RuntimeError(f"the ranks ended with {codes}")


def metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def outcome(folder: Path) -> dict[str, Any]:
    """A finished run's rate and memory, over its steps after the first, and its plan."""
    steps = [line for line in metrics(folder) if "loss" in line][1:]
    rates = [line["num_tokens"] / line["step_seconds"] for line in steps]
    plan = json.loads((folder / "plan.json").read_text())
    # What a CUDA graph's pool holds between replays does not count as allocated.
    peak = "peak_reserved_bytes" if plan["cuda_graphs"] else "peak_allocated_bytes"
    return {
        "tokens_per_second": statistics.median(rates),
        "spread": [min(rates), max(rates)],
        "step_seconds": statistics.median(line["step_seconds"] for line in steps),
        "peak_bytes": max(rank[peak] for rank in steps[-1]["ranks"]),
        "ranks": steps[-1]["ranks"],
        "plan": plan,
    }


if __name__ == "__main__":
    run_rank("train", *json.loads(Path(sys.argv[1]).read_text()))
