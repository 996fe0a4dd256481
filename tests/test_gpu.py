"""The compiled path on NCCL ranks, which share a card if there is only one."""

import os
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import pytest
import torch

from benchmarks.ranks import metrics, train_each

from . import oracle, tiny

pytestmark = pytest.mark.gpu

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "initializer_range": 0.04}
HALF_PRECISION = {
    "1f1b": {"schedule": "1f1b", "recompute": "none"},
    "naive-recomputed": {"schedule": "naive", "recompute": "full"},
    "v": {"schedule": "v", "recompute": "none", "micro_batch_tokens": 256},
    "replicas": {"num_stages": 1, "recompute": "none", "micro_batch_tokens": 4096},
    "int8": {"quantization": "int8", "recompute": "none"},
    "16-bit": {"quantization": "none", "recompute": "none"},
    "dropout": {"recompute": "full", "lora_dropout": 0.2},
    "float16": {"dtype": "float16", "recompute": "none"},
    "graphs": {"cuda_graphs": "full", "recompute": "none", "schedule": "v"},
    "graphs-dropout": {"cuda_graphs": "full", "recompute": "full", "lora_dropout": 0.2},
}
EIGHT_BITS = {
    "matmul-int8": {"matmul": "int8", "recompute": "full", "cuda_graphs": "full"},
    "matmul-fp8": {"matmul": "fp8", "recompute": "none"},
}
STEPS = {"recompute": "none", "learning_rate": 0.01, "batch_size": 5, "max_steps": 6}
OTHERS = {
    "float32": {
        "dtype": "float32",
        "schedule": "interleaved",
        "max_grad_norm": 0.1,
        "max_steps": 2,
    },
    "validation": STEPS | {"val_set_size": 5, "cuda_graphs": "full"},
    "steps": STEPS,
    "adamw-8bit": STEPS | {"optim": "adamw_8bit", "learning_rate": 1e-4},
    "steps-graphs": STEPS | {"cuda_graphs": "full", "schedule": "gpipe"},
    "steps-graphs-replicas": STEPS | {"cuda_graphs": "full", "num_stages": 1},
}


@pytest.fixture(scope="module")
def runs(options, tmp_path_factory):
    """One step of SGD with no clipping, so that an update is the gradient."""
    root = tmp_path_factory.mktemp("gpu")
    model = tiny.write_model(root / "model", tied=True, **SHAPE)
    common = options | {
        "model_name_or_path": model,
        "dataset_name": tiny.write_rows(root / "rows.jsonl", (256, 256, *tiny.LENGTHS)),
        "dtype": "bfloat16",
        "num_stages": 2,
        "batch_size": 14,
        "micro_batch_tokens": 128,
        "cuda_graphs": "none",
        "max_steps": 1,
        "max_grad_norm": 0,
    }
    found = {}
    for name, changes in (HALF_PRECISION | EIGHT_BITS | OTHERS).items():
        if changes.get("matmul") == "fp8" and torch.cuda.get_device_capability() < (8, 9):
            continue
        dropout = changes.get("lora_dropout", 0)
        adapter = tiny.write_adapter(root / f"start-{dropout}", model, r=8, lora_dropout=dropout)
        found[name] = common | changes | {"init_adapter": adapter, "output_dir": root / name}
    count = max(1, len(os.sched_getaffinity(0)) // 3)  # most of the time goes into compiling
    with ThreadPoolExecutor(count) as pool:
        shares = [list(found.values())[first::count] for first in range(min(count, len(found)))]
        list(pool.map(lambda share: train_each(2, share, gpu=True), shares))
    return found


@pytest.mark.parametrize("case", HALF_PRECISION)
def test_gradients_are_as_close_to_float32_as_stock_half_precision_is(runs, case):
    options = runs[case]
    masks = {"before_example": oracle.use_same_masks} if "dropout" in case else {}
    lines, exact = oracle.train_like(options, device="cuda", dtype="float32", **masks)
    _, stock = oracle.train_like(options, device="cuda", **masks)
    ours = oracle.update_errors(options, oracle.saved(options["output_dir"]), exact)
    theirs = oracle.update_errors(options, stock, exact)
    ratios = sorted(ours[name] / theirs[name] for name in ours)
    print(f"{case}: error over stock's: median {median(ratios):.2f}, most {ratios[-1]:.2f}")
    assert ratios[-1] <= 1.5
    assert metrics(options["output_dir"])[0]["loss"] == pytest.approx(lines[0]["loss"], rel=2e-3)


@pytest.mark.parametrize("case", EIGHT_BITS)
def test_eight_bit_gradients_point_the_way_of_the_exact_ones(runs, case):
    if case not in runs:
        pytest.skip("the card has no FP8")
    assert 0.98 < oracle.update_cosine(runs[case], device="cuda", dtype="float32") < 0.9999


@pytest.mark.parametrize("case", ["steps", "steps-graphs", "steps-graphs-replicas"])
def test_later_steps_track_the_oracle(runs, case):
    """Graphs are replayed here on other rows and adapters than they were captured with."""
    oracle.assert_matches(runs[case], tolerance=5e-2, device="cuda", dtype="float32")


def test_eight_bit_adamw_moves_as_the_oracles_does(runs):
    assert oracle.update_cosine(runs["adamw-8bit"], device="cuda", dtype="float32") > 0.98


def test_float32_matches_the_oracle(runs):
    oracle.assert_matches(runs["float32"], device="cuda")


def test_stock_peft_gives_the_validation_loss_with_the_saved_adapter(runs):
    oracle.assert_validation_matches(runs["validation"], 2e-3, device="cuda")
