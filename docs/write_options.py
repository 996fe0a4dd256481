"""Writes docs/options.md from engine/config.py: python docs/write_options.py"""

from dataclasses import fields
from pathlib import Path

from engine.commands.arguments import default_of, describe
from engine.config import (
    EvaluateOptions,
    GenerateOptions,
    LaunchOptions,
    MergeOptions,
    PlanOptions,
    PreviewOptions,
)

INTRODUCTION = """# Options

Give an option as a flag (`--lora_r 32`, or `--lora-r 32`), or as a line of a YAML file named by
`--config` (`lora_r: 32`). Flags win over the file. A run's `resolved_config.yaml` is such a file.
The last groups belong to single commands: Launch to those that start ranks, Plan to `plan`,
Preview to `preview`, Use to `evaluate` and `generate`, Evaluate and Generate to one of them, and
Output to all four. `merge` and `export` take only the options under Merge.

This page is written by `python docs/write_options.py`.
"""


def page() -> str:
    text, group = INTRODUCTION, None
    kinds = (
        LaunchOptions,
        PlanOptions,
        PreviewOptions,
        EvaluateOptions,
        GenerateOptions,
        MergeOptions,
    )
    for option in {
        (f.name, f.metadata["group"]): f for kind in kinds for f in fields(kind)
    }.values():
        if option.metadata["group"] != group:
            group = option.metadata["group"]
            text += f"\n## {group}\n\n| Option | Takes | Default | Meaning |\n|---|---|---|---|\n"
        default = default_of(option)
        spelled = " ".join(default) if isinstance(default, list) else str(default).lower()
        shown = "" if default in (None, []) else f"`{spelled}`"
        text += f"| `{option.name}` | {describe(option.type)} | {shown} | "
        text += f"{option.metadata['help']} |\n"
    return text


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(page())
