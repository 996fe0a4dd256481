"""What a finished run shows of itself: a model card, and a plot of its loss."""

import html
import json
from typing import Any

import numpy as np

WIDTH, HEIGHT, MARGIN, MOST_POINTS = 640, 320, 48, 600


def model_card(hub_name: str | None, facts: dict[str, Any], lines: list[dict[str, Any]]) -> str:
    """It may be published, so it names no path and no data."""
    front = {
        "library_name": "peft",
        "pipeline_tag": "text-generation",
        "tags": ["lora", "stagetune"],
    }
    front |= {"base_model": hub_name} if hub_name else {}
    rows = {
        "Objective": facts["objective"],
        "Base weights in training": facts["quantization"],
        "Trained weights": f"{facts['num_trainable']:,}",
        "Examples": f"{facts['num_examples']:,}",
        "Steps": f"{facts['num_steps']:,} of {facts['batch_size']:,} examples",
    }
    for label, key in (("Last loss", "loss"), ("Last validation loss", "eval_loss")):
        if values := [line[key] for line in lines if line.get(key) is not None]:
            rows[label] = f"{values[-1]:.4f}"
    return (
        "---\n"
        + "".join(f"{key}: {json.dumps(value)}\n" for key, value in front.items())
        + "---\n\n# LoRA adapter\n\nTrained with stagetune, for peft.\n\n| | |\n|---|---|\n"
        + "".join(f"| {label} | {value} |\n" for label, value in rows.items())
        + "\n![Loss](loss.svg)\n"
    )


def loss_plot(lines: list[dict[str, Any]]) -> str:
    curves = {}
    for key, colour in (("loss", "#1f77b4"), ("eval_loss", "#d95f02")):
        if points := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
            groups = np.array_split(np.array(points, float), min(len(points), MOST_POINTS))
            curves[key, colour] = np.array([group.mean(axis=0) for group in groups])
    every = np.concatenate([*curves.values()] or [np.zeros((1, 2))])
    low, high = every.min(axis=0), every.max(axis=0)
    scale = (WIDTH - 2 * MARGIN, 2 * MARGIN - HEIGHT) / np.maximum(high - low, 1e-9)
    bottom, right = HEIGHT - MARGIN, WIDTH - MARGIN
    parts = [f'<path d="M{MARGIN} {MARGIN}V{bottom}H{right}" fill="none" stroke="gray"/>']
    labels = [(4, MARGIN, f"{high[1]:.3g}", "gray"), (4, bottom, f"{low[1]:.3g}", "gray")]
    labels += [
        (x, bottom + 18, f"step {at:.0f}", "gray")
        for x, at in ((MARGIN, low[0]), (right - 40, high[0]))
    ]
    for index, ((key, colour), curve) in enumerate(curves.items()):
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in (curve - low) * scale + (MARGIN, bottom))
        path += f" {path}" * (len(curve) == 1)  # a dot
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2" '
            'stroke-linecap="round"/>'
        )
        labels.append((right - 80, MARGIN + 16 * index, key, colour))
    parts += [
        f'<text x="{x}" y="{y}" fill="{c}">{html.escape(text)}</text>' for x, y, text, c in labels
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'font-family="sans-serif" font-size="12">{"".join(parts)}</svg>\n'
    )
