"""The DeepSpeed subclasses. Every use of a private DeepSpeed name is in this module."""

import io
import logging
from collections.abc import Collection
from contextlib import redirect_stdout
from itertools import accumulate, chain, islice, pairwise
from typing import Any

import deepspeed
from deepspeed.pipe import LayerSpec, PipelineModule
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.pipe.engine import PipelineEngine
from torch import Tensor
from torch.optim import Optimizer

from ..model.loading import Loader
from ..model.stages import Decoder, Embedding, Head
from ..planning.planner import Plan


def layer_specs(
    loader: Loader,
    recomputed: Collection[int] = (),
    offloaded: Collection[int] = (),
    embedding_on_host: bool = False,
    head_on_host: bool = False,
) -> list[LayerSpec]:
    """The whole model, unbuilt. With nothing offloaded, these work in a stock `PipelineModule`."""
    count = loader.architecture.num_layers
    return [
        LayerSpec(Embedding, loader, embedding_on_host),
        *(LayerSpec(Decoder, loader, i, i in recomputed, i in offloaded) for i in range(count)),
        LayerSpec(Head, loader, head_on_host),
    ]


def chunk_specs(loader: Loader, plan: Plan) -> list[list[LayerSpec]]:
    """The same layers, cut into the plan's chunks."""
    every = range(len(plan.chunks))
    recomputed = {index for chunk in every for index in plan.recomputed(chunk)}
    offloaded = [index for chunk in every for index in plan.offloaded(chunk)]
    tables = plan.chunks[0].offload.embedding, plan.chunks[-1].offload.head
    specs = iter(layer_specs(loader, recomputed, offloaded, *tables))
    return [list(islice(specs, c.has_embedding + c.num_layers + c.has_head)) for c in plan.chunks]


class ChunkedModule(PipelineModule):
    """A pipeline module that is cut where the plan says, with one or two chunks on each stage."""

    def __init__(self, loader: Loader, plan: Plan) -> None:
        chunks = chunk_specs(loader, plan)
        self.schedule, self.parts = plan.schedule, [0, *accumulate(map(len, chunks))]
        deepspeed.logger.setLevel(logging.ERROR)
        # We use none of its ops. It would probe the compilers for all, and build one on the CPU.
        deepspeed.ops.__compatible_ops__ = {}
        deepspeed.init_distributed()
        with redirect_stdout(io.StringIO()):
            super().__init__(chain(*chunks), num_stages=plan.schedule.num_stages)

    def _partition_layers(self, method: str) -> None:
        """The plan has done this."""

    def _build(self) -> None:
        self.chunks: dict[int, list[Any]] = {}
        for chunk, (start, stop) in enumerate(pairwise(self.parts)):
            if self.schedule.placement[chunk] == self.stage_id:
                built = len(self.forward_funcs)
                self._set_bounds(start, stop)
                super()._build()
                self.chunks[chunk] = self.forward_funcs[built:]


class Engine(PipelineEngine):
    """DeepSpeed's process grid, gradient reduction and optimizer step, for the executor to drive.

    DeepSpeed's own precision and clipping stay off. The first would cast the float32 adapters, and
    the second counts the first stage's gradients only.
    """

    def __init__(self, module: ChunkedModule, optimizer: Optimizer | None) -> None:
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0}
        super().__init__(
            args=None,
            model=module,
            optimizer=optimizer,
            mpu=module.mpu(),
            config=config,
            config_class=DeepSpeedConfig(config, module.mpu()),
        )

    def _broadcast_model(self) -> None:
        """Replicas read the same files and draw from the same seeds."""

    def average_gradients(self) -> None:
        """Over the replicas of this stage."""
        if self.is_data_parallel:
            # By default all gradients are copied into one buffer, for which the plan has no room.
            self.buffered_allreduce_fallback(elements_per_buffer=2**22)

    def apply_gradients(self) -> None:
        if self.optimizer is not None:
            self._exec_optimizer_step()

    def sum_over_pipeline(self, values: Tensor) -> None:
        if self.is_pipe_parallel:
            deepspeed.comm.all_reduce(values, group=self.grid.get_model_parallel_group())

    def sum_over_replicas(self, values: Tensor) -> None:
        if self.is_data_parallel:
            deepspeed.comm.all_reduce(values, group=self.grid.get_data_parallel_group())
