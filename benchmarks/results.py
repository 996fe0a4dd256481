"""Writes a benchmark's figures as JSON, and as a bar chart."""

import argparse
import json
import os
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

PACKAGES = ("torch", "transformers", "peft", "bitsandbytes", "deepspeed", "liger-kernel", "unsloth")


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"), help="a folder")
    return parser


def save(file: Path, results: list[dict[str, Any]]) -> None:
    cards = [torch.cuda.get_device_name(card) for card in range(torch.cuda.device_count())]
    versions = {
        name: found.version for name in PACKAGES for found in metadata.distributions(name=name)
    }
    machine = {"cards": cards, "cores": len(os.sched_getaffinity(0)), "versions": versions}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(machine | {"results": results}, indent=1))


def save_rates(file: Path, title: str, results: list[dict[str, Any]]) -> None:
    """`file` with the suffixes .json and .png. Each result has a label, a rate and a note."""
    save(file.with_suffix(".json"), results)
    figure = Figure(figsize=(8, 1.2 + 0.32 * len(results)), layout="constrained")
    axes = figure.subplots()
    rates = [result["tokens_per_second"] for result in results]
    colours = ["tab:blue" if "plan" in result else "tab:gray" for result in results]
    bars = axes.barh([result["label"] for result in results], rates, color=colours)
    axes.bar_label(bars, list(map(_figure, results)), padding=3)
    axes.set(xlabel="tokens/s, measured", title=title, xlim=(0, 1.55 * max(rates)))
    axes.invert_yaxis()
    figure.savefig(file.with_suffix(".png"), dpi=110)


def save_steps(file: Path, title: str, traces: dict[str, Path]) -> None:
    """The passes in each of these Perfetto traces, on one time axis."""
    figure = Figure(figsize=(8, 0.8 + 0.7 * len(traces)), layout="constrained")
    for axes, (name, trace) in zip(
        figure.subplots(len(traces), sharex=True), traces.items(), strict=True
    ):
        passes = [
            e for e in json.loads(trace.read_text())["traceEvents"] if e.get("cat") == "compute"
        ]
        axes.barh(
            [f"rank {each['pid']}" for each in passes],
            [each["dur"] / 1e6 for each in passes],
            left=[each["ts"] / 1e6 for each in passes],
            color=["tab:orange" if each["args"]["backward"] else "tab:blue" for each in passes],
            edgecolor="white",
            linewidth=0.4,
        )
        axes.set_ylabel(name)
        axes.invert_yaxis()
    axes.set_xlabel(
        f"Seconds of one measured step: {title}. Blue is forward, orange backward.", size=8
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)


def show(results: list[dict[str, Any]], prefix: str = "") -> None:
    for result in results:
        print(f"{prefix}{result['label']:<44} {_figure(result)}", flush=True)


def _figure(result: dict[str, Any]) -> str:
    return f"{result['tokens_per_second']:,.0f} ({result['note']})"
