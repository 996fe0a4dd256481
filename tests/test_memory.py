"""The memory model against peaks that `benchmarks.stages_alone` measured, and against autograd."""

from dataclasses import replace

import pytest
import torch

from benchmarks.stages_alone import CASES, OLD, make_job
from engine.commands.job import Job, packed
from engine.config import Options
from engine.model.stages import Decoder
from engine.planning import catalogue
from engine.planning.memory import Footprint

from . import tiny

MIB = 2**20
CONTEXT_MIB = 860
# The layout that ran, as far as its case leaves that open, with any stage's offloaded layers last;
# and each stage's reserve on an H100 or H200.
MEASURED = {
    "8b, 2 x 36 GiB, 16 rows": ("v 8,8,9,7 8192 none", (29578, 29490)),
    "13b int8, head alone": ("1f1b 40,0 8192 none", (53142, 782)),
    "7b, r=128, dropout, float16, mixed lengths": ("1f1b 16,16 2048 full", (12292, 8768)),
    "8b, 3 stages, short rows": ("v 6,6,6,4,5,5 1280 full", (10300, 10236, 12140)),
    "8b, v, short equal rows": ("v 8,8,8,8 768 full", (11608, 9448)),
    "8b, 1f1b, 512-token rows": ("1f1b 17,15 512 full", (6972, 4362)),
    "8b, 16,16,0": ("1f1b 16,16,0 2048 full", (21810, 13478, 1542)),
    "8b, interleaved, graphs": ("interleaved 8,9,9,6 1024 full", (10600, 8440)),
    "1b, 8,8,0": ("1f1b 8,8,0 3072 full", (5942, 3938, 982)),
    "wide vocabulary, head alone": ("1f1b 21,21,0 1536 full", (14254, 9230, 2482)),
    "gemma2, head alone": ("1f1b 4,4,0 4096 none", (11984, 6614, 2622)),
    "13b int8, 12 + 6 GB, offloaded": ("v 15,6,5,14 4096 none 6 5", (10424, 4474)),
    "7b, r=128, dropout, float16, old card": ("1f1b 19,13 2048 none", (13976, 10854)),
    "8b, old card, mixed lengths": ("1f1b 17,15 2048 none", (8152, 8450)),
    "1b, 3 small stages": ("1f1b 6,6,4 4096 none", (1880, 1240, 1520)),
    "experts, 2 small stages": ("1f1b 2,2 4096 none", (3404, 2706)),
    "13b, old card, 2 x 7 GiB": ("interleaved 10,10,10,10 2048 none", (5944, 5824)),
    "7b int8, 5 + 3.9 GiB": ("1f1b 19,13 6144 none 12 12", (4092, 2934)),
    "8b int8, gpipe, 2 x 5 GiB": ("gpipe 18,14 4096 none 9 10", (3894, 3766)),
    "7b 16-bit, v, 2 x 5.6 GiB": ("v 8,9,8,7 6144 none 12 13", (4426, 4600)),
    "13b, 2 x 4.1 GiB, mixed lengths": ("interleaved 11,10,10,9 3392 none 17 16", (2980, 2996)),
    "unfitted: qwen3 experts, 2 x 20 GiB": ("v 10,11,12,15 8192 none", (18680, 17934)),
    "unfitted: mixtral, mixed lengths": ("v 2,2,2,2 4096 none", (10230, 9690)),
    "unfitted: 8b, graphs, 3 x 8 GiB": ("1f1b 10,11,11 3072 full", (6794, 6928, 6744)),
    "unfitted: 13b int8, graphs, gpipe": ("gpipe 20,20 768 full", (16202, 16202)),
    "unfitted: 1b, graphs, mixed lengths": ("1f1b 9,7 2560 full", (5378, 2476)),
    "unfitted: qwen3, head alone, mixed lengths": ("1f1b 8,0 2560 full", (9104, 1762)),
}


@pytest.mark.parametrize("case", MEASURED)
def test_a_plan_covers_the_measured_peak_by_a_tenth_at_most(case, tmp_path):
    (shape, stages, length, options), (layout, reserved_mib) = CASES[case], MEASURED[case]
    schedule, partition, row, graphs, *offloaded = layout.split()
    options = options | {"schedule": schedule, "partition": partition, "cuda_graphs": graphs}
    job = make_job(tmp_path, shape, stages, length, options | {"micro_batch_tokens": int(row)})
    profile = catalogue.estimate(["h100"] * stages, job.workload)
    cards = tuple(replace(card, fast=OLD not in case) for card in profile.cards)
    profile = replace(profile, cards=cards)
    # The stages ran without NCCL, so its share of the context is given back to their limits.
    nccl = profile.cards[0].context_bytes - catalogue.context_bytes("h100", linked=False)
    profile = profile.with_memory([limit and limit + nccl for limit in job.memory_limits])
    loads = job.plan(profile, False).plan.loads
    assert [str(load.num_offloaded) for load in loads if load.num_offloaded] == offloaded
    for load, reserved in zip(loads, reserved_mib, strict=True):
        assert 1 <= (load.peak_bytes - nccl) / MIB / (reserved + CONTEXT_MIB) <= 1.1


@pytest.mark.parametrize("family", ["mistral", "qwen3", "gemma2", "gemma3_text"])
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_plain_layer_keeps_about_what_is_planned(family, dropout, tmp_path):
    model = str(tiny.write_family(tmp_path, family))
    options = Options(model_name_or_path=model, lora_r=4, lora_dropout=dropout)
    job = Job(options, 1, "bfloat16", None)
    layer = Decoder(job.loader(cpu := torch.device("cpu"), None), 1, False)

    def kept(num_examples):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        _, row = packed([([5] * 10, [5] * 10)] * num_examples, cpu)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            layer((torch.randn(1, 10 * num_examples, 64, dtype=torch.bfloat16), *row))
        return sum(sizes.values())

    planned = Footprint(job.shape, 100, fast=False).kept
    assert planned == pytest.approx(kept(20) - kept(10), rel=0.1)
