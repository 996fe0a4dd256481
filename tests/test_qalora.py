"""QA-LoRA on a GPTQ checkpoint, against peft's own variant on the unpacked weights."""

import json
import shutil

import pytest
import torch
from peft.tuners.lora import Linear
from peft.tuners.lora.variants import QALoraLinearVariant
from safetensors.torch import load_file, save_file

from benchmarks.ranks import train_each
from engine.commands.job import packed
from engine.commands.merge import export, merge
from engine.config import MergeOptions
from engine.errors import UserError
from engine.model.stages import Decoder, Embedding, Head, run_layers

from . import oracle, tiny
from .test_families import job_of
from .test_grouped import FIXTURES, unpacked_model
from .test_using import IDS, assert_same_logits, merged

BASE = FIXTURES / "gptq-2bit"


@pytest.fixture(scope="module")
def run(options, tmp_path_factory):
    """peft offers the variant on gptqmodel's layers alone, so its plain ones are given it too."""

    def variant(self, *_, config, **__):
        return QALoraLinearVariant() if config.use_qalora else None

    root = tmp_path_factory.mktemp("qalora")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Linear, "resolve_lora_variant", variant)
        plain, settings = unpacked_model(BASE, root), {"use_qalora": True, "qalora_group_size": 32}
        given = options | {"model_name_or_path": BASE, "output_dir": root / "run"}
        given["init_adapter"] = tiny.write_adapter(root / "start", plain, **settings)
        train_each(2, [given | {"partition": "1,0"}], gpu=False)
        yield given, plain


def test_training_matches_the_oracle(run):
    given, plain = run
    assert {t.shape for n, t in oracle.saved(given["output_dir"]).items() if "_A" in n} == {(4, 2)}
    oracle.assert_matches(given, model_name_or_path=plain, quantization="none")


def test_each_merge_and_the_export_give_the_logits_of_base_plus_adapter(run, tmp_path):
    folder, plain = run[0]["output_dir"], run[1]
    stock = oracle.load(plain, folder, "none").eval()
    assert_same_logits(merged(folder, dtype="float32"), stock)
    export(MergeOptions(str(folder)))
    assert_same_logits(oracle.load(plain, folder / "exported", "none"), stock)

    merge(
        MergeOptions(
            str(folder), output=str(tmp_path / "m"), merge_into="zero_points", dtype="float32"
        )
    )
    job = job_of(tmp_path / "m")
    assert job.quantization == "gptq_fractional-2bit-16g"
    loader = job.loader(cpu := torch.device("cpu"), job.weights)
    ids, row = packed([(IDS[0].tolist(),) * 2], cpu)
    hidden = run_layers([Embedding(loader), Decoder(loader, 0, False)], ids, row)
    found, (expected,) = Head(loader).logits(hidden, row.positions), stock(input_ids=IDS).logits
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq-3bit", {}, "act-order has scattered"),
        ("awq-4bit", {}, "needs a GPTQ checkpoint"),
        ("gptq-2bit", {"qalora_group_size": 8}, "a multiple of the checkpoint's, 16"),
        ("gptq-2bit", {"qalora_group_size": 48}, "48 does not divide"),
    ],
)
def test_what_could_not_be_merged_is_refused(name, changes, message):
    with pytest.raises(UserError, match=message):
        job_of(FIXTURES / name, use_qalora=True, **changes)


def test_act_order_that_the_config_hides_is_refused_as_it_loads(tmp_path):
    folder = shutil.copytree(BASE, tmp_path / "m")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.g_idx"] = tensors["model.layers.0.mlp.up_proj.g_idx"].flip(
        0
    )
    save_file(tensors, folder / "model.safetensors")
    job = job_of(folder, use_qalora=True)
    assert json.loads(job.adapters.config_text(job.source))["qalora_group_size"] == 16
    with pytest.raises(UserError, match="act-order has scattered"):
        job.loader(torch.device("cpu"), job.weights).decoder_layer(0)
