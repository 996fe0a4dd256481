"""A model and its adapters in the few numbers that the planner needs."""

from math import prod

from ..config import Options
from ..kernels.formats import format_named
from ..model.adapters import Adapters
from ..model.architecture import Architecture
from ..model.rotary import steady_length
from ..model.stages import compiles
from ..planning.workload import OPTIMIZER_BYTES, ModelShape


def shape_of(
    model: Architecture, adapters: Adapters, quantization: str, options: Options
) -> ModelShape:
    config, stored = model.config, format_named(quantization).stored_bytes
    # Where layers differ, all count as the largest.
    index = max(
        range(model.num_layers),
        key=lambda i: sum(p.numel() for p in model.part(model.layer(i)).parameters()),
    )
    matrices, experts = list(model.linears(index).values()), list(model.experts(index).values())
    active = getattr(config, "num_experts_per_tok", 2) if experts else 0
    heads = config.num_attention_heads
    norms = [name for name, _ in model.part(model.layer(index)).named_modules() if "norm" in name]
    return ModelShape(
        num_layers=model.num_layers,
        hidden=config.hidden_size,
        mlp=max([columns for _, columns in matrices] + [active * each[2] for each in experts[1:]]),
        query_width=heads * model.head_dim,
        key_width=(getattr(config, "num_key_value_heads", None) or heads) * model.head_dim,
        vocabulary=len(model.part(model.head).weight),
        tied=model.tied,
        quantization=quantization,
        dtype=str(model.dtype).removeprefix("torch."),
        matmul=options.matmul,
        layer_weights=sum(map(prod, matrices)) + sum(active * prod(each[1:]) for each in experts),
        layer_bytes=sum(stored(rows, columns, model.dtype) for rows, columns in matrices)
        + sum(count * stored(rows, columns, model.dtype) for count, rows, columns in experts),
        adapter_weights=max(adapters.weights_per_layer),
        adapter_ranks=max(adapters.ranks_per_layer),
        dropout=adapters.config.lora_dropout > 0,
        optimizer_bytes=OPTIMIZER_BYTES[options.optim],
        active_experts=active,
        idle_weights=sum((count - active) * rows * columns for count, rows, columns in experts),
        normed_outputs=sum("." not in name for name in norms) == 4,
        normed_keys=any(name.endswith(".k_norm") for name in norms),
        compiles=compiles(model),
        dora=adapters.config.use_dora,
        embedding_weights=adapters.embedding_weights,
        head_weights=adapters.head_weights,
        replays=steady_length(model) == model.max_length,
    )
