"""Gives the skeleton's parts their weights, one part at a time."""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..kernels.formats import FORMATS
from ..kernels.host import mapped
from ..kernels.stacks import Stack
from .adapters import Adapters
from .architecture import SUITS_FP8, Architecture
from .linear import Dropout, Lora, Sibling, StackedLinear
from .source import Source, seeded


class Loader:
    """Builds parts on one device. With no `source`, their weights are random."""

    def __init__(
        self,
        architecture: Architecture,
        adapters: Adapters,
        source: Source | None,
        quantization: str,
        matmul: str,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.architecture, self.adapters, self.source = architecture, adapters, source
        self.quantization, self.matmul = quantization, matmul
        self.device, self.dtype = device, dtype
        self.after_layer: Callable[[], None] = lambda: None
        self._tables = WeakValueDictionary[tuple[str, bool], nn.Parameter]()

    @cached_property
    def rotary_table(self) -> Tensor:
        return self.architecture.rotary_table(self.device, self.dtype)

    def embedding(self, on_host: bool) -> nn.Module:
        embedding = self._copy(self.architecture.embedding)
        embedding.weight = self.table(self.architecture.embedding, on_host)
        return embedding

    def norm(self) -> nn.Module:
        return self._fill(self._copy(self.architecture.norm), self.architecture.norm)

    def decoder_layer(self, index: int) -> nn.Module:
        """The stock layer, with quantized and adapted linear layers."""
        prefix = self.architecture.layer(index)
        if self.source:
            self.source.read_ahead(prefix)
        layer: Any = self._copy(prefix)
        layer.lora_dropout = dropout = Dropout(self.adapters.config.lora_dropout)
        for paths in self.architecture.stacks(index):
            stacked = self._stacked(paths, dropout)
            for member, path in enumerate(paths):
                module = Sibling(stacked, member) if member else stacked
                layer.set_submodule(path.removeprefix(f"{prefix}."), module)
        self._fill(layer, prefix)
        self.after_layer()
        return layer

    def table(self, path: str, on_host: bool) -> nn.Parameter:
        """The embedding's or the head's matrix. Tied ones are a single tensor on a rank."""
        name = f"{path}.weight"
        if tied := self.architecture.config.tie_word_embeddings:
            twins = (f"{self.architecture.embedding}.weight", f"{self.architecture.head}.weight")
            stored = [twin for twin in twins if self.source and twin in self.source.shards]
            if name not in stored:
                name = (stored or twins)[0]
        if (table := self._tables.get((name, on_host))) is None:
            values = self._read(name, torch.device("cpu") if on_host and self.source else None)
            values = mapped(values, self.device) if on_host else values
            # A tied checkpoint may store the same matrix twice.
            others = (other for key, other in self._tables.items() if tied and key[1] == on_host)
            table = next(filter(values.equal, others), nn.Parameter(values, requires_grad=False))
            self._tables[name, on_host] = table
        return table

    def _stacked(self, paths: list[str], dropout: Dropout) -> StackedLinear:
        linears: list[Any] = list(map(self.architecture.part, paths))
        adapters = list(map(self._lora, paths))
        stack = Stack(
            self.quantization,
            linears[0].in_features,
            tuple(linear.out_features for linear in linears),
            tuple(len(lora.a) if lora else 0 for lora in adapters),
        )
        parts = [part for path in paths for part in self._stored(path)]
        has_bias = linears[0].bias is not None
        sensitive = self.matmul == "fp8" and not paths[0].endswith(SUITS_FP8)
        return StackedLinear(
            stack,
            [torch.cat(parts)] if self.quantization == "none" else parts,
            torch.cat([self._read(f"{path}.bias") for path in paths]) if has_bias else None,
            [lora for lora in adapters if lora],
            dropout,
            ("exact" if sensitive else self.matmul, self.matmul),
            self.dtype,
        )

    def _stored(self, path: str) -> list[Tensor]:
        """A linear layer's matrix in its format: quantized now, or as the checkpoint has it."""
        weight_format, source = FORMATS[self.quantization], self.source
        if not source or not self.architecture.quantization:
            return weight_format.quantize(self._read(f"{path}.weight"))
        stored = {
            name.removeprefix(f"{path}."): source.read(name).to(self.device, copy=True)
            for name in source.shards
            if name.startswith(f"{path}.")
        }
        try:
            return weight_format.restore(stored, self._shape(f"{path}.weight"))
        except (KeyError, ValueError) as error:
            raise UserError(
                f"{path} in {source.name} is not {self.quantization}, as its config.json says "
                f"({error}). Name the model's 16-bit original, which is quantized as it loads."
            ) from None

    def _lora(self, path: str) -> Lora | None:
        if path not in self.adapters.targets:
            return None
        a, b = (self.adapters.initial(path, matrix).to(self.device) for matrix in "AB")
        keys = self.adapters.channel_keys(path).to(self.device)
        return Lora(path, a, b, self.adapters.targets[path].scale, keys)

    def _copy(self, path: str) -> nn.Module:
        config = self.architecture.config
        return deepcopy(self.architecture.part(path), {id(config): config})

    def _fill(self, module: nn.Module, prefix: str) -> nn.Module:
        for name, parameter in list(module.named_parameters()):
            if parameter.is_meta:
                owner, _, attribute = name.rpartition(".")
                frozen = nn.Parameter(self._read(f"{prefix}.{name}"), requires_grad=False)
                setattr(module.get_submodule(owner), attribute, frozen)
        return module

    def _shape(self, name: str) -> torch.Size:
        return torch.Size(self.architecture.skeleton.get_parameter(name).shape)

    def _read(self, name: str, device: torch.device | None = None) -> Tensor:
        shape = self._shape(name)
        if self.source:
            stored = self.source.read(name, shape)
            if device:
                return stored.to(device, self.dtype)
            # A copy, so that no weight keeps its file mapped. A card converts faster than the host.
            return stored.to(self.device, copy=True).to(self.dtype)
        tensor = torch.ones(shape, device=self.device, dtype=self.dtype)
        if len(shape) > 1:
            generator = seeded(name, self.adapters.seed, self.device)
            tensor.normal_(0, self.architecture.config.initializer_range, generator=generator)
        return tensor
