"""The layout never changes the result: real ranks against the oracle, tensor by tensor."""

import json
from functools import cache
from itertools import product

import pytest

from benchmarks.ranks import metrics, train_each

from . import oracle, tiny

CASES = {
    f"{ranks}-stages-{schedule}-{model}-{quantization}": (
        ranks,
        {"num_stages": ranks, "schedule": schedule, "model": model, "quantization": quantization},
    )
    for ranks, schedule, model, quantization in product(
        (1, 2, 3), ("1f1b", "naive"), ("tied", "untied"), ("nf4", "fp4", "int8", "none")
    )
}
for ranks, schedule, batch_size in product((2, 3), ("1f1b", "gpipe", "interleaved", "v"), (1, 8)):
    layout = {"num_stages": ranks, "schedule": schedule, "batch_size": batch_size}
    CASES[f"{ranks}-stages-{schedule}-batch-{batch_size}"] = (
        ranks,
        layout | {"partition": "uniform"},
    )
LAST_TWO = {"layers_to_transform": [3, 4], "target_modules": ["q_proj", "v_proj", "down_proj"]}
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"k_proj": 2},
    "alpha_pattern": {"1.mlp.up_proj": 3},
}
BACK_FOR_THE_HEAD = {
    "base_model.model.model.embed_tokens": 1,
    **{f"base_model.model.model.layers.{i}": int(i < 2) for i in range(5)},
    "base_model.model.model.norm": 0,
    "base_model.model.lm_head": 1,
}
PARTLY_ON_CPU = {
    "model.embed_tokens": "cpu",
    **{f"model.layers.{i}": place for i, place in enumerate([0, "cpu", 1, "cpu", "cpu"])},
    "lm_head": "cpu",
}
TABLES = {"modules_to_save": ["embed_tokens", "lm_head"]}
TOKENS = {"trainable_token_indices": list(range(0, 200, 7))}
BY_TABLE = {"embed_tokens": list(range(40)), "lm_head": [9, 3, 70]}
ALIKE = {"alike": True, "micro_batch_tokens": 128}
ADAMW = {"optim": "adamw", "learning_rate": 1e-3}
CASES |= {
    "offload": (2, ADAMW | {"offload": "full", "schedule": "v", "partition": "2,0,3,0"}),
    "offload-recomputed": (1, {"offload": "full", "recompute": "full", "quantization": "none"}),
    "offload-8bit": (2, ADAMW | {"offload": "full", "optim": "adamw_8bit", "adapter": {"r": 32}}),
    "offload-frozen": (1, {"offload": "full", "adapter": LAST_TWO, "quantization": "int8"}),
    "offload-map": (2, {"device_map": json.dumps(PARTLY_ON_CPU)}),
    "offload-map-tied": (1, {"device_map": json.dumps({"": "cpu"}), "model": "tied"}),
    "shared": (1, ALIKE),
    "shared-2x2": (4, ALIKE | {"partition": "3,2", "recompute": "full"}),
    "shared-small-rows": (2, ALIKE | {"schedule": "v", "micro_batch_tokens": 80}),
    "dora": (2, {"partition": "3,2", "adapter": LAST_TWO | {"use_dora": True}}),
    "dora-offload": (1, {"offload": "full", "recompute": "full", "adapter": {"use_dora": True}}),
    "whole-norms": (
        2,
        {"partition": "3,2", "adapter": {"modules_to_save": ["norm", "input_layernorm"]}},
    ),
    "whole-tables": (2, {"partition": "3,2", "adapter": LAST_TWO | TABLES}),
    "whole-tables-tied": (2, {"schedule": "v", "model": "tied", "adapter": TABLES}),
    "tokens": (2, {"partition": "3,2", "adapter": {"trainable_token_indices": BY_TABLE}}),
    "tokens-tied": (3, {"partition": "2,2,1", "model": "tied", "adapter": TOKENS}),
    "tokens-tied-2x2": (4, {"partition": "3,2", "model": "tied", "adapter": TOKENS}),
    "tokens-tied-v": (2, {"schedule": "v", "model": "tied", "adapter": TOKENS, "offload": "full"}),
    "lora-plus": (2, {"partition": "3,2", "loraplus_lr_ratio": 4, "learning_rate": 0.5}),
    "auto": (2, {"micro_batch_tokens": "auto"}),
    "uneven": (3, {"partition": "1,3,1"}),
    "head-only": (2, {"partition": "5,0"}),
    "head-only-batch-1": (2, {"partition": "5,0", "batch_size": 1}),
    "embedding-only": (3, {"partition": "0,0,5"}),
    "empty-middle": (3, {"partition": "2,0,3", "batch_size": 2}),
    "tied-v": (2, {"schedule": "v", "partition": "2,1,2,0", "model": "tied"}),
    "device-map": (2, {"device_map": json.dumps(BACK_FOR_THE_HEAD), "model": "tied"}),
    "one-row": (2, {"partition": "3,2", "micro_batch_tokens": 4096}),
    "recompute": (2, {"partition": "3,2", "recompute": "full"}),
    "no-clipping": (3, {"partition": "2,2,1", "max_grad_norm": 0, "learning_rate": 0.1}),
    "frozen-stage": (3, {"partition": "2,1,2", "adapter": LAST_TWO}),
    "frozen-chunks": (2, {"schedule": "v", "partition": "2,1,1,1", "adapter": LAST_TWO}),
    "patterns": (2, {"partition": "2,3", "adapter": PATTERNS}),
    "adamw-epochs": (
        2,
        {"partition": "2,3", "optim": "adamw", "learning_rate": 1e-3, "weight_decay": 0.1}
        | {"lr_scheduler_type": "cosine", "warmup_steps": 2, "max_steps": 5},
    ),
    "adamw-8bit": (
        2,
        {"partition": "2,3", "optim": "adamw_8bit", "learning_rate": 1e-3, "adapter": {"r": 32}},
    ),
    "linear": (1, {"lr_scheduler_type": "linear", "warmup_steps": 1, "max_steps": 3}),
    "replicas": (2, {"num_stages": 1, "batch_size": 5, "max_steps": 3}),
    "2x2": (4, {"num_stages": 2, "schedule": "1f1b"}),
    "2x2-v": (4, {"num_stages": 2, "schedule": "v", "batch_size": 3}),
    "2x2-batch-1": (4, {"num_stages": 2, "batch_size": 1}),
    "2x2-frozen-stage": (4, {"partition": "3,2", "adapter": LAST_TWO}),
    "4-stages-batch-2": (4, {"num_stages": 4, "schedule": "interleaved", "batch_size": 2}),
}
DROPOUT = {"adapter": {"lora_dropout": 0.2}}
# Only the first stage's adapter gradients overflow; the forward pass and the loss stay finite.
HUGE_A = {"a_gain": 2e4, "b_size": 0, "layers_to_transform": [0], "target_modules": ["v_proj"]}
OVERFLOWING = {"adapter": HUGE_A, "learning_rate": 1e-9}
OTHER_CASES = {
    "dropout": (1, DROPOUT | {"recompute": "none"}),
    "dropout-recomputed": (2, DROPOUT | {"recompute": "full", "schedule": "v"}),
    "dropout-shared": (1, DROPOUT | ALIKE),
    "float16": (2, {"dtype": "float16", "partition": "3,2", "quantization": "none"}),
    "overflow": (2, OVERFLOWING | {"dtype": "float16", "partition": "3,2", "max_steps": 12}),
    "int8": (2, {"matmul": "int8", "partition": "3,2", "max_steps": 1}),
    "fp8": (2, {"matmul": "fp8", "recompute": "full", "max_steps": 1}),
    "fp8-validation": (2, {"matmul": "fp8", "val_set_size": 3}),
    "still": (2, {"partition": "3,2", "learning_rate": 0, "batch_size": 12}),
    "validation": (4, DROPOUT | {"num_stages": 2, "val_set_size": 9, "batch_size": 1}),
    "one-validation-row": (2, {"num_stages": 1, "val_set_size": 1}),
}  # fmt: skip


