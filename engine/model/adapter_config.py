"""An adapter's settings, under peft's names: from the options, or from a peft folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft import LoraConfig

from ..config import Options
from ..errors import UserError
from .quantized import group_size

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

SUPPORTED = (
    "r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules", "use_rslora",
    "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern", "use_dora",
    "modules_to_save", "trainable_token_indices", "target_parameters", "use_qalora",
    "qalora_group_size",
)  # fmt: skip
_UNSUPPORTED = ("layer_replication", "alora_invocation_tokens", "ensure_weight_tying")
"""Settings that change the result. The others that do so also show in the adapter's tensors."""
SCATTERED = (
    "use_qalora: act-order has scattered this checkpoint's groups, so no adapter could be merged "
    "into its zero points. Use plain LoRA, or a checkpoint without desc_act."
)


def new_config(options: Options, more_tokens: Sequence[int] = ()) -> LoraConfig:
    """all-linear stays in the list of targets until the model's own names replace it."""
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=options.lora_target_modules,
        use_rslora=options.use_rslora,
        use_dora=options.use_dora,
        rank_pattern=_pattern("rank_pattern", options.rank_pattern, int),
        alpha_pattern=_pattern("alpha_pattern", options.alpha_pattern, float),
        layers_to_transform=_numbers("layers_to_transform", options.layers_to_transform),
        modules_to_save=options.modules_to_save or None,
        trainable_token_indices=_numbers(
            "trainable_token_indices", [*options.trainable_token_indices, *map(str, more_tokens)]
        ),
        use_qalora=options.use_qalora,
        **{"qalora_group_size": options.qalora_group_size} if options.use_qalora else {},
    )


def read_config(folder: Path, option: str) -> LoraConfig:
    try:
        stored = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
        settings = {key: stored[key] for key in SUPPORTED if key in stored}
        config = LoraConfig(task_type="CAUSAL_LM", **settings)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{option}: cannot read {folder / CONFIG_FILE}: {error}") from None
    if stored.get("peft_type") != "LORA" or not (config.target_modules or config.target_parameters):
        raise UserError(f"{option}: {folder} is not a LoRA adapter with target_modules.")
    for key in _UNSUPPORTED:
        if stored.get(key):
            raise UserError(f"{option}: {folder} sets {key}, which is not supported.")
    # These methods subtract the starting adapter from the base, which is then another model.
    altering = ("pissa", "olora", "corda", "loftq", "lora_ga")
    if str(stored.get("init_lora_weights")).startswith(altering):
        raise UserError(f"{option}: {folder} needs an altered base; convert it to plain LoRA.")
    config.base_model_name_or_path = stored.get("base_model_name_or_path")
    config.revision = stored.get("revision")
    return config


def settle_pooling(config: LoraConfig, stored: dict[str, Any], format_name: str) -> None:
    """QA-LoRA merges only if each group of the GPTQ checkpoint lies within one pool of inputs."""
    group = group_size(stored)
    if not format_name.startswith("gptq") or group < 1:
        raise UserError(
            f"use_qalora needs a GPTQ checkpoint with groups, and this is {format_name}."
        )
    if stored.get("desc_act") and not stored.get("static_groups"):
        raise UserError(SCATTERED)
    if config.use_dora:
        raise UserError("Give use_qalora or use_dora, but not both.")
    config.qalora_group_size = config.qalora_group_size or group
    if config.qalora_group_size % group:
        raise UserError(f"qalora_group_size must be a multiple of the checkpoint's, {group}.")


def _numbers(option: str, words: list[str]) -> list[int] | None:
    if not all(word.isdecimal() for word in words):
        raise UserError(f"{option} must be whole numbers, such as 0 1 2, not {' '.join(words)}.")
    return sorted(set(map(int, words))) or None


def _pattern(option: str, entries: list[str], kind: Any) -> dict[str, Any]:
    try:
        found = {name: kind(value) for name, value in (each.rsplit("=", 1) for each in entries)}
    except ValueError:
        found = {"": 0}
    if not all(name and value > 0 for name, value in found.items()):
        raise UserError(f"{option} must be entries such as q_proj=8, not {' '.join(entries)}.")
    return found
