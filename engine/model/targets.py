"""Which matrices get an adapter, of what rank and scale, and under which of peft's names."""

import math
import re
from dataclasses import dataclass
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from ..errors import UserError
from .architecture import Architecture

PREFIX = "base_model.model."
LORA_SUFFIXES = {"a": "lora_A.weight", "b": "lora_B.weight", "magnitude": "lora_magnitude_vector"}
_OF_EXPERTS = dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj"), "gate_up_proj")
_OF_EXPERTS["down_proj"] = "down_proj"
ROWS_SUFFIX = "token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class Target:
    """The adapter of one linear layer, or of one matrix of all a layer's experts."""

    owner: str
    """The path under which peft saves it."""
    rank: int
    scale: float
    in_features: int
    out_features: int
    num_experts: int = 1
    pool: int = 1
    """The neighbouring inputs that QA-LoRA averages, and that share a column of A."""

    def name(self, part: str) -> str:
        return f"{PREFIX}{self.owner}.{LORA_SUFFIXES[part]}"

    def shape(self, part: str) -> tuple[int, ...]:
        ranks = self.rank * self.num_experts
        shapes = {"a": (ranks, self.in_features // self.pool), "b": (self.out_features, ranks)}
        return shapes.get(part, (self.out_features,))


def find_targets(config: LoraConfig, model: Architecture, is_stored: bool) -> dict[str, Target]:
    """By path. `config` is rewritten so that stock peft finds the same ones."""
    found = {}
    linears = {p: s for index in range(model.num_layers) for p, s in model.linears(index).items()}
    names = sorted({path.rsplit(".", 1)[1] for path in linears})
    experts = {p: s for index in range(model.num_layers) for p, s in model.experts(index).items()}
    if experts and not is_stored:
        _aim_at_experts(config, names)
    if config.target_modules in ("all-linear", {"all-linear"}):
        config.target_modules = set(names)
    config.fan_in_fan_out = any(map(model.is_transposed, linears))
    ranks, alphas = config.rank_pattern or {}, config.alpha_pattern or {}

    def target(path: str, owner: str, outputs: int, inputs: int, count: int = 1) -> Target:
        rank = ranks.get(get_pattern_key(ranks, path), config.r)
        alpha = alphas.get(get_pattern_key(alphas, path), config.lora_alpha)
        scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        pool = config.qalora_group_size if config.use_qalora else 1
        if inputs % pool:
            raise UserError(f"qalora_group_size {pool} does not divide {path}'s {inputs} inputs.")
        return Target(owner, rank, scale, inputs, outputs, count, pool)

    for path, shape in linears.items():
        if config.target_modules and check_target_module_exists(config, path):
            found[path] = target(path, path, *shape)
    suffixes = tuple(f".{name}" for name in config.target_parameters or ())
    for path, (count, outputs, inputs) in experts.items():
        owner = path.rpartition(".")[0]
        # peft wraps the experts once for each matrix, so the first lies inside the second.
        is_inner = path.endswith("gate_up_proj") and f".{owner}.down_proj".endswith(suffixes)
        if f".{path}".endswith(suffixes):
            found[path] = target(path, owner + ".base_layer" * is_inner, outputs, inputs, count)
    if is_stored:
        return found
    if beyond := [n for n in config.layers_to_transform or () if n >= model.num_layers]:
        raise UserError(f"layers_to_transform: {beyond[0]} is past the model's last layer.")
    for name in config.target_modules or ():
        if not any(f".{path}".endswith(f".{name}") for path in found):
            raise UserError(
                f"lora_target_modules: no decoder layer has a linear layer called {name!r}. "
                f"Choose from {' '.join(names)}, or all-linear."
            )
    for option, pattern in (("rank_pattern", ranks), ("alpha_pattern", alphas)):
        if unused := pattern.keys() - {get_pattern_key(pattern, path) for path in found}:
            raise UserError(f"{option}: {unused.pop()} matches no adapted layer.")
    # peft would adapt modules of the same names elsewhere too, such as in a vision tower.
    others = (path for path, _ in model.skeleton.named_modules() if path not in linears)
    if config.target_modules and any(check_target_module_exists(config, path) for path in others):
        config.target_modules = "|".join(map(re.escape, found))
        config.layers_to_transform = None
    return found


def _aim_at_experts(config: Any, names: list[str]) -> None:
    """On such a model, peft too takes an MLP's names to mean the experts' matrices."""
    wanted = (
        {*names, *_OF_EXPERTS} if config.target_modules == {"all-linear"} else config.target_modules
    )
    matrices = {f"experts.{_OF_EXPERTS[name]}" for name in wanted & _OF_EXPERTS.keys()}
    config.target_modules = wanted - _OF_EXPERTS.keys()
    config.target_parameters = sorted(matrices) or None
    if matrices and (config.lora_dropout or config.use_dora or config.layers_to_transform):
        raise UserError(
            "Experts take no lora_dropout, use_dora or layers_to_transform. Leave those out, or "
            "name only the attention's layers in lora_target_modules."
        )
