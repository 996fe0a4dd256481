"""Gives the skeleton's parts their weights, one part at a time."""

import ctypes
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..kernels.formats import format_named
from ..kernels.host import mapped, upload
from ..kernels.stacks import Stack
from .adapter_config import SCATTERED
from .adapters import Adapters
from .architecture import EXPERT_MATRICES, SUITS_FP8, Architecture
from .experts import ExpertMatrices, Experts
from .linear import Dropout, Lora, Sibling, StackedLinear
from .probes import Entry
from .rotary import Rotary
from .source import seeded
from .targets import LORA_SUFFIXES, PREFIX, ROWS_SUFFIX
from .trained import PatchedEmbedding, TokenRows, Whole
from .weights import Weights


class Loader:
    """Builds parts on one device. With no `weights`, they are random."""

    def __init__(
        self,
        architecture: Architecture,
        adapters: Adapters,
        weights: Weights | None,
        quantization: str,
        matmul: str,
        device: torch.device,
        is_quantized: bool = False,
    ) -> None:
        """`is_quantized` says that the checkpoint holds its matrices in that format already."""
        self.architecture, self.adapters, self.weights = architecture, adapters, weights
        self.quantization, self.matmul, self._is_quantized = quantization, matmul, is_quantized
        self.device, self.dtype = device, architecture.dtype
        self.after_layer: Callable[[], None] = lambda: None
        self._tables = WeakValueDictionary[tuple[str, bool], nn.Parameter]()
        self._rows: dict[str, TokenRows] = {}
        self._rotary = cache(lambda layer_type: Rotary(architecture, layer_type, device))

    def rotary(self, index: int) -> Rotary | None:
        types = getattr(self.architecture.config, "layer_types", None)
        return self._rotary(types and types[index]) if self.architecture.rotary else None

    def entry(self, on_host: bool) -> Entry:
        model = self.architecture
        unused = [model.rotary, model.part(model.norm) if model.norm else None]
        entry = Entry(model.part(model.decoder), model.part(model.layers), unused)
        embedding, name = entry.decoder.get_input_embeddings(), model.embedding.rpartition(".")[2]
        embedding.weight = self.table(model.embedding, on_host)
        if tokens := self.token_rows(model.embedding, embedding.weight):
            setattr(entry.decoder, name, PatchedEmbedding(embedding, tokens))
        self._fill(entry.decoder, model.decoder)
        return entry

    def norm(self) -> nn.Module:
        path = self.architecture.norm
        return self._fill(self._copy(path), path) if path else nn.Identity()

    def whole_head(self) -> Whole:
        head = self._copy(path := self.architecture.head)
        head.weight = self.table(path, False)
        return self._fill(head, path)  # type: ignore[return-value]

    def token_rows(self, path: str, table: Tensor) -> TokenRows | None:
        """The trained rows of that table. A tied one's are one module on a rank."""
        path = self.architecture.embedding if self.adapters.is_tied else path
        if (ids := self.adapters.rows.get(path)) and path not in self._rows:
            name = f"{PREFIX}{path}.{ROWS_SUFFIX}"
            self._rows[path] = TokenRows(name, ids, self._start(name, table[ids]))
        return self._rows.get(path)

    def decoder_layer(self, index: int) -> nn.Module:
        """The stock layer, with quantized and adapted linear layers."""
        prefix = self.architecture.layer(index)
        shapes = self.architecture.linears(index)
        if self.weights and not self.architecture.experts(index):  # those would be gigabytes
            self.weights.read_ahead(shapes)
        layer: Any = self._copy(prefix)
        layer.lora_dropout = dropout = Dropout(self.adapters.config.lora_dropout)
        for paths in self.architecture.stacks(index):
            stacked = self._stacked({path: shapes[path] for path in paths}, dropout)
            for member, path in enumerate(paths):
                module = Sibling(stacked, member) if member else stacked
                layer.set_submodule(path.removeprefix(f"{prefix}."), module)
        matrices = self.architecture.experts(index)
        for owner in dict.fromkeys(path.rpartition(".")[0] for path in matrices):
            both = (
                self._experts(path, matrices[path])
                for path in (f"{owner}.{n}" for n in EXPERT_MATRICES)
            )
            experts = Experts(next(both), next(both), self.architecture.part(owner).act_fn)
            layer.set_submodule(owner.removeprefix(f"{prefix}."), experts)
        self._fill(layer, prefix)
        if self.device.type == "cpu":  # quantizing leaves holes in the heap, thrice what it keeps
            ctypes.CDLL(None).malloc_trim(0)
        self.after_layer()
        return layer

    def table(self, path: str, on_host: bool) -> nn.Parameter:
        """The embedding's or the head's matrix. Tied ones are a single tensor on a rank."""
        tied = self.architecture.tied
        name = f"{self.architecture.embedding if tied else path}.weight"
        name = self.weights.table_name(path) if self.weights else name
        if (table := self._tables.get((name, on_host))) is None:
            values = self.read(name, torch.device("cpu") if on_host and self.weights else None)
            values = mapped(values, self.device) if on_host else values
            # A tied checkpoint may store the same matrix twice.
            others = (other for key, other in self._tables.items() if tied and key[1] == on_host)
            table = next(filter(values.equal, others), nn.Parameter(values, requires_grad=False))
            self._tables[name, on_host] = table
        return table

    def bias(self, path: str) -> Tensor | None:
        return None if self.architecture.part(path).bias is None else self.read(f"{path}.bias")

    def read(self, name: str, device: torch.device | None = None) -> Tensor:
        """One tensor in the run's type: on its device, unless another is named."""
        shape = self.architecture.skeleton.get_parameter(name).shape
        if self.weights:
            stored = self.weights.read(name, shape)
            if device:
                return stored.to(device, self.dtype)
            # A copy, so that no weight keeps its file mapped. A card converts faster than the host.
            return upload(stored, self.device).to(self.dtype)
        return self._random(name, shape)

    def _random(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.full(shape, not name.endswith("bias"), device=self.device, dtype=self.dtype)
        if len(shape) > 1:
            spread = getattr(self.architecture.config, "initializer_range", None) or 0.02
            tensor.normal_(0, spread, generator=seeded(name, self.adapters.seed, self.device))
        return tensor

    def stored(self, path: str, shape: tuple[int, int]) -> list[Tensor]:
        """A linear layer's matrix in its format: quantized now, or as the checkpoint has it."""
        weight_format, weights = format_named(self.quantization), self.weights
        if not weights or not self._is_quantized:
            weight = self.read(f"{path}.weight")
            is_transposed = self.architecture.is_transposed(path)
            return weight_format.quantize(weight.T.contiguous() if is_transposed else weight)
        stored = {
            name.removeprefix(f"{path}."): upload(weights.read(name), self.device)
            for name in weights.under(path)
        }
        try:
            parts = weight_format.restore(stored, torch.Size(shape))
        except (KeyError, ValueError) as error:
            raise UserError(
                f"{path} in {weights.source.name} is not {self.quantization}, as its config says "
                f"({error}). Name the model's 16-bit original, which is quantized as it loads."
            ) from None
        if self.adapters.needs_order and "g_idx" in stored and stored["g_idx"].diff().min() < 0:
            raise UserError(SCATTERED)
        return parts

    def stored_expert(self, path: str, expert: int, shape: tuple[int, int, int]) -> list[Tensor]:
        """One expert's matrix. Stock loading leaves these in 16 bits, though they are the most."""
        if self.weights:
            weight = upload(self.weights.read_expert(path, expert, shape), self.device)
        else:
            weight = self._random(f"{path}.{expert}", shape[1:])
        return format_named(self.quantization).quantize(weight.to(self.dtype))

    def _experts(self, path: str, shape: tuple[int, int, int]) -> ExpertMatrices:
        (count, outputs, inputs), target = shape, self.adapters.targets.get(path)
        stack = Stack(self.quantization, inputs, (outputs,), (target.rank if target else 0,))
        parts: list[Tensor] = []
        for expert in range(count):
            own = self.stored_expert(path, expert, shape)
            parts = parts or [part.new_empty(count, *part.shape) for part in own]
            torch._foreach_copy_([part[expert] for part in parts], own)
        return ExpertMatrices(stack, parts, self._lora(path))

    def _stacked(self, shapes: dict[str, tuple[int, int]], dropout: Dropout) -> StackedLinear:
        adapters, (first, *_) = list(map(self._lora, shapes)), shapes
        widths = tuple(width for width, _ in shapes.values())
        ranks = tuple(len(lora.a) if lora else 0 for lora in adapters)
        parts = [part for each in shapes.items() for part in self.stored(*each)]
        bias, biases = None, list(map(self.bias, shapes))
        if any(each is not None for each in biases):
            zeros = (torch.zeros(width, dtype=self.dtype, device=self.device) for width in widths)
            bias = torch.cat([z if b is None else b for z, b in zip(zeros, biases, strict=True)])
        sensitive = self.matmul == "fp8" and not first.endswith(SUITS_FP8)
        stacked = StackedLinear(
            Stack(self.quantization, shapes[first][1], widths, ranks),
            [torch.cat(parts)] if self.quantization == "none" else parts,
            bias,
            [lora for lora in adapters if lora],
            dropout,
            ("exact" if sensitive else self.matmul, self.matmul),
            self.dtype,
        )
        norms = stacked.norms(self.dtype) if stacked.is_dora else ()
        for lora, norm in zip(adapters, norms, strict=False):
            if lora:
                lora.magnitude = nn.Parameter(self._start(lora.names["magnitude"], norm))
        return stacked

    def _start(self, name: str, frozen: Tensor) -> Tensor:
        """A trained tensor's first value: the stored one, or else that of the frozen model."""
        stored = self.adapters.stored(name)
        return (frozen if stored is None else stored).to(self.device, torch.float32, copy=True)

    def _lora(self, path: str) -> Lora | None:
        if path not in self.adapters.targets:
            return None
        a, b = (self.adapters.initial(path, matrix).to(self.device) for matrix in "ab")
        keys = self.adapters.channel_keys(path).to(self.device)
        names = {part: self.adapters.targets[path].name(part) for part in LORA_SUFFIXES}
        names = {part: name for part, name in names.items() if name in self.adapters.shapes}
        return Lora(names, a, b, self.adapters.targets[path].scale, keys)

    def _copy(self, path: str) -> nn.Module:
        config = self.architecture.config
        copied: nn.Module = deepcopy(self.architecture.part(path), {id(config): config})
        return copied

    def _fill(self, module: nn.Module, prefix: str) -> nn.Module:
        for name, parameter in list(module.named_parameters()):
            if parameter.is_meta:
                owner, _, attribute = name.rpartition(".")
                frozen = nn.Parameter(self.read(f"{prefix}.{name}"), requires_grad=False)
                setattr(module.get_submodule(owner), attribute, frozen)
        for path, each in module.named_modules(prefix=prefix):
            for name, buffer in list(each.named_buffers(recurse=False)):
                is_saved = name not in each._non_persistent_buffers_set
                if is_saved and self.weights and f"{path}.{name}" in self.weights.stored:
                    stored = self.weights.read(f"{path}.{name}", buffer.shape)
                    buffer = stored.to(buffer.dtype, copy=True)
                setattr(each, name, buffer.to(self.device))
        for name, each in list(module.named_modules()):
            path = f"{prefix}.{name}".rstrip(".")
            if path in self.adapters.saved and list(each.parameters()):
                names = {own: f"{PREFIX}{path}.{own}" for own, _ in each.named_parameters()}
                values = {own: (n, self._start(n, getattr(each, own))) for own, n in names.items()}
                if not name:
                    return Whole(each, values)
                module.set_submodule(name, Whole(each, values))
        return module
