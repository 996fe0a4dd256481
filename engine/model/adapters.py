"""What is trained: which linear layers get an adapter, what else learns, and from which values."""

import hashlib
import json
import math
import re
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from ..errors import UserError
from .adapter_config import SUPPORTED
from .architecture import Architecture
from .linear import unpooled
from .source import Source, seeded
from .stored_adapter import Stored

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


class Adapters:
    """All that a model trains, from the options or from a peft folder."""

    def __init__(
        self,
        config: LoraConfig,
        stored: Stored | None,
        model: Architecture,
        seed: int,
        trains: bool = True,
    ) -> None:
        """With nothing `stored`, only a model that `trains` gets new adapters."""
        self.config, self.seed = deepcopy(config), seed
        self.needs_order = trains and config.use_qalora
        """Whether a checkpoint's groups must hold neighbouring inputs."""
        self.folder = stored.folder if stored else None
        self._tensors = stored.tensors if stored else {}
        self.saved = self._saved(model)
        """The modules that are trained whole."""
        self.targets = self._targets(model) if stored or trains else {}
        self.rows = self._rows(model)
        """The trained token ids of the embedding and of the head. A tied head has no entry."""

        parts = list(LORA_SUFFIXES)[: 2 + self.config.use_dora]
        self.shapes = {
            target.name(part): target.shape(part)
            for target in self.targets.values()
            for part in parts
        }
        """Of every trained tensor, under peft's name for it."""
        for path in self.saved:
            named = model.part(path).named_parameters(PREFIX + path)
            self.shapes |= {name: tuple(weight.shape) for name, weight in named}
        for path, ids in self.rows.items():
            self.shapes[f"{PREFIX}{path}.{ROWS_SUFFIX}"] = len(ids), model.config.hidden_size

        layers = list(map(model.layer, range(model.num_layers)))
        self.weights_per_layer = list(map(self._weights_in, layers))
        self.ranks_per_layer = [
            sum(self.targets[path].rank for path in model.linears(index) if path in self.targets)
            for index in range(model.num_layers)
        ]
        self.embedding_weights = self._weights_in(model.embedding)
        self.is_tied = model.tied and model.embedding in self.rows and model.head not in self.saved
        """Whether the head and the embedding share their trained rows."""
        self.head_weights = self._weights_in(model.embedding if self.is_tied else model.head)
        self.num_weights = sum(map(math.prod, self.shapes.values()))
        if stored:
            self._check_tensors(stored.folder, stored.option, model)

    def settings(self) -> dict[str, Any]:
        """What makes these the adapters that they are, under the options' names."""
        found = {key: getattr(self.config, key) for key in SUPPORTED}
        names = {"r": "lora_r", "target_modules": "lora_target_modules"}
        return {names.get(k, k): sorted(v) if isinstance(v, set) else v for k, v in found.items()}

    def fingerprint(self) -> str | None:
        """Of the starting values, unless they leave the model as it is."""
        digest = hashlib.sha256()
        for name in sorted(self._tensors):
            digest.update(self._tensors[name].float().numpy().tobytes())
        return digest.hexdigest() if self.folder else None

    def why_merge(self) -> str | None:
        """What it has beyond low-rank matrices, if anything."""
        kinds = {"DoRA's magnitudes": self.config.use_dora, "whole modules": self.saved}
        kinds |= {"trained token rows": self.rows, "adapted experts": self.config.target_parameters}
        return " and ".join(name for name, has in kinds.items() if has) or None

    def config_text(self, source: Source) -> str:
        """adapter_config.json"""
        config = replace(self.config, base_model_name_or_path=source.name, revision=source.revision)
        return json.dumps(config.to_dict(), indent=2, sort_keys=True, default=sorted)

    def stored(self, name: str) -> Tensor | None:
        """In float32, if there is a folder."""
        return self._tensors[name].to(torch.float32, copy=True) if self.folder else None

    def initial(self, path: str, part: str) -> Tensor:
        """The stored A or B, or one drawn as peft draws it."""
        name = self.targets[path].name(part)
        if (tensor := self.stored(name)) is None:
            tensor = torch.zeros(self.shapes[name])
            if part == "a":
                generator = seeded(name, self.seed, tensor.device)
                nn.init.kaiming_uniform_(tensor, a=math.sqrt(5), generator=generator)
        return tensor

    def matrices(self, path: str) -> tuple[Tensor, Tensor]:
        """A and B as plain LoRA with a scale of 1 would have them."""
        target = self.targets[path]
        return unpooled(self.initial(path, "a"), target.pool), self.initial(
            path, "b"
        ) * target.scale

    def channel_keys(self, path: str) -> Tensor:
        """The adapter's half of what decides its dropout masks."""
        keys = torch.empty(self.targets[path].in_features, dtype=torch.int32)
        return keys.random_(-(2**31), 2**31, generator=seeded(path, self.seed, keys.device))

    def _weights_in(self, path: str) -> int:
        own = (shape for name, shape in self.shapes.items() if name.startswith(f"{PREFIX}{path}."))
        return sum(map(math.prod, own))

    def _targets(self, model: Architecture) -> dict[str, Target]:
        config, found = self.config, {}
        linears = {
            p: s for index in range(model.num_layers) for p, s in model.linears(index).items()
        }
        names = sorted({path.rsplit(".", 1)[1] for path in linears})
        experts = {
            p: s for index in range(model.num_layers) for p, s in model.experts(index).items()
        }
        if experts and not self.folder:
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
                raise UserError(
                    f"qalora_group_size {pool} does not divide {path}'s {inputs} inputs."
                )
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
        if self.folder:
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
        if config.target_modules and any(
            check_target_module_exists(config, path) for path in others
        ):
            config.target_modules, config.layers_to_transform = (
                "|".join(map(re.escape, found)),
                None,
            )
        return found

    def _saved(self, model: Architecture) -> list[str]:
        """A name stands for the last parts of a path. To older peft, part of a part is enough."""
        found, stored = [], self._tensors
        for name in self.config.modules_to_save or ():
            paths = [
                path
                for path, _ in model.skeleton.named_modules()
                if f".{path}".endswith(f".{name}")
                or (path.endswith(name) and f"{PREFIX}{path}.weight" in stored)
            ]
            for path in paths or [name]:
                is_inside = paths and (path == model.norm or path.startswith(f"{model.layers}."))
                is_norm = is_inside and {p.dim() for p in model.part(path).parameters()} == {1}
                if not is_norm and path not in (model.embedding, model.head):
                    raise UserError(
                        f"modules_to_save: {path} is not the model's embedding, its head, or a "
                        f"norm. The first two are {model.embedding} and {model.head}."
                    )
            found += paths
        self.config.modules_to_save = list(dict.fromkeys(found)) or None
        return list(dict.fromkeys(found))

    def _rows(self, model: Architecture) -> dict[str, list[int]]:
        given = self.config.trainable_token_indices or {}
        if isinstance(given, list):
            # To peft, a list means the embedding. A token is no use unless the head has it too.
            paths = [model.embedding] + [model.head] * (not self.folder and not model.tied)
            given = {path: given for path in paths if path not in self.saved}
            if model.head in given:
                self.config.trainable_token_indices = given
        found = {}
        for name, ids in given.items():
            path = next((p for p in (model.embedding, model.head) if p.endswith(name)), None)
            if not path or (model.tied and (path == model.head or model.head in self.saved)):
                raise UserError(f"trainable_token_indices: rows of {name} cannot be trained here.")
            if max(ids) >= (count := len(model.part(path).weight)):
                raise UserError(f"trainable_token_indices: {max(ids)} is past the {count} tokens.")
            found[path] = ids
        if self.config.trainable_token_indices and not found:
            self.config.trainable_token_indices = None
        return found

    def _check_tensors(self, file: Path, option: str, model: Architecture) -> None:
        found = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        if self.is_tied:  # peft stores the same rows again
            found.pop(f"{PREFIX}{model.head}.{ROWS_SUFFIX}", None)
        for name in sorted(found.keys() | self.shapes.keys()):
            if found.get(name) != self.shapes.get(name):
                raise UserError(
                    f"{option}: {name} is {found.get(name, 'absent')} in {file}, but its settings "
                    f"on this model need it to be {self.shapes.get(name, 'absent')}."
                )
        if not self.targets:
            raise UserError(f"{option}: {file} adapts no layer of this model.")


def _aim_at_experts(config: Any, names: list[str]) -> None:
    """On such a model, peft too takes an MLP's names to mean the experts' matrices."""
    wanted = (
        {*names, *_OF_EXPERTS} if config.target_modules == {"all-linear"} else config.target_modules
    )
    matrices = {f"experts.{_OF_EXPERTS[name]}" for name in wanted & _OF_EXPERTS.keys()}
    config.target_modules, config.target_parameters = (
        wanted - _OF_EXPERTS.keys(),
        sorted(matrices) or None,
    )
    if matrices and (config.lora_dropout or config.use_dora or config.layers_to_transform):
        raise UserError(
            "Experts take no lora_dropout, use_dora or layers_to_transform. Leave those out, or "
            "name only the attention's layers in lora_target_modules."
        )
