"""One rank of a step under a stock `deepspeed.initialize`, with none of our runtime.

Arguments: a JSON object of options, and a folder for this stage's adapter and the tensors it read.
"""

import json
import sys

import deepspeed
import numpy as np
import torch

from engine.commands.job import Job
from engine.config import Options
from engine.data.dataset import stored_rows
from engine.data.micro_batches import MicroBatcher
from engine.model.stages import adapter_parameters
from engine.runtime.executor import to_device
from engine.runtime.pipeline import layer_specs

options, cpu = Options(**json.loads(sys.argv[1])), torch.device("cpu")
job = Job(options, 2, "float32", stored_rows(options))
names, read = [], job.source.read
job.source.read = lambda name: names.append(name) or read(name)
examples, indices = job.data[0].train, np.arange(options.batch_size)
batches = MicroBatcher(64).rows(examples, indices, 1)
weight = len(batches) / examples.supervised[indices].sum()  # DeepSpeed averages micro-batches

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
module = deepspeed.PipelineModule(
    layer_specs(job.loader(cpu, job.weights)),
    num_stages=2,
    partition_method="uniform",
    loss_fn=lambda losses, _: (losses.sum() * weight).float(),
    dynamic_shape=True,
)
adapter = adapter_parameters(module)
engine, *_ = deepspeed.initialize(
    model=module,
    optimizer=torch.optim.SGD(adapter.values(), options.learning_rate),
    config={
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": len(batches),
        "gradient_clipping": 0,
    },
)
rows = (to_device(batch, cpu) for batch in batches)
engine.train_batch(iter([((ids, *row), torch.zeros(1)) for ids, row in rows]))
torch.save((adapter, names), f"{sys.argv[2]}/{module.stage_id}.pt")
