"""A base and its adapter as one stock model, a tensor at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..errors import UserError
from ..kernels.grouped import FRACTIONAL
from ..kernels.stacks import Stack
from ..model.experts import split_adapter
from ..model.loading import Loader
from ..model.quantized import group_size
from ..model.targets import PREFIX, ROWS_SUFFIX
from .files import save_arrays

SHARD_BYTES = 2 * 10**9


def is_untied(loader: Loader) -> bool:
    """Whether training has made a tied embedding and head differ."""
    model = loader.architecture
    return model.tied and bool({model.embedding, model.head} & set(loader.adapters.saved))


def fractional_settings(loader: Loader, stored: dict[str, Any]) -> dict[str, Any]:
    """The quantization_config of a GPTQ model whose zero points have taken in a QA-LoRA adapter."""
    if not loader.adapters.config.use_qalora or not loader.quantization.startswith("gptq"):
        raise UserError("merge_into zero_points is for a QA-LoRA adapter and its GPTQ base.")
    sizes = {"bits": stored["bits"], "group_size": group_size(stored)}
    return {"quant_method": "gptq", "checkpoint_format": FRACTIONAL, **sizes}


def merged_tensors(
    loader: Loader, dtype: torch.dtype, into_zero_points: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Under the checkpoint's own names. The loader's format is the one that is merged into."""
    model, weights = loader.architecture, loader.weights
    assert weights
    done = set()
    for index in range(model.num_layers):
        for path, shape in model.linears(index).items():
            own = weights.under(path)
            done |= set(own) - ({f"{path}.bias"} if model.part(path).bias is not None else set())
            stored_path = weights.stored[own[0]].removesuffix(own[0].removeprefix(path))
            if into_zero_points:
                for part, values in _shifted(loader, path, shape).items():
                    yield f"{stored_path}.{part}", values.cpu()
                continue
            weight = _merged(loader, path, shape).to("cpu", dtype)
            yield f"{stored_path}.weight", weight.T if model.is_transposed(path) else weight
        for path, size in model.experts(index).items():
            each = (weight.to("cpu", dtype) for weight in _merged_experts(loader, path, size))
            if path in weights.stored:
                done.add(path)
                yield weights.stored[path], torch.stack(list(each))
            for expert, weight in enumerate(each):
                done.update(own := weights.expert_names(path, expert))
                halves = (half.clone() for half in weight.chunk(len(own)))
                yield from zip((weights.stored[name] for name in own), halves, strict=True)
        loader.after_layer()

    names = {name: name for name in weights.stored if name not in done}
    if is_untied(loader):
        names |= {
            f"{path}.weight": weights.table_name(path) for path in (model.embedding, model.head)
        }
    for name, origin in names.items():
        path, adapters = name.rpartition(".")[0], loader.adapters
        tensor = adapters.stored(PREFIX + name) if path in adapters.saved else None
        tensor = weights.read(origin) if tensor is None else tensor
        tensor = tensor.to(dtype if tensor.is_floating_point() else None, copy=True)
        path = model.embedding if adapters.is_tied and path == model.head else path
        if path in adapters.rows and name.endswith(".weight"):
            rows = adapters.stored(f"{PREFIX}{path}.{ROWS_SUFFIX}")
            assert rows is not None
            tensor[adapters.rows[path]] = rows.to(dtype)
        yield weights.stored.get(name, name), tensor


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    shard: dict[str, Tensor] = {}
    places: dict[str, str] = {}
    total = 0

    def flush() -> None:
        name = f"model-{len(set(places.values())) + 1:05}.safetensors"
        save_arrays(folder / name, shard, save_file)
        places.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in tensors:
        if shard and sum(each.nbytes for each in (*shard.values(), tensor)) > SHARD_BYTES:
            flush()
        shard[name], total = tensor.contiguous(), total + tensor.nbytes
    flush()
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def _merged_experts(loader: Loader, path: str, shape: tuple[int, int, int]) -> Iterator[Tensor]:
    stack, adapters = Stack(loader.quantization, shape[2], shape[1:2], (0,)), loader.adapters
    if target := adapters.targets.get(path):
        a, b = (each.to(loader.device) for each in adapters.matrices(path))
        a, b = split_adapter(a, b, shape[0])
    for expert in range(shape[0]):
        weight = stack.expand(loader.stored_expert(path, expert, shape), torch.float32).float()
        yield weight.addmm_(b[expert], a[expert]) if target else weight


def _shifted(loader: Loader, path: str, shape: tuple[int, int]) -> dict[str, Tensor]:
    """A weight is (code - zero) x scale, and a group's weights all gain the same."""
    words, table, groups = loader.stored(path, shape)
    scales, zeros = table.float().unbind(dim=2)
    if path in loader.adapters.targets:
        a, b = (each.to(table.device) for each in loader.adapters.matrices(path))
        by_group = a.new_zeros(len(a), len(table)).index_copy_(1, groups.long(), a)
        if not by_group[:, groups].equal(a):
            raise UserError(
                f"merge_into: the groups of {path} do not lie within the adapter's pools."
            )
        scales = scales.masked_fill(scales == 0, 2.0**-60)
        zeros = zeros - (b @ by_group).T / scales
    return {"qweight": words, "scales": scales, "zeros": zeros, "g_idx": groups}


def _merged(loader: Loader, path: str, shape: tuple[int, int]) -> Tensor:
    stack, adapters = Stack(loader.quantization, shape[1], shape[:1], (0,)), loader.adapters
    weight = stack.expand(loader.stored(path, shape), torch.float32).float()
    if target := adapters.targets.get(path):
        a, b = (each.to(weight.device) for each in adapters.matrices(path))
        weight.addmm_(b, a)
        if adapters.config.use_dora:
            magnitude = adapters.stored(target.name("magnitude"))
            assert magnitude is not None
            weight *= (magnitude.to(weight.device) / weight.norm(dim=1))[:, None]
    return weight
