"""What is trained: the adapters and whatever else learns, and from which values."""

import hashlib
import json
import math
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn

from ..errors import UserError
from .adapter_config import SUPPORTED
from .architecture import Architecture
from .linear import unpooled
from .source import Source, seeded
from .stored_adapter import Stored
from .targets import LORA_SUFFIXES, PREFIX, ROWS_SUFFIX, find_targets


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
        self.targets = find_targets(self.config, model, bool(stored)) if stored or trains else {}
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
        target, (a, b) = self.targets[path], (self.initial(path, part) for part in "ab")
        return unpooled(a, target.pool), b * target.scale

    def channel_keys(self, path: str) -> Tensor:
        """The adapter's half of what decides its dropout masks."""
        keys = torch.empty(self.targets[path].in_features, dtype=torch.int32)
        return keys.random_(-(2**31), 2**31, generator=seeded(path, self.seed, keys.device))

    def _weights_in(self, path: str) -> int:
        own = (shape for name, shape in self.shapes.items() if name.startswith(f"{PREFIX}{path}."))
        return sum(map(math.prod, own))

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
