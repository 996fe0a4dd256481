"""A stock peft Llama over several ranks: under FSDP, or in a stock DeepSpeed pipeline."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from engine.runtime.sentinel import Sentinel
from engine.runtime.world import PATIENCE, World

from .peer import Step, accumulating, adamw


def join_ranks() -> torch.device:
    """Under the same conditions as ours."""
    world = World(Sentinel())
    world.start(PATIENCE.total_seconds())
    os.environ["DS_ACCELERATOR"] = world.device.type
    return world.device


def sharded(model: Any) -> Step:
    """Each layer is gathered for its passes. Gradients are reduced once a step."""
    from torch.distributed.fsdp import fully_shard

    rank, size = distributed.get_rank(), distributed.get_world_size()
    mesh = distributed.init_device_mesh(model.device.type, (size,))
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh)
    step = accumulating(model, model.set_requires_gradient_sync)
    return lambda batches: step(batches[rank::size])


class _Layer(nn.Module):
    def __init__(self, layer: nn.Module, rotation: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.layer, self._rotation = layer, rotation

    def forward(self, hidden: Tensor) -> Any:
        return self.layer(hidden, position_embeddings=self._rotation(hidden))


def pipelined(model: Any) -> Step:
    """1F1B. An empty layer makes the head count as two in the even split, as it costs."""
    import deepspeed

    base, stages = model.get_base_model(), distributed.get_world_size()
    rotary, head, tables = base.model.rotary_emb, base.lm_head, dict[int, Any]()

    def rotation(hidden: Tensor) -> Any:
        if (length := hidden.shape[1]) not in tables:
            tables[length] = rotary(hidden, torch.arange(length, device=hidden.device)[None])
        return tables[length]

    def loss(hidden: Tensor, labels: Tensor) -> Any:
        if not hidden.is_cuda:
            return base.loss_function(head(hidden), labels, head.out_features)
        from liger_kernel.transformers.model.loss_utils import LigerForCausalLMLoss

        return LigerForCausalLMLoss(hidden, head.weight, labels, head.in_features)

    layers = [base.model.embed_tokens, *(_Layer(each, rotation) for each in base.model.layers)]
    deepspeed.ops.__compatible_ops__ = {}  # or it builds one on the CPU
    deepspeed.init_distributed()
    module = deepspeed.PipelineModule(
        [*layers, base.model.norm, nn.Identity()],
        num_stages=stages,
        loss_fn=loss,
        partition_method="uniform",
        dynamic_shape=True,
    )
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=module, optimizer=adamw(module), config=config)

    def step(batches: list[dict[str, Any]]) -> None:
        engine.set_train_batch_size(len(batches))
        engine.train_batch(iter([(batch["input_ids"], batch["labels"]) for batch in batches]))

    return step
