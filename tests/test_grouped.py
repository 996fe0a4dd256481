"""GPTQ and AWQ checkpoints that gptqmodel wrote; see fixtures/grouped/write.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.ranks import train_each
from engine.errors import UserError
from engine.kernels import eight_bit
from engine.kernels.formats import format_named
from engine.kernels.stacks import Stack
from engine.model.quantized import stored_format

from . import oracle, tiny
from .test_families import job_of
from .test_kernels import DEVICES, distance

FIXTURES = Path(__file__).with_name("fixtures") / "grouped"
NAMES = ["gptq-2bit", "gptq-3bit", "gptq-4bit", "gptq-8bit", "awq-4bit"]


def unpacked_by_us(folder, device="cpu"):
    job = job_of(folder)
    loader, found = job.loader(torch.device(device), job.weights), {}
    for path, shape in job.architecture.linears(0).items():
        stack = Stack(job.quantization, shape[1], shape[:1], (0,))
        found[f"{path}.weight"] = stack.expand(loader.stored(path, shape), torch.float32).cpu()
    return found


def unpacked_model(folder, root):
    stored, plain = load_file(folder / "model.safetensors"), root / "plain"
    plain.mkdir()
    others = {k: v.float() for k, v in stored.items() if k.endswith((".weight", ".bias"))}
    save_file(others | unpacked_by_us(folder), plain / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (plain / "config.json").write_text(json.dumps(config))
    return plain


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_weights_equal_those_that_gptqmodel_unpacks(name, device):
    found = unpacked_by_us(FIXTURES / name, device)
    expected = load_file(FIXTURES / name / "unpacked.safetensors")
    assert found.keys() == expected.keys()
    for path, weight in found.items():
        assert weight.half().equal(expected[path]), path


@pytest.mark.parametrize("name", NAMES)
def test_training_matches_the_oracle_on_the_unpacked_weights(options, tmp_path, name):
    plain = unpacked_model(FIXTURES / name, tmp_path)
    given = options | {"model_name_or_path": FIXTURES / name, "output_dir": tmp_path / "run"}
    given |= {"init_adapter": tiny.write_adapter(tmp_path / "start", plain), "partition": "1,0"}
    train_each(2, [given | {"offload": "full"}], gpu=False)
    oracle.assert_matches(given, model_name_or_path=plain, quantization="none")


def test_an_old_autogptq_folder(tmp_path):
    config = json.loads((FIXTURES / "gptq-3bit" / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "quantize_config.json").write_text(
        '{"bits": 3, "group_size": 32, "desc_act": true}'
    )
    shutil.copy(
        FIXTURES / "gptq-3bit/model.safetensors", tmp_path / "gptq_model-3bit-32g.safetensors"
    )
    found, expected = unpacked_by_us(tmp_path), unpacked_by_us(FIXTURES / "gptq-3bit")
    assert all(found[path].equal(expected[path]) for path in expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["gptq-3bit-64g", "gptq-8bit-0g", "awq-4bit-128g"])
def test_random_weights_take_the_planned_room_and_multiply_in_8_bits(name, device):
    weight, x = torch.randn(2, 192, 384, device=device, dtype=torch.bfloat16)
    parts, stack = format_named(name).quantize(weight), Stack(name, 384, (192,), (0,))
    assert sum(part.nbytes for part in parts) == format_named(name).stored_bytes(192, 384, x.dtype)
    expanded = stack.expand(parts, x.dtype)
    assert distance(expanded, weight) < 0.4
    scales = eight_bit.row_scales(expanded, "int8")
    found = eight_bit.multiply(x, stack, parts, scales, "int8", False, None)
    assert distance(found, x.float() @ expanded.float().T) < 0.03


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "awq", "bits": 4, "version": "gemv"},
        {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"},
        {"quant_method": "gptq", "bits": 5},
        {"quant_method": "gptq", "bits": 4, "lm_head": True},
    ],
)
def test_other_layouts_are_refused(settings):
    with pytest.raises(UserError, match="which is not supported"):
        stored_format(settings)
