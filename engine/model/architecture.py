"""The stock model without weights, and where its parts are."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from ..errors import UserError
from .attention import ATTENTION

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""Linear layers that read the same input, in the order that the stock layer calls them."""
SUITS_FP8 = ("gate_proj", "gate_up_proj")
"""The stacks that run in FP8 forward. Outliers in the others' inputs magnify its rounding."""


class Architecture:
    """A meta-device skeleton. Parts are named by their path in the stock causal-LM model."""

    embedding = "model.embed_tokens"
    norm = "model.norm"
    head = "lm_head"
    layers = "model.layers"

    def __init__(self, config: PreTrainedConfig, max_length: int) -> None:
        _check_supported(config, max_length)
        self.max_length = max_length
        self.quantization = _stored_format(getattr(config, "quantization_config", None) or {})
        """The format of a checkpoint that is already quantized."""
        with torch.device("meta"):
            self.skeleton = AutoModelForCausalLM.from_config(
                deepcopy(config), attn_implementation=ATTENTION
            )
        self.config = self.skeleton.config
        self.num_layers: int = self.config.num_hidden_layers

    def layer(self, index: int) -> str:
        return f"{self.layers}.{index}"

    def parts(self) -> list[str]:
        """The embedding, each decoder layer, and the head."""
        return [self.embedding, *map(self.layer, range(self.num_layers)), self.head]

    def part(self, path: str) -> nn.Module:
        module: nn.Module = self.skeleton.get_submodule(path)
        return module

    def linears(self, index: int) -> dict[str, nn.Linear]:
        """A decoder layer's linear layers, by full path."""
        modules = self.part(self.layer(index)).named_modules(prefix=self.layer(index))
        return {path: module for path, module in modules if isinstance(module, nn.Linear)}

    def stacks(self, index: int) -> list[list[str]]:
        """The same paths, with siblings grouped."""
        groups: dict[tuple[str, str], list[str]] = {}
        for path in self.linears(index):
            parent, name = path.rsplit(".", 1)
            first = next((group[0] for group in SIBLINGS if name in group), name)
            groups.setdefault((parent, first), []).append(path)
        return list(groups.values())

    def rotary_table(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The stock cosines and sines of every position: (2, max_length, head dim)."""
        rotary = type(self.skeleton.model.rotary_emb)(self.config).to(device)
        positions = torch.arange(self.max_length, device=device)[None]
        return torch.cat(rotary(torch.empty(0, dtype=dtype, device=device), positions))


def _stored_format(settings: dict[str, Any]) -> str | None:
    if not settings:
        return None
    if (method := settings.get("quant_method", "bitsandbytes")) != "bitsandbytes":
        raise UserError(
            f"model_name_or_path: this checkpoint is quantized with {method}, and only "
            "bitsandbytes is supported. Name its 16-bit original, which is quantized as it loads."
        )
    if not settings.get("load_in_4bit"):
        return "int8"
    name = "nf4" if settings.get("bnb_4bit_quant_type") == "nf4" else "fp4"
    return name if settings.get("bnb_4bit_use_double_quant") else f"{name}-single"


def _check_supported(config: PreTrainedConfig, max_length: int) -> None:
    if config.model_type != "llama":
        raise UserError(
            f"model_name_or_path: this is a {config.model_type!r} model; only 'llama' is supported."
        )
    if config.attention_dropout:
        raise UserError("model_name_or_path: attention_dropout in config.json must be 0.")
    rope = config.rope_parameters
    # Past this length these two choose their frequencies per example, and one table would be wrong.
    limit = {
        "dynamic": config.max_position_embeddings,
        "longrope": rope.get("original_max_position_embeddings", config.max_position_embeddings),
    }.get(rope["rope_type"], max_length)
    if max_length > limit:
        raise UserError(
            f"max_length: with {rope['rope_type']} RoPE, this model takes at most {limit} tokens."
        )
