"""Which linear layers get a LoRA adapter, with which settings and starting weights."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..config import Options
from ..errors import UserError
from .architecture import Architecture
from .source import Source, seeded

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_SUPPORTED = (
    "r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules", "use_rslora",
    "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern",
)  # fmt: skip
_UNSUPPORTED = ("use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens")
"""Settings that change the result. The others that do so also show in the adapter's tensors."""


def tensor_name(path: str, matrix: str) -> str:
    """peft's name for matrix "A" or "B" of the linear layer at `path`."""
    return f"base_model.model.{path}.lora_{matrix}.weight"


@dataclass(frozen=True)
class Target:
    """The adapter of one linear layer."""

    rank: int
    scale: float
    in_features: int
    out_features: int

    @property
    def num_weights(self) -> int:
        return self.rank * (self.in_features + self.out_features)

    def shape(self, matrix: str) -> tuple[int, int]:
        return (self.rank, self.in_features) if matrix == "A" else (self.out_features, self.rank)


class Adapters:
    """All adapters of a model, from the options or from a peft folder."""

    def __init__(self, options: Options, architecture: Architecture) -> None:
        self.seed = options.seed
        self.folder = Path(options.init_adapter).expanduser() if options.init_adapter else None
        self.config = _read_config(self.folder) if self.folder else _new_config(options)
        linears = {
            path: linear
            for index in range(architecture.num_layers)
            for path, linear in architecture.linears(index).items()
        }
        names = sorted({path.rsplit(".", 1)[1] for path in linears})
        if self.config.target_modules == "all-linear":
            self.config.target_modules = set(names)
        self.targets = {
            path: self._target(path, linear)
            for path, linear in linears.items()
            if check_target_module_exists(self.config, path)
        }
        by_layer = [
            [self.targets[path] for path in paths if path in self.targets]
            for paths in map(architecture.linears, range(architecture.num_layers))
        ]
        self.weights_per_layer = [sum(target.num_weights for target in own) for own in by_layer]
        self.num_weights = sum(self.weights_per_layer)
        self.ranks_per_layer = [sum(target.rank for target in own) for own in by_layer]
        if self.folder:
            self._check_tensors(self.folder / WEIGHTS_FILE)
            return
        for name in self.config.target_modules:
            if not any(f".{path}".endswith(f".{name}") for path in self.targets):
                raise UserError(
                    f"lora_target_modules: no decoder layer has a linear layer called {name!r}. "
                    f"Choose from {' '.join(names)}, or all-linear."
                )

    def settings(self) -> dict[str, Any]:
        """What makes these the adapters that they are, under the options' names."""
        found = {key: getattr(self.config, key) for key in _SUPPORTED}
        names = {"r": "lora_r", "target_modules": "lora_target_modules"}
        return {names.get(k, k): sorted(v) if isinstance(v, set) else v for k, v in found.items()}

    def config_text(self, source: Source) -> str:
        """adapter_config.json"""
        config = replace(self.config, base_model_name_or_path=source.name, revision=source.revision)
        return json.dumps(config.to_dict(), indent=2, sort_keys=True, default=sorted)

    def initial(self, path: str, matrix: str) -> Tensor:
        """A float32 starting matrix: the stored one, or one drawn as peft draws it."""
        name, target = tensor_name(path, matrix), self.targets[path]
        if self.folder:
            with safe_open(self.folder / WEIGHTS_FILE, "pt") as stored:
                tensor: Tensor = stored.get_tensor(name).to(torch.float32, copy=True)
            return tensor
        tensor = torch.zeros(target.shape(matrix))
        if matrix == "A":
            generator = seeded(name, self.seed, tensor.device)
            nn.init.kaiming_uniform_(tensor, a=math.sqrt(5), generator=generator)
        return tensor

    def channel_keys(self, path: str) -> Tensor:
        """The adapter's half of what decides its dropout masks."""
        keys = torch.empty(self.targets[path].in_features, dtype=torch.int32)
        return keys.random_(-(2**31), 2**31, generator=seeded(path, self.seed, keys.device))

    def _target(self, path: str, linear: nn.Linear) -> Target:
        ranks, alphas = self.config.rank_pattern or {}, self.config.alpha_pattern or {}
        rank = ranks.get(get_pattern_key(ranks, path), self.config.r)
        alpha = alphas.get(get_pattern_key(alphas, path), self.config.lora_alpha)
        scale = alpha / (math.sqrt(rank) if self.config.use_rslora else rank)
        return Target(rank, scale, linear.in_features, linear.out_features)

    def _check_tensors(self, file: Path) -> None:
        try:
            with safe_open(file, "pt") as stored:
                names = stored.keys()
                found = {name: tuple(stored.get_slice(name).get_shape()) for name in names}
        except (OSError, SafetensorError) as error:
            raise UserError(f"init_adapter: cannot read {file}: {error}") from None
        wanted = {
            tensor_name(path, matrix): target.shape(matrix)
            for path, target in self.targets.items()
            for matrix in "AB"
        }
        for name in sorted(found.keys() | wanted.keys()):
            if found.get(name) != wanted.get(name):
                raise UserError(
                    f"init_adapter: {name} is {found.get(name, 'absent')} in {file}, but plain "
                    f"LoRA on this model's layers needs it to be {wanted.get(name, 'absent')}."
                )
        if not wanted:
            raise UserError(f"init_adapter: {file} adapts no layer of this model.")


def _new_config(options: Options) -> LoraConfig:
    names = options.lora_target_modules
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules="all-linear" if names == ["all-linear"] else names,
    )


def _read_config(folder: Path) -> LoraConfig:
    try:
        stored = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
        settings = {key: stored[key] for key in _SUPPORTED if key in stored}
        config = LoraConfig(task_type="CAUSAL_LM", **settings)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"init_adapter: cannot read {folder / CONFIG_FILE}: {error}") from None
    if stored.get("peft_type") != "LORA" or not config.target_modules:
        raise UserError(f"init_adapter: {folder} is not a LoRA adapter with target_modules.")
    for key in _UNSUPPORTED:
        if stored.get(key):
            raise UserError(f"init_adapter: {folder} sets {key}, which is not supported.")
    # These methods subtract the starting adapter from the base, which is then another model.
    if str(stored.get("init_lora_weights")).startswith(
        ("pissa", "olora", "corda", "loftq", "lora_ga")
    ):
        raise UserError(f"init_adapter: {folder} needs an altered base; convert it to plain LoRA.")
    return config