@pytest.fixture(scope="module")
def trained(files, options, tmp_path_factory, pytestconfig, request):
    """A case's options, once it has run. All cases with as many ranks share one launch."""
    root, cases = tmp_path_factory.mktemp("parity"), CASES | OTHER_CASES

    @cache
    def options_of(name):
        changes = dict(cases[name][1])
        changes["model_name_or_path"] = getattr(files, changes.pop("model", "untied"))
        if changes.pop("alike", False):
            changes["dataset_name"] = tiny.write_alike_rows(root / "alike.jsonl")
        if adapter := changes.pop("adapter", None):
            changes["init_adapter"] = tiny.write_adapter(
                root / f"{name}.start", changes["model_name_or_path"], **adapter
            )
        return options | changes | {"output_dir": root / name, "trace": root / f"{name}.json"}

    selected = " ".join(item.name for item in request.session.items)
    waiting = [name for name in cases if not pytestconfig.option.keyword or f"[{name}]" in selected]

    @cache
    def run(name):
        if not options_of(name)["output_dir"].exists():
            batch = dict.fromkeys([name, *(n for n in waiting if cases[n][0] == cases[name][0])])
            waiting[:] = [each for each in waiting if each not in batch]
            train_each(cases[name][0], list(map(options_of, batch)), gpu=False)
        return options_of(name)

    return run


