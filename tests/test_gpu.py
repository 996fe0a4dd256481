"""The compiled path on NCCL ranks, which share a card if there is only one."""

import json
import math
import os
import signal
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import psutil
import pytest
import torch

from benchmarks.ranks import flags, metrics, start, train_each, wait
from engine.planning import catalogue

from . import oracle, tiny
from .test_data import TOKENIZER
from .test_families import EXPERTS, FAMILIES
from .test_parity import PARTLY_ON_CPU
from .test_stopping import assert_only_loopback
from .test_using import PROMPTS

pytestmark = pytest.mark.gpu

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "initializer_range": 0.04}
COMPILED_WITH = (
    "num_gpus", "model_name_or_path", "dtype", "quantization", "matmul", "recompute",
    "lora_dropout",
)  # fmt: skip
ALONE = {"num_stages": 1, "num_gpus": 1}
HALF_PRECISION = {
    "1f1b": {"schedule": "1f1b", "recompute": "none"},
    "naive-recomputed": {"schedule": "naive", "recompute": "full"},
    "v": {"schedule": "v", "recompute": "none", "micro_batch_tokens": 256},
    "head-alone": {"partition": "5,0", "recompute": "none"},
    "replicas": {"num_stages": 1, "recompute": "none", "micro_batch_tokens": 4096},
    "int8": ALONE | {"quantization": "int8", "recompute": "none"},
    "16-bit": ALONE | {"quantization": "none", "recompute": "none"},
    "dropout": {"recompute": "full", "lora_dropout": 0.2},
    "float16": {"dtype": "float16", "recompute": "none"},
    "shared": {"recompute": "none", "micro_batch_tokens": 4096, "num_stages": 1},
    "offload": {"offload": "full", "recompute": "full"},
    "offload-map": {"device_map": json.dumps(PARTLY_ON_CPU), "recompute": "none"},
    "graphs": {"cuda_graphs": "full", "recompute": "none", "schedule": "v"},
    "graphs-dropout": {"cuda_graphs": "full", "recompute": "full", "lora_dropout": 0.2},
}
EIGHT_BITS = {
    "matmul-int8": ALONE | {"matmul": "int8", "recompute": "full", "cuda_graphs": "full"},
    "matmul-fp8": ALONE | {"matmul": "fp8", "recompute": "none"},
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
    "family-qwen3": STEPS | ALONE,
    "family-gemma2": STEPS | ALONE,
    "family-qwen3_moe": STEPS | ALONE | {"recompute": "full"},
    "family-mixtral": STEPS | ALONE | {"cuda_graphs": "full"},
    "dpo": {"recompute": "none", "micro_batch_tokens": 1024},
    "dpo-float32": {"dtype": "float32", "share_prefixes": False},
    "steps": STEPS,
    "adamw-8bit": STEPS | {"optim": "adamw_8bit", "learning_rate": 1e-4},
    "adamw-offload": STEPS | {"optim": "adamw", "learning_rate": 1e-4, "offload": "full"},
    "adamw-8bit-offload": STEPS | {"optim": "adamw_8bit", "learning_rate": 1e-4, "offload": "full"},
    "float32-offload": {
        "dtype": "float32",
        "offload": "full",
        "max_steps": 2,
        "learning_rate": 0.1,
    },
    "steps-graphs": STEPS | {"cuda_graphs": "full", "schedule": "gpipe"},
    "steps-graphs-replicas": STEPS | {"cuda_graphs": "full", "num_stages": 1},
}


