"""Checkpoints in other forms than 16-bit safetensors, and ones that must be refused."""

import json
import shutil
import subprocess
import sys
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks.ranks import ROOT, train_each
from benchmarks.workloads import write_checkpoint, write_config
from engine.commands.job import Job
from engine.config import Options
from engine.errors import UserError
from engine.model.source import Source
from engine.runtime.world import check_build

from . import oracle

FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.float32}
QUANTIZED = {
    "nf4": FOUR_BITS | {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4-single": FOUR_BITS,
    "int8": {"load_in_8bit": True},
}


def write_quantized(folder, model, **settings):
    config = BitsAndBytesConfig(**settings)
    AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, quantization_config=config, device_map="cpu"
    ).save_pretrained(folder, max_shard_size="100KB")
    return folder


def write_pickled(folder, model):
    """The same shards as `.bin` files."""
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    shards = Source(str(model)).shards
    for shard in set(shards.values()):
        torch.save(load_file(model / shard), folder / f"{shard}.bin")
    index = {"weight_map": {name: f"{shard}.bin" for name, shard in shards.items()}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    return folder


def load_layer(folder, index):
    job = Job(Options(model_name_or_path=str(folder)), 1, "float32", None)
    return job.loader(torch.device("cpu"), job.weights).decoder_layer(index)


@pytest.fixture(scope="module")
def runs(options, files, tmp_path_factory):
    root = tmp_path_factory.mktemp("loading")
    models = {n: write_quantized(root / n, files.untied, **own) for n, own in QUANTIZED.items()}
    models["bin"] = write_pickled(root / "bin", files.untied)
    common = options | {"partition": "3,2", "quantization": "none"}
    found = {
        name: common | {"model_name_or_path": model, "output_dir": root / f"{name}.run"}
        for name, model in models.items()
    }
    train_each(2, list(found.values()), gpu=False)
    return found


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_checkpoint_keeps_its_own_weights(runs, files, name):
    # The oracle for int8 is the dequantized weights, which it makes from the original.
    stock = {"model_name_or_path": files.untied, "quantization": "int8"} if name == "int8" else {}
    oracle.assert_matches(runs[name], **stock)
    assert json.loads((runs[name]["output_dir"] / "plan.json").read_text())["quantization"] == name


def test_bin_shards_load(runs, files):
    oracle.assert_matches(runs["bin"], model_name_or_path=files.untied)


def test_loading_takes_a_fraction_of_the_checkpoints_size_in_host_memory(tmp_path):
    """On the CPU, the quantized model counts too. All layers' files hold the same values."""
    one = load_file(
        write_checkpoint(tmp_path / "one", "small", "cpu", num_hidden_layers=1)
        / "model.safetensors"
    )
    model, shards = write_config(tmp_path / "model", "small", num_hidden_layers=64), {}
    for index in range(64):
        own = {name.replace(".0.", f".{index}."): values.float() for name, values in one.items()}
        own = {name: values for name, values in own.items() if name not in shards}
        save_file(own, model / f"{index}.safetensors")
        shards |= dict.fromkeys(own, f"{index}.safetensors")
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    command = [sys.executable, "-m", "benchmarks.start_up", "--load", "stagetune", model]
    printed = subprocess.check_output(command, input=b"\n\n", cwd=ROOT)
    size = sum(file.stat().st_size for file in model.iterdir())
    shutil.rmtree(model)
    assert json.loads(printed.splitlines()[-1])["host_bytes"] < size / 3


def test_a_matrix_that_was_left_unquantized_is_named(files, tmp_path):
    skipped = ["lm_head", "model.layers.1.mlp.up_proj"]
    write_quantized(tmp_path, files.untied, llm_int8_skip_modules=skipped, **QUANTIZED["nf4"])
    with pytest.raises(UserError, match=r"model\.layers\.1\.mlp\.up_proj in .* is not nf4"):
        load_layer(tmp_path, 1)


def test_a_bin_file_that_holds_other_objects_is_not_read(files, tmp_path):
    shutil.copy(files.untied / "config.json", tmp_path)
    torch.save({"lm_head.weight": Fraction(1, 3)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="holds more than tensors"):
        load_layer(tmp_path, 0)


@pytest.mark.parametrize("pickled", [False, True])
def test_a_shard_that_was_cut_short_is_named(files, tmp_path, pickled):
    folder = tmp_path / "model"
    write_pickled(folder, files.untied) if pickled else shutil.copytree(files.untied, folder)
    shard = Source(str(folder)).shards["model.layers.0.mlp.up_proj.weight"]
    (folder / shard).write_bytes((folder / shard).read_bytes()[:-999])
    with pytest.raises(UserError, match=f"{shard} of .* is damaged"):
        load_layer(folder, 0)


def test_a_card_too_old_for_this_torch_is_told_which_build_has_it():
    cuda_13 = ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"]
    check_build((7, 5), cuda_13)
    with pytest.raises(UserError, match=r"capability 7\.0.*cu126"):
        check_build((7, 0), cuda_13)
