"""Other families than Llama: each matches the oracle or is refused, and none is wrong."""

import json
from functools import cache

import pytest
import torch
from transformers import AutoConfig, T5Config

from benchmarks.ranks import train_each
from engine.commands.job import Job
from engine.config import Options
from engine.errors import UserError
from engine.model import architecture

from . import oracle, tiny

MIXED = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
SLIDING = MIXED | {"use_sliding_window": True}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
FAMILIES = {
    "mistral": {},
    "qwen2": SLIDING,
    "qwen3": SLIDING | {"tie_word_embeddings": True},
    "gemma2": {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0},
    "gemma3_text": MIXED,
    "phi3": {},
    "phi3 long": {"original_max_position_embeddings": 40, "rope_parameters": LONG_ROPE},
    "gptj": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
    "gpt2": {},
    # No code names these.
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 5.0, "residual_multiplier": 0.5},
    "cohere": {"logit_scale": 0.5},
    "olmo2": {},
    "gpt_neox": {},
    "starcoder2": {},
    "phi": {},
}


def job_of(folder, **options):
    return Job(Options(model_name_or_path=str(folder), **options), 1, "float32", None)


def write_multimodal(folder, text):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 28}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=AutoConfig.from_pretrained(text).to_dict(),
        vision_config=vision | {"num_attention_heads": 2, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    return tiny.write_random(folder, config)


@pytest.fixture(scope="module")
def trained(options, tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    @cache
    def train(name, alike):
        folder = root / f"{name}-{alike}"
        family = "gemma3_text" if name == "multimodal" else name
        model = tiny.write_family(folder / "model", family.split()[0], **FAMILIES[family])
        targets = "all-linear"
        more = {}
        if name in ("mixtral", "qwen3_moe"):
            targets, more = (
                ["q_proj", "o_proj"],
                {"target_parameters": EXPERTS[name == "mixtral" :]},
            )
        if name == "multimodal":
            model, targets = write_multimodal(folder / "both", model), r".*language_model.*_proj"
        given = options | {"model_name_or_path": model, "output_dir": folder / "run"}
        given["init_adapter"] = tiny.write_adapter(
            folder / "start", model, target_modules=targets, **more
        )
        if alike:
            given["dataset_name"] = tiny.write_alike_rows(folder / "rows.jsonl")
        train_each(2, [given | {"partition": "2,1", "micro_batch_tokens": 128}], gpu=False)
        return given

    return train


@pytest.mark.parametrize("name", [*FAMILIES, "multimodal"])
def test_a_family_matches_the_oracle(trained, name):
    oracle.assert_matches(trained(name, False))


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt2"])
def test_shared_prefixes_keep_windows_caps_and_positions(trained, name):
    options = trained(name, True)
    assert json.loads((options["output_dir"] / "plan.json").read_text())["share_prefixes"]
    oracle.assert_matches(options)


def test_dynamic_rope_goes_by_each_sequences_own_length(options, files, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0}
    model = tiny.write_model(tmp_path / "m", rope_parameters=rope, max_position_embeddings=16)
    given = options | {"model_name_or_path": model, "output_dir": tmp_path / "run"}
    train_each(1, [given | {"micro_batch_tokens": 256}], gpu=False)

    def forget_longer_ones(stock, *_):
        stock(input_ids=torch.ones(1, 1, dtype=torch.long))

    oracle.assert_matches(given, before_example=forget_longer_ones)


def test_a_new_adapter_leaves_the_vision_tower_alone(options, tmp_path):
    model = write_multimodal(
        tmp_path / "m", tiny.write_family(tmp_path / "text", "gemma3_text", **MIXED)
    )
    given = {name: value for name, value in options.items() if name != "init_adapter"}
    given |= {"model_name_or_path": model, "output_dir": tmp_path / "run", "val_set_size": 3}
    train_each(1, [given], gpu=False)
    oracle.assert_validation_matches(given, 1e-5)
    stock = oracle.load(model, given["output_dir"], "none")
    assert (
        oracle.get_peft_model_state_dict(stock).keys() == oracle.saved(given["output_dir"]).keys()
    )


def test_a_new_adapter_reaches_the_experts_and_the_plan_counts_them(options, tmp_path):
    model = tiny.write_family(tmp_path / "m", "mixtral", **FAMILIES["mixtral"])
    given = {name: value for name, value in options.items() if name != "init_adapter"}
    given |= {"model_name_or_path": model, "output_dir": tmp_path / "run", "val_set_size": 3}
    train_each(1, [given | {"offload": "full", "recompute": "full"}], gpu=False)
    oracle.assert_validation_matches(given, 1e-5)
    assert sum("experts" in name for name in oracle.saved(given["output_dir"])) == 3 * 4

    job = job_of(model)
    modules = job.loader(torch.device("cpu"), job.weights).decoder_layer(0).modules()
    parts = [part for module in modules if hasattr(module, "parts") for part in module.parts()]
    assert job.shape.layer_bytes == sum(part.nbytes for part in parts)


def test_the_self_check_says_what_differed(tmp_path, monkeypatch):
    folder = tiny.write_family(tmp_path, "qwen3")
    monkeypatch.setattr(architecture, "_NORMS", ())
    with pytest.raises(UserError, match=r"qwen3 model cannot be used: .* logits differ .* token 1"):
        job_of(folder)


@pytest.mark.parametrize("family", ["bert", "bloom", "mamba", "gpt_oss", "gpt_neo"])
def test_what_cannot_be_staged_is_refused(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"this {family} model cannot be used: "):
        job_of(tmp_path)


def test_a_family_with_attention_of_its_own_is_told_so(tmp_path):
    AutoConfig.for_model("gpt_neo").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="its attention cannot be replaced"):
        job_of(tmp_path)


def test_other_kinds_of_checkpoint_are_named(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(UserError, match="is GGUF"):
        job_of(tmp_path)
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not a decoder-only"):
        job_of(tmp_path)
    AutoConfig.for_model("llama", quantization_config={"quant_method": "hqq"}).save_pretrained(
        tmp_path
    )
    with pytest.raises(UserError, match="is quantized with hqq"):
        job_of(tmp_path)


def test_a_missing_tensor_is_named_before_any_loads(tmp_path):
    index = tiny.write_model(tmp_path) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("layers.4.mlp.up_proj", "layers.4.mlp.other"))
    with pytest.raises(UserError, match=r"lack the tensor model\.layers\.4\.mlp\.up_proj\.weight"):
        _ = job_of(tmp_path).weights
