"""Examples and their statistics, for people."""

from itertools import groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from .progress import printable


def show_example(
    console: Console, title: str, input_ids: list[int], labels: list[int], tokenizer: Any | None
) -> None:
    """Supervised stretches are green; where there is no colour, they stand in double brackets."""
    supervised = [index > 0 and label >= 0 for index, label in enumerate(labels)]
    coloured = console.color_system is not None and not console.no_color
    legend = "green" if coloured else "in [[ ]]"
    console.print(
        f"{title}: {len(input_ids):,} tokens, {sum(supervised):,} supervised ({legend})",
        style="bold",
    )
    line = Text()
    for counts, run in groupby(zip(supervised, input_ids, strict=True), key=lambda pair: pair[0]):
        ids = [token for _, token in run]
        text = tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids)) + " "
        text = printable(text)
        line.append(
            f"[[{text}]]" if counts and not coloured else text, "green" if counts else "dim"
        )
    console.print(line, end="\n\n")


def show_summary(
    console: Console, lengths: np.ndarray, supervised: np.ndarray, num_cut: int, num_dropped: int
) -> None:
    least, median, high, most = np.percentile(lengths, (0, 50, 95, 100), method="nearest")
    console.print(
        f"Examples: {len(lengths):,}, with {lengths.sum():,} tokens, of which "
        f"{supervised.sum() / lengths.sum():.0%} are supervised\n"
        f"Lengths: least {least:,}, median {median:,}, 95th percentile {high:,}, most {most:,}\n"
        f"Rows cut at max_length: {num_cut:,}\n"
        f"Rows dropped with nothing to learn from: {num_dropped:,}"
    )
