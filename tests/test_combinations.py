"""Features drawn together at random. Each draw matches the oracle, or is refused before it loads.

COMBINATIONS=200 pytest tests/test_combinations.py runs more of them.
"""

import os
import random
import shutil

import pytest

from . import oracle, tiny
from .running import running
from .test_families import EXPERTS, FAMILIES
from .test_grouped import FIXTURES, NAMES, unpacked_model

ADAPTERS = {
    "plain": {},
    "dora": {"use_dora": True},
    "patterns": {"use_rslora": True, "rank_pattern": {r".*\.0\..*": 2}},
    "dropout": {"lora_dropout": 0.2},
    "tokens": {"trainable_token_indices": [5, 9, 100], "moved": 0.05},
    "head": {"modules_to_save": ["lm_head"], "moved": 0.05},
}


def layout(draw):
    stages, replicas = draw.choice([(1, 1), (2, 1), (2, 1), (3, 1), (1, 2), (2, 2)])
    return stages * replicas, {
        "num_stages": stages,
        "schedule": draw.choice(["naive", "gpipe", "1f1b", "interleaved", "v"]),
        "recompute": draw.choice(["none", "full"]),
        "offload": draw.choice(["none", "full"]),
        "share_prefixes": draw.random() < 0.5,
        "micro_batch_tokens": draw.choice([48, 128, 512]),
    }


def inputs(draw, folder):
    """The options, and those in which the oracle's differ."""
    family = draw.choice(["llama", "llama tied", "grouped", "grouped", *FAMILIES])
    quantization, changes = draw.choice(["nf4", "fp4", "int8", "none"]), {}
    if family == "grouped":
        model = FIXTURES / draw.choice(NAMES)
        changes = {"model_name_or_path": unpacked_model(model, folder), "quantization": "none"}
    elif family.startswith("llama"):
        model = tiny.write_model(folder / "model", "tied" in family)
    else:
        model = tiny.write_family(folder / "model", family.split()[0], **FAMILIES[family])
    kind = draw.choice(list(ADAPTERS))
    settings = ADAPTERS[kind]
    if family in ("mixtral", "qwen3_moe"):
        on_experts = {} if kind in ("dora", "dropout") else {"target_parameters": EXPERTS}
        settings = settings | {"target_modules": ["q_proj", "o_proj"]} | on_experts
    if kind == "dropout":
        changes["before_example"] = oracle.use_same_masks
    write = draw.choice([tiny.write_rows, tiny.write_alike_rows, tiny.write_pairs])
    print(family, quantization, kind, write.__name__)
    base = changes.get("model_name_or_path", model)
    return {
        "model_name_or_path": model,
        "quantization": quantization,
        "init_adapter": tiny.write_adapter(folder / "start", base, **settings),
        "dataset_name": write(folder / "rows.jsonl"),
    }, changes


@pytest.mark.parametrize("seed", range(int(os.environ.get("COMBINATIONS", "5"))))
def test_a_drawn_combination(options, tmp_path, seed):
    draw, folder = random.Random(seed), tmp_path / "run"
    given, changes = inputs(draw, tmp_path)
    given = options | given | {"output_dir": folder, "save_steps": 1, "batch_size": 5}
    for is_resumed in (False, True)[: draw.randint(1, 2)]:
        if is_resumed:  # as if it had been killed in its second step
            shutil.rmtree(folder / "checkpoint-2")
            (folder / "adapter_model.safetensors").unlink()
        num_ranks, chosen = layout(draw)
        print(num_ranks, chosen)
        with running(num_ranks, given | chosen, tmp_path) as run:
            statuses = run.statuses()
        if statuses == [2] * num_ranks and "Projected" not in run.text:
            pytest.skip(f"refused: {run.error()}")
        assert statuses == [0] * num_ranks, run.text
        assert ("Going on from" in run.text) == is_resumed
    oracle.assert_matches(given, **changes)
