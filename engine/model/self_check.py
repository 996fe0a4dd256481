"""Compares a shrunken copy of a model, staged and packed, with the stock one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from ..config import Options
from ..errors import UserError, first_line
from .adapter_config import new_config
from .adapters import Adapters
from .architecture import Architecture, without_noise
from .loading import Loader
from .row import Row
from .stages import Decoder, Embedding, Head, run_layers
from .weights import Weights

VOCABULARY, WINDOW = 64, 5
MOST_WEIGHTS = 10**8
TOLERANCE = 1e-3
SEQUENCES = ([3, 9, 4, 7, 1, 8, 6, 2, 5, 9, 3, 4], [5, 2, 8], [6, 1, 7, 7, 2, 4, 8, 3])

Packer = Callable[[Iterable[tuple[list[int], list[int]]], torch.device], tuple[Tensor, Row]]
"""Lays ids and their labels end to end, in the order given."""


@dataclass
class _InMemory:
    tensors: dict[str, Tensor]
    name: str = "the shrunken copy"

    @property
    def shards(self) -> dict[str, str]:
        return dict.fromkeys(self.tensors, "")

    def read(self, name: str) -> Tensor:
        return self.tensors[name]

    def read_ahead(self, names: Iterable[str]) -> None:
        pass


def self_check(architecture: Architecture, pack: Packer) -> None:
    """Raises a refusal that says what differed."""
    try:
        fault = _difference(_shrunken(architecture), pack)
    except UserError:
        raise
    except Exception as error:  # the family's code may raise anything
        fault = f"a shrunken copy of it did not run in stages ({first_line(error)})"
    if fault:
        raise architecture.refusal(fault)


def _shrunken(architecture: Architecture) -> PreTrainedConfig:
    """With every layer, and heads as wide; windows shrink until the sequences exceed them."""
    config = without_noise(architecture.config)
    heads = config.num_attention_heads
    grouped = (getattr(config, "num_key_value_heads", None) or heads) < heads
    changes: dict[str, Any] = {"hidden_size": 2 * (config.hidden_size // heads)}
    changes |= {"num_attention_heads": 2, "vocab_size": VOCABULARY}
    for name, value in vars(config).items():
        if name.endswith("token_id"):
            changes[name] = None
        elif type(value) not in (int, float) or not value:
            continue
        elif name == "num_key_value_heads":
            changes[name] = 2 - grouped
        elif name.endswith(("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size")):
            changes[name] = 32
        elif name in ("num_experts", "num_local_experts", "n_routed_experts"):
            changes[name] = 4
        elif name == "num_experts_per_tok":
            changes[name] = min(value, 2)
        elif name.endswith(("window", "window_size", "chunk_size")):
            changes[name] = WINDOW if value < architecture.max_length else value
        elif name == "attn_logit_softcapping":
            changes[name] = 1.0
    for name, value in changes.items():
        setattr(config, name, value)
    vars(config).pop("quantization_config", None)
    return config


def _difference(config: PreTrainedConfig, pack: Packer) -> str | None:
    small = Architecture(config, max(map(len, SEQUENCES)), torch.float32)
    if small.skeleton.num_parameters() > MOST_WEIGHTS:
        return "its config has sizes that are unknown here, so it cannot be checked"
    stock = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    )
    draw = torch.Generator().manual_seed(0)
    for weight in stock.eval().requires_grad_(False).parameters():
        noise = torch.randn(weight.shape, generator=draw)
        weight.copy_(noise * config.hidden_size**-0.5 if weight.dim() > 1 else weight + noise / 5)

    weights, cpu = Weights(_InMemory(stock.state_dict()), small), torch.device("cpu")
    adapters = Adapters(new_config(Options()), None, small, 0)
    loader = Loader(small, adapters, weights, "none", "exact", cpu)
    layers = [Embedding(loader), *(Decoder(loader, i, False) for i in range(small.num_layers))]
    input_ids, row = pack(zip(SEQUENCES, SEQUENCES, strict=True), cpu)
    found = Head(loader).logits(
        run_layers(layers, input_ids, row), torch.arange(len(row.positions))
    )
    for ours, ids in zip(found.detach().split(list(map(len, SEQUENCES))), SEQUENCES, strict=True):
        (theirs,) = stock(input_ids=torch.tensor([ids]), use_cache=False).logits
        errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
        if wrong := (~(errors < TOLERANCE)).nonzero().flatten().tolist():
            place = "a row's first sequence" if ids is SEQUENCES[0] else "a later one in its row"
            return (
                f"on a shrunken copy, the staged logits differ from the stock ones by "
                f"{errors.max():.1%}, from token {wrong[0] + 1} of {place}"
            )
    return None