@pytest.fixture(scope="module")
def runs(options, tmp_path_factory, pytestconfig, request):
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
        "num_gpus": 2,
    }
    found, selected = {}, " ".join(item.name for item in request.session.items)
    for name, changes in (HALF_PRECISION | EIGHT_BITS | OTHERS).items():
        if changes.get("matmul") == "fp8" and torch.cuda.get_device_capability() < (8, 9):
            continue
        if pytestconfig.option.keyword and f"[{name.removesuffix('-float32')}]" not in selected:
            continue
        if name == "shared":
            changes = changes | {"dataset_name": tiny.write_alike_rows(root / "alike.jsonl", 1200)}
        if name.startswith("dpo"):
            changes = changes | {"dataset_name": tiny.write_pairs(root / "pairs.jsonl")}
        dropout = changes.get("lora_dropout", 0)
        base, extras = model, {}
        if family := name.partition("family-")[2]:
            # With every expert chosen, rounding cannot change the router's choice.
            settings = FAMILIES[family] | (
                {"num_experts_per_tok": 4} if family == "mixtral" else {}
            )
            base = tiny.write_family(root / family, family, **settings | SHAPE)
            extras = {"use_dora": True} if family == "qwen3" else {}
            if family in ("mixtral", "qwen3_moe"):
                extras = {"target_modules": ["q_proj"], "target_parameters": EXPERTS}
        adapter = tiny.write_adapter(
            root / f"{name}.start", base, r=8, lora_dropout=dropout, **extras
        )
        changes = changes | {"model_name_or_path": base}
        found[name] = common | changes | {"init_adapter": adapter, "output_dir": root / name}
    # Most of the time goes into compiling, so the runs that share a graph share a launch.
    alike = defaultdict(list)
    for run in found.values():
        alike[str([run.get(key) for key in COMPILED_WITH])].append(run)
    launches = [
        each[first : first + 5] for each in alike.values() for first in range(0, len(each), 5)
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for each in launches:
            pool.submit(
                train_each, each[0]["num_gpus"], each, gpu=True
            )  # a failure leaves no adapter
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


@pytest.mark.parametrize(
    "case",
    [
        "steps",
        "steps-graphs",
        "steps-graphs-replicas",
        "family-qwen3",
        "family-gemma2",
        "family-mixtral",
    ],
)
def test_later_steps_track_the_oracle(runs, case):
    """Graphs are replayed here on other rows and adapters than they were captured with."""
    oracle.assert_matches(runs[case], tolerance=5e-2, device="cuda", dtype="float32")


@pytest.mark.parametrize("case", ["family-qwen3_moe"])
def test_experts_are_as_close_to_float32_as_stock_half_precision_is(runs, case):
    """Rounding changes a few of the router's choices, so single tensors are not compared."""
    options = runs[case]
    (_, exact), (_, stock) = (
        oracle.train_like(options, device="cuda", dtype=each) for each in ("float32", "bfloat16")
    )
    found = oracle.saved(options["output_dir"])
    ours, theirs = (
        median(oracle.update_errors(options, x, exact).values()) for x in (found, stock)
    )
    print(f"{case}: median error {ours:.3f}, stock's {theirs:.3f}")
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize("case", ["adamw-8bit", "adamw-offload", "adamw-8bit-offload"])
def test_adamw_moves_as_the_oracles_does(runs, case):
    assert oracle.update_cosine(runs[case], device="cuda", dtype="float32") > 0.98


@pytest.mark.parametrize("case", ["float32", "float32-offload"])
def test_float32_matches_the_oracle(runs, case):
    oracle.assert_matches(runs[case], device="cuda")


@pytest.mark.parametrize("case", ["validation"])
def test_stock_peft_gives_the_validation_loss_with_the_saved_adapter(runs, case):
    oracle.assert_validation_matches(runs[case], 2e-3, device="cuda")


@pytest.mark.parametrize("case", ["dpo"])
def test_dpo_starts_at_ln_2_and_moves_as_in_float32(runs, case):
    ours, exact = (oracle.saved(runs[name]["output_dir"]) for name in (case, "dpo-float32"))
    assert metrics(runs[case]["output_dir"])[0]["loss"] == pytest.approx(math.log(2), abs=2e-3)
    assert max(oracle.update_errors(runs[case], ours, exact).values()) < 0.1


def printed(num_ranks, command, options):
    arguments = [f"launch/run_{command}.py", *flags(options), "--json"]
    ranks = start(num_ranks, arguments, True, stdout=subprocess.PIPE)
    assert wait(ranks) == [0] * num_ranks
    return [json.loads(line) for line in ranks[0].stdout]


@pytest.mark.parametrize(("family", "num_ranks"), [("mistral", 2), ("gemma2", 1)])
def test_each_greedy_token_is_stocks_likeliest_to_rounding(tmp_path, family, num_ranks):
    """Prompts come and go in the lanes while the steps are replayed from graphs."""
    model = tiny.write_family(tmp_path / "m", family, **FAMILIES[family] | SHAPE)
    TOKENIZER.save_pretrained(model)
    (file := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    given = {"model_name_or_path": model, "adapter": tiny.write_adapter(tmp_path / "a", model)}
    stock = oracle.load(model, given["adapter"], "nf4", device="cuda").eval()
    given |= {"prompts_file": file, "raw": True, "temperature": 0, "max_new_tokens": 20}
    lines = printed(num_ranks, "generate", given | {"batch_size": 3})
    for prompt, line in zip(PROMPTS, lines, strict=True):
        new = line["token_ids"]
        ids = torch.tensor([TOKENIZER(prompt)["input_ids"] + new], device="cuda")
        logits = stock(input_ids=ids).logits[0, -len(new) - 1 : -1]
        assert (logits.amax(dim=1) - logits[range(len(new)), new]).max() < 0.1 * logits.std()


def test_evaluate_gives_stocks_loss(files):
    given = {"model_name_or_path": files.untied, "adapter": files.adapter}
    (found,) = printed(2, "evaluate", given | {"dataset_name": files.rows})
    stock = oracle.load(files.untied, files.adapter, "nf4", device="cuda")
    rows = list(map(json.loads, files.rows.read_text().splitlines()))
    assert found["loss"] == pytest.approx(oracle.mean_loss(stock, rows), 2e-3)


def test_nccl_listens_on_loopback_and_a_stopped_run_goes_on(options, tmp_path):
    given = options | {
        "output_dir": tmp_path,
        "partition": "3,2",
        "max_steps": 12,
        "optim": "adamw",
    }
    given |= {"learning_rate": 1e-4, "offload": "full"}
    command = ["launch/train.py", *flags(given)]
    ranks = start(2, command, True, {"PYTHONUNBUFFERED": "1"}, stdout=subprocess.PIPE)
    try:
        assert any(line.startswith(b"step 1/") for line in ranks[0].stdout)
        assert_only_loopback([psutil.Process(rank.pid) for rank in ranks])
        ranks[1].send_signal(signal.SIGTERM)
        assert [rank.wait(30) for rank in ranks] == [143, 143]
    finally:
        for rank in ranks:
            rank.kill()
    assert list(tmp_path.glob("checkpoint-*"))
    assert wait(start(1, [*command, "--partition=auto", "--offload=none"], True)) == [0]
    oracle.assert_matches(given, device="cuda")


def test_a_plan_that_runs_out_of_memory_in_its_trial_is_made_again(options, tmp_path):
    model = tiny.write_model(tmp_path / "model", tied=True, **SHAPE)
    context = catalogue.context_bytes(catalogue.short_name(torch.cuda.get_device_name()), True)
    given = options | {
        "model_name_or_path": model,
        "init_adapter": tiny.write_adapter(tmp_path / "start", model),
        "dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", [1024] * 8),
        "output_dir": tmp_path / "run",
        "micro_batch_tokens": 4096,
        "max_steps": 1,
        "schedule": "gpipe",
        "partition": "4,1",
        "max_memory": f"{context + 600 * 2**20},{context + 2**30}",
    }
    ranks = start(
        2,
        ["-m", "tests.faults", "hopeful_planner", "train", *flags(given)],
        True,
        stdout=subprocess.PIPE,
    )
    assert wait(ranks) == [0, 0]
    print(text := ranks[0].stdout.read().decode())
    assert "The trial ran out of memory on rank 0." in text
    oracle.assert_matches(given, device="cuda")