@pytest.mark.parametrize("case", CASES)
def test_matches_the_oracle(trained, case):
    options = trained(case)
    oracle.assert_matches(options, ratio=options.get("loraplus_lr_ratio", 1))
    plan = json.loads((options["output_dir"] / "plan.json").read_text())
    assert plan["share_prefixes"] == case.startswith("shared")
    assert all(
        line["grad_norm"] > options["max_grad_norm"] for line in metrics(options["output_dir"])
    )


@pytest.mark.parametrize("case", ["dropout", "dropout-recomputed", "dropout-shared"])
def test_dropout_matches_the_oracle_under_the_same_masks(trained, case):
    oracle.assert_matches(trained(case), before_example=oracle.use_same_masks)


def test_float16_tracks_float32(trained):
    oracle.assert_matches(trained("float16"), tolerance=3e-2, dtype="float32")


@pytest.mark.parametrize("case", ["int8", "fp8"])
def test_eight_bit_gradients_point_the_way_of_the_exact_ones(trained, case):
    assert 0.98 < oracle.update_cosine(trained(case)) < 0.99999


def test_a_step_that_overflows_is_skipped_until_the_loss_scale_is_low_enough(trained):
    folder = trained("overflow")["output_dir"]
    lines = metrics(folder)
    assert lines[0]["skipped"]
    assert lines[0]["grad_norm"] is None
    assert lines[0]["loss"] > 0
    assert not lines[-1]["skipped"]
    assert all(tensor.isfinite().all() for tensor in oracle.saved(folder).values())


def test_gradients_do_not_carry_over_to_the_next_step(trained):
    first, second = metrics(trained("still")["output_dir"])
    assert first["grad_norm"] == second["grad_norm"]


def test_stages_before_the_first_adapter_run_no_backward_pass(trained):
    events = json.loads(trained("frozen-stage")["trace"].read_text())["traceEvents"]
    passes = {(e["pid"], e["args"]["backward"]) for e in events if e.get("cat") == "compute"}
    assert passes == {(0, False), (1, False), (2, False), (2, True)}


@pytest.mark.parametrize("case", ["validation", "one-validation-row", "fp8-validation"])
def test_stock_peft_gives_the_validation_loss_with_the_saved_adapter(trained, case):
    oracle.assert_validation_matches(trained(case), 1e-5)
