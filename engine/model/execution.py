"""Runs a stock decoder layer on a packed row: compiled or not, keeping or recomputing."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from ..kernels.attention import attention
from ..kernels.experts import frozen_products, narrow_products, route
from ..kernels.join import teach_compiler
from ..kernels.matmul import frozen_matmul, row_norms
from .row import Row


def _call(
    fused: bool,
    layer: Any,
    hidden: Tensor,
    rotary_table: Tensor | None,
    positions: Tensor,
    dropout_keys: Tensor,
    keys: Tensor,
    bounds: Tensor,
    host_bounds: Tensor,
    **more: Any,
) -> Any:
    if rotary_table is not None:
        first, second = (
            rotary_table if rotary_table.dim() == 4 else rotary_table[:, None, positions]
        )
        more["position_embeddings"] = first, second
    if layer.lora_dropout.share:
        layer.lora_dropout.token_keys = dropout_keys if layer.training else None
    output = layer(
        hidden,
        attention_mask=None,
        position_ids=positions[None],
        keys=keys,
        bounds=bounds,
        host_bounds=host_bounds,
        fused=fused,
        **more,
    )
    if layer.lora_dropout.share:
        layer.lora_dropout.token_keys = None
    return output[0] if isinstance(output, tuple) else output


def _policy(kept: tuple[str, ...], context: Any, operator: Any, *_: Any, **__: Any) -> Any:
    return CheckpointPolicy.MUST_SAVE if str(operator) in kept else CheckpointPolicy.MUST_RECOMPUTE


def _keeping(*operators: Any) -> Any:
    """A checkpoint context that keeps the outputs of these operators, and nothing else."""
    names = tuple(map(str, operators))
    context: Any = partial(create_selective_checkpoint_contexts, partial(_policy, names))
    context.cache_hash = repr(names)  # torch caches a graph only if this is set
    return context


# Even a layer that keeps its activations redoes the elementwise work, which fuses into backward
# kernels at almost no cost. One that drops them still skips its last matmul, whose output no
# gradient needs. Both keep the adapters' narrow products, the only plain matmuls in a layer.
# A router's choices are kept too: made again from scores that round otherwise, they could differ.
_ALWAYS = torch.ops.aten.mm.default, row_norms, narrow_products, torch.ops.aten.topk.default, route
_KEEP = _keeping(*_ALWAYS, frozen_matmul, frozen_products, attention)
_RECOMPUTE = _keeping(*_ALWAYS)


def _fast_call(recompute: bool, layer: nn.Module, *tensors: Any) -> Any:
    if not torch.is_grad_enabled():
        return _call(True, layer, *tensors)
    context = _RECOMPUTE if recompute else _KEEP
    return checkpoint(_call, True, layer, *tensors, use_reentrant=False, context_fn=context)


@cache
def _compiled() -> Callable[..., Tensor]:
    teach_compiler()
    # Stock attention, dropout and the stacked linears set state, and undo it within the layer.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Layers share their graphs; only layers whose adapters differ in shape add more.
    torch._dynamo.config.recompile_limit = 256
    # The kernels' autograd functions are traced whole, so graphs that hold them are safe to cache.
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)  # on context_fn
    return torch.compile(_fast_call, fullgraph=True, dynamic=False)


@cache
def _compiled_norm() -> Callable[..., Tensor]:
    return torch.compile(lambda norm, hidden: norm(hidden), fullgraph=True, dynamic=False)


def run_norm(norm: nn.Module, hidden: Tensor, chosen: Tensor, fast: bool) -> Any:
    """The final norm of the chosen tokens: (chosen, width)."""
    if not fast:
        return norm(hidden.squeeze(0).index_select(0, chosen))
    # Of all tokens, since the compiler would make a graph of its own for one chosen token.
    torch._dynamo.mark_dynamic(hidden, 1)
    return _compiled_norm()(norm, hidden).squeeze(0).index_select(0, chosen)


def run_cached_layer(
    layer: nn.Module, hidden: Tensor, table: Tensor | None, row: Row, fused: bool, remember: Any
) -> Any:
    """Not compiled, and with keys and values given to `remember`, which may attend over them."""
    return _call(fused, layer, hidden, table, *row[:5], remember=remember)


def run_layer(
    layer: nn.Module,
    hidden: Tensor,
    rotary_table: Tensor | None,
    row: Row,
    fast: bool,
    recompute: bool,
) -> Any:
    """The layer's output for `hidden`, (1, tokens, width)."""
    integers = (row.positions, row.dropout_keys, row.keys, row.bounds, row.host_bounds)
    if fast:
        # One graph serves every row length and every number of examples.
        torch._dynamo.mark_dynamic(hidden, 1)
        for tensor in integers:
            torch._dynamo.mark_dynamic(tensor, tensor.dim() - 1)
        if rotary_table is not None and rotary_table.dim() == 4:
            torch._dynamo.mark_dynamic(rotary_table, 2)
        return _compiled()(recompute, layer, hidden, rotary_table, *integers)
    call: Any = partial(checkpoint, _call, use_reentrant=False) if recompute else _call
    return call(False, layer, hidden, rotary_table, *integers)
