"""Decoder layers replayed from CUDA graphs, for rows so short that launching would set the pace.

A graph runs at fixed addresses, so each row in flight needs a slot: a memory pool that holds its
activations from the forward to the backward replay. A slot serves one row at a time, and its graphs
for rows of other shapes can therefore all use that same memory.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..kernels.attention import stand_in_bounds
from .row import Row
from .stages import run_layers

Shape = tuple[int, ...]
"""A row's stand-in bounds. Rows that have the same ones can share a graph."""


class _Graphs(NamedTuple):
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    row: Row


class _Slot:
    def __init__(self, like: Tensor, most_tokens: int) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[Shape, _Graphs] = {}
        self._buffers = like.new_empty(2, most_tokens, like.shape[2])

    def buffers(self, tokens: int) -> list[Tensor]:
        """The input; and what is in turn the output, its gradient, and the input's gradient."""
        return [buffer[:tokens][None].data for buffer in self._buffers]


@cache
def _capture_stream() -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream()


@contextmanager
def warming_up() -> Iterator[None]:
    """For the first run of what will be captured. Compiling and tuning kernels cannot be."""
    _capture_stream().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(_capture_stream()):
        yield


def capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Any:
    # NCCL's watchdog thread goes on polling events meanwhile.
    return torch.cuda.graph(graph, pool, _capture_stream(), "thread_local")


class Replayed(nn.Module):
    """Stands in for consecutive decoder layers. No row may have more than `most_tokens`."""

    def __init__(self, layers: Sequence[nn.Module], most_tokens: int) -> None:
        super().__init__()
        self.layers, self._most_tokens = nn.ModuleList(layers), most_tokens
        self._trained = [p for p in self.parameters() if p.requires_grad]
        self._gradients = [torch.zeros_like(parameter) for parameter in self._trained]
        self._free: list[_Slot] = []
        self._warm: set[Shape] = set()
        gc.collect()  # a dead autograd graph would tie the parameters to a stream outside capture

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, row = inputs[0], Row(*inputs[1:])
        if not torch.is_grad_enabled():
            return (run_layers(self.layers, hidden, row), *row)
        shape = stand_in_bounds(row.host_bounds)
        self._free.sort(key=lambda slot: shape in slot.graphs)
        slot = self._free.pop() if self._free else _Slot(hidden, self._most_tokens)
        if shape not in slot.graphs:
            slot.graphs[shape] = self._capture(slot, shape, hidden, row)
        graphs = slot.graphs[shape]
        graphs.row.positions.copy_(row.positions)
        graphs.row.dropout_keys.copy_(row.dropout_keys)
        graphs.row.bounds.copy_(_filled(row.bounds, shape))
        anchor = torch.empty(0, requires_grad=True)  # autograd calls back even if hidden is frozen
        return (_Replay.apply(hidden, self, slot, graphs, anchor), *row)

    def replay_backward(self, slot: _Slot, graphs: _Graphs) -> None:
        if self._trained and self._trained[0].grad is None:  # the first time in this step
            torch._foreach_zero_(self._gradients)
            for parameter, gradient in zip(self._trained, self._gradients, strict=True):
                parameter.grad = gradient
        graphs.backward.replay()
        self._free.append(slot)

    def _capture(self, slot: _Slot, shape: Shape, hidden: Tensor, row: Row) -> _Graphs:
        row = row._replace(
            positions=row.positions.clone(),
            dropout_keys=row.dropout_keys.clone(),
            bounds=_filled(row.bounds, shape),
            keys=row.keys.clone(),
            host_bounds=torch.tensor([shape, shape], dtype=torch.int32),
        )
        if shape not in self._warm:
            self._warm_up(hidden, row)
            self._warm.add(shape)
        graphs = _Graphs(torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), row)
        leaf, passing = slot.buffers(shape[-1])
        sources = self._trained + [leaf.requires_grad_(hidden.requires_grad)] * hidden.requires_grad
        with capturing(graphs.forward, slot.pool):
            output = run_layers(self.layers, leaf, row)
            passing.copy_(output.detach())
        with capturing(graphs.backward, slot.pool):
            found = torch.autograd.grad(output, sources, passing)
            if self._trained:
                torch._foreach_add_(self._gradients, found[: len(self._trained)])
            if hidden.requires_grad:
                passing.copy_(found[-1])
        return graphs

    def _warm_up(self, hidden: Tensor, row: Row) -> None:
        """This holds one layer at a time."""
        with warming_up():
            flows = hidden.requires_grad
            for layer in self.layers:
                flows = flows or bool(layer.trainable)
                leaf = hidden.detach().requires_grad_(flows)
                output = run_layers([layer], leaf, row)
                if flows:
                    torch.autograd.grad(output, leaf, hidden.detach())


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, owner: Replayed, slot: _Slot, graphs: _Graphs, anchor: Tensor
    ) -> Tensor:
        ctx.held = owner, slot, graphs
        given, passing = slot.buffers(hidden.shape[1])
        given.copy_(hidden)
        graphs.forward.replay()
        return passing.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        owner, slot, graphs = ctx.held
        _, passing = slot.buffers(grad.shape[1])
        passing.copy_(grad)
        owner.replay_backward(slot, graphs)
        return passing.clone() if ctx.needs_input_grad[0] else None, None, None, None, None


def _filled(bounds: Tensor, shape: Shape) -> Tensor:
    """Empty examples at the row's end bring the bounds to the graph's count."""
    return functional.pad(bounds, (0, len(shape) - bounds.shape[1]), value=shape[-1])
