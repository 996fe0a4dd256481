"""A checkpoint's tensors under the stock model's names, which are not always those in its files."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import takewhile
from typing import Protocol

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ..errors import UserError
from .architecture import Architecture

_EXPERT_NAMES = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}


class Tensors(Protocol):
    name: str

    @property
    def shards(self) -> dict[str, str]: ...
    def read(self, name: str) -> Tensor: ...
    def read_ahead(self, names: Iterable[str]) -> None: ...


class Weights:
    def __init__(self, source: Tensors, architecture: Architecture, num_tokens: int = 0) -> None:
        """Tables that are stored with `num_tokens` rows grow to the architecture's size."""
        self._num_tokens = num_tokens
        self.source, self._architecture, skeleton = source, architecture, architecture.skeleton
        steps = get_model_conversion_mapping(skeleton)
        renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        tops = tuple(f"{name}." for name, _ in skeleton.named_children())

        def renamed(stored: str) -> str:
            name = rename_source_key(stored, renamings, [])[0]
            return name if name.startswith(tops) else f"{skeleton.base_model_prefix}.{name}"

        self.stored = {renamed(name): name for name in source.shards}
        """From the model's name for a tensor to the checkpoint's."""
        self._names = sorted(self.stored)

    def under(self, path: str) -> list[str]:
        """The tensors of a module, in no particular order."""
        names = self._names[bisect_left(self._names, f"{path}.") :]
        return list(takewhile(lambda name: name.startswith(f"{path}."), names))

    def read(self, name: str, shape: torch.Size | None = None) -> Tensor:
        if name not in self.stored:
            raise UserError(f"The weights of {self.source.name} lack the tensor {name}.")
        tensor = self.source.read(self.stored[name])
        model, path = self._architecture, name.rpartition(".")[0]
        if path in (model.embedding, model.head) and len(tensor) == self._num_tokens:
            tensor = _grown(tensor, len(model.part(path).weight))
        if shape is not None and tensor.shape != shape:
            raise UserError(
                f"{name} in {self.source.name} has shape {tuple(tensor.shape)}, "
                f"but its config.json implies {tuple(shape)}."
            )
        return tensor

    def read_ahead(self, paths: Iterable[str]) -> None:
        """The tensors of these modules, in the order that they will be wanted."""
        self.source.read_ahead(self.stored[name] for path in paths for name in self.under(path))

    def expert_names(self, path: str, expert: int) -> list[str]:
        """The tensors that make an expert's matrix, by rows; none if all experts are one tensor."""
        if path in self.stored:
            return []
        owner, _, matrix = path.rpartition(".")
        spellings = [
            [f"{owner}.{expert}.{n}.weight" for n in each] for each in _EXPERT_NAMES[matrix]
        ]
        return next((names for names in spellings if names[0] in self.stored), spellings[0])

    def read_expert(self, path: str, expert: int, shape: tuple[int, ...]) -> Tensor:
        if not (names := self.expert_names(path, expert)):
            return self.read(path, torch.Size(shape))[expert]
        own = torch.Size((shape[1] // len(names), shape[2]))
        return torch.cat([self.read(name, own) for name in names])

    def table_name(self, path: str) -> str:
        """Of the embedding's or the head's matrix. A tied checkpoint may hold either, or both."""
        model = self._architecture
        twins = [f"{each}.weight" for each in (path, model.embedding, model.head)]
        return next((twin for twin in twins[: 1 + 2 * model.tied] if twin in self.stored), twins[0])

    def check_complete(self) -> None:
        """Before anything loads. A quantized matrix may go by another name than weight."""
        model = self._architecture
        wanted = [name for name, _ in model.part(model.decoder).named_parameters(model.decoder)]
        for index in range(model.num_layers):
            for path, (count, *_) in model.experts(index).items():
                if names := [n for expert in range(count) for n in self.expert_names(path, expert)]:
                    wanted.remove(path)
                    for name in set(names) - self.stored.keys():
                        self.read(name)
        for name in (*wanted, f"{model.head}.weight"):
            path = name.rpartition(".")[0]
            name = self.table_name(path) if path in (model.embedding, model.head) else name
            if name not in self.stored and f"{path}.qweight" not in self.stored:
                self.read(name)


def _grown(table: Tensor, count: int) -> Tensor:
    """As in transformers, a new token starts as the mean of the others."""
    if count <= len(table):
        return table
    mean = sum(rows.float().sum(dim=0) for rows in table.split(4096)) / len(table)
    return torch.cat([table, mean.to(table.dtype).expand(count - len(table), *table.shape[1:])])  # type: ignore[union-attr]
